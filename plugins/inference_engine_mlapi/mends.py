"""Changes the private copy of a model where a filter would get it wrong or die of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from inference_engine.models.schema import Editor, mended, read_outline
from inference_engine.runner import Model, Runner, deliver
from inference_engine.tensors import Array
from inference_engine_mlapi.library import CallError

_SHAPE, _RANK = 77, 110


def without_dynamic_sizes(model: Model) -> Model:
    """The nnfw filter takes -1 for a size, and asks for gigabytes. It can resize without it."""
    editor = _edit(model)
    for graph in editor.subgraphs():
        for tensor in graph.tensors:
            tensor.shapeSignature = None
    return replace(model, data=editor.pack())


def unwritten_outputs(model: Model) -> Iterator[tuple[int, str]]:
    """The position and kind of each output that the tensorflow-lite filter would leave unwritten.

    It points the output tensors at its own buffers, which only an operator's run then fills.
    """
    graph = read_outline(model.buffer)[0]
    varying = set(graph.inputs)
    for operator in graph.operators:
        # TFLite may compute any other once, when it prepares the graph.
        if operator.code not in (_SHAPE, _RANK) and not varying.isdisjoint(operator.inputs):
            varying.update(operator.outputs)
    for position, index in enumerate(graph.outputs):
        if index in graph.inputs:
            yield position, "an input"
        elif graph.tensors[index].constant:
            yield position, "a constant"
        elif index not in varying:
            raise CallError(f"its filter may not write output {position}, which never varies")
        elif index in graph.outputs[:position]:
            yield position, "listed twice"


def open_tflite(model: Model, open_filter: Callable[[Model], Runner]) -> Runner:
    model, counted = mended(model, zeroes_rows=True)
    unwritten = dict(unwritten_outputs(model))
    if not counted and not unwritten:
        return open_filter(model)
    return _Completed(model, open_filter, list(unwritten), counted)


class _Completed(Runner):
    """Gives the outputs that the filter is not asked for, and zeroes a detector's unused rows."""

    def __init__(
        self,
        model: Model,
        open_filter: Callable[[Model], Runner],
        unwritten: list[int],
        counted: list[tuple[int, list[int]]],
    ) -> None:
        super().__init__(model, "", {})
        assert model.signature is not None
        self._counted = counted
        asked = [n for n in range(len(self.outputs)) if n not in unwritten]
        #: For each output, its place among the filter's outputs, the inputs and the constants.
        self._places, self._constants = asked, list[Array]()
        if unwritten:
            editor = _edit(model)
            indices = editor.graph.outputs
            editor.graph.outputs = [indices[n] for n in asked]
            pool = editor.graph.outputs + editor.graph.inputs
            for index, spec in zip(indices, self.outputs, strict=True):
                if index not in pool:
                    pool.append(index)
                    value = np.frombuffer(editor.data(index), spec.dtype)
                    self._constants.append(value.reshape(spec.shape))
            self._places = list(map(pool.index, indices))
            editor.tree.signatureDefs = None
            signature = replace(model.signature, outputs=tuple(self.outputs[n] for n in asked))
            model = replace(model, data=editor.pack(), signature=signature)
        self._filter = open_filter(model) if asked else None
        self.info = {"provider": "platform", "notes": ["No output needs the platform's filter."]}
        if self._filter:
            self.inputs, self.info = self._filter.inputs, self._filter.info
            known = (*self._filter.outputs, *self.inputs)
            self.outputs = tuple(
                replace(known[place], name=spec.name) if place < len(known) else spec
                for place, spec in zip(self._places, self.outputs, strict=True)
            )

    def run(self, inputs: Sequence[Array], out: Sequence[Array] | None = None) -> list[Array]:
        pool = [*(self._filter.run(inputs) if self._filter else ()), *inputs, *self._constants]
        results = [pool[place].copy() for place in self._places]
        for count, rows in self._counted:
            for found in (results[position] for position in rows if results[position].ndim > 1):
                found[:, int(results[count].item()) :] = 0
        return deliver(results, out)

    def close(self) -> None:
        if self._filter:
            self._filter.close()


def _edit(model: Model) -> Editor:
    try:
        return Editor.open(model.buffer, model.format)
    except ImportError as error:
        raise CallError(f"this Python cannot rewrite the model for its filter ({error})") from None
