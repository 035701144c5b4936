"""Warnings from the modules that every load imports."""

from inference_engine._util.text import printable


def warn(message: str) -> None:
    # Most loads warn of nothing, and importing logging is a sixth of what we add to start-up.
    import logging

    logging.getLogger("inference_engine").warning("%s", printable(message, keep="\n"), stacklevel=2)
