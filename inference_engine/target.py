"""A route made ready to open models: its runtime found, its worker and MLAPI wrapping known."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from inference_engine.errors import BackendUnavailableError, InferenceEngineError, ModelError
from inference_engine.plugin import Backend, Probe
from inference_engine.registry import Registry
from inference_engine.routing import Route
from inference_engine.runner import Model, Runner, RunnerSpec, open_runner

if TYPE_CHECKING:
    from inference_engine.worker.supervisor import Worker

#: How long a driver that has a deadline of its own gets to report it, before its worker is killed.
GRACE = 0.05


class Target:
    """Raises BackendUnavailableError, with what to install, where the route's runtime is absent."""

    def __init__(self, route: Route, registry: Registry) -> None:
        self.route = route
        self.backend = registry.get(route.runtime)
        self._plugin = registry.get(route.plugin)
        self._registry = registry
        self._options = dict(route.options)
        # Where only the platform's filter may serve, our own plugin for the runtime has no say.
        self._builtin = self._options.get("provider") != "platform"
        self.probe = probe(self.backend, self._options) if self._builtin else Probe()
        self._missing = self.probe.unavailable and self._unavailable(self.probe.unavailable)
        if route.framework == "mlapi":
            # The platform's ML API may have a filter for a runtime that we lack.
            self._options |= {
                "isolation": route.isolation,
                "filter": route.runtime,
                "builtin": self.backend.runner,
                "builtin_unavailable": self._missing,
            }
            if reason := probe(self._plugin, self._options).unavailable:
                raise BackendUnavailableError(reason)
        elif self._missing:
            raise BackendUnavailableError(self._missing)
        self.python: str | None = route.options["python"] or self.probe.python
        if self.python and route.isolation == "none":
            raise BackendUnavailableError(
                f"Only {self.python} has {route.runtime}, so it must run in a worker. "
                "Set isolation = process."
            )

    @property
    def label(self) -> str:
        """The runtime's name, with the device where that is not the CPU: `one`, `one/gpu`."""
        return self.route.runtime + ("" if self.route.device == "cpu" else f"/{self.route.device}")

    def spec(self, model: Model) -> RunnerSpec:
        """What to open for this model, after the plugin has rewritten it for its runtime."""
        if self.backend.prepare is not None and self._builtin and not self._missing:
            try:
                model = self.backend.prepare(model, self.route.device, self.route.options)
            except InferenceEngineError:
                raise
            except Exception as error:
                raise ModelError(f"{self.label} cannot prepare {model.name}: {error!r}") from error
        return RunnerSpec(
            runner=self._plugin.runner, model=model, device=self.route.device, options=self._options
        )

    def worker(self, **overrides: Any) -> Worker:
        """A new worker with this route's interpreter and limits, for the caller to close."""
        from inference_engine.worker.supervisor import Worker

        options = self.route.options
        settings = {
            "python": self.python,
            "packages": [backend.runner for backend in self._registry.backends.values()],
            "timeout": options["timeout"],
            "load_timeout": options["load_timeout"],
            "grace": GRACE if self.backend.enforces_timeout else 0.0,
            "give_up_after": options["give_up_after"],
        }
        return Worker(self.label, **settings | overrides)

    def open(self, model: Model) -> Runner:
        """Open the model as the route says: in this process, or in a worker of its own."""
        spec = self.spec(model)
        if self.route.isolation == "none":
            return open_runner(spec)
        return self.worker().open(spec, owner=True)

    def _unavailable(self, reason: str) -> str:
        install = f" To install it: {self.backend.install}" if self.backend.install else ""
        return f"{self.backend.name} is unavailable: {reason.rstrip('.')}.{install}"


def probe(backend: Backend, options: Mapping[str, Any]) -> Probe:
    """What the plugin says of its runtime. Only a worker can tell what another Python has."""
    if backend.probe is None or options.get("python"):
        return Probe()
    try:
        return backend.probe(options)
    except Exception as error:
        return Probe(unavailable=f"its plugin's probe failed with {error!r}")
