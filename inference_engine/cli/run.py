"""`inference-engine run`."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import typer

from inference_engine.cli import common
from inference_engine.contract import output_names
from inference_engine.errors import InferenceEngineError, printable
from inference_engine.inputs.files import read_inputs, split_argument
from inference_engine.models.labels import read_labels
from inference_engine.models.scores import DEFAULT_TOP, best_of
from inference_engine.routing.request import Request
from inference_engine.session.loader import Loader
from inference_engine.tensors import Array, TensorSpec, describe

_OUTPUT_HELP = "Save the outputs as .npz or .npy. For a folder: the .jsonl to write or resume."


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
    normalize: common.NormalizeOption = None,
    fit: common.FitOption = None,
    resample: common.ResampleOption = None,
    bits: common.BitsOption = None,
    top: Annotated[int | None, common.option("K", "Show the K best classes.", min=1)] = None,
    labels: common.LabelsOption = None,
    output: Annotated[str | None, common.option("FILE", _OUTPUT_HELP, "--output", "-o")] = None,
    jobs: common.JobsOption = None,
    scheduler: common.SchedulerOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Run a model on pictures, arrays, raw data or a folder of them.

    Where INPUT is a folder, each sample in it gives a line of JSON, and it exits 1 if any failed.
    """
    folder = _folder(inputs or [], jobs, scheduler, config)
    options = common.overrides(settings) | ({"float_io": True} if float_io else {})
    loader, request = Loader(config), Request(backend, device, options)
    source = loader.read(common.model_paths(model), signature, request)
    read = [*common.model_paths(model), *(split_argument(each)[1] for each in inputs or ()), labels]
    common.check_targets(source, loader.config, read, {"--output": output}, options)
    preprocess = common.preprocessing(
        source, mean=mean, std=std, normalize=normalize, fit=fit, resample=resample, bits=bits
    )
    names: Sequence[str] = read_labels(labels) if labels else ()
    top = top or (DEFAULT_TOP if labels else None)
    if folder is not None:
        from inference_engine.batch.rows import make_recipe
        from inference_engine.cli import run_folder

        jobs = jobs or (1 if scheduler else common.default_jobs(loader, request.on(source)))
        recipe = make_recipe(
            source, folder, backend, device, jobs, preprocess, top, names, **options
        )
        run_folder.follow(recipe, folder, output, loader.config, scheduler)
        return
    common.check_extension("--output", output, (".npz", ".npy", ""))
    common.check_holds_no_rows(output)
    with loader.load(request.on(source)) as session:
        specs = session.outputs
        if output and output.lower().endswith(".npy") and len(specs) != 1:
            advice = f"The model has {len(specs)} outputs, so end it in .npz."
            raise typer.BadParameter(advice, param_hint="--output")
        given = read_inputs(inputs or (), session, preprocess)
        for line in (f"route: {session.route}", *(f"input {note}" for note in given.notes)):
            common.say(line)
        results = session.run(*given.arguments(session))
    # A file's own labels are for --top: without it, scripts expect the outputs as stored.
    if not names and (top or (source.descriptor and source.descriptor.labels)):
        names = session.given_labels
    aliases = session.output_names or (None,) * len(specs)
    if output:
        _save(output, specs, results)
        common.say(f"saved {output}")

    report: dict[str, Any] = {"route": session.route.to_dict(), "preprocessing": given.notes}
    report["outputs"] = [
        spec.to_dict() | {"shape": result.shape, "values": result, "signature_name": alias}
        for spec, alias, result in zip(specs, aliases, results, strict=True)
    ]
    if (best := best_of(specs, results, top, names)) is not None:
        report["top"] = best
    if as_json:
        common.print_json(report)
    elif best:
        for entry in best:
            row = f"row {entry['row']}: " if "row" in entry else ""
            index, label = entry["index"], entry["label"]
            title = f"{printable(label)} (class {index})" if label else f"class {index}"
            print(f"{row}{entry['score']:.3f}  {title}")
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
    common.check_scheduler(scheduler, config)
    return inputs[0]


def _save(path: str, specs: Sequence[TensorSpec], results: Sequence[Array]) -> None:
    # Not np.savez, which would add to the path and takes some tensor names for its own arguments.
    try:
        if path.lower().endswith(".npy"):
            with open(path, "wb") as file:
                np.save(file, _without_objects(results[0]))
            return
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
