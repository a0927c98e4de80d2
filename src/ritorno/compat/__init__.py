"""Runs code that was written for RETURNN: after `activate()`, `import returnn...` gives Ritorno's objects."""

from ritorno.compat.finder import activate

__all__ = ["activate"]
