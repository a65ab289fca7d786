"""Verified copies in a directory or an object store. The mirror and the archive are both made of them."""
