"""A backend like an NPU's: its files tell neither tensors nor operators. One holds a factor."""

from inference_engine.plugin import Backend, Format, hookimpl
from inference_engine.runner import Runner, deliver
from inference_engine.tensors import TensorSpec


@hookimpl
def inference_engine_backends():
    formats = [Format(name="times", extensions=[".times"])]
    return [
        Backend(name="opaque", runner=f"{__name__}:Times", formats=formats, enforces_timeout=True)
    ]


class Times(Runner):
    inputs = (TensorSpec("x", (1, 4), "float32"),)
    outputs = (TensorSpec("y", (1, 4), "float32"),)

    def __init__(self, model, device, options):
        self._factor = int(model.data)

    def run(self, inputs, out=None):
        return deliver([inputs[0] * self._factor], out)
