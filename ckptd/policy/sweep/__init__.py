"""Which runs of a sweep give up their models."""
