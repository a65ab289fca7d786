"""What `ckptd run` does before its command."""
