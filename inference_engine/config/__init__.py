"""The INI file: its syntax, its options, and the frozen Config that holds it."""
