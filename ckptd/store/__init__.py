"""The only code that changes a run: lock, journal, trash, pins, facts and publishing."""
