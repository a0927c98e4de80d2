"""Encoders."""

from ritorno.frontend.encoder import base, conformer, transformer

__all__ = ["base", "conformer", "transformer"]
