"""RETURNN's protocol for datasets and batching, for users' scripts and subclasses."""
