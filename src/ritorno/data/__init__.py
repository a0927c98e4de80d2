"""From files to padded batches, in NumPy: a Source is read in the order of a plan, block by block, and cut."""
