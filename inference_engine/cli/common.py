"""The arguments that commands share, and the few ways in which they print."""

from __future__ import annotations

import contextlib
import json
import math
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from inference_engine._util.json_data import plain
from inference_engine._util.libraries import needed_for
from inference_engine._util.text import listing, normal_key
from inference_engine.cache import WORTH_CACHING
from inference_engine.config import options as opts
from inference_engine.config import table
from inference_engine.config.reader import ENVIRONMENT_VARIABLE, SYSTEM_PATH, Config
from inference_engine.config.registry import discover
from inference_engine.errors import ConfigError, InferenceEngineError, InputError, printable
from inference_engine.models.source import MANIFEST, Source, models_of
from inference_engine.pictures.preprocess import Preprocess
from inference_engine.pictures.reading import EXTENSIONS
from inference_engine.routing.request import Request
from inference_engine.routing.router import Router
from inference_engine.session.loader import Loader


def _checked(request: Request) -> None:
    """A slip in the flags is a wrong call (exit 2), unlike the same slip in the INI."""
    try:
        Router(request, Config(), discover())
    except ConfigError as error:
        raise typer.BadParameter(str(error)) from None


def _backend(name: str | None) -> str | None:
    _checked(Request(backend=name or "auto"))
    return name


def _device(name: str | None) -> str | None:
    try:
        return None if name is None else ",".join(opts.devices(name))
    except ValueError as error:
        raise typer.BadParameter(f'"{name}" {error}') from None


def option(metavar: str, text: str, *names: str, **settings: Any) -> Any:
    """A flag that takes a value. Without `names` it is called as its parameter is."""
    return typer.Option(*names, metavar=metavar, help=text, **settings)


ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A model file, an nnpackage or a YAML descriptor. Join several files with commas.",
    ),
]
InputsArgument = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="INPUT",
        help="A picture, .npy, CSV or raw file for each input, as FILE or NAME=FILE, or one .npz. "
        "Default: seeded values.",
    ),
]
_BACKEND = option(
    "NAME", ", ".join([*table.STANDARD_NAMES[:4], "..."]), "--backend", "-b", callback=_backend
)
BackendOption = Annotated[str, _BACKEND]
OptionalBackendOption = Annotated[str | None, _BACKEND]
DeviceOption = Annotated[
    str | None,
    option(
        "NAME", "cpu, gpu or npu, or a list such as npu,cpu.", "--device", "-d", callback=_device
    ),
]
ConfigOption = Annotated[
    str | None,
    option(
        "FILE", f"The INI. Default: ${ENVIRONMENT_VARIABLE}, else the system's.", "--config", "-c"
    ),
]
SetOption = Annotated[
    list[str] | None, option("KEY=VALUE", "Override an INI key: -s threads=2.", "--set", "-s")
]
SignatureOption = Annotated[
    str | None,
    option("NAME", "Which of the model's signatures; `inspect` lists them.", "--signature"),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
MeanOption = Annotated[
    str | None, option("M[,M,M]", "Pictures become (pixel - mean) / std; pixels are 0-255.")
]
StdOption = Annotated[str | None, option("S[,S,S]", "See --mean.")]
NormalizeOption = Annotated[str | None, option("NAME", "A known mean and std: imagenet.")]
FitOption = Annotated[str | None, option("HOW", "stretch, letterbox or crop.")]
ResampleOption = Annotated[str | None, option("FILTER", "How to resize: linear or antialias.")]
BitsOption = Annotated[int | None, option("N", "How many bits a 16-bit picture really uses.")]
LabelsOption = Annotated[
    str | None, option("FILE", "The classes' names: lines, CSV, JSON, YAML or .pbtxt.")
]
JobsOption = Annotated[
    int | None, option("N", "Run N samples of a folder, or frames, at once.", "--jobs", "-j", min=1)
]
SchedulerOption = Annotated[
    str | None, option("ADDRESS", "For a folder: run on this Dask cluster's workers.")
]


def model_paths(argument: str) -> list[str]:
    return [argument] if os.path.exists(argument) else argument.split(",")


def overrides(settings: Iterable[str] | None) -> dict[str, Any]:
    """The options of `load` that --set gives."""
    options = {}
    for setting in settings or ():
        key, equals, value = setting.partition("=")
        if not equals:
            raise typer.BadParameter(f'"{setting}" is not KEY=VALUE.', param_hint="--set")
        if normal_key(key) == opts.FLOAT_IO.name:
            message = (
                "float_io is not an INI key. It is an argument in Python, and `run` has --float-io."
            )
            raise typer.BadParameter(message, param_hint="--set")
        options[normal_key(key)] = value
        _checked(Request(options={normal_key(key): value}))
    return options


def preprocessing(source: Source, **flags: Any) -> Preprocess:
    """The descriptor's preprocessing, if there is one, with the flags on top."""
    flags |= {name: _numbers(flags[name], f"--{name}") for name in ("mean", "std")}
    try:
        return source.preprocess.updated(**{k: v for k, v in flags.items() if v is not None})
    except InputError as error:
        raise typer.BadParameter(str(error)) from None


def default_jobs(loader: Loader, request: Request) -> int:
    """Two where a second session costs little, and gets a core that the first leaves idle."""
    assert request.source is not None
    try:
        route = loader.route(request)
    except InferenceEngineError:  # The load will say so.
        return 1
    backend = loader.registry.backends.get(route.runtime)
    if backend is None or not backend.uses_one_core:
        return 1
    # An accelerator may serve only one session.
    elsewhere = any(map(route.options.get, ("threads", "delegate", "op_backends", "op_fallback")))
    on_one_core = route.device == "cpu" and not elsewhere
    size = sum(len(model.buffer) for form in request.source.forms for model in models_of(form))
    is_cheap = route.isolation == "none" and size < WORTH_CACHING
    return 2 if on_one_core and is_cheap and len(os.sched_getaffinity(0)) > 1 else 1


def check_targets(
    source: Source,
    config: Config,
    read: Iterable[str | None],
    targets: Mapping[str, str | None],
    options: Mapping[str, Any] = {},
) -> None:
    """Nothing that a flag names for writing may be, or hold, anything that the command reads."""
    taken = [path for path in (*read, *source.paths, *config.files) if path]
    if any(targets.values()):
        from inference_engine.verification.samples import Samples

        with contextlib.suppress(ConfigError):  # Samples that are missing cannot be lost.
            taken += Samples.of(source, config, options).all_files
    for flag, target in targets.items():
        if target:
            real = Path(os.path.realpath(target))
            for path in taken:
                other = Path(os.path.realpath(path))
                same = real.exists() and other.exists() and real.samefile(other)
                in_package = real.is_relative_to(other) and (other / MANIFEST).exists()
                holds = other.is_relative_to(real) and (
                    other.is_dir() or other.suffix.lower() in EXTENSIONS
                )
                if same or real == other or holds or (in_package and real.exists()):
                    message = f"it {'would' if same else 'could'} overwrite {printable(path)}."
                    raise typer.BadParameter(message, param_hint=flag)
            taken.append(target)


def check_holds_no_rows(output: str | None) -> None:
    """A folder's results may have taken hours, and only a folder run adds to them."""
    if output and os.path.isfile(output):
        from inference_engine.batch.results import holds_rows

        if holds_rows(output):
            raise typer.BadParameter(f"{output} holds a folder's results.", param_hint="--output")


def check_scheduler(scheduler: str | None, config: str | None) -> None:
    if scheduler is not None and config is not None:
        message = "On a cluster each machine routes by its own INI."
        raise typer.BadParameter(message, param_hint="--config")


def check_extension(flag: str, path: str | None, extensions: Sequence[str]) -> None:
    """A file's name must not promise another format than it gets. "" allows no extension."""
    if path and os.path.splitext(path)[1].lower() not in extensions:
        named = listing(filter(None, extensions), "or")
        raise typer.BadParameter(f"End it in {named}.", param_hint=flag)


def describe_config(config: Config) -> str:
    """Which INI was read, or where to install one."""
    if config.path:
        return f"Configuration: {printable(config.path)}"
    return (
        "Configuration: built-in defaults, as there is no INI file. To install one:\n"
        f"  sudo mkdir -p {os.path.dirname(SYSTEM_PATH)}\n"
        f"  inference-engine explain --template | sudo tee {SYSTEM_PATH}"
    )


def say(message: str) -> None:
    """A message, as opposed to a result."""
    print(printable(message), file=sys.stderr)


def print_json(data: Any) -> None:
    print(json.dumps(plain(data), indent=2))


@needed_for("A table")
def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Columns that wrap in a terminal, and keep a row on one line in a pipe or a log."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=None, pad_edge=False, header_style="bold")
    for title in header:
        grid.add_column(title, overflow="fold")
    for row in rows:
        grid.add_row(*(cell if isinstance(cell, Text) else Text(printable(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as captured:
        console.print(grid)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def _numbers(text: str | None, flag: str) -> tuple[float, ...] | None:
    if text is None:
        return None
    try:
        numbers = tuple(map(float, text.strip("[]()").replace(",", " ").split()))
    except ValueError:
        numbers = ()
    if not numbers or not all(map(math.isfinite, numbers)) or (flag == "--std" and 0 in numbers):
        wanted = "a number other than 0" if flag == "--std" else "a number"
        raise typer.BadParameter(f'"{text}" is not {wanted}, or a list of them.', param_hint=flag)
    return numbers
