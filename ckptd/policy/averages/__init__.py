"""Which averages are due, and of which checkpoints."""
