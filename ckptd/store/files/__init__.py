"""Safe writes, locks and permissions, which all else in the store builds on."""
