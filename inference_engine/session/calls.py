"""Puts an app's call to a runner, through float_io where the app asked for that."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

from inference_engine.errors import InferenceEngineError, InferenceError, InputError
from inference_engine.runner import Runner, deliver
from inference_engine.session import checks
from inference_engine.session.recovery import Opened
from inference_engine.tensors import Array, TensorSpec


def check_is_dict(inputs: object) -> None:
    if not isinstance(inputs, Mapping):
        raise InputError(
            f"infer takes a dict of inputs by name, not a {type(inputs).__name__}.",
            advice="To pass arrays in order, use run.",
        )


def trial(inputs: Sequence[Array], opened: Opened) -> None:
    runner, float_io = opened.runner, opened.route.options["float_io"]
    specs = list(map(checks.as_float, runner.inputs)) if float_io else runner.inputs
    try:
        caller(runner, float_io)(checks.check_inputs(inputs, specs))
    except InferenceEngineError:
        raise
    except Exception as error:
        raise InferenceError(f"Its trial run failed: {type(error).__name__}: {error}") from error


def caller(runner: Runner, float_io: bool) -> Callable[..., list[Array]]:
    if float_io and any(spec.quantization for spec in (*runner.inputs, *runner.outputs)):
        return with_float_io(runner.run, runner.inputs, runner.outputs)
    return runner.run


def with_float_io(
    stored: Callable[..., list[Array]], takes: Collection[TensorSpec], gives: Collection[TensorSpec]
) -> Callable[..., list[Array]]:
    def run(inputs: Sequence[Array], out: Sequence[Array] | None = None) -> list[Array]:
        results = stored(list(map(checks.quantize, inputs, takes)))
        return deliver(list(map(checks.dequantize, results, gives)), out)

    return run
