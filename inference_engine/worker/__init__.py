"""Runners in supervised processes, so that no crash or hang reaches the app."""
