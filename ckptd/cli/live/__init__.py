"""The live view of `ckptd watch` on a terminal."""
