"""`ckptd fetch`."""
