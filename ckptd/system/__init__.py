"""Calls to the operating system that Python's library lacks or spells differently."""
