"""Finds the runs below a root, and turns each into a `Run`. Nothing here writes."""

from ckptd.discovery.needs.references import References
from ckptd.discovery.runs.finder import PolicyAt, find_runs, run_of
from ckptd.discovery.scanner import Scanner

__all__ = ["PolicyAt", "References", "Scanner", "find_runs", "run_of"]
