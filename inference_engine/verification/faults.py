"""The one rule for which failures say something of a model, and which only of the machine."""

from __future__ import annotations

import math
import signal
import time
from collections.abc import Callable
from typing import TypeVar

from inference_engine.errors import (
    BackendCrashError,
    BackendUnavailableError,
    InferenceEngineError,
    InferenceError,
    InferenceTimeoutError,
    InputError,
)

#: For how many seconds a finding is reused where a failed run may have been the machine's doing.
A_WHILE = 600.0
#: The `code` with which a reference says that the file itself is broken.
DAMAGED = "damaged"

_PAUSES = (0.1, 0.4)
#: A program brings these on itself. Any other signal comes from outside.
_OWN_SIGNALS = {
    signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV, signal.SIGSYS,
    signal.SIGTRAP,
}  # fmt: skip

_Result = TypeVar("_Result")


def is_passing(error: InferenceEngineError) -> bool:
    """Whether the machine was short of something, of time, or killed a worker."""
    killed = error.signal is not None and error.signal not in _OWN_SIGNALS
    return error.transient or killed or error.limit == "load timeout"


def is_refusal(error: InferenceEngineError) -> bool:
    """Whether a runtime declined one input, and is ready for the next."""
    if isinstance(error, BackendCrashError | InferenceTimeoutError) or is_passing(error):
        return False
    return isinstance(error, InferenceError | InputError) and error.code != DAMAGED


def lifetime(error: InferenceEngineError) -> float:
    """For how many seconds what was concluded from this error may be reused."""
    if is_passing(error) or isinstance(error, BackendUnavailableError):
        return 0.0
    return A_WHILE if isinstance(error, InferenceError) else math.inf


def retried(attempt: Callable[[], _Result]) -> _Result:
    """Make up to three attempts while a fault is passing, but none once `load timeout` is spent."""
    for pause in _PAUSES:
        try:
            return attempt()
        except InferenceEngineError as error:
            if not is_passing(error) or error.limit == "load timeout":
                raise
        time.sleep(pause)
    return attempt()
