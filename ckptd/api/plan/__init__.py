"""`ckptd plan`."""
