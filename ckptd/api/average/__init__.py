"""`ckptd average`."""
