"""The job around a search: its checkpoint, its pass over a dataset, and its text, files and score."""
