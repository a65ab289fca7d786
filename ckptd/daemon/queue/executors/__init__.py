"""Where jobs run: in processes on this host, or on a Slurm cluster."""
