"""Runs and policies made of records alone, with no disk."""

from pathlib import Path

from msgspec.structs import replace

from ckptd.config.policy import Policy
from ckptd.model.context import Context
from ckptd.model.health import Health
from ckptd.model.run import Checkpoint, File, Run, Series
from ckptd.model.stored import Facts
from ckptd.policy.planner import plan

START = 1_000_000.0
HEALTHY = Health(tensors=2)
DIVERGED = Health(tensors=2, non_finite={"fc.weight": "nan"})


def checkpoint(step, label="ckpt", size=100, **fields):
    name = f"{label}_{step}.pt"
    usual = {"name": name, "path": name, "source": name, "members": (name,), "identity": name, "stamp": name}
    files = (File(name, size, 0, hash(name)),)
    return Checkpoint(
        **usual | {"files": files, "step": step, "time": START + step, "ordinal": step} | fields
    )


def scored(metric, *scores):
    """Steps count from 1. None is a checkpoint with no score."""
    return [
        checkpoint(step, metrics={} if score is None else {metric: score})
        for step, score in enumerate(scores, 1)
    ]


def run_of(checkpoints, **fields):
    labels = sorted({each.name.partition("_")[0] for each in checkpoints})
    series = (
        Series(
            key=label,
            label=label,
            checkpoints=tuple(e for e in checkpoints if e.name.startswith(f"{label}_")),
        )
        for label in labels
    )
    return Run(path=Path("/run"), home=Path("/run"), series=tuple(series), **fields)


def planned(checkpoints, *, health=None, now=START + 100, context=None, run=None, **policy):
    """Each checkpoint is verified and healthy, but for the steps in `health`. None there is unverified."""
    known = {each.stamp: (health or {}).get(each.step, HEALTHY) for each in checkpoints}
    context = context or Context(facts=Facts())
    facts = replace(
        context.facts,
        health={stamp: replace(found, checked_at=now) for stamp, found in known.items() if found},
    )
    policy = Policy.model_validate(policy).completed()
    return plan(run_of(checkpoints, **(run or {})), replace(context, facts=facts), policy, now)


def kept(result):
    return [each.checkpoint.step for each in result.decisions if not each.remove]


def going_now(result):
    return {each.checkpoint.name for each in result.removals if not each.waits_for}
