"""The watching process: observers, reconcile loops, the job queue, and the workers that it starts."""
