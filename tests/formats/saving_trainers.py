"""Real trainers' sharded saves, and what their own converters make of each: python saving_trainers.py ROOT.

Each run's saves come from two ranks and then from three. The libraries are imported once, and the ranks are
forked from that process, since importing takes longer than all the rest.
"""

# ruff: noqa: E402
import gc
import multiprocessing
import os
import sys
from pathlib import Path

os.environ |= {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

# The two trainers import these if they are installed, which would take most of the time.
sys.modules |= dict.fromkeys(["transformers", "wandb", "tensorflow", "tensorboard", "mlflow", "matplotlib"])

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.mapping import ShardedObject
from megatron.core.dist_checkpointing.strategies import filesystem_async
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

# Otherwise DeepSpeed spends minutes compiling a library for communication.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

DEEPSPEED = {
    "zero0": {"zero_optimization": {"stage": 0}},
    "zero1": {"zero_optimization": {"stage": 1}},
    "zero2": {"zero_optimization": {"stage": 2}, "bf16": {"enabled": True}},
    "zero3": {"zero_optimization": {"stage": 3, "sub_group_size": 40, "reduce_bucket_size": 1000}},
    "bf16": {
        "zero_optimization": {"stage": 1},
        "bf16": {"enabled": True},
        "data_types": {"grad_accum_dtype": "fp32"},
    },
}


class Network(nn.Module):
    """It has a frozen layer, a shared weight and buffers, and no size that two or three divides."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.frozen = nn.Embedding(11, 5), nn.Linear(5, 7).requires_grad_(False)
        self.out, self.head = nn.Linear(7, 5), nn.Linear(5, 11)
        self.register_buffer("scale", torch.rand(7))
        self.register_buffer("calls", torch.tensor(0))
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        self.calls += 1
        hidden = self.frozen(self.embed(tokens))
        return self.head(self.out(hidden * self.scale.to(hidden))).float().square().mean()


def converted(path):
    """Where the converter's result for a save goes."""
    (directory := path.parents[1] / "converted" / path.parent.name).mkdir(parents=True, exist_ok=True)
    return directory / path.name


def with_deepspeed(root, step):
    for name, settings in DEEPSPEED.items():
        model = Network()
        trained = [each for each in model.parameters() if each.requires_grad]
        groups = [{"params": [each for each in trained if each.ndim == ndim]} for ndim in (2, 1)]
        settings = settings | {
            "zero_optimization": {"reduce_bucket_size": 1000} | settings["zero_optimization"]
        }
        engine, *_ = deepspeed.initialize(
            model=model,
            optimizer=torch.optim.AdamW(groups, lr=0.01),
            config={"train_micro_batch_size_per_gpu": 4, **settings},
        )
        for _ in range(step):
            engine.backward(engine(torch.randint(11, (4,))))
            engine.step()
        engine.save_checkpoint(root / name)
        engine.save_checkpoint(root / "unfrozen" / name, exclude_frozen_parameters=True)
        if name == "zero0":
            state = model.state_dict()
        elif name == "bf16":  # zero_to_fp32.py does not know this optimizer, so the engine itself is asked
            masters = model.named_parameters(remove_duplicate=False)
            state = model.state_dict()
            state |= {key: safe_get_full_fp32_param(each) for key, each in masters if each.requires_grad}
        else:
            state = get_fp32_state_dict_from_zero_checkpoint(root / name)
        if (
            name == "zero1"
        ):  # here zero_to_fp32.py leaves out what is frozen, since DeepSpeed does not list it
            state |= model.frozen.state_dict(prefix="frozen.")
        if dist.get_rank() == 0:
            torch.save(state, converted(root / name / f"global_step{step}"))


def with_megatron(root, step):
    """Split as Megatron splits a model: by rows, by columns, by layers and not at all."""
    # The saver waits for the GPU, and gathers its ranks' failures there. It needs one for nothing else.
    torch.cuda.synchronize, torch.cuda.current_device = lambda: None, lambda: "cpu"
    # It would spawn a process for this queue, which imports everything again.
    filesystem_async._results_queue = multiprocessing.Manager().Queue()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    random = torch.Generator().manual_seed(0)

    def whole(*shape):
        return torch.randn(shape, generator=random) + step / 10 * torch.randn(shape)

    def split(key, tensor, axis):
        return ShardedTensor.from_rank_offsets(
            key, tensor.chunk(ranks, axis)[rank].clone(), (axis, rank, ranks)
        )

    def layers(key, tensor, axis):
        return [
            ShardedTensor.from_rank_offsets(
                key,
                layer.chunk(ranks, axis)[rank].clone(),
                (0, number, len(tensor)),
                (axis + 1, rank, ranks),
                prepend_axis_num=1,
            )
            for number, layer in enumerate(tensor)
        ]

    name, norm = "embedding.word_embeddings.weight", "decoder.final_layernorm.weight"
    state = {
        "model": {
            "embed": split(name, whole(18, 5).bfloat16(), 0),
            "fc1": layers("decoder.layers.mlp.linear_fc1.weight", whole(2, 12, 5), 0),
            "fc2": layers("decoder.layers.mlp.linear_fc2.weight", whole(2, 5, 12), 1),
            "norm": ShardedTensor.from_rank_offsets(norm, whole(5), replica_id=rank),
            "extra": ShardedObject("decoder.final_layernorm._extra_state", None, (1,), (0,), rank),
        },
        "optimizer": {
            kind: split(f"optimizer.state.{kind}.{name}", whole(18, 5), 0)
            for kind in ("exp_avg", "fp32_param")
        },
        "rng_state": ShardedObject("rng_state", [torch.get_rng_state()], (ranks,), (rank,)),
        "iteration": step,
    }
    (path := root / f"megatron/iter_{step:07}").mkdir(parents=True, exist_ok=True)
    dist_checkpointing.save(state, str(path))
    if rank == 0:
        path.with_name("latest_checkpointed_iteration.txt").write_text(str(step))
        dcp_to_torch_save(path, converted(path))


def rank_main(rank, ranks, root, step):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)}
    dist.init_process_group("gloo", init_method=f"file://{root}/store{step}", rank=rank, world_size=ranks)
    with_deepspeed(root, step)
    with_megatron(root, step)
    dist.barrier()


def main(root):
    # DeepSpeed collects garbage whenever it logs its use of memory.
    gc.freeze()
    for step, ranks in ((1, 2), (2, 3)):
        torch.multiprocessing.start_processes(rank_main, (ranks, root, step), ranks, start_method="fork")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
