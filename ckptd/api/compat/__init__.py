"""`ckptd compat`."""
