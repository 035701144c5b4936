"""The backend `gated`: the faulty one, which a test can also hold up or take away.

Its `gate` is a directory. While `shut` is in it, a run whose first value is at least the number in
that file leaves `held` there and waits. While `unplugged` is in it, loading fails.
"""

import contextlib
import time
from pathlib import Path

from inference_engine.errors import BackendUnavailableError
from inference_engine.plugin import Backend, Option, hookimpl
from tests.doubles.faulty_runner import FaultyRunner

#: The trial of `max batch` sends larger values, and must not be held.
_OUTLIER = 1e9


class GatedRunner(FaultyRunner):
    def __init__(self, model, device, options):
        self._gate = Path(options["gate"])
        if (self._gate / "unplugged").exists():
            raise BackendUnavailableError("the device is unplugged")
        super().__init__(model, device, options)

    def run(self, inputs, out=None):
        with contextlib.suppress(FileNotFoundError):
            while float((self._gate / "shut").read_text()) <= inputs[0].flat[0] < _OUTLIER:
                (self._gate / "held").touch()
                time.sleep(0.005)
        return super().run(inputs, out)


@hookimpl
def inference_engine_backends():
    return [
        Backend(
            name="gated",
            runner="tests.doubles.gated_plugin:GatedRunner",
            formats={"tflite"},
            options=[Option(name=name) for name in ("gate", "at_load", "plant", "log")],
            takes_irregular_graphs=True,
        )
    ]
