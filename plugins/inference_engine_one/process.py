"""What onert shares with the whole process: its environment, its stderr and its thread pool."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping

from inference_engine.errors import BackendUnavailableError
from inference_engine.runner import captured_stderr

#: The variables that onert reads, beside those that start with OP_BACKEND_.
_SETTINGS = (
    "BACKENDS", "CPU_MEMORY_PLANNER", "ENABLE_LOG", "EXECUTOR", "FP16_ENABLE", "GRAPH_DOT_DUMP",
    "INTERNAL_OUTPUT_ALLOC", "MINMAX_DUMP", "NUM_THREADS", "ONERT_LOG_ENABLE", "PROFILING_MODE",
    "TRACING_MODE", "USE_MMAPED_DATA", "USE_SCHEDULER", "WORKSPACE_DIR",
)  # fmt: skip

_lock = threading.RLock()
_user: dict[str, int] = {}


def claim() -> None:
    """Refuse to go on in a fork of a process that used onert."""
    if _user.setdefault("pid", os.getpid()) != os.getpid():
        raise BackendUnavailableError(
            "onert was used before this process was forked, and would wait for ever on threads "
            "that the fork left behind. Set isolation = process, or fork before the first load."
        )


@contextlib.contextmanager
def settings(values: Mapping[str, str]) -> Iterator[None]:
    """Let onert see these settings and no others.

    Only the C library's environment changes, so Python code never sees them in `os.environ`.
    """
    with _lock, contextlib.ExitStack() as restore:
        stray = [n for n in os.environ if n in _SETTINGS or n.startswith("OP_BACKEND_")]
        for name in {*stray, *values}:
            restore.callback(_put, name, os.environ.get(name))
            _put(name, values.get(name))
        yield


def _put(name: str, value: str | None) -> None:
    if value is None:
        os.unsetenv(name)
    else:
        os.putenv(name, value)


def complaint(repeat: Callable[[], object]) -> str:
    """What onert prints when a failed step is tried again, for no call returns its reason.

    Only a step that has failed is overheard, so that the app's stderr is otherwise left alone.
    """
    with _lock, contextlib.suppress(OSError):
        with captured_stderr() as printed:
            repeat()
        if lines := printed.text.strip().splitlines():
            return "; ".join(" ".join(line.split()).rstrip(".") for line in lines[-3:])
    return "it gave no reason"
