"""Frozen records that every other package speaks in."""
