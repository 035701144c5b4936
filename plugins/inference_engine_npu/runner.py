"""Opens a model on any row's NPU, and has its graph compiled before the app's first run."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from inference_engine.errors import (
    BackendUnavailableError,
    InferenceEngineError,
    InferenceError,
    InputError,
    ModelError,
    is_shortage,
)
from inference_engine.runner import Model, Runner
from inference_engine_npu import cache, runtimes, stack
from inference_engine_npu.device import device_fault
from inference_engine_npu.stack import Driver
from inference_engine_npu.table import HALF, ROWS, Row

_log = logging.getLogger("inference_engine.npu")
#: The codes of errors. The runtimes' plugins raise the first two.
_DID_NOT_START, _TOOK_NONE, _FIRST_RUN = "did-not-start", "took-none", "first-run"
#: The NPU may well work, but it runs only models that were compiled ahead.
_NEEDS_COMPILED = "needs-compiled"


def __getattr__(name: str) -> Callable[[Model, str, Mapping[str, Any]], Runner]:
    """A row's runner has the row's name: `inference_engine_npu.runner:qnn`."""
    if name not in ROWS:
        raise AttributeError(name)
    return partial(open_npu, ROWS[name])


def open_npu(row: Row, model: Model, device: str, options: Mapping[str, Any]) -> Runner:
    driver = _driver(row, model, options)
    imitation = stack.imitation(driver)
    if imitation and not options.get("emulator"):
        raise _no_npu(imitation)
    named_node = options.get("device_node")
    fault = None if imitation else device_fault(driver.row, named_node)
    if fault and named_node:  # The usual node, unlike a named one, is only a hint.
        raise BackendUnavailableError(fault)
    if (needed := driver.row.compiled_option) and needed not in driver.options:
        raise ModelError(
            f"{driver.title} needs the option {needed} for {model.name}.",
            advice=driver.row.takes,
            code=_NEEDS_COMPILED,
        )
    # It stays set, for a graph that `reset` builds anew.
    os.environ.update(driver.row.environment)
    try:
        runner = _open_warm(model, driver, options, fault)
    except InferenceEngineError as error:
        raise _explained(error, driver.row, fault) from error.__cause__
    # For a provider that the table does not know, ONNX Runtime tells what its device is.
    hardware = "NPU" if driver.row.emulated_on else runner.info.get("hardware", "NPU")
    if not imitation and hardware != "NPU":
        imitation = f"{driver.title} computes on the {hardware}"
        if not options.get("emulator"):
            runner.close()
            raise _no_npu(imitation)
    if imitation:
        note = f"It does not run on an NPU, as emulator = yes allows: {imitation}."
        _add_notes(runner, note, version=f"{runner.info['version']}, emulator")
    if options.get("allow_fp16") and driver.row.precision == HALF:
        _add_notes(runner, "It may compute floats in half precision.")
    return runner


def _driver(row: Row, model: Model, options: Mapping[str, Any]) -> Driver:
    if model.format == "nb":
        raise BackendUnavailableError(
            f"{model.name} is a compiled network, which needs the platform ML API with its vivante "
            "filter. Install those and leave [NPU backend] provider as auto, or use the .tflite "
            "model that it was compiled from."
        )
    driver = stack.driver_for(row, model.format, options)
    if not (fault := stack.library_fault(driver)):
        return driver
    if len(stack.formats_of(row)) > 1 and not driver.named:
        # Its other runtime may be here, so another form of the model may run.
        raise ModelError(
            f"{row.name} cannot run {model.name} here: {fault}.",
            advice=f"Use an .onnx model, or install that: {row.install}.",
            code="not-installed",
        )
    raise BackendUnavailableError(f"{row.name} is unavailable: {stack.not_installed(row, [fault])}")


def _no_npu(imitation: str) -> BackendUnavailableError:
    return BackendUnavailableError(f"This is no NPU: {imitation}.", advice=stack.ALLOW_EMULATOR)


def _open_warm(
    model: Model, driver: Driver, options: Mapping[str, Any], fault: str | None
) -> Runner:
    notes: list[str] = []
    fixed = options.get("fixed_shapes")
    if driver.row.fixed_shapes if fixed is None else fixed:
        model, notes = _with_fixed_shapes(model)
    try:
        runner = _open(model, driver, options, fill=0, warning=fault)
    except ModelError as error:
        if error.code != _FIRST_RUN:
            raise
        # A cached graph that failed is gone by now, and ones suit a model that divides.
        runner = _open(model, driver, options, fill=1)
    _add_notes(runner, *notes)
    return runner


def _with_fixed_shapes(model: Model) -> tuple[Model, list[str]]:
    if model.signature is None or not any(spec.dynamic for spec in model.signature.inputs):
        return model, []
    for spec in model.signature.inputs:
        # An ONNX file stores no size for such an axis, and a height or length of 1 is of no use.
        if model.format == "onnx" and (spec.unknown_rank or -1 in spec.shape[1:]):
            raise ModelError(
                f'This NPU takes only fixed shapes, and "{spec.name}" of {model.name} is {spec}.',
                advice="Fix them with: python -m onnxruntime.tools.make_dynamic_shape_fixed",
            )
    inputs = tuple(replace(spec, shape=spec.smallest_shape) for spec in model.signature.inputs)
    note = "The NPU's graph cannot be resized, so each dynamic dimension is loaded as 1."
    return replace(model, signature=replace(model.signature, inputs=inputs)), [note]


def _open(
    model: Model, driver: Driver, options: Mapping[str, Any], fill: int, warning: str | None = None
) -> Runner:
    opener = runtimes.open_provider if model.format == "onnx" else runtimes.open_delegate
    with cache.graph_cache(model, driver, options.get("cache")) as (caching_driver, notes):
        runner = opener(model, caching_driver, options)
        if warning:
            # A driver that cannot open its device may now end the process, and then what was
            # printed is all that reaches the app.
            _log.warning("%s", warning)
        try:
            _warm_up(runner, fill)
        except (RuntimeError, ValueError, InferenceError, InputError) as error:
            runner.close()
            cause = " ".join(str(error).split())
            raise ModelError(
                f"{driver.title} failed at the first run of {model.name}: {cause}",
                advice="Use a model that this NPU's driver can compile.",
                code=_FIRST_RUN,
                transient=is_shortage(error),
            ) from None
    _add_notes(runner, *notes)
    return runner


def _warm_up(runner: Runner, fill: int) -> None:
    """Many drivers compile only at the first run, which must not count against its timeout."""
    if any(spec.unknown_rank or -1 in spec.shape[1:] for spec in runner.inputs):
        return  # No size is known to be valid.
    inputs = [
        np.full(spec.smallest_shape, b"" if spec.is_string else fill, spec.dtype)
        for spec in runner.inputs
    ]
    runner.run(inputs)
    runner.reset()


def _explained(error: InferenceEngineError, row: Row, fault: str | None) -> InferenceEngineError:
    """A runtime's error with the row's advice, and blaming the device where that is the cause."""
    if error.transient:
        return error
    if error.code == _TOOK_NONE:
        code = _NEEDS_COMPILED if row.compiled_only else _TOOK_NONE
        return error.reworded(error.reason, advice=row.takes, code=code)
    known = next((each for each in row.errors if re.search(each.words, str(error))), None)
    of_device = bool(known and known.device)
    if fault and (of_device or error.code in (_DID_NOT_START, _FIRST_RUN)):
        return BackendUnavailableError(f"{fault} {error.reason}", code=error.code)
    if known is None:
        return error
    if of_device:
        return BackendUnavailableError(error.reason, advice=known.advice, code=error.code)
    return error.reworded(error.reason, advice=known.advice)


def _add_notes(runner: Runner, *notes: str, **changes: str) -> None:
    runner.info = {**runner.info, **changes, "notes": [*runner.info["notes"], *notes]}
