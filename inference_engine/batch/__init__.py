"""Runs a model on every sample under a folder, on this machine or on a cluster."""
