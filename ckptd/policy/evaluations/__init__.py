"""What the scores of `evaluate` add to a run."""
