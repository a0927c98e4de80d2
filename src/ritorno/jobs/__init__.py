"""The tasks of a config, as the command line and `ritorno.Job` run them."""
