"""Fine-tunes distilgpt2 on two CPU ranks beside `ckptd watch`, and generates text from the exported average.

    python examples/sharded_fine_tuning.py (fsdp | zero3) [--model NAME] [--directory DIR]

Transformers' `Trainer` saves only shards here. The run needs about 4 GB of disk, and is deleted at the end.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

if "zero3" in sys.argv:
    # `make test` installs DeepSpeed here. Transformers looks for it as soon as it is imported.
    sys.path.append(str(Path(sys.prefix, "apart")))

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

RANKS, STEPS = 2, 3
TEXT = "A checkpoint daemon keeps the checkpoints that matter, and averages the last few of them."
CONFIG = """
[[watch]]
path = "{run}"
keep = {{ last = 2, optimizer_last = 1 }}
average = [{{ last = 2, dtype = "bfloat16", name = "served" }}]
"""


def trainer_under_fsdp(model, data, **settings):
    """Accelerate does not choose FSDP on a CPU, so the choice is made for it. Its savers run as usual."""
    from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (RANKS,))
    for module in (*model.transformer.h, model):
        fully_shard(module, mesh=mesh)
    trainer = Trainer(model, TrainingArguments(use_cpu=True, **settings), train_dataset=data)
    state = trainer.accelerator.state
    state.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
    state.fsdp_plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
    trainer.is_fsdp_enabled = True
    return trainer


def trainer_under_zero_3(model, data, **settings):
    import deepspeed

    # Otherwise DeepSpeed spends minutes compiling a library for communication.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    zero = {"stage": 3, "reduce_bucket_size": 10**7}
    config = {
        "zero_optimization": zero,
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_clipping": "auto",
    }
    return Trainer(model, TrainingArguments(deepspeed=config, **settings), train_dataset=data)


def train(rank, kind, name, run):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(RANKS)}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu"}
    dist.init_process_group("gloo", init_method=f"file://{run}.store", rank=rank, world_size=RANKS)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    if rank == 0:
        # ckptd takes from the run whichever of these a save lacks.
        model.config.save_pretrained(run)
        tokenizer.save_pretrained(run)
    tokens = tokenizer(TEXT)["input_ids"]
    make = trainer_under_fsdp if kind == "fsdp" else trainer_under_zero_3
    make(
        model,
        [{"input_ids": tokens, "labels": tokens}] * RANKS * STEPS,
        output_dir=run,
        max_steps=STEPS,
        save_steps=1,
        learning_rate=3e-4,
        per_device_train_batch_size=1,
        report_to="none",
        disable_tqdm=True,
    ).train()


def wait_for_average(run, daemon):
    """The average of the last save, once the daemon has published it."""
    while daemon.poll() is None:
        for manifest in run.parent.glob(f"{run.name}*/averaged/served.json"):
            if json.loads(manifest.read_text())["steps"][-1] == STEPS:
                return manifest.with_suffix("")
        time.sleep(1)
    sys.exit("ckptd has stopped")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kind", choices=["fsdp", "zero3"])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument(
        "--directory", type=Path, help="where the run goes; the temporary directory by default"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.directory) as directory:
        (run := Path(directory, "run")).mkdir()
        (config := Path(directory, "config.toml")).write_text(CONFIG.format(run=run))
        daemon = subprocess.Popen([Path(sys.executable).with_name("ckptd"), "watch", "--config", config])
        try:
            torch.multiprocessing.start_processes(
                train, (options.kind, options.model, run), RANKS, start_method="fork"
            )
            average = wait_for_average(run, daemon)
        finally:
            daemon.terminate()
            daemon.wait()
        for path in sorted([*run.glob("checkpoint-*/*"), *average.iterdir()]):
            print(path.relative_to(directory))
        model, loading = AutoModelForCausalLM.from_pretrained(average, output_loading_info=True)
        assert not any(loading.values()), loading
        tokenizer = AutoTokenizer.from_pretrained(average)
        prompt = tokenizer("A checkpoint daemon", return_tensors="pt")
        print(model.dtype, repr(tokenizer.decode(model.generate(**prompt, max_new_tokens=16)[0])))


if __name__ == "__main__":
    main()
