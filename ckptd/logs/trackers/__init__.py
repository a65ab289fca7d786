"""The binary logs and the stores of experiment trackers."""
