"""A plugin's declaring side: what a backend is, said without importing its runtime.

A plugin is a module, named by an entry point in the group `inference_engine`, with one function:

    @hookimpl
    def inference_engine_backends() -> list[Backend]: ...
"""

from __future__ import annotations

import importlib.util
import os
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pluggy

from inference_engine._util.libraries import needed_for
from inference_engine.runner import Model
from inference_engine.tensors import Signature

__all__ = [
    "HALVES",
    "Backend",
    "Format",
    "Option",
    "Probe",
    "hookimpl",
    "needed_for",
    "pairs",
    "probe_module",
]

#: In `Backend.fast_math`, for a device where fast math is the backend's own option `allow_fp16`.
HALVES = "floats may be computed in 16 bits"

hookspec = pluggy.HookspecMarker("inference_engine")
hookimpl = pluggy.HookimplMarker("inference_engine")


@dataclass(frozen=True, kw_only=True)
class Option:
    """A key of the backend's INI section. In `name`, an underscore stands for a space.

    `type` is `str`, `int`, `float`, `bool`, or a function from the text to plain data that raises
    ValueError with a phrase such as "is not a port number". `choices` ignore case. With `path`, a
    relative path in the INI is taken from the INI's own directory.
    """

    name: str
    type: Callable[[str], Any] = str
    default: Any = None
    choices: Sequence[str] = ()
    path: bool = False
    help: str = ""
    #: Whether it can change what a model computes. If not, verdicts and results files ignore it.
    affects_results: bool = True
    #: Whether only a worker can honour it.
    needs_worker: bool = False
    #: Whether it names a library that computes in the runtime's place, as a delegate does. Where
    #: it is set, the route gets a worker and is verified.
    replaces_kernels: bool = False
    #: Whether an app may set it for the service. By default it may, if it is a number, a switch
    #: or one of `choices`, since any other text could be a path.
    client_may_set: bool | None = None
    #: Whether the call's value also holds for a fallback.
    holds_for_fallback: bool = False
    #: For a safeguard, which follows a request to whichever backend serves it: a function from a
    #: value to a number that is higher for a stricter one, and 0 for none.
    strictness: Callable[[Any], float] | None = None


@dataclass(frozen=True, kw_only=True)
class Format:
    """How to recognise a kind of model file.

    `sniff` sees the file's bytes. `extensions` decide only where there is no `sniff`; otherwise
    they help to word an error. `signature` reads the tensors, in the app's process, or returns
    None to leave that to the runner. `files` is how many paths make one model.
    """

    name: str
    sniff: Callable[[bytes], bool] | None = None
    extensions: Sequence[str] = ()
    signature: Callable[[bytes], Signature | None] | None = None
    files: int = 1


@dataclass(frozen=True, kw_only=True)
class Probe:
    """Whether a runtime is here: its version, or why it is `unavailable`.

    `python` names the interpreter that has it, where the app's own does not.
    """

    version: str | None = None
    python: str | None = None
    unavailable: str | None = None


@dataclass(frozen=True, kw_only=True)
class Backend:
    """One backend, as its plugin declares it."""

    name: str
    #: The import string of a Runner, or of a function with its arguments that returns one.
    runner: str
    #: Names of known formats (tflite, circle, onnx), and a Format for each new one.
    formats: Collection[str | Format] = ()
    devices: Collection[str] = ("cpu",)
    options: Sequence[Option] = ()
    #: What `isolation = auto` and `verify = auto` mean here: True, False, or some devices.
    wants_worker: bool | Collection[str] = False
    wants_verify: bool | Collection[str] = False
    #: The runner ends a run at `options["timeout"]` by itself.
    enforces_timeout: bool = False
    #: The runtime copes with constant, repeated and passed-through outputs, and unused inputs.
    #: Where it does not, such .tflite and .circle graphs are rewritten before it sees them.
    takes_irregular_graphs: bool = False
    #: The runner finds an ONNX model's external data in `model.external`, or through `as_files`.
    #: Otherwise the core writes it into the model first, which is possible up to 2 GB.
    takes_external_data: bool = False
    #: The runtime computes from a mapping of `model.mapped_path`, and keeps no copy of it. Only
    #: then is a large model copied to the cache, where all processes share it.
    maps_models: bool = False
    #: On the CPU it uses one core unless `threads` is set, so commands run two sessions at once.
    uses_one_core: bool = False
    #: The command or step that installs the runtime.
    install: str = ""
    #: The newest Python, such as (3, 12), for which the runtime can be installed. None: any.
    newest_python: tuple[int, int] | None = None
    #: Given the options, says whether the runtime is here. It runs in the app's process, so it
    #: must not load the runtime. It is not called where the `python` option names an interpreter.
    probe: Callable[[Mapping[str, Any]], Probe] | None = None
    #: Given the model, device and options, rewrites the model for this runtime, or raises
    #: ModelError. It runs in the app's process.
    prepare: Callable[[Model, str, Mapping[str, Any]], Model] | None = None
    #: `auto` takes the installed backend of the lowest rank that reads the model. None: never.
    auto_rank: int | None = 100
    #: `internal` or `mlapi`, for a backend that is always served so. None leaves it to the INI.
    framework: str | None = None
    #: What shows that a model was compiled for this NPU: the names of custom operators in a
    #: .tflite, or the `source` of an EPContext node in an .onnx. Other backends refuse that.
    markers: Collection[str] = ()
    #: The formats for which other backends are held to this one's answers on the CPU.
    reference_for: Collection[str] = ()
    #: Its files state no tensors, so one that is compiled gets the signature of the app's model.
    needs_signature: bool = False
    #: By device, a clause that says what `options["fast_math"]` changes. With that set, `prepare`
    #: or the runner raises ModelError if it would gain nothing, and the model then runs as usual.
    fast_math: Mapping[str, str] = field(default_factory=dict, hash=False)

    @property
    def format_names(self) -> frozenset[str]:
        return frozenset(f if isinstance(f, str) else f.name for f in self.formats)


def pairs(text: str) -> dict[str, str]:
    """The `type` of an option that is written as key:value, key:value."""
    items = [re.split(r"\s*[=:]\s*", item.strip(), maxsplit=1) for item in text.split(",")]
    if not all(len(item) == 2 and item[0] for item in items):
        raise ValueError("is not a list such as key:value, key:value")
    return dict(items)


def probe_module(module: str, *distributions: str) -> Probe:
    """Look for a top-level module without importing it.

    The version is that of the first of `distributions` (by default, the module's name) that is
    installed beside it.
    """
    try:
        spec = importlib.util.find_spec(module)
    except ValueError:
        spec = None
    if spec is None or spec.origin is None:
        return Probe(unavailable=f"{sys.executable} has no module {module}")
    home = os.path.dirname(spec.origin)
    if spec.submodule_search_locations:
        home = os.path.dirname(home)
    # Only beside the module: an older copy elsewhere on the path is not the one that loads.
    entries = os.listdir(home) if os.path.isdir(home) else []
    for distribution in distributions or (module,):
        prefix = distribution.lower().replace("-", "_") + "-"
        for entry in entries:
            if entry.lower().startswith(prefix) and entry.endswith((".dist-info", ".egg-info")):
                return Probe(version=entry[len(prefix) :].rpartition(".")[0].partition("-")[0])
    return Probe()


class Hooks:
    """What a plugin may implement."""

    @hookspec
    def inference_engine_backends(self) -> list[Backend]:
        """Return the backends that this plugin provides."""
        raise NotImplementedError

    @hookspec
    def inference_engine_decoders(self) -> list[Any]:
        """Return the kinds of model that this plugin decodes for `vision`."""
        raise NotImplementedError
