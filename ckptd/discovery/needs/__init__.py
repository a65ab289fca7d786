"""What else refers to a checkpoint, and so needs it to stay."""
