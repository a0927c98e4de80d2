"""Errors, the log and safe files. Nothing here knows of torch."""
