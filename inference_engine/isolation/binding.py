"""A route made ready to open models: its runtime found, its worker and MLAPI wrapping known."""

from __future__ import annotations

import copy
import functools
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from inference_engine._util.frozen import FrozenDict
from inference_engine.cache import Cache
from inference_engine.config import table
from inference_engine.config.options import CORE
from inference_engine.config.registry import Registry
from inference_engine.errors import BackendUnavailableError, InferenceEngineError, ModelError
from inference_engine.plugin import HALVES, Probe
from inference_engine.routing.route import Route
from inference_engine.runner import Model, Runner, RunnerSpec, open_runner

if TYPE_CHECKING:
    from importlib.metadata import Distribution

    from inference_engine.isolation.sharing import SharedProcess
    from inference_engine.isolation.supervisor import Worker

#: How long a driver that has a deadline of its own gets to report it, before its worker is killed.
GRACE = 0.05
#: The `code` of an error that already says how to install what is missing.
NOT_INSTALLED = "not-installed"
_LINKER_SETTINGS = ("LIBRARY_PATH", "PRELOAD")


class Binding:
    """Raises BackendUnavailableError, with what to install, where the route's runtime is absent."""

    #: Where this is set, all its workers live in that one process.
    shared: SharedProcess | None = None

    def __init__(self, route: Route, registry: Registry) -> None:
        self.route, self.label = route, route.label
        self.backend = registry.get(route.runtime)
        self._plugin = registry.get(route.plugin)
        self._registry = registry
        self.cache = Cache.at(route.options["cache"])
        #: The options that its plugins declare.
        self.options = [*self._plugin.options, *self.backend.options]
        # A plugin is told of fast math only once the loader is about to verify it.
        self._options = {**route.options, "fast_math": False}
        relayed = route.framework == table.MLAPI
        # Where only the platform's filter may serve, our own plugin for the runtime has no say.
        self._builtin = not relayed or self._options.get("provider") != "platform"
        self.probe = registry.probe(route.runtime, route.options) if self._builtin else Probe()
        self._missing = self.probe.unavailable and self._unavailable(self.probe.unavailable)
        if relayed:
            # The platform's ML API may have a filter for a runtime that we lack.
            self._options |= {
                "isolation": route.isolation,
                "filter": route.runtime,
                "builtin": self.backend.runner,
                "builtin_unavailable": self._missing,
            }
            if reason := registry.probe(route.plugin, self._options).unavailable:
                raise BackendUnavailableError(reason, code=NOT_INSTALLED)
        elif self._missing:
            raise BackendUnavailableError(self._missing, code=NOT_INSTALLED)
        self.python: str | None = route.options["python"] or self.probe.python
        if self.python and route.isolation == "none":
            raise BackendUnavailableError(
                f"Only {self.python} has {route.runtime}, so it must run in a worker. "
                "Set isolation = process."
            )

    def with_fast_math(self) -> Binding:
        """The same with the backend's fast math. A ModelError says why it has none."""
        route, changes = self.route, {"fast_math": True}
        if route.device not in self.backend.fast_math:
            raise ModelError(f"{self.label} has none.")
        if halves := self.backend.fast_math[route.device] == HALVES:
            if route.half_precision:
                raise ModelError("`allow fp16` already permits all that it would.")
            changes["allow_fp16"] = True
        twin, options = copy.copy(self), FrozenDict(route.options, **changes)
        twin.route = replace(route, options=options, fast_math=True, half_precision=halves)
        twin._options = self._options | changes
        return twin

    def fingerprint(self) -> list[Any]:
        """The part of a cache key that says which route ran, apart from its files."""
        from inference_engine.isolation.software import drivers

        route, declared = self.route, CORE | {option.name: option for option in self.options}
        options = {
            key: self._options[key] for key, each in declared.items() if each.affects_results
        }
        del options["fallback"], options["float_io"], options["compiled"]  # No runtime sees these.
        # Its kernels may differ with the threads, and fail for memory.
        options |= {key: route.options[key] for key in ("threads", "memory_limit")}
        for key, value in options.items():
            if declared[key].path and isinstance(value, str) and os.sep in value:
                options[key] = os.path.realpath(value)
        points = (self._registry.entry_points.get(name) for name in (route.plugin, route.runtime))
        return [
            [route.runtime, route.device, self.python, self.probe.version, options],
            [_version(point.dist) for point in points if point],
            # A frozen app puts its own new folder first at each start.
            [os.environ.get(f"LD_{name}", "").replace(sys.prefix, "") for name in _LINKER_SETTINGS],
            drivers() if route.device != "cpu" else None,
        ]

    def files(self) -> set[str]:
        """The code of its plugins, and the libraries that its options name."""
        from inference_engine.isolation.software import sources

        points, route = self._registry.entry_points, self.route
        modules = {points[name].module for name in (route.plugin, route.runtime) if name in points}
        modules |= {backend.runner.partition(":")[0] for backend in (self._plugin, self.backend)}
        named = (str(route.options[each.name]) for each in self.options if each.replaces_kernels)
        return {path for module in modules for path in sources(module)} | {
            path for path in named if os.path.isabs(path) and os.path.isfile(path)
        }

    def spec(self, model: Model) -> RunnerSpec:
        """What to open for this model, after the plugin has rewritten it for its runtime."""
        if model.format == "onnx":
            from inference_engine.models import onnx

            model = onnx.without_zipmap(model)
            if model.external and not self.backend.takes_external_data:
                model = onnx.inlined(model)
        if self.backend.prepare is not None:
            try:
                model = self.backend.prepare(model, self.route.device, dict(self._options))
            except InferenceEngineError:
                raise
            except Exception as error:
                raise ModelError(f"{self.label} cannot prepare {model.name}: {error!r}") from error
        return RunnerSpec(
            runner=self._plugin.runner, model=model, device=self.route.device, options=self._options
        )

    def worker(self, **overrides: Any) -> Worker:
        """A new worker with this route's interpreter and limits, for the caller to close."""
        from inference_engine.isolation.limits import Limits
        from inference_engine.isolation.supervisor import Worker

        options = self.route.options
        settings = {
            "python": self.python,
            "packages": [backend.runner for backend in self._registry.backends.values()],
            "timeout": options["timeout"],
            "load_timeout": options["load_timeout"],
            "grace": GRACE if self.backend.enforces_timeout else 0.0,
            "give_up_after": options["give_up_after"],
            "retry_after": options["retry_after"],
            "limits": Limits(options["cpus"], options["nice"], options["memory_limit"]),
            "environment": options["environment"] or (),
        }
        if self.shared is not None:
            from inference_engine.isolation.sharing import SharingWorker

            return SharingWorker(self.label, self.shared, **settings | overrides)
        return Worker(self.label, **settings | overrides)

    def open(self, model: Model) -> Runner:
        """Open the model as the route says: in this process, or in a worker of its own."""
        if self.route.isolation == "none":
            return open_runner(self.spec(model))
        return self.open_in_worker(model.name, functools.partial(self.spec, model))

    def open_in_worker(self, name: str, prepare: Callable[[], RunnerSpec]) -> Runner:
        """Its interpreter starts while the app prepares the model, since both are slow."""
        worker = self.worker(model=name)
        try:
            if self.shared is None:
                worker.ready()
            spec = prepare()
        except BaseException:
            worker.interrupt()
            worker.close()
            raise
        return worker.open(spec, owner=True)

    def _unavailable(self, reason: str) -> str:
        install, newest = self.backend.install, self.backend.newest_python
        if newest and sys.version_info[:2] > newest:
            version = "{}.{}".format(*newest)
            install = (
                f"It has no build for Python {sys.version_info[0]}.{sys.version_info[1]}. Give its "
                f"worker an environment of Python {version}, with `python = /path/to/bin/python` "
                f"under [{self.backend.name.upper()}] in the INI, and install NumPy and the "
                f"runtime there: {install}"
            )
        elif install:
            where = " where the app is built" if getattr(sys, "frozen", False) else ""
            install = f"To install it{where}: {install}"
        return f"{self.backend.name} is unavailable: {reason.rstrip('.')}. {install}".rstrip()


@functools.lru_cache(maxsize=8)
def _version(distribution: Distribution | None) -> str | None:
    """Cached, because each look parses the package's whole README."""
    return distribution.version if distribution else None
