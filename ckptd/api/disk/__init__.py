"""`ckptd du` and `ckptd prune`."""
