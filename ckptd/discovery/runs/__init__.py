"""Which directories are runs, and what holds of a run as a whole."""
