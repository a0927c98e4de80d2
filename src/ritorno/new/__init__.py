"""`ritorno new`: a config and a vocabulary for the user's own files. The templates are the `.config` files here."""
