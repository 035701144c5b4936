"""`inference-engine inspect`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from inference_engine.cli import common
from inference_engine.config.registry import discover
from inference_engine.errors import printable
from inference_engine.models.files import peek_file
from inference_engine.models.reader import read_source
from inference_engine.tensors import TensorSpec, type_name
from inference_engine.tools.inspect import inspect

_SIDES = ("input", "output")


def command(
    model: common.ModelArgument,
    signature: common.SignatureOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Show a model's format, tensors, signatures, metadata and operators."""
    reports = inspect(
        read_source(common.model_paths(model), discover().formats, signature, peek_file)
    )
    if as_json:
        common.print_json({"models": reports})
        return
    for position, report in enumerate(reports):
        if position:
            print()
        _print(report)


def _print(report: dict[str, Any]) -> None:
    stateful = ", stateful" if report["stateful"] else ""
    print(f"{printable(report['name'])}: {report['format']}, {report['bytes']:,} bytes{stateful}\n")
    if report["inputs"] is None:
        print("Its tensors are known only once its runtime has loaded it.")
        return
    rows = [
        (f"{side} {index}", spec.name, _type(spec, side), spec.quantization or "none")
        for side in _SIDES
        for index, spec in enumerate(map(TensorSpec.from_dict, report[f"{side}s"]))
    ]
    common.print_table(("tensor", "name", "type", "quantisation"), rows)
    _print_any(("signature", "tensor", "name", "type"), [*_signature_rows(report)])
    if metadata := report["metadata"]:
        _print_any(("metadata", "value"), [*_metadata_rows(metadata)])
    if counts := report["operators"]:
        _print_any(("operator", "count"), [*counts.items(), ("all", sum(counts.values()))])


def _print_any(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    if rows:
        print()
        common.print_table(header, rows)


def _type(spec: TensorSpec, side: str) -> str:
    if not spec.unknown_rank:
        return str(spec)
    shape = "any shape" if side == "input" else "shape unknown until loaded"
    return f"{type_name(spec.dtype)}, {shape}"


def _signature_rows(report: Mapping[str, Any]) -> Iterator[tuple[str, ...]]:
    for title, entry in report["signatures"].items():
        if title == report["signature"] and len(report["signatures"]) > 1:
            title += " (shown above)"
        for side in _SIDES:
            for index, (name, spec) in enumerate(entry[f"{side}s"].items()):
                yield title, f"{side} {index}", name, _type(TensorSpec.from_dict(spec), side)
                title = ""


def _metadata_rows(metadata: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    if metadata["name"]:
        yield "name", metadata["name"]
    for side in _SIDES:
        for index, tensor in enumerate(metadata[f"{side}s"]):
            facts = [tensor["role"] or tensor["name"]]
            facts += [
                f"{key} {' '.join(f'{number:g}' for number in tensor[key])}"
                for key in ("mean", "std")
                if tensor[key]
            ]
            yield f"{side} {index}", ", ".join(filter(None, facts))
    if labels := metadata["labels"]:
        more = "; ..." if len(labels) > 4 else ""
        yield "labels", f"{len(labels):,}: {'; '.join(labels[:4])}{more}"
    for key, value in metadata["properties"].items():
        yield key, value if len(value) <= 70 else f"{value[:67]}..."
