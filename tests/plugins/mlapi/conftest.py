import numpy as np
import pytest

import inference_engine as ie
from inference_engine.testing import GraphBuilder
from tests.doubles.ml_api import GENERATIONS, build_ml_api
from tests.doubles.stand_in import Controls


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    return {name: build_ml_api(tmp_path_factory.mktemp(name), name) for name in GENERATIONS}


@pytest.fixture(params=GENERATIONS)
def generation(request):
    return request.param


@pytest.fixture
def platform(tmp_path, monkeypatch):
    return Controls(tmp_path, monkeypatch)


@pytest.fixture
def load(libraries, generation, platform, ini):
    """Loads through MLAPI on each generation; in this process, unless a test says otherwise."""

    def load(model, backend="tflite", device=None, more="", **options):
        text = f"[TFLITE]\nAPI framework = MLAPI\n[ARMNN]\nAPI framework = MLAPI\n{more}"
        options = {"isolation": "none", "verify": "no", **options}
        options.setdefault("mlapi_library", libraries[generation])
        return ie.load(model, backend, device, config=ini(text), **options)

    return load


@pytest.fixture
def affine(tmp_path):
    """Writes a model that really computes what the double does: y = 2x + 1."""

    def write(shape=(1, 4), dtype="float32", format="tflite"):
        graph = GraphBuilder(format)
        x = graph.input("x", shape, dtype)
        one = graph.constant(np.ones([1] * len(shape), dtype))
        y = graph.op("ADD", [graph.op("ADD", [x, x]), one], name="y")
        return graph.save(tmp_path / f"affine.{format}", [y])

    return write
