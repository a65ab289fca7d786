"""What all formats share: files, tensors, zip archives, inert pickles, and limits."""
