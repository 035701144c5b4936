import pytest

import inference_engine as ie
from tests import batches
from tests.session.helpers import HELD, threads
from tests.support import eventually

gate = batches.gate


@pytest.fixture(autouse=True)
def _no_thread_is_left():
    yield
    eventually(lambda: not threads())


@pytest.fixture
def gated(add, gate, tmp_path):
    gate.shut(HELD)
    defaults = {"size": 1, "gate": gate.path, "log": tmp_path / "log"}
    return lambda **options: ie.Pool(add, "gated", **defaults | options)
