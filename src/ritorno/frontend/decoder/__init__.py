"""Decoders."""

from ritorno.frontend.decoder import transformer

__all__ = ["transformer"]
