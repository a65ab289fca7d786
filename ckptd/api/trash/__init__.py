"""`ckptd trash`."""
