"""Optimizers, learning rates, and the update of the weights."""
