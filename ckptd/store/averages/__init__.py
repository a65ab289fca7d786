"""Published averages, their accumulators, and the files of scores beside them."""
