"""The backend under a conformance test: its models, its sessions, and trials in a new process."""

from __future__ import annotations

import importlib.metadata
import os
import pickle
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from inference_engine.config.reader import Config
from inference_engine.isolation.binding import Binding
from inference_engine.models.source import as_paths
from inference_engine.routing.request import Request
from inference_engine.runner import Model
from inference_engine.session.loader import Loader
from inference_engine.session.session import Session
from inference_engine.testing.cases import Case

_PREAMBLE = "import pickle, sys\nsys.path[:] = sys.argv[2:]\n"
_PREAMBLE += "def given(): return pickle.load(open(sys.argv[1], 'rb'))\n"


class Subject:
    """`arguments` are those of `load`, but for the model."""

    def __init__(
        self,
        arguments: Mapping[str, Any],
        builders: Mapping[str, Callable[[Path], Case]],
        directory: Path,
    ) -> None:
        # Neither the machine's INI nor a fallback may stand in for the backend.
        self.arguments = {
            **arguments,
            "config": arguments["config"] or Config(),
            "fallback": "none",
        }
        self._builders, self._directory = builders, directory
        self._cases: dict[str, Case] = {}
        self._sessions: dict[str, Session] = {}
        #: A worker's copies would hide a runner's faults, and a trial run would make refusals of
        #: them. So most checks meet the runner bare, unless it needs another Python.
        self.bare = {"verify": "no"}
        if not self.binding(isolation="process").python:
            self.bare["isolation"] = "none"

    def case(self, name: str) -> Case:
        if name not in self._cases:
            (self._directory / name).mkdir(exist_ok=True)
            self._cases[name] = self._builders[name](self._directory / name)
        return self._cases[name]

    def spoiled(self, name: str, directory: Path, file: str, content: bytes) -> list[str]:
        """A copy of a case's model, in which one of its files has another content."""
        named = as_paths(self.case(name).model)
        directory.mkdir()
        for path in {*named, *self.model(name).paths}:
            shutil.copyfile(path, directory / Path(path).name)
        (directory / file).write_bytes(content)
        return [str(directory / Path(path).name) for path in named]

    def load(self, model: Any, **options: Any) -> Session:
        loader, request = self._request(options)
        return loader.load(request.on(loader.read(model, request=request)))

    def session(self, name: str) -> Session:
        """A bare session that the tests share, as it was when loaded."""
        if name not in self._sessions:
            self._sessions[name] = self.load(self.case(name).model, **self.bare)
        self._sessions[name].reset()
        return self._sessions[name]

    def binding(self, **options: Any) -> Binding:
        loader, request = self._request(options)
        return Binding(loader.route(request), loader.registry)

    def model(self, name: str) -> Model:
        model = self._request({})[0].read(self.case(name).model).forms[0]
        assert isinstance(model, Model), "a case must be one model, not a package of several"
        return model

    def entry_point(self) -> importlib.metadata.EntryPoint:
        loader, _ = self._request({})
        return loader.registry.entry_points[self.binding().backend.name.lower()]

    def apart(self, program: str, given: Any) -> subprocess.CompletedProcess[str]:
        """Run a program in a new interpreter, where `given()` returns that value."""
        path = self._directory / "given.pickle"
        path.write_bytes(pickle.dumps(given))
        places = [os.path.abspath(place) for place in sys.path]
        command = [sys.executable, "-c", _PREAMBLE + program, str(path), *places]
        return subprocess.run(command, capture_output=True, text=True, errors="replace")

    def close(self) -> None:
        while self._sessions:
            self._sessions.popitem()[1].close()

    def _request(self, overrides: Mapping[str, Any]) -> tuple[Loader, Request]:
        options = {**self.arguments, **overrides}
        config, backend, device = (options.pop(key) for key in ("config", "backend", "device"))
        return Loader(config), Request(backend, device, options)
