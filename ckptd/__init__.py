"""ckptd keeps the checkpoints that matter and keeps averaged models up to date."""
