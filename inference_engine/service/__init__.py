"""The board's service: a daemon that owns the models and devices, and the client that apps use."""
