"""Runs a model on a batch, for training and inference alike."""
