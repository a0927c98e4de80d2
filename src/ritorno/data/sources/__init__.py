"""One Source for each kind of file, and those that combine others."""
