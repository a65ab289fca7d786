"""Decides what stays, what goes and what to average. Pure: no I/O and no clock."""
