"""Ritorno trains and runs sequence models on PyTorch."""

__version__ = "0.1.0"
