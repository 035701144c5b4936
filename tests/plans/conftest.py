import pytest

import inference_engine as ie
from tests.plans.graphs import chain


@pytest.fixture
def load(install_plugin, ini, cache):
    """Loads a model on alpha, one of the doubles, under this INI text. It closes what it loaded."""
    install_plugin("doubles", module="tests.plans.doubles")
    sessions = []

    def load(model, text="", backend="alpha", **options):
        sessions.append(ie.load(model, backend, config=ini(text), **options))
        return sessions[-1]

    yield load
    for session in sessions:
        session.close()


@pytest.fixture
def four(tmp_path):
    """ADD, MUL, NEG, SUB: y = -((x + 2) * 2) - 2."""
    return chain(tmp_path / "four.tflite", "ADD", "MUL", "NEG", "SUB")
