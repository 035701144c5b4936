"""Gives the vendor's driver a graph cache that can hold nothing stale or half written.

The delegate's own `cache_file_path` is not used: it runs whatever file it finds there.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import threading
from collections.abc import Iterator

from inference_engine.runner import Model, cached_directory, locked_directory

_ENABLE, _DIRECTORY = "VIV_VX_ENABLE_CACHE_GRAPH_BINARY", "VIV_VX_CACHE_BINARY_GRAPH_DIR"
#: Written only after a warm-up has worked: the checksum of each file that the driver left.
_RECORD = "complete.json"

_environment_lock = threading.Lock()


def directory_for(model: Model, library: str, root: str | None) -> str:
    """A directory of its own for each model, delegate and kernel."""
    identity = [os.path.realpath(library) if os.sep in library else library, os.uname().release]
    with contextlib.suppress(OSError):
        status = os.stat(library)
        identity += [str(status.st_size), str(status.st_mtime_ns)]
    digest = hashlib.sha256(json.dumps(identity).encode())
    return cached_directory(model, f"vivante-{digest.hexdigest()[:16]}", root)


@contextlib.contextmanager
def graph_cache(directory: str) -> Iterator[str]:
    """Load and warm up inside this. It yields a sentence that says how the cache is used."""
    with _environment_lock, contextlib.ExitStack() as stack:
        warm = False
        try:
            os.makedirs(directory, exist_ok=True)
            # Another process may be half way through writing this very graph.
            stack.enter_context(locked_directory(directory))
            if not (warm := _is_complete(directory)):
                _empty(directory)
            usable = warm or os.access(directory, os.W_OK, effective_ids=True)
        except OSError:
            usable = False
        stack.enter_context(_environment({_ENABLE: str(int(usable)), _DIRECTORY: directory}))
        if not usable:
            yield f"The graph cache {directory} cannot be written, so each load compiles."
            return
        try:
            yield f"The graph cache {directory} was {'filled' if warm else 'empty'} at load."
        except Exception:
            with contextlib.suppress(OSError):
                _empty(directory)
            raise
        with contextlib.suppress(OSError):
            if (files := _checksums(directory)) and not _is_complete(directory):
                with open(os.path.join(directory, _RECORD), "w") as record:
                    json.dump(files, record)


def _is_complete(directory: str) -> bool:
    try:
        with open(os.path.join(directory, _RECORD), "rb") as record:
            return bool(json.load(record) == _checksums(directory))
    except (OSError, ValueError):
        return False


def _checksums(directory: str) -> dict[str, str]:
    checksums = {}
    for name in _files(directory):
        if name != _RECORD:
            with open(os.path.join(directory, name), "rb") as file:
                checksums[name] = hashlib.sha256(file.read()).hexdigest()
    return checksums


def _empty(directory: str) -> None:
    for name in _files(directory):
        os.remove(os.path.join(directory, name))


def _files(directory: str) -> list[str]:
    return [
        os.path.relpath(os.path.join(folder, name), directory)
        for folder, _, names in os.walk(directory)
        for name in names
    ]


@contextlib.contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    """Only for a while, so that nothing else in the process compiles into this model's cache."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)
