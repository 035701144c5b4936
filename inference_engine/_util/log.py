"""The log, for the modules that every load imports."""

import contextlib
import os
from collections.abc import Mapping

from inference_engine._util.text import printable

#: The levels of `logging`, which is not imported until something is logged.
INFO, WARNING, ERROR = 20, 30, 40


def warn(message: str) -> None:
    write(WARNING, printable(message, keep="\n"))


def write(level: int, text: str, fields: Mapping[str, object] | None = None) -> None:
    try:
        # Most loads warn of nothing, and importing logging is a sixth of what we add to start-up.
        import logging
    except OSError:  # No descriptor is free. The app has set no handler, so this is the default.
        with contextlib.suppress(OSError):
            if level >= WARNING:
                os.write(2, f"{text}\n".encode())
    else:
        logging.getLogger("inference_engine").log(level, "%s", text, extra=fields, stacklevel=3)
