import contextlib

import pytest

from inference_engine.models.formats import make_model
from inference_engine.routing.request import Request
from inference_engine.session.loader import Loader
from tests.support import require


@pytest.fixture(scope="module")
def pyarmnn():
    """Opens a model's bytes on the real PyArmNN, in one worker, with no plan or trial before it."""
    require("armnn")
    loader = Loader()
    target = loader.bind(Request("armnn", options={"delegate": "none"}))
    with contextlib.closing(target.worker()) as worker:
        yield lambda data: contextlib.closing(
            worker.open(target.spec(make_model(["m.tflite"], [data], [])))
        )
