"""The library's log. A record is one line, so that a name in it cannot pass for another record."""

import logging

from inference_engine.errors import one_line

logger = logging.getLogger("inference_engine")


def warn(message: str) -> None:
    logger.warning("%s", one_line(message), stacklevel=2)
