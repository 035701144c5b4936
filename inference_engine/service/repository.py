"""The models in `[service] models`, each under its file's stem, kept up to date."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import math
import os
import threading
import time
from collections import defaultdict

from inference_engine._util.contents import hash_file
from inference_engine.config.settings import compiled_files
from inference_engine.errors import (
    BackendUnavailableError,
    InferenceEngineError,
    InferenceError,
    ModelError,
    printable,
)
from inference_engine.models.files import read_file
from inference_engine.models.formats import KNOWN_FORMATS
from inference_engine.models.source import MANIFEST, Source, digest_of, models_of
from inference_engine.routing.request import Request
from inference_engine.routing.route import Route
from inference_engine.service.leases import FOLDER, Client, Lease
from inference_engine.service.pictures import make_predictor
from inference_engine.service.store import Store, in_background
from inference_engine.service.watch import Watch, files_of_build, has_writer, stamp
from inference_engine.verification.samples import Samples

_DESCRIPTORS = (".yaml", ".yml")
_ARCHIVES = (".zip", ".nnpkg", ".nnpackage")
#: How long a model is served after its file has gone, since `rm` and then `cp` is an update too.
_LINGERING = 2.0
#: The pause before a load that failed for a passing cause is tried again.
_RETRY = 30.0
#: Loads begin one after another, to spare the memory, but none waits longer than this for one.
_HEAD_START = 0.5

_log = logging.getLogger("inference_engine.service")


class ServedModel:
    """It has a `lease` once a revision has loaded, and a `problem` if the newest has not."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.lease: Lease | None = None
        self.problem = ""
        #: Whether its files could not be read. What they lack may then be any file that comes.
        self.is_unreadable = False
        #: Every file that it was last read from.
        self.files: set[str] = set()
        #: Those that are no model alone: labels, and the files of a model that has several.
        self.parts: set[str] = set()
        #: Each load makes a new one, by which it can tell whether it is still the latest.
        self.watch = Watch()
        self.seen_at, self.retry_at = time.monotonic(), math.inf


class Repository:
    """One thread calls `update`. Any may read `models`, which is replaced and never changed."""

    def __init__(self, store: Store) -> None:
        self.models: dict[str, ServedModel] = {}
        self._store, self._lock = store, threading.Lock()
        self._folder_stamp: object = None

    def obstacle(self, model: ServedModel, client: Client = FOLDER) -> str:
        """Why this client's call would not be served now. It is empty for a model that is ready."""
        if lease := model.lease:
            return self._store.problem_of(lease, client)
        return model.problem or "It is being written or loaded."

    def is_ready(self, client: Client = FOLDER) -> bool:
        return not any(self.obstacle(model, client) for model in self.models.values())

    def update(self, *, everything: bool = False, forced: bool = False) -> list[threading.Thread]:
        """Start to load what has changed and settled, or `everything`, and drop what has gone.

        With `forced`, a revision takes over even if its labels or descriptor look cut short.
        """
        problems, folder = self._store.problems, self._store.settings.models
        try:
            found = self._listing(folder) if folder else {}
        except OSError as error:
            if FOLDER.name not in problems:
                _log.warning("%s cannot be listed. What is loaded goes on serving.", folder)
            problems[FOLDER.name] = f"{folder} cannot be listed: {error.strerror}."
            return []
        problems.pop(FOLDER.name, None)
        if new := found.keys() - self.models.keys():
            self.models = self.models | {name: ServedModel(name) for name in new}
        before = self._folder_stamp
        if folder and any(model.is_unreadable for model in self.models.values()):
            self._folder_stamp = stamp([folder])
        loads, now = [], time.monotonic()
        for name, paths in found.items():
            model = self.models[name]
            model.seen_at = now
            if model.is_unreadable and self._folder_stamp != before:
                model.retry_at = min(model.retry_at, now + 1)
            if everything or model.watch.changed({*paths, *model.files}) or now >= model.retry_at:
                model.retry_at, model.is_unreadable = math.inf, False
                model.watch = Watch({*paths, *model.files})
                loads.append(in_background(self._load, model, paths, forced))
                loads[-1].join(_HEAD_START)
        for name in self.models.keys() - found.keys():
            model = self.models[name]
            if model.lease is None or now - model.seen_at > _LINGERING:
                self._drop(model)
        return loads

    def _drop(self, model: ServedModel) -> None:
        with self._lock:
            model.watch = Watch()
            self.models = {name: each for name, each in self.models.items() if each is not model}
        if model.lease:
            _log.info("%s is no longer served, since its file has gone.", model.name)
            self._store.release(model.lease)

    def _load(self, model: ServedModel, paths: list[str], forced: bool) -> None:
        """Its model, descriptor and labels take over together, in one lease, or not at all."""
        store, watch, source, spare = self._store, model.watch, None, None
        try:
            source = self._read(paths)
            gone = {path for path in model.files if not os.path.exists(path)}  # They may come back.
            if (files := self._files_of(source) | gone) | set(paths) != model.files | set(paths):
                # Files that were not watched may have changed while they were read.
                model.files, model.parts = files, _parts_of(source)
                watch = model.watch = Watch({*paths, *files})
                source = self._read(paths)
            if any(map(has_writer, stamp({*paths, *files}))):
                model.watch = Watch()
                return
            revision = _revision(source, self._compiled_for(source))
            lease = Lease(Request(source=source), FOLDER, name=model.name, revision=revision)
            spare, old = store.open(lease), model.lease
            store.try_out(lease.copy.session, old.copy if old else None)
            if old and old.revision != revision and not forced:
                _check_whole(lease, old)
            with self._lock:
                if model.watch is not watch or not watch.unchanged({*paths, *files}):
                    return
                spare, model.lease, model.problem = model.lease, lease, ""
            if old and old.revision != revision:
                _log.info("%s is now served by revision %s.", model.name, revision)
        except Exception as error:
            if model.watch is watch:
                model.is_unreadable = source is None
                self._refuse(model, error)
        finally:
            if spare is not None:
                store.release(spare)

    def _files_of(self, source: Source) -> set[str]:
        loader = self._store.loader
        outcomes = (candidate.outcome for candidate in loader.candidates(Request(source=source)))
        options = [{}, *(each.options for each in outcomes if isinstance(each, Route))]
        samples = (Samples.of(source, loader.config, each).path for each in options)
        files = {os.path.normpath(path) for path in (*source.paths, *samples) if path}
        return files | self._compiled_for(source)

    def _compiled_for(self, source: Source) -> set[str]:
        loader = self._store.loader
        setting = loader.config.model_section(source.name).get("compiled")
        return files_of_build(setting.value if setting else (), loader.registry.formats)

    def _read(self, paths: list[str]) -> Source:
        if len(paths) > 1:
            raise ModelError(
                f"{' and '.join(map(os.path.basename, paths))} have the same stem.",
                advice="Rename one, or name both in a descriptor.",
            )
        return self._store.loader.read(paths[0])

    def _refuse(self, model: ServedModel, error: Exception) -> None:
        problem = str(error) if isinstance(error, InferenceEngineError) else repr(error)
        passing = isinstance(error, BackendUnavailableError) or getattr(error, "transient", False)
        # A first run can be late, or fail, only because the board is still starting.
        if passing or (isinstance(error, InferenceError) and model.lease is None):
            model.retry_at = time.monotonic() + _RETRY
        if problem != model.problem:
            outcome = "its last good version goes on serving" if model.lease else "it is not served"
            _log.warning("%s did not load, so %s: %s", model.name, outcome, problem)
        model.problem = problem

    def _listing(self, folder: str) -> dict[str, list[str]]:
        """The files for each name. A descriptor wins over a model of the same stem."""
        formats = (*KNOWN_FORMATS, *self._store.loader.registry.formats)
        extensions = {*_DESCRIPTORS, *_ARCHIVES, *(e for each in formats for e in each.extensions)}
        parts = {path for model in self.models.values() for path in model.parts}
        parts |= compiled_files(self._store.loader.config.sections.values())
        found = defaultdict(list)
        for file in sorted(os.scandir(os.path.abspath(folder)), key=lambda file: file.name):
            stem, extension = os.path.splitext(file.name)
            if stem.startswith("."):
                continue
            if file.is_dir() and os.path.exists(os.path.join(file.path, MANIFEST)):
                found[printable(file.name)].append(file.path)
            elif extension.lower() in extensions and file.is_file() and file.path not in parts:
                found[printable(stem)].append(file.path)
        return {
            name: [path for path in paths if path.lower().endswith(_DESCRIPTORS)] or paths
            for name, paths in found.items()
        }


def _revision(source: Source, compiled: set[str]) -> str:
    """A SHA-256 of the digests of the models, the descriptor, its labels and compiled files."""
    digests = [digest_of(form) for form in source.files or source.forms]
    for path in source.descriptor.files if source.descriptor else ():
        digests.append(hashlib.sha256(read_file(path)).hexdigest())
    for path in filter(os.path.isfile, sorted(compiled)):
        # A fallback may serve without it.
        with contextlib.suppress(OSError), open(path, "rb") as file:
            digests.append(hash_file(file.fileno()))
    return hashlib.sha256(" ".join(digests).encode()).hexdigest()


def _check_whole(new: Lease, old: Lease) -> None:
    """A model runs though its labels were cut short, be they in a file or after its weights."""
    metadata, old_metadata = new.copy.session.metadata, old.copy.session.metadata
    advice = "Copy it again. If that is meant, reload the service."
    if old_metadata.labels and not metadata.labels and (metadata.outputs or metadata.damage):
        raise ModelError(f"{new.copy.source.name} ends within its labels.", advice=advice)
    labels, before = (each.descriptor.labels if each.descriptor else () for each in (new, old))
    cut = 0 < len(labels) < len(before) and labels[:-1] == before[: len(labels) - 1]
    if cut and new.copy.session.outputs == old.copy.session.outputs:
        reason = f"Its label file stops after {len(labels)} of the {len(before)} that it had."
        raise ModelError(reason, advice=advice)
    if new.descriptor and (error := _predictor_error(new)) and not _predictor_error(old):
        raise error


def _predictor_error(lease: Lease) -> InferenceEngineError | None:
    try:
        make_predictor(lease.copy.session, lease.descriptor)
    except InferenceEngineError as error:
        return error
    return None


def _parts_of(source: Source) -> set[str]:
    parts = list(source.descriptor.files[1:]) if source.descriptor else []
    for model in (model for form in source.forms for model in models_of(form)):
        parts += model.paths if source.descriptor and model.paths[1:] else model.paths[1:]
        parts += [os.path.join(os.path.dirname(model.paths[0]), name) for name in model.external]
    return set(map(os.path.normpath, parts))
