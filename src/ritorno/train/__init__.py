"""The trainer, its step, and what the step uses."""
