"""Forwarding and searching with a trained model."""
