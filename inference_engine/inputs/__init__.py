"""A model's inputs, read from files and folders or generated from a seed."""
