"""The models in `[service] models`, each under its file's stem, kept up to date."""

from __future__ import annotations

import logging
import math
import os
import time
from collections import defaultdict

from inference_engine.errors import (
    BackendUnavailableError,
    InferenceEngineError,
    ModelError,
    printable,
)
from inference_engine.models.formats import KNOWN_FORMATS
from inference_engine.models.metadata import read_metadata
from inference_engine.models.source import MANIFEST, Source, models_of
from inference_engine.routing.request import Request
from inference_engine.runner import Model
from inference_engine.service.leases import Client, Lease
from inference_engine.service.store import Store
from inference_engine.service.watch import Watch

FOLDER = Client("the models folder")
_DESCRIPTORS = (".yaml", ".yml")
_ARCHIVES = (".zip", ".nnpkg", ".nnpackage")
#: How long a model is served after its file has gone, since `rm` and then `cp` is an update too.
_LINGERING = 2.0
#: The pause before a load that failed for a passing cause is tried again.
_RETRY = 30.0

_log = logging.getLogger("inference_engine.service")


class Entry:
    """It has a `lease` once a version has loaded, and a `problem` if the newest has not."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.lease: Lease | None = None
        self.problem = ""
        #: Whether its newest file could be read as a model at all.
        self.is_model = False
        #: The other files that it was made from: a descriptor's, and external weights.
        self.needs: list[str] = []
        #: Those of them that are no model alone: labels, and the files of a model that has several.
        self.parts: list[str] = []
        self.watch = Watch()
        self.seen_at, self.retry_at = time.monotonic(), math.inf


class Repository:
    """One thread updates it. Any may read `entries`, which is replaced and never changed."""

    def __init__(self, store: Store) -> None:
        self.entries: dict[str, Entry] = {}
        self._store = store
        self._problem = ""

    @property
    def ready(self) -> bool:
        return all(entry.lease for entry in self.entries.values() if entry.is_model)

    def update(self, *, everything: bool = False) -> None:
        """Load what has changed and settled, or `everything` at once, and drop what has gone."""
        try:
            found = self._listing()
        except OSError as error:
            if self._problem != (
                problem := f"{error.filename} cannot be listed: {error.strerror}."
            ):
                _log.warning("%s The models that are loaded go on serving.", problem)
            self._problem = problem
            return
        self._problem = ""
        for name, paths in found.items():
            entry = self.entries.get(name) or Entry(name)
            entry.seen_at = time.monotonic()
            if name not in self.entries:
                self.entries = {**self.entries, name: entry}
            if everything:
                entry.watch = Watch(self._watched(entry, paths))
            elif (
                not entry.watch.changed(self._watched(entry, paths))
                and entry.seen_at < entry.retry_at
            ):
                continue
            self._load(entry, paths)
        for name, entry in self.entries.items():
            if name not in found and (
                not entry.lease or time.monotonic() - entry.seen_at > _LINGERING
            ):
                self.entries = {key: each for key, each in self.entries.items() if key != name}
                if entry.lease:
                    _log.info("%s is no longer served, since its file has gone.", name)
                    entry.lease.close()

    def _load(self, entry: Entry, paths: list[str]) -> None:
        store, watched = self._store, self._watched(entry, paths)
        entry.retry_at, was_model = math.inf, entry.is_model
        entry.is_model = False
        try:
            if len(paths) > 1:
                raise ModelError(
                    f"{' and '.join(map(os.path.basename, paths))} have the same stem.",
                    advice="Rename one, or name both in a descriptor.",
                )
            source = store.loader.read(paths[0])
            if not entry.watch.unchanged(watched):
                entry.is_model = was_model
                return  # It is still being written, and will be read again.
            if entry.lease is not None:
                _check_whole(source)
            entry.is_model, (entry.needs, entry.parts) = True, _files_of(source)
            if entry.lease is None:
                entry.lease = store.open(Request(source=source), FOLDER)
            elif store.renew(entry.lease, Request(source=source)):
                _log.info("%s is now served by %s.", entry.name, entry.lease.model.digest)
            entry.problem = ""
        except Exception as error:
            problem = str(error) if isinstance(error, InferenceEngineError) else repr(error)
            if isinstance(error, BackendUnavailableError) or getattr(error, "transient", False):
                entry.retry_at = time.monotonic() + _RETRY
            if problem != entry.problem:
                outcome = (
                    "its last good version goes on serving" if entry.lease else "it is not served"
                )
                _log.warning("%s did not load, so %s: %s", entry.name, outcome, problem)
            entry.problem = problem

    def _watched(self, entry: Entry, paths: list[str]) -> list[str]:
        """What a file that could not be read still lacks is unknown, so it may be any neighbour."""
        unread = entry.problem and not entry.is_model
        return [os.path.dirname(paths[0])] if unread else [*paths, *entry.needs]

    def _listing(self) -> dict[str, list[str]]:
        """The files for each name. A descriptor wins over a model of the same stem."""
        folder, found = self._store.settings.models, defaultdict(list)
        formats = (*KNOWN_FORMATS, *self._store.loader.registry.formats)
        extensions = {*_DESCRIPTORS, *_ARCHIVES, *(e for each in formats for e in each.extensions)}
        parts = {path for entry in self.entries.values() for path in entry.parts}
        for name in sorted(os.listdir(folder)) if folder else ():
            path = os.path.normpath(os.path.join(folder or "", name))
            stem, extension = os.path.splitext(name)
            if name.startswith("."):
                continue
            if os.path.exists(os.path.join(path, MANIFEST)):
                found[printable(name)].append(path)
            elif extension.lower() in extensions and os.path.isfile(path) and path not in parts:
                found[printable(stem)].append(path)
        return {
            name: [path for path in paths if path.lower().endswith(_DESCRIPTORS)] or paths
            for name, paths in found.items()
        }


def _check_whole(source: Source) -> None:
    """A .tflite's labels are in a zip after its weights, so it runs though its copy fell short."""
    for form in source.forms:
        if isinstance(form, Model) and form.format == "tflite":
            tail = bytes(form.buffer[-1 << 20 :])
            begun = b"PK\x03\x04" in tail and b"PK\x05\x06" not in tail[:-18]
            if begun and read_metadata(form).outputs:
                raise ModelError(f"{form.name} ends within its labels.", advice="Copy it again.")


def _files_of(source: Source) -> tuple[list[str], list[str]]:
    """An entry's `needs` and `parts`."""
    needs, parts = list[str](), list(source.descriptor.files[1:]) if source.descriptor else []
    for model in (model for form in source.forms for model in models_of(form)):
        needs += model.paths
        parts += model.paths if model.paths[1:] else ()
        parts += [os.path.join(os.path.dirname(model.paths[0]), name) for name in model.external]
    parts = list(map(os.path.normpath, parts))
    return [*map(os.path.normpath, needs), *parts], parts
