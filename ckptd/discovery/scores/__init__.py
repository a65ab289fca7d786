"""Finds a run's logs, and gives each checkpoint the scores that are its own."""

from ckptd.discovery.scores.own import parse_scores_in_name
from ckptd.discovery.scores.scorer import Scored, Scorer

__all__ = ["Scored", "Scorer", "parse_scores_in_name"]
