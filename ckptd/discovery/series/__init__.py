"""From a directory's entries to its series of checkpoints."""
