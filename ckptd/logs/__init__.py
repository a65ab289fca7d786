"""Reads logs, one module a format. It returns raw rows, and knows nothing of checkpoints."""
