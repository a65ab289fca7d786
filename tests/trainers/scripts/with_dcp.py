"""torch distributed checkpoints of a model that FSDP splits over two processes. This one is rank 0."""

import os
import shutil
import tempfile

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.trainers.scripts.torch_weights import weights_of


def _network():
    return torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Tanh(), torch.nn.Linear(5, 2))


def _gathered(model):
    return {name: tensor.full_tensor().numpy() for name, tensor in model.state_dict().items()}


def _state(model, optimizer):
    return dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))


def _rank(rank, store, root, scores, resume, keep, saved=None):
    dist.init_process_group("gloo", init_method=f"file://{store}/store", rank=rank, world_size=2)
    model = fully_shard(_network(), mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    if resume:
        state = _state(model, optimizer)
        dcp.load(state, checkpoint_id=resume)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"])
    began_with = _gathered(model)
    for step in range(int(resume.name.removeprefix("step_")) + 1 if resume else 1, len(scores) + 1):
        model(torch.randn(4, 3)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        dcp.save(_state(model, optimizer), checkpoint_id=root / f"step_{step}")
        weights = _gathered(model)
        if rank == 0:
            with (root / "log.jsonl").open("a") as log:
                print(f'{{"step": {step}, "val_loss": {scores[step - 1]}}}', file=log)
            if keep:
                shutil.rmtree(root / f"step_{step - keep}", ignore_errors=True)
            saved(step, weights)
    dist.destroy_process_group()
    return began_with


def _second_rank(*arguments):
    _rank(1, *arguments)
    # gloo's threads sometimes abort the process while the interpreter shuts down.
    os._exit(0)


def train(root, scores, saved, resume=None, keep=None):
    """The library removes nothing. With `keep` the script does, as many do."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as store:
        arguments = (store, root, scores, resume, keep)
        other = torch.multiprocessing.get_context("spawn").Process(target=_second_rank, args=arguments)
        other.start()
        began_with = _rank(0, *arguments, saved)
        other.join()
    assert other.exitcode == 0
    return began_with


def load(path):
    model = _network()
    dcp.load({"model": model.state_dict()}, checkpoint_id=path)
    return weights_of(model)
