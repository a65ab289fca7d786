"""What the mirror is to hold, and which copy a fetch brings."""
