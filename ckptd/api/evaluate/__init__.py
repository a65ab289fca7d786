"""`ckptd eval`."""
