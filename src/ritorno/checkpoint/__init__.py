"""A training's files: their formats, saving, recovery and retention."""
