"""Every error that the library raises. A message names the place, the cause and the way out."""

from __future__ import annotations

import errno
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from typing import Self  # A worker may run on Python 3.10, which lacks it.

_SHORTAGES = {
    errno.EAGAIN, errno.EDQUOT, errno.EFBIG, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC,
}  # fmt: skip


class InferenceEngineError(Exception):
    """The base of all our errors. No runtime's own exception reaches an app unwrapped.

    The message is `reason` and `advice` on one line, then `details` and `printed` on indented ones.
    Control characters in them become escapes, so a file's or a tensor's name cannot forge a line.
    Code decides by an error's class and fields, never by its words. The fields cross from a worker.
    """

    #: What went wrong.
    reason = ""
    #: The way out.
    advice = ""
    #: Lines that go below, such as the cause of each of several failures.
    details: tuple[str, ...] = ()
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
        details: Iterable[str] = (),
        printed: str = "",
        code: str | None = None,
        signal: int | None = None,
        limit: str | None = None,
        transient: bool = False,
    ) -> None:
        self.reason, self.advice = one_line(args[0] if args else ""), one_line(advice)
        self.details = tuple(map(one_line, details))
        self.printed, self._transient = printable(printed, keep="\n"), transient
        self.code, self.signal, self.limit = code, signal, limit
        lines = [f"{self.reason} {self.advice}".strip(), *self.details]
        super().__init__("\n  ".join(lines) + self.printed, *args[1:])

    @property
    def transient(self) -> bool:
        """Whether the machine was short of something, so that the same call may work later."""
        return is_shortage(self)

    def fields(self) -> dict[str, Any]:
        """The constructor's keywords, as plain data."""
        names = ("advice", "details", "printed", "code", "signal", "limit", "transient")
        return {name: getattr(self, name) for name in names}

    def reworded(self, reason: str, **changes: Any) -> Self:
        """An error of the same class and with the same fields, but for these."""
        return type(self)(reason, **self.fields() | changes)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.reason,), {**vars(self), "args": self.args}


def printable(text: object, keep: str = "") -> str:
    """Text for a terminal, Markdown or a log, with control characters as escapes such as \\x1b.

    `keep` holds those that may stay, such as a message's line breaks.
    """
    if (text := str(text)).isprintable():
        return text
    # Line separators and direction overrides can disguise a line too. Joiners belong to scripts.
    controls = r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(controls, lambda c: c[0] if c[0] in keep else ascii(c[0])[1:-1], text)


def one_line(text: object) -> str:
    """The indented lines of a quoted error joined to its first, and other breaks as escapes."""
    return printable(re.sub(r"\n {2,}", " ", str(text)))


def causes(error: BaseException | None) -> list[BaseException]:
    """An exception and those that led to it, but not one that the app was handling meanwhile."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        context = error.__context__
        error = error.__cause__ or (context if context and _caught_within(context) else None)
    return chain


def _caught_within(error: BaseException) -> bool:
    """Whether our code, or code that ours had called, caught this exception."""
    frame = error.__traceback__.tb_frame if error.__traceback__ else None
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith("inference_engine"):
            return True
        frame = frame.f_back
    return False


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
