"""Checks that run inside a rewritten ONNX graph, where OpenCV would go on with invalid values.

ONNX has no operator that fails on request. So a check of sizes is an Expand, and any other is a
Reshape of one number to as many as the check's code, which OpenCV's error then quotes.
"""

from __future__ import annotations

import re

RANGE = "got an index or a length that is out of range"
ZERO = "would divide an integer by zero"
CHANNELS = "would resize a batch or channel axis, which OpenCV cannot do"

_INDEXING = (
    *("GatherElements", "GatherND", "Scatter", "ScatterElements", "ScatterND", "RotaryEmbedding"),
    *("Gather", "LSTM", "GRU", "RNN"),
)
_CHECKS = [
    *((kind, RANGE) for kind in _INDEXING),
    *((kind, ZERO) for kind in ("Div", "Mod")),
    ("Resize", CHANNELS),
]
_FIRST_CODE = 7001


def code(kind: str, cause: str) -> int:
    return _FIRST_CODE + _CHECKS.index((kind, cause))


def failed_assertion(message: str) -> str | None:
    """The cause, if this error of OpenCV's comes from one of the checks."""
    if "sz1 == sz2 || sz1 == 1 || sz2 == 1" in message:
        return "an operator got tensors whose sizes do not fit together"
    found = re.search(r"number of elements does not match: (\d+) vs 1\b", message)
    if found and 0 <= (index := int(found[1]) - _FIRST_CODE) < len(_CHECKS):
        return "its {} {}".format(*_CHECKS[index])
    return None
