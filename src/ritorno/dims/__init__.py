"""Dims and tensors whose axes are chosen by identity. Importing them does not import torch."""
