"""Declares the ONE backend: Samsung's onert, through its C API."""

from collections.abc import Mapping
from typing import Any

from inference_engine.errors import BackendUnavailableError
from inference_engine.plugin import HALVES, Backend, Option, Probe, hookimpl
from inference_engine.runner import Model


def _probe(options: Mapping[str, Any]) -> Probe:
    from inference_engine_one.locate import find_library

    try:
        find_library(options.get("library"))
    except BackendUnavailableError as error:
        return Probe(unavailable=str(error))
    return Probe()  # The wheel's version is not the runtime's, which only the library can tell.


def _prepare(model: Model, device: str, options: Mapping[str, Any]) -> Model:
    from inference_engine_one.screen import screen

    return screen(model)


@hookimpl
def inference_engine_backends() -> list[Backend]:
    return [
        Backend(
            name="one",
            runner="inference_engine_one.runner:OneRunner",
            formats={"tflite", "circle"},
            devices={"cpu", "gpu"},
            options=[
                Option(name="library", path=True, help="libonert.so, if it is not found"),
                Option(name="allow_fp16", type=bool, default=False, help="half precision on a GPU"),
            ],
            wants_worker=True,
            wants_verify=True,
            install="pip install onert",
            newest_python=(3, 12),
            probe=_probe,
            prepare=_prepare,
            auto_rank=20,
            framework="mlapi",
            fast_math={"gpu": HALVES},
        )
    ]
