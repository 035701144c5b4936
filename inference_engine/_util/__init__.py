"""Plumbing that the rest shares. It needs only the standard library."""
