"""One look at a run: the scan, the stored facts and the plan, for the daemon and every command alike."""
