"""Loads an external delegate, and counts the operators that it really took."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from typing import Any

from inference_engine.errors import BackendUnavailableError

_ENTRY_POINTS = ("tflite_plugin_create_delegate", "tflite_plugin_destroy_delegate")


def load_delegate(api: Any, library: str, options: Mapping[str, Any] | None) -> Any:
    # Checked here first: where LiteRT finds these faults, its destructor prints a traceback.
    try:
        handle = ctypes.CDLL(library)
    except OSError as error:
        raise BackendUnavailableError(
            f"The delegate library cannot be loaded: {error}. Install it, or correct its path."
        ) from None
    for symbol in _ENTRY_POINTS:
        if not hasattr(handle, symbol):
            raise BackendUnavailableError(
                f"{library} is not a TFLite external delegate: it does not export {symbol}."
            )
    settings = {key: _as_text(value) for key, value in (options or {}).items()}
    try:
        return api.load_delegate(library, settings)
    except ValueError as error:
        reason = str(error).partition("\n")[2].strip().rstrip(".") or "it gave no reason"
        raise BackendUnavailableError(
            f"The delegate {library} did not start: {reason}.",
            advice="Check its device and its options.",
            code="did-not-start",
        ) from None


def count_delegated(interpreter: Any) -> tuple[int, int]:
    """How many of the main graph's operators a delegate took, and how many there are.

    Call it before `allocate_tensors`, which adds XNNPACK's partitions to the list.
    """
    if not hasattr(interpreter, "_get_ops_details"):
        raise BackendUnavailableError(
            "This TFLite runtime cannot list its operators, so nothing would show whether the "
            "delegate does any work. Install ai-edge-litert, or tflite_runtime 2.14."
        )
    nodes = interpreter._get_ops_details()
    originals = [node for node in nodes if node["op_name"] != "DELEGATE"]
    producers = {int(tensor): node for node in originals for tensor in node["outputs"]}
    taken: set[int] = set()
    for partition in (node for node in nodes if node["op_name"] == "DELEGATE"):
        boundary = set(map(int, partition["inputs"]))
        pending = list(map(int, partition["outputs"]))
        while pending:
            tensor = pending.pop()
            node = None if tensor in boundary else producers.get(tensor)
            if node is not None and node["index"] not in taken:
                taken.add(node["index"])
                pending.extend(map(int, node["inputs"]))
    return len(taken), len(originals)


def _as_text(value: Any) -> str:
    """Delegates parse booleans in lower case only, and a call's True arrives here as text."""
    text = str(value)
    return text.lower() if text in ("True", "False") else text
