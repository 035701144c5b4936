"""Gives a driver a graph cache that can hold nothing stale or half written.

Left to themselves, drivers run whatever file they find in their cache.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import json
import os
import threading
from collections.abc import Iterator, Mapping

from inference_engine.runner import (
    Model,
    cached_directory,
    find_library,
    locked_directory,
    scratch_directory,
)
from inference_engine_npu.stack import Driver
from inference_engine_npu.table import CACHE

#: Written only after a warm-up has worked: the checksum of each file that the driver left.
_RECORD = "complete.json"

_environment_lock = threading.Lock()


@contextlib.contextmanager
def graph_cache(
    model: Model, driver: Driver, root: str | None
) -> Iterator[tuple[Driver, list[str]]]:
    """Load and warm up inside this. It gives the driver with its cache, and notes for the route."""
    row = driver.row
    options = {**row.cache_options, **driver.options}
    if not row.cache_environment and not any(CACHE in str(value) for value in options.values()):
        yield driver, []
        return
    with (
        _environment_lock,
        _guarded(_directory_for(model, driver, root)) as (directory, note),
        _environment(_filled_in(row.cache_environment, directory)),
    ):
        yield driver._replace(options=_filled_in(options, directory)), [note]


def _filled_in(settings: Mapping[str, str], directory: str) -> dict[str, str]:
    return {key: str(value).replace(CACHE, directory) for key, value in settings.items()}


def _directory_for(model: Model, driver: Driver, root: str | None) -> str:
    """A directory of its own for each model, shape, library, set of options and kernel."""
    inputs = model.signature.inputs if model.signature else ()
    identity = [os.uname().release, *map(str, inputs), *map(str, sorted(driver.options.items()))]
    identity.append(os.path.realpath(driver.name) if os.sep in driver.name else driver.name)
    with contextlib.suppress(OSError):
        status = os.stat(_file_of(driver))
        identity += [str(status.st_size), str(status.st_mtime_ns)]
    digest = hashlib.sha256(json.dumps(identity).encode())
    return cached_directory(model, f"{driver.row.name}-{digest.hexdigest()[:16]}", root)


def _file_of(driver: Driver) -> str:
    """A file that is replaced when the delegate or the provider is."""
    if driver.format == "tflite":
        return find_library(driver.name) or driver.name
    spec = importlib.util.find_spec("onnxruntime")
    return (spec and spec.origin) or ""


@contextlib.contextmanager
def _guarded(directory: str) -> Iterator[tuple[str, str]]:
    """The directory for the driver to use, and a sentence that says how the cache is used."""
    with contextlib.ExitStack() as stack:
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
        if not usable:
            note = f"The graph cache {directory} cannot be written, so each load compiles."
            yield stack.enter_context(scratch_directory()), note
            return
        state = "filled" if warm else "empty"
        try:
            yield directory, f"The graph cache {directory} was {state} at load."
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
