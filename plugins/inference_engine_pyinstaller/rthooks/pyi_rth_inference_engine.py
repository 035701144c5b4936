"""Runs before a frozen app's script, and in its namespace, so it binds no name."""

__import__("importlib").import_module("inference_engine.isolation.boot").divert()
