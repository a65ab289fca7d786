"""Logs of free text."""
