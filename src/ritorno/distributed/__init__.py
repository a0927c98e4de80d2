"""The process group of a job on several ranks, and its collectives."""
