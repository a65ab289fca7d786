"""One watched root: its thread, its events and its passes."""
