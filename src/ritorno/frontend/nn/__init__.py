"""Modules and their parameters."""
