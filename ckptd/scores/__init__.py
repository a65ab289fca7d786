"""Finds a run's logs, and gives each checkpoint the scores that are its own."""
