"""Vocabularies and text files."""
