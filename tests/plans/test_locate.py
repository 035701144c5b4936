import json

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.routing.request import Request
from inference_engine.session.loader import Loader
from inference_engine.tools.compare import compare
from inference_engine.tools.locate import locate
from tests.plans.graphs import X, chain
from tests.support import shared


@pytest.fixture
def find(load, ini):
    def find(model, settings="", inputs=None):
        loader = Loader(ini(f"[ALPHA]\n{settings}"))
        return locate(loader, Request("alpha", source=loader.read(model)), inputs)

    return find


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("miscomputes = NEG SUB", (2, "NEG", "miscomputes", True)),
        ("crashes = MUL\nop fallback = TFLITE", (1, "MUL", "crashes on", True)),
        ("refuses = SUB", (3, "SUB", "refuses", True)),
        ("miscomputes together = ADD NEG", (2, "NEG", "miscomputes", False)),
    ],
)
def test_the_first_departure_is_named(find, four, settings, expected):
    found = find(four, settings)
    assert (found.operator, found.type, found.kind, found.alone) == expected
    assert str(found).startswith("alpha {2} operator {0} ({1})".format(*expected))
    assert json.loads(json.dumps(found.to_dict()))["operator"] == expected[0]


@pytest.mark.parametrize("settings", ["", "refuses alone = MUL"])
def test_a_backend_that_agrees_has_no_departure(find, four, settings):
    assert find(four, settings) is None


def test_given_inputs_are_the_ones_compared(find, four):
    assert "13.0 for 6.0" in find(four, "miscomputes = ADD", [np.full([1, 4], 4.0)]).detail
    with pytest.raises(ie.InputError):
        find(four, inputs=[X.T])


@pytest.mark.parametrize(
    ("key", "said"),
    [
        ("miscomputes", "miscomputes operator 2"),
        pytest.param("hangs", "(NEG): no result within 5 s", marks=pytest.mark.slow),
    ],
)
def test_compare_locates_under_its_own_settings_and_timeout(load, ini, four, key, said):
    loader = Loader(ini("[ALPHA]\nisolation = none"))
    asked = {"backend": "alpha", "device": "cpu", "options": {key: "NEG"}, "timeout": 4}
    (row,) = compare(loader, loader.read(four), locate=True, **asked).rows
    assert said in row.more["located"]


def test_without_a_reference_it_cannot_tell(find, tmp_path):
    with pytest.raises(ie.ModelError, match=r"no reference to compare with.*Mystery"):
        find(chain(tmp_path / "m.tflite", "Mystery"))


def test_only_a_graph_can_be_searched(find):
    with pytest.raises(ie.ModelError, match=r"mnist.onnx is not one .tflite or .circle"):
        find(shared("models/mnist.onnx"))
