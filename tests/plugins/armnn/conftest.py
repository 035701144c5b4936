import contextlib

import pytest

from inference_engine.dispatcher import Dispatcher
from inference_engine.models.formats import make_model
from tests.support import require


@pytest.fixture(scope="module")
def pyarmnn():
    """Opens a model's bytes on the real PyArmNN, in one worker, with no plan or trial before it."""
    require("armnn")
    dispatcher = Dispatcher()
    target = dispatcher.target(
        next(dispatcher.router("armnn", None, {"delegate": "none"}).candidates())
    )
    with contextlib.closing(target.worker()) as worker:
        yield lambda data: contextlib.closing(
            worker.open(target.spec(make_model(["m.tflite"], [data], [])))
        )
