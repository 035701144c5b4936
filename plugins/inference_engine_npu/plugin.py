"""Declares a backend for each row of the table."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from inference_engine.plugin import Backend, Format, Option, Probe, hookimpl, pairs
from inference_engine_npu.table import DELEGATE, HALF, PROVIDER, ROWS, Row

#: A network that VeriSilicon's tools compiled, with its library. Only the platform ML API runs it.
_NB = Format(name="nb", extensions=[".nb"], files=2)
_DELEGATE_OPTIONS = Option(name="delegate_options", type=pairs, help="key:value, key:value")
_PROVIDER_OPTIONS = Option(name="provider_options", type=pairs, help="key:value, key:value")
_PROVIDER_LIBRARY = Option(name="provider_library", path=True, help="where it is a plugin")
_EVERY_ROW = (
    Option(name="device_node", path=True, help="the NPU's node, to explain a failure"),
    Option(name="emulator", type=bool, default=False, client_may_set=False, help="allow one"),
    Option(name="fixed_shapes", type=bool, help="load a dynamic dimension as 1"),
)


def _options(row: Row) -> Iterator[Option]:
    # Where the table names no library, nothing tells which compiled models it runs.
    unknown = row in (DELEGATE, PROVIDER)
    if "tflite" in row.formats:
        yield Option(name="delegate", path=True, replaces_kernels=unknown, help="its library")
        yield _DELEGATE_OPTIONS
    if "onnx" in row.formats:
        yield Option(name="execution_provider", replaces_kernels=unknown, help="its name")
        yield from (_PROVIDER_OPTIONS, _PROVIDER_LIBRARY)
    half = row.precision == HALF
    yield Option(name="allow_fp16", type=bool, default=half, help="verify it as half precision")
    yield from _EVERY_ROW


def _probe(row: Row, options: Mapping[str, Any]) -> Probe:
    from inference_engine_npu.probe import probe

    return probe(row, options)


@hookimpl
def inference_engine_backends() -> list[Backend]:
    # There is no `install`: a probe gives the row's hint itself, where installing would help.
    return [
        Backend(
            name=row.name,
            runner=f"inference_engine_npu.runner:{row.name}",
            formats=[_NB if name == _NB.name else name for name in row.formats],
            devices={"npu"},
            options=tuple(_options(row)),
            markers=row.markers,
            wants_verify=True,
            takes_irregular_graphs=True,
            takes_external_data=True,
            probe=partial(_probe, row),
            auto_rank=50,
        )
        for row in ROWS.values()
    ]
