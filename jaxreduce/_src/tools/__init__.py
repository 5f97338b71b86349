"""`explain` and the command line."""
