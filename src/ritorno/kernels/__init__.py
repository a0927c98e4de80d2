"""Computations on raw torch tensors."""
