"""Finds the runs below a root, and turns each into a `Run`. Nothing here writes."""

from ckptd.discovery.finder import PolicyAt, find_runs, run_of
from ckptd.discovery.references import References
from ckptd.discovery.scanner import Scanner

__all__ = ["PolicyAt", "References", "Scanner", "find_runs", "run_of"]
