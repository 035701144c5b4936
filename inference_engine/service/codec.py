"""Reads one model's requests and writes its answers, faster where they repeat the last one's form.

A client that sends binary tensors sends the same JSON each time, and gets the same back. Checking
and making that anew took a third of the daemon's time for a small request.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from inference_engine.service import kserve
from inference_engine.service.calls import Call
from inference_engine.service.kserve import Inference
from inference_engine.tensors import Array

_LONGEST_KEPT = 1 << 12


class _Request(NamedTuple):
    text: bytes
    size: int
    #: Without its inputs.
    inference: Inference
    tensors: list[tuple[tuple[int, ...], np.dtype[Any], int]]


class _Answer(NamedTuple):
    text: bytes
    outputs: object
    tensors: list[tuple[tuple[int, ...], np.dtype[Any]]]


class Codec:
    """Threads may share it: what it remembers is replaced whole."""

    def __init__(self, call: Call) -> None:
        self._session, self._tensors = call.copy.session, kserve.tensors_of(call.copy.session)
        version = {"digest": call.copy.digest, "revision": call.lease.revision}
        self._header = {"model_name": call.lease.name, "parameters": version}
        self._request: _Request | None = None
        self._answer: _Answer | None = None

    def read(self, body: bytes, json_length: int, room: int) -> Inference:
        last = self._request
        if (
            last
            and (last.size, len(last.text)) == (len(body), json_length)
            and body.startswith(last.text)
        ):
            inputs = [
                np.ndarray(shape, dtype, body, at).copy() for shape, dtype, at in last.tensors
            ]
            return Inference(*last.inference[:2], inputs, *last.inference[3:])
        asked = kserve.read_inference(body, json_length, self._session, self._tensors, room)
        if len(asked.offsets) == len(asked.inputs) and json_length <= _LONGEST_KEPT:
            pairs = zip(asked.inputs, asked.offsets, strict=True)
            tensors = [(array.shape, array.dtype, offset) for array, offset in pairs]
            self._request = _Request(
                body[:json_length], len(body), asked._replace(inputs=[]), tensors
            )
        return asked

    def write(
        self, asked: Inference, results: Sequence[Array], room: int
    ) -> tuple[bytes, int | None]:
        """As `kserve.write_inference`."""
        arrays = [results[position] for _, position, _ in asked.outputs]
        last, tensors = self._answer, [(array.shape, array.dtype) for array in arrays]
        # The very same `outputs` come only from the very same JSON, with the same id.
        if last and last.outputs is asked.outputs and last.tensors == tensors:
            return b"".join([last.text, *map(np.ndarray.tobytes, arrays)]), len(last.text)
        body, json_length = kserve.write_inference(self._header, asked, results, room)
        plain = all(binary for _, _, binary in asked.outputs) and not any(
            a.dtype.hasobject for a in arrays
        )
        if plain and json_length and json_length <= _LONGEST_KEPT:
            self._answer = _Answer(body[:json_length], asked.outputs, tensors)
        return body, json_length
