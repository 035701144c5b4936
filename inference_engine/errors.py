"""Every error that the library raises. A message names the place, the cause and the way out."""

from __future__ import annotations

import errno
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from typing import Self  # A worker may run on Python 3.10, which lacks it.

_SHORTAGES = {
    errno.EAGAIN, errno.EDQUOT, errno.EFBIG, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC,
}  # fmt: skip


class InferenceEngineError(Exception):
    """The base of all our errors. No runtime's own exception reaches an app unwrapped.

    The message is `reason`, `advice` and `printed`, in that order. Code decides by an error's class
    and fields, never by its words. The fields cross from a worker too.
    """

    #: What went wrong.
    reason = ""
    #: The way out.
    advice = ""
    #: The last lines that the runtime printed in its worker.
    printed = ""
    #: A short, stable name for the cause, where a caller tells causes of one class apart.
    code: str | None = None
    #: The number of the signal that ended the worker.
    signal: int | None = None
    #: The INI key whose time ran out: `timeout` or `load timeout`.
    limit: str | None = None
    _transient = False

    def __init__(
        self,
        *args: object,
        advice: str = "",
        printed: str = "",
        code: str | None = None,
        signal: int | None = None,
        limit: str | None = None,
        transient: bool = False,
    ) -> None:
        self.reason = str(args[0]) if args else ""
        self.advice, self.printed, self._transient = advice, printed, transient
        self.code, self.signal, self.limit = code, signal, limit
        if advice or printed:
            args = (f"{self.reason} {advice}".rstrip() + printed, *args[1:])
        super().__init__(*args)

    @property
    def transient(self) -> bool:
        """Whether the machine was short of something, so that the same call may work later."""
        return is_shortage(self)

    def fields(self) -> dict[str, Any]:
        """The constructor's keywords, as plain data."""
        names = ("advice", "printed", "code", "signal", "limit", "transient")
        return {name: getattr(self, name) for name in names}

    def reworded(self, reason: str, **changes: Any) -> Self:
        """An error of the same class and with the same fields, but for these."""
        return type(self)(reason, **self.fields() | changes)


def causes(error: BaseException | None) -> list[BaseException]:
    """An exception and those that led to it."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain


def is_shortage(error: BaseException | None) -> bool:
    """Whether memory, disk space, threads or descriptors ran out, here or among its causes."""
    return any(
        isinstance(cause, MemoryError)
        or (isinstance(cause, InferenceEngineError) and cause._transient)
        or (isinstance(cause, OSError) and cause.errno in _SHORTAGES)
        # Python gives this one no class or number of its own.
        or (isinstance(cause, RuntimeError) and str(cause) == "can't start new thread")
        for cause in causes(error)
    )


class ConfigError(InferenceEngineError):
    """The INI file, or an argument that stands for one of its settings, is wrong."""


class BackendUnavailableError(InferenceEngineError):
    """The plugin, runtime, driver or device that a route needs is not on this machine."""


class ModelError(InferenceEngineError):
    """The model cannot be read, or the chosen backend cannot run it correctly."""


class InputError(InferenceEngineError):
    """The tensors of one call do not fit the model. The session stays usable."""


class InferenceError(InferenceEngineError):
    """A run failed."""


class InferenceTimeoutError(InferenceError):
    """A run or a load went past its deadline, and was ended."""


class BackendCrashError(InferenceError):
    """The worker process that held the runtime died."""


class RouteGivenUpError(BackendCrashError):
    """A worker failed too often in a row, and waits for `retry after`. It lists the failures."""
