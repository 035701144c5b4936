import pytest

import inference_engine as ie
from tests.doubles.npu_engine import VARIANTS, build_npu_engine
from tests.doubles.stand_in import Controls, write_model
from tests.support import missing


@pytest.fixture(scope="session")
def engines(tmp_path_factory):
    try:
        import cffi  # noqa: F401
    except ImportError:
        missing("cffi is not installed")
    return {v: build_npu_engine(tmp_path_factory.mktemp("npu-engine"), v) for v in VARIANTS}


@pytest.fixture(params=VARIANTS, ids="layout{}".format)
def engine(request, engines):
    return engines[request.param]


@pytest.fixture
def driver(tmp_path, monkeypatch):
    return Controls(tmp_path, monkeypatch)


@pytest.fixture
def tvn(tmp_path):
    """y = 2x + 1, from uint8[1,2,3,1] to uint8[1,1,1,6]."""
    return write_model(tmp_path / "model.tvn")


@pytest.fixture
def load(engine, driver, tvn, ini):
    """Loads on each double in turn; in this process, unless a test asks for the worker."""

    def load(model=tvn, isolation="none", **options):
        return ie.load(model, device="npu", config=ini(engine.ini), isolation=isolation, **options)

    return load
