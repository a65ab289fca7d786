"""What a worker does for each kind of job, and what the daemon then commits. One module a kind."""
