"""RETURNN's names for datasets and batching."""

MODULES: dict[str, dict[str, str]] = {}
