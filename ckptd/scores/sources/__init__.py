"""Finds and follows the logs and small files that a run's scores may come from."""
