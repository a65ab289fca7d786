"""`ckptd verify`."""
