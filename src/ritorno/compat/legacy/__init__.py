"""RETURNN's small helpers, which users' configs and scripts import. Ritorno itself has no use for them."""
