"""`inference-engine inspect`."""

from __future__ import annotations

from typing import Any

from inference_engine.cli import common
from inference_engine.dispatch.registry import discover
from inference_engine.models.reader import read_source
from inference_engine.tensors import TensorSpec
from inference_engine.tools.inspect import inspect


def command(model: common.ModelArgument, as_json: common.JsonOption = False) -> None:
    """Show a model's format, tensors, quantisation and operators."""
    reports = inspect(read_source(common.model_paths(model), discover().formats))
    if as_json:
        common.print_json({"models": reports})
        return
    for position, report in enumerate(reports):
        print(end="\n" * bool(position))
        _print(report)


def _print(report: dict[str, Any]) -> None:
    stateful = ", stateful" if report["stateful"] else ""
    print(f"{report['name']}: {report['format']}, {report['bytes']:,} bytes{stateful}\n")
    if report["inputs"] is None:
        hint = " Install the onnx package to read them." * (report["format"] == "onnx")
        print(f"Its tensors are known only once its runtime has loaded it.{hint}")
        return
    rows = [
        (f"{side} {index}", spec.name, spec, spec.quantization or "none")
        for side in ("input", "output")
        for index, spec in enumerate(map(TensorSpec.from_dict, report[f"{side}s"]))
    ]
    common.print_table(("tensor", "name", "type", "quantisation"), rows)
    if operators := report["operators"]:
        print()
        common.print_table(
            ("operator", "count"), [*operators.items(), ("all", sum(operators.values()))]
        )
