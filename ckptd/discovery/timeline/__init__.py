"""Which save is which over time, and whether the files' times can be believed."""
