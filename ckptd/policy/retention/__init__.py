"""Which checkpoints stay: the rules, the protections, the holds and the trash."""
