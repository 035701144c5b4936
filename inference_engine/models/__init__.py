"""What a path is: its format, signature, package or descriptor."""
