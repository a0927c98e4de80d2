"""From files to padded batches, in NumPy."""
