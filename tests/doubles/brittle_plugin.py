"""The backend `brittle`, which a test can break from outside.

Its `switches` is a directory. While `crash` is in it every run aborts, and while `hold` is, a load
leaves `held` there and waits.
"""

import os
import time
from pathlib import Path

from inference_engine.plugin import Backend, Option, hookimpl
from inference_engine_tflite.runner import TFLiteRunner


class BrittleRunner(TFLiteRunner):
    def __init__(self, model, device, options):
        self._switches = Path(options["switches"])
        while (self._switches / "hold").exists():
            (self._switches / "held").touch()
            time.sleep(0.005)
        super().__init__(model, device, options)

    def run(self, inputs, out=None):
        if (self._switches / "crash").exists():
            os.abort()
        return super().run(inputs, out)


@hookimpl
def inference_engine_backends():
    return [
        Backend(
            name="brittle",
            runner=f"{__name__}:BrittleRunner",
            formats={"tflite"},
            options=[Option(name="switches", path=True)],
            wants_worker=True,
            takes_irregular_graphs=True,
        )
    ]
