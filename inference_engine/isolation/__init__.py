"""Runners in other processes, a supervised worker or the service, apart from the app."""
