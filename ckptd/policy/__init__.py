"""Decides what stays, what goes and what to average. Pure: no I/O and no clock."""

from ckptd.policy.planner import plan

__all__ = ["plan"]
