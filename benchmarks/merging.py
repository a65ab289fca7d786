"""Times the merge of a LoRA adapter beside PEFT's `merge_and_unload`, and prints a Markdown table.

    python benchmarks/merging.py [--layers N] [--rank N] [--repeats N] [--directory DIR]

The base is a Llama in bfloat16, with the default 22 layers of 1.1 B parameters, and each of its linear layers
but the head is adapted. Each run has a process of its own, in which torch is already imported. It loads the
base and the adapter, merges them, saves the model and syncs it. The methods' own imports are timed apart.
"""

import argparse
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import torch
from safetensors import safe_open

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}

SAMPLE = "model.layers.0.mlp.down_proj.weight"


def write(root, layers, rank):
    import peft
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_key_value_heads": 4}
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **sizes)).bfloat16()
    for each in model.to_empty(device="cpu").parameters():
        each.data.normal_(std=0.02)
    model.save_pretrained(root / "base")
    count, model.name_or_path = model.num_parameters(), str(root / "base")
    config = peft.LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules="all-linear", init_lora_weights=False
    )
    peft.get_peft_model(model, config).save_pretrained(root / "adapter")
    return count


def with_ckptd():
    from ckptd import export

    return lambda root: export(root / "adapter", root / "out/model", merge=True)


def with_peft():
    from peft import PeftModel
    from transformers import LlamaForCausalLM

    def merge(root):
        model = PeftModel.from_pretrained(LlamaForCausalLM.from_pretrained(root / "base"), root / "adapter")
        model.merge_and_unload().save_pretrained(root / "out/model")

    return merge


def measure(method, root):
    """The seconds without the imports and with them, the processor's seconds, and the peak of memory."""
    memory, times = psutil.Process().memory_info().rss, [time.perf_counter()]
    # This forgets the peak so far, which a spawned process inherits.
    Path("/proc/self/clear_refs").write_text("5")
    run = method()
    times.append(time.perf_counter())
    used = time.process_time()
    run(root)
    for file in (root / "out").rglob("*"):
        os.fsync(fd := os.open(file, os.O_RDONLY))
        os.close(fd)
    times.append(time.perf_counter())
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line)
    return (
        times[2] - times[1],
        times[2] - times[0],
        time.process_time() - used,
        int(peak.split()[1]) * 1024 - memory,
    )


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=22)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--directory", type=Path, help="where the files go; the temporary directory by default"
    )
    options = parser.parse_args()
    results, samples = {with_ckptd: [], with_peft: []}, {}
    with tempfile.TemporaryDirectory(dir=options.directory) as directory:
        count = apart(write, root := Path(directory), options.layers, options.rank)
        for path in root.rglob("*"):
            os.utime(path, (time.time() - 3600,) * 2)
        os.sync()
        for method in list(results) * options.repeats:
            results[method].append(apart(measure, method, root))
            with safe_open(next((root / "out/model").glob("*.safetensors")), "pt") as file:
                samples[method] = file.get_tensor(SAMPLE).clone()
            shutil.rmtree(root / "out")
    torch.testing.assert_close(*samples.values(), rtol=2**-7, atol=2**-10)
    print(f"{count / 1e9:.2f} B parameters, rank {options.rank}\n")
    print(
        "| Method | Seconds | Range | With imports | Processor seconds | MB above torch |\n"
        + "|---" * 6
        + "|"
    )
    for name, runs in zip(("ckptd", "PEFT"), results.values(), strict=True):
        seconds, total, used, memory = map(statistics.median, zip(*runs, strict=True))
        spread = f"{min(runs)[0]:.1f} to {max(runs)[0]:.1f}"
        print(f"| {name} | {seconds:.1f} | {spread} | {total:.1f} | {used:.1f} | {memory / 1e6:,.0f} |")


if __name__ == "__main__":
    main()
