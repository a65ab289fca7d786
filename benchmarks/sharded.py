"""Times the export of a sharded checkpoint beside its trainer's own converter, and prints a Markdown table.

    python benchmarks/sharded.py [LAYOUT...] [--layers N] [--ranks N] [--repeats N] [--directory DIR]

The model has a Llama's shapes in float32, and with the default 22 layers 1.1 B parameters. Each run has a
process of its own, which may hold 1,024 files open. Imports are not timed, and syncing the output is.
One layout at a time needs twice the model's size on disk, and a converter needs as much in memory.
"""

import argparse
import math
import multiprocessing
import os
import resource
import shutil
import statistics
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from torch.distributed.checkpoint import metadata, planner

# `make test` installs DeepSpeed here.
sys.path.append(str(Path(sys.prefix, "apart")))
os.environ["DS_ACCELERATOR"] = "cpu"

WIDTH, HIDDEN, VOCABULARY = 2048, 5632, 32000


def shapes_of(layers):
    shapes = {"model.embed_tokens.weight": (VOCABULARY, WIDTH), "lm_head.weight": (VOCABULARY, WIDTH)}
    layer = {"q": (WIDTH, WIDTH), "k": (256, WIDTH), "v": (256, WIDTH), "o": (WIDTH, WIDTH)}
    layer |= {"gate": (HIDDEN, WIDTH), "up": (HIDDEN, WIDTH), "down": (WIDTH, HIDDEN)}
    layer |= {"input_norm": (WIDTH,), "output_norm": (WIDTH,)}
    for number in range(layers):
        shapes |= {f"model.layers.{number}.{name}.weight": shape for name, shape in layer.items()}
    return shapes


def share(shape, rank, ranks):
    """A rank's rows of a tensor. Their value tells the rank."""
    return torch.full((shape[0] // ranks, *shape[1:]), rank + 1.0)


def write_dcp(path, shapes, ranks):
    """torch's own writer, which is given each rank's plan in turn."""

    class Shares(dcp.DefaultSavePlanner):
        def resolve_data(self, item):
            return share(
                item.tensor_data.size, item.index.offset[0] // item.tensor_data.chunk.sizes[0], ranks
            )

    def item(name, shape, rank):
        rows, size = shape[0] // ranks, torch.Size(shape)
        corner = torch.Size([rank * rows] + [0] * len(shape[1:]))
        chunk = metadata.ChunkStorageMetadata(corner, torch.Size([rows, *shape[1:]]))
        data = planner.TensorWriteData(chunk, metadata.TensorProperties(torch.float32), size)
        return planner.WriteItem(
            metadata.MetadataIndex(name, corner), planner.WriteItemType.SHARD, tensor_data=data
        )

    plans = [planner.SavePlan([item(*pair, rank) for pair in shapes.items()]) for rank in range(ranks)]
    plans, described = dcp.default_planner.create_default_global_save_plan(plans)
    described.planner_data = {name: (name,) for name in shapes}
    writer = dcp.FileSystemWriter(path, sync_files=False)
    writer.set_up_storage_writer(True)
    results = [writer.write_data(plan, Shares()).value() for plan in writer.prepare_global_plan(plans)]
    writer.finish(described, results)


def write_zero(path, shapes, ranks):
    """ZeRO-3's layout. It has no moments, which neither method would read."""
    model = {
        "module": dict.fromkeys(shapes, torch.empty(0)),
        "param_shapes": [{name: torch.Size(shape) for name, shape in shapes.items()}],
        "buffer_names": [],
        "shared_params": {},
    }
    for rank in range(ranks):
        flat = share([sum(map(math.prod, shapes.values()))], rank, ranks)
        state = {"zero_stage": 3, "partition_count": ranks, "fp32_flat_groups": [flat]}
        torch.save(model, path / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
        torch.save({"optimizer_state_dict": state}, path / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")


def write_dtensors(path, shapes, ranks):
    """As verl saves them. One process plays each rank in turn, through torch's fake process group."""
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    for rank in range(ranks):
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
        mesh = init_device_mesh("cpu", (ranks,))
        state = {
            name: DTensor.from_local(share(shape, rank, ranks), mesh, [Shard(0)])
            for name, shape in shapes.items()
        }
        torch.save(state, path / f"model_world_size_{ranks}_rank_{rank}.pt")
        dist.destroy_process_group()


LAYOUTS = {
    "dcp": (write_dcp, "dcp_to_torch_save"),
    "zero3": (write_zero, "zero_to_fp32.py"),
    "dtensors": (write_dtensors, None),
}


def imported(method):
    if method == "ckptd":
        from ckptd import export

        return lambda path, out: export(path, out / "model")
    if method == "dcp_to_torch_save":
        from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

        return lambda path, out: dcp_to_torch_save(path, out / "model.pt")
    from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict as convert

    return lambda path, out: convert(str(path.parent), str(out), safe_serialization=True, tag=path.name)


def measure(method, path, out):
    """Seconds, processor seconds, and the peak of memory above that before the run."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    warnings.simplefilter("ignore")
    with open(os.devnull, "w") as quiet, redirect_stdout(quiet), redirect_stderr(quiet):
        memory = psutil.Process().memory_info().rss
        run = imported(method)
        # This forgets the peak so far, which a spawned process inherits.
        Path("/proc/self/clear_refs").write_text("5")
        started, used = time.perf_counter(), time.process_time()
        run(path, out)
        for file in out.rglob("*"):
            os.fsync(fd := os.open(file, os.O_RDONLY))
            os.close(fd)
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line)
    return time.perf_counter() - started, time.process_time() - used, int(peak.split()[1]) * 1024 - memory


def require_whole(out, shapes, ranks):
    found = {}
    for file in out.rglob("*.safetensors"):
        with safe_open(file, "pt") as opened:
            for name in opened.keys():  # noqa: SIM118  (it is no mapping)
                rows = opened.get_slice(name)[:: shapes[name][0] // ranks]
                found[name] = rows.reshape(ranks, -1)[:, -1].tolist()
    assert found == {name: list(range(1, ranks + 1)) for name in shapes}


def compare(layout, shapes, options):
    write, converter = LAYOUTS[layout]
    results = {method: [] for method in ("ckptd", converter) if method}
    with tempfile.TemporaryDirectory(dir=options.directory) as directory:
        path, out = Path(directory, "run/step_1"), Path(directory, "out")
        path.mkdir(parents=True)
        write(path, shapes, options.ranks)
        for file in (*path.iterdir(), path):
            os.utime(file, (time.time() - 3600,) * 2)
        os.sync()
        for method in list(results) * options.repeats:
            out.mkdir()
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                results[method].append(process.submit(measure, method, path, out).result())
            if method == "ckptd":
                require_whole(out, shapes, options.ranks)
            shutil.rmtree(out)
    medians = {
        method: list(map(statistics.median, zip(*runs, strict=True))) for method, runs in results.items()
    }
    for method, (seconds, used, memory) in medians.items():
        ratio = seconds / medians["ckptd"][0]
        print(
            f"| {layout} | {method} | {seconds:.1f} | {ratio:.1f} | {used:.1f} | {memory / 1e6:,.0f} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("layouts", nargs="*", help=f"any of {', '.join(LAYOUTS)}; all by default")
    parser.add_argument("--layers", type=int, default=22)
    parser.add_argument("--ranks", type=int, default=64, choices=[2**n for n in range(9)])
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument(
        "--directory", type=Path, help="where the files go; the temporary directory by default"
    )
    options = parser.parse_args()
    shapes = shapes_of(options.layers)
    print(f"{sum(map(math.prod, shapes.values())) / 1e9:.2f} B parameters from {options.ranks} ranks\n")
    print("| Layout | Method | Seconds | ÷ ckptd | Processor seconds | MB above torch |\n" + "|---" * 6 + "|")
    for layout in options.layouts or LAYOUTS:
        compare(layout, shapes, options)


if __name__ == "__main__":
    main()
