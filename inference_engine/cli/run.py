"""`inference-engine run`."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import typer

from inference_engine.batch.inputs import read_inputs
from inference_engine.batch.scores import DEFAULT_TOP, is_scores, label_mismatch, top_scores
from inference_engine.cli import common
from inference_engine.dispatch.loader import Loader
from inference_engine.dispatch.request import Request
from inference_engine.errors import InferenceEngineError
from inference_engine.models.labels import read_labels
from inference_engine.tensors import Array, TensorSpec, describe


def command(
    model: common.ModelArgument,
    inputs: common.InputsArgument = None,
    backend: common.BackendOption = "auto",
    device: common.DeviceOption = None,
    config: common.ConfigOption = None,
    settings: common.SetOption = None,
    mean: common.MeanOption = None,
    std: common.StdOption = None,
    top: Annotated[
        int | None, typer.Option(min=1, metavar="K", help="Show the K best classes.")
    ] = None,
    labels: Annotated[
        str | None, typer.Option(metavar="FILE", help="The classes' names, one a line.")
    ] = None,
    output: Annotated[
        str | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Save the outputs as .npz. For a folder: the JSON Lines file to write or resume.",
        ),
    ] = None,
    jobs: Annotated[
        int | None,
        typer.Option(
            "--jobs", "-j", min=1, metavar="N", help="For a folder: run N samples at once."
        ),
    ] = None,
    scheduler: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="For a folder: run on this Dask cluster's workers."),
    ] = None,
    as_json: common.JsonOption = False,
) -> None:
    """Run a model on pictures, arrays, raw data or a folder of them.

    Where INPUT is a folder, each sample in it gives a line of JSON, and it exits 1 if any failed.
    """
    folder = _folder(inputs or [], jobs, scheduler, config)
    options = common.overrides(settings)
    loader = Loader(config)
    source = loader.read(common.model_paths(model))
    preprocess = common.preprocessing(source, mean, std)
    names = read_labels(labels) if labels else ()
    if folder is not None:
        from inference_engine.cli import run_folder

        run_folder.run(
            source,
            folder,
            output,
            backend=backend,
            device=device,
            config=loader.config if scheduler is None else None,
            jobs=jobs or 1,
            scheduler=scheduler,
            preprocess=preprocess,
            top=top or (DEFAULT_TOP if labels else None),
            labels=names,
            **options,
        )
        return
    if output and os.path.exists(output):
        for path in (*common.model_paths(model), *(inputs or ()), labels, loader.config.path):
            if path and os.path.exists(path) and os.path.samefile(path, output):
                raise typer.BadParameter(f"it would overwrite {path}.", param_hint="--output")
    with loader.load(Request(backend, device, options, source)) as session:
        arrays, notes = read_inputs(inputs or (), session.inputs, preprocess)
        for line in (f"route: {session.route}", *(f"input {note}" for note in notes)):
            common.say(line)
        results = session.run(*arrays)
    specs, names = session.outputs, names or session.labels
    if output:
        _save(output, specs, results)
        common.say(f"saved {output}")

    report: dict[str, Any] = {"route": session.route.to_dict(), "preprocessing": notes}
    report["outputs"] = [
        spec.to_dict() | {"shape": result.shape, "values": result}
        for spec, result in zip(specs, results, strict=True)
    ]
    best = []
    if results and (top or labels or (names and is_scores(results[0]))):
        best = top_scores(results[0], specs[0], top or DEFAULT_TOP, names)
        report["top"] = [score._asdict() for score in best]
        if mismatch := label_mismatch(results[0], names):
            common.say(f"warning: {mismatch}")
    if as_json:
        common.print_json(report)
    elif best:
        for index, label, score in best:
            print(
                f"{score:.3f}  {label} (class {index})" if label else f"{score:.3f}  class {index}"
            )
    else:
        for spec, result in zip(specs, results, strict=True):
            quantised = f" ({spec.quantization})" if spec.quantization else ""
            print(f'output "{spec.name}" {describe(result.dtype, result.shape)}{quantised}')
            print(np.array2string(result, threshold=200, precision=6, suppress_small=True))


def _folder(
    inputs: list[str], jobs: int | None, scheduler: str | None, config: str | None
) -> str | None:
    """The folder of samples, if that is what the call is about."""
    if not (any(map(os.path.isdir, inputs)) or jobs or scheduler is not None):
        return None
    if len(inputs) != 1 or os.path.isfile(inputs[0]):
        raise typer.BadParameter(
            "Give one folder and no other input; --jobs and --scheduler need one.",
            param_hint="INPUT",
        )
    if scheduler is not None and config is not None:
        raise typer.BadParameter(
            "On a cluster each machine routes by its own INI.", param_hint="--config"
        )
    return inputs[0]


def _save(path: str, specs: Sequence[TensorSpec], results: Sequence[Array]) -> None:
    # Not np.savez, which would add to the path and takes some tensor names for its own arguments.
    names = [spec.name for spec in specs]
    if not all(names) or len(set(names)) < len(names):
        names = [f"y{index}" for index in range(len(names))]
    try:
        with zipfile.ZipFile(path, "w") as archive:
            for name, result in zip(names, results, strict=True):
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, result)
    except OSError as error:
        raise InferenceEngineError(f"{path} cannot be written: {error.strerror}.") from None
