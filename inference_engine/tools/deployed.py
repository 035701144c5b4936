"""Loads each model of a folder as an app would, which also fills the caches."""

from __future__ import annotations

import os
import pickle
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

from inference_engine._util.libraries import needed_for
from inference_engine._util.text import listing
from inference_engine.config.settings import compiled_files
from inference_engine.errors import ConfigError, InferenceEngineError, ModelError
from inference_engine.isolation.supervisor import Worker
from inference_engine.models.formats import KNOWN_FORMATS
from inference_engine.models.scores import class_count
from inference_engine.models.source import MANIFEST, formats_of
from inference_engine.routing.request import Request
from inference_engine.runner import Runner
from inference_engine.session.loader import Loader
from inference_engine.tools.routes import status_of
from inference_engine.tools.survey import NOT_COMPARED
from inference_engine.verification.reference import Reference

FELL_BACK = "fell back"


@dataclass
class ModelCheck:
    """`status` is ok, not compared, fell back (a fallback serves it), or why it does not work."""

    path: str
    status: str = "ok"
    detail: str = ""
    route: str | None = None
    load_ms: float | None = None


def find_models(folder: str, loader: Loader) -> Iterator[str]:
    """The models, descriptors and nnpackages in a folder and below it, in order of name."""

    def refuse(error: OSError) -> None:
        raise ConfigError(f"{error.filename} cannot be listed: {error.strerror}. Check --models.")

    formats = [*KNOWN_FORMATS, *loader.registry.formats]
    extensions = {
        extension for format in formats if format.files == 1 for extension in format.extensions
    }
    seen, builds = set(), compiled_files(loader.config.sections.values())
    for root, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        repeated = (real := os.path.realpath(root)) in seen
        seen.add(real)
        if repeated or os.path.lexists(os.path.join(root, MANIFEST)):
            folders.clear()
            yield from [] if repeated else [root]
            continue
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(name for name in names if not name.startswith(".")):
            path = os.path.join(root, name)
            if os.path.abspath(path) in builds:
                continue
            # A damaged model must fail the check, so its extension is enough.
            if os.path.splitext(name)[1].lower() in extensions or _holds_model(path, loader):
                yield path


def _holds_model(path: str, loader: Loader) -> bool:
    if path.lower().endswith((".yaml", ".yml")) and os.path.isfile(path):
        with needed_for("A descriptor"):
            import yaml

        try:  # A file of labels is YAML too.
            with open(path, "rb") as file:
                pairs = getattr(yaml.compose(file, yaml.SafeLoader), "value", ())
            return any(key.value == "model" for key, _ in pairs)
        except (OSError, RecursionError, yaml.YAMLError):
            return True
        except (TypeError, ValueError):
            return False
    try:
        return bool(loader.read(path, peek=True))
    except ModelError:
        return False


def check_model(loader: Loader, path: str, request: Request, timeout: float) -> ModelCheck:
    """In a worker of the tool's, so that no setting differs from an app's and no crash ends us."""
    factory = f"{__name__}:{_App.__name__}"
    worker = Worker("doctor", load_timeout=timeout)
    try:
        with worker.host(path, factory, pickle.dumps((loader.config, path, request))) as app:
            return ModelCheck(path, **app.info)
    except InferenceEngineError as error:
        late = error.limit and worker.health.failures
        detail = f"It took over {timeout:g} s. Raise --timeout." if late else str(error)
        return ModelCheck(path, status_of(error), detail)


class _App(Runner):
    """Loads a model, runs it once and closes it. `info` tells how that went."""

    def __init__(self, pickled: bytes) -> None:
        config, path, request = pickle.loads(pickled)
        loader, start = Loader(config), time.perf_counter()
        request = replace(request, source=loader.read(path, request=request))
        first = next(loader.candidates(request))
        if getattr(first.outcome, "isolation", None) == "service":
            loader = Loader(config, serving=True)  # No service runs while an image is built.
        with loader.load(request) as session:
            route = session.route
            info = {"route": str(route), "load_ms": 1e3 * (time.perf_counter() - start)}
            if refusal := session.try_out():
                info["detail"] = f"It loads, but took no seeded input: {refusal.reason}"
            if class_count(session.inputs, session.outputs):
                _ = session.labels  # Those in its metadata must fit too.
            reference = Reference(config, loader.registry)
            formats = formats_of(session.source.forms[0])
            is_reference = all(reference.is_route(route, each) for each in formats)
            if not (route.verified or (is_reference and route.options["verify"] == "no")):
                names = listing(f'"{spec.name}"' for spec in session.outputs)
                unasked = (
                    f"It was not compared. To compare {names}, set verify = yes and `samples`."
                )
                found = (reason for reason in route.reasons if "not compared" in reason)
                info |= {"status": NOT_COMPARED, "detail": next(found, unasked)}
        if getattr(first.outcome, "label", None) != route.label:
            info |= {"status": FELL_BACK, "detail": route.reasons[0]}
        self.info = info
