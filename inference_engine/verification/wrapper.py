"""Runners that stand in front of another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from inference_engine.contract import convert, deliver, is_convertible, refine, with_quantization
from inference_engine.errors import ModelError
from inference_engine.runner import Model, Runner
from inference_engine.tensors import Array, Signature, TensorSpec


class Wrapper(Runner):
    """Hands on everything but the runs."""

    def __init__(self, inner: Runner) -> None:
        self.inner = inner
        self.inputs, self.outputs, self.stateful = inner.inputs, inner.outputs, inner.stateful
        self.info, self.isolated = inner.info, inner.isolated

    def ready(self) -> None:
        self.inner.ready()

    def reset(self) -> None:
        self.inner.reset()

    def interrupt(self) -> None:
        self.inner.interrupt()

    def close(self) -> None:
        self.inner.close()

    @property
    def pids(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.inner.pids

    @property
    def observer(self) -> Callable[[str, float, float], object] | None:
        return self.inner.observer

    @observer.setter
    def observer(self, observer: Callable[[str, float, float], object] | None) -> None:
        self.inner.observer = observer

    @property
    def reporter(self) -> Callable[[str, str], object] | None:
        return self.inner.reporter

    @reporter.setter
    def reporter(self, reporter: Callable[[str, str], object] | None) -> None:
        self.inner.reporter = reporter


class StandIn(Wrapper):
    """A compiled file's runner, with the tensors of its `original`. Else a ModelError."""

    def __init__(self, inner: Runner, name: str, original: Model) -> None:
        super().__init__(inner)
        own = original.signature
        assert own is not None
        difference = _difference("input", inner.inputs, own.inputs)
        difference = difference or _difference("output", inner.outputs, own.outputs)
        if inner.stateful != own.stateful:
            difference = "only one of them keeps a state between runs"
        if difference:
            raise ModelError(
                f"{name} does not match {original.name}: {difference}.",
                advice=f"Compile it again from {original.name}, and keep its inputs and outputs.",
            )
        self.inputs = tuple(map(refine, own.inputs, inner.inputs))
        self.outputs = tuple(map(refine, own.outputs, inner.outputs))
        pairs = zip(self.inputs + self.outputs, inner.inputs + inner.outputs, strict=True)
        self._converts = any(outer.dtype != spec.dtype for outer, spec in pairs)

    def run(self, inputs: Sequence[Array], out: Sequence[Array] | None = None) -> list[Array]:
        return self._through(self.inner.run, inputs, out)

    def run_until(
        self,
        deadline: float,
        inputs: Sequence[Array],
        out: Sequence[Array] | None = None,
        limit: str = "timeout",
    ) -> list[Array]:
        return self._through(partial(self.inner.run_until, deadline, limit=limit), inputs, out)

    def _through(
        self, run: Callable[..., list[Array]], inputs: Sequence[Array], out: Sequence[Array] | None
    ) -> list[Array]:
        if not self._converts:
            return run(inputs, out)
        results = run(list(map(convert, inputs, self.inputs, self.inner.inputs)))
        return deliver(list(map(convert, results, self.inner.outputs, self.outputs)), out)


def tensors_of(runner: Runner) -> dict[str, Any]:
    """For `Route.compiled_tensors`."""
    return Signature(inputs=tuple(runner.inputs), outputs=tuple(runner.outputs)).to_dict()


def _difference(side: str, built: Sequence[TensorSpec], own: Sequence[TensorSpec]) -> str | None:
    """Compilers rename tensors and fix dynamic sizes, so neither is a difference."""
    if len(built) != len(own):
        return f"it has {len(built)} {side}{'s' * (len(built) != 1)}, not {len(own)}"
    names = [spec.name for spec in built]
    if names != [spec.name for spec in own] and sorted(names) == sorted(s.name for s in own):
        return f"its {side}s are in another order ({', '.join(names)})"
    for theirs, ours in zip(built, own, strict=True):
        # A file leaves out the shapes of a custom operator's results.
        is_open = theirs.unknown_rank or (side == "output" and not ours.shape)
        settled = refine(ours, theirs).shape
        if not (is_open or (theirs.accepts(settled) and ours.accepts(settled))):
            return f'its {side} "{ours.name}" is {theirs}, not {ours}'
        if not is_convertible(theirs, ours):
            built_as, wanted_as = with_quantization(theirs), with_quantization(ours)
            return f'its {side} "{ours.name}" is {built_as}, not {wanted_as}'
    return None
