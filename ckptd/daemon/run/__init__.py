"""One run under a daemon: its lease, its survey and the actions that its plan calls for."""
