"""`inference-engine run`."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import typer

from inference_engine._util.text import printable
from inference_engine.batch.inputs import read_inputs, split_argument
from inference_engine.batch.scores import DEFAULT_TOP, is_scores, label_mismatch, top_scores
from inference_engine.cli import common
from inference_engine.dispatch.loader import Loader
from inference_engine.dispatch.request import Request
from inference_engine.errors import InferenceEngineError
from inference_engine.models.labels import class_count, fit_labels, read_labels
from inference_engine.models.reader import fitted_labels
from inference_engine.models.signatures import entry_for
from inference_engine.session.checks import output_names
from inference_engine.tensors import Array, TensorSpec, describe


def command(
    model: common.ModelArgument,
    inputs: common.InputsArgument = None,
    backend: common.BackendOption = "auto",
    device: common.DeviceOption = None,
    config: common.ConfigOption = None,
    settings: common.SetOption = None,
    signature: common.SignatureOption = None,
    float_io: Annotated[
        bool, typer.Option("--float-io", help="Take and give real values for a quantised model.")
    ] = False,
    mean: common.MeanOption = None,
    std: common.StdOption = None,
    top: Annotated[
        int | None, typer.Option(min=1, metavar="K", help="Show the K best classes.")
    ] = None,
    labels: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="The classes' names: lines, CSV, JSON, YAML or .pbtxt."),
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
    options = common.overrides(settings) | ({"float_io": True} if float_io else {})
    loader = Loader(config)
    source = loader.read(common.model_paths(model), signature)
    preprocess = common.preprocessing(source, mean, std)
    names: Sequence[str] = read_labels(labels) if labels else ()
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
            labels=fitted_labels(names, source),
            **options,
        )
        return
    if output and os.path.exists(output):
        files = (split_argument(each)[1] for each in inputs or ())
        for path in (*common.model_paths(model), *files, labels, loader.config.path):
            if path and os.path.exists(path) and os.path.samefile(path, output):
                raise typer.BadParameter(
                    f"it would overwrite {printable(path)}.", param_hint="--output"
                )
    with loader.load(Request(backend, device, options, source)) as session:
        entry = entry_for(source, session.inputs)
        arrays, notes = read_inputs(
            inputs or (),
            session.inputs,
            preprocess,
            names=entry.inputs if entry else (),
            stored=session.stored_inputs,
            metadata=session.metadata,
        )
        for line in (f"route: {session.route}", *(f"input {note}" for note in notes)):
            common.say(printable(line))
        results = session.run(*arrays)
    specs = session.outputs
    # A file's own labels are for --top: without it, scripts expect the outputs as stored.
    if not names and (top or (source.descriptor and source.descriptor.labels)):
        names = session.labels
    aliases = list(entry.outputs) if entry else [None] * len(specs)
    if output:
        _save(output, specs, results)
        common.say(f"saved {output}")

    report: dict[str, Any] = {"route": session.route.to_dict(), "preprocessing": notes}
    report["outputs"] = [
        spec.to_dict() | {"shape": result.shape, "values": result, "signature_name": alias}
        for spec, alias, result in zip(specs, aliases, results, strict=True)
    ]
    best = []
    if results and (top or labels or (names and is_scores(results[0]))):
        names = fit_labels(names, results[0].size)
        best = top_scores(results[0], specs[0], top or DEFAULT_TOP, names)
        report["top"] = [score._asdict() for score in best]
        # The session has already spoken for its own labels, if it knows the number of classes.
        mismatch = label_mismatch(results[0], names)
        if mismatch and (labels or class_count(specs) is None):
            common.say(f"warning: {mismatch}")
    if as_json:
        common.print_json(report)
    elif best:
        for index, label, score in best:
            title = f"{printable(label)} (class {index})" if label else f"class {index}"
            print(f"{score:.3f}  {title}")
    else:
        for spec, alias, result in zip(specs, aliases, results, strict=True):
            line = f'output "{spec.name}" {describe(result.dtype, result.shape)}'
            line += f" ({spec.quantization})" if spec.quantization else ""
            line += f', "{alias}" in the signature' if alias not in (None, spec.name) else ""
            print(printable(line))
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
    try:
        with zipfile.ZipFile(path, "w") as archive:
            for name, result in zip(output_names(specs), results, strict=True):
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, _without_objects(result))
    except OSError as error:
        raise InferenceEngineError(f"{path} cannot be written: {error.strerror}.") from None


def _without_objects(array: Array) -> Array:
    """Strings in NumPy's own types, since objects could only be pickled."""
    if not array.dtype.hasobject:
        return array
    return array.astype(str if any(isinstance(item, str) for item in array.flat) else bytes)
