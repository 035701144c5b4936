import os

import numpy as np
import pytest

import inference_engine as ie
from tests.onnx_models import over, parse
from tests.support import python, shared

X = np.float32([[1, 2, 3, 4]])
NEGATE = over("y = Neg(a)", [X])


@pytest.mark.parametrize("number", range(3))
def test_auto_takes_it_and_mnist_gives_its_published_outputs(number):
    known = np.load(shared(f"inputs/mnist_test_data_{number}.npz"))
    with ie.load(shared("models/mnist.onnx")) as session:
        assert (session.route.runtime, session.worker_pids) == ("onnxruntime", ())
        (scores,) = session.run(known["inputs"][None])
    np.testing.assert_allclose(scores, known["outputs"], rtol=1e-4, atol=1e-3)


def test_it_is_the_reference_for_onnx():
    with ie.load(NEGATE, "opencv", verify="strict") as session:
        assert any("agrees with onnxruntime" in reason for reason in session.route.reasons)


def test_it_reads_the_example_plugins_section(ini):
    with ie.load(NEGATE, config=ini("[OnnxRuntime]\noptimization = Basic\n")) as session:
        assert "ONNX Runtime optimises at ORT_ENABLE_BASIC." in session.route.reasons
        assert session.outputs[0].shape == (1, 4)


def test_its_telemetry_is_off_before_it_is_imported(tmp_path):
    (tmp_path / "m.onnx").write_bytes(NEGATE)
    (tmp_path / "onnxruntime.py").write_text(
        "import os; print(os.environ['ORT_DISABLE_TELEMETRY'])"
    )
    environment = {k: v for k, v in os.environ.items() if k != "ORT_DISABLE_TELEMETRY"}
    code = "import inference_engine as ie; ie.load('m.onnx', 'onnxruntime')"
    assert python(code, cwd=tmp_path, env=environment).stdout == "1\n"


def test_it_prints_no_warning_of_an_outdated_shape(capfd):
    with ie.load(over("y = Transpose(a)", [X], outputs="float[7] y")) as session:
        assert session.run(X)[0].shape == (4, 1)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("isolation", ["none", "process"])
def test_strings_may_be_text_or_utf8(isolation):
    text = 'g (string[n] a) => (string[n] y) <string[1] k = {"!"}> { y = StringConcat(a, k) }'
    with ie.load(parse(text, 20).SerializeToString(), isolation=isolation) as session:
        for words in ["café", ""], ["café".encode(), b""], np.array(["café", ""]):
            assert session.run(words)[0].tolist() == ["café!", "!"]
        with pytest.raises(ie.InputError, match='"a" must be UTF-8'):
            session.run([b"\xff"])


def test_an_index_out_of_range_is_an_input_error():
    with ie.load(over("y = Gather(k, a)", [np.int64([0])], k=X[0])) as session:
        with pytest.raises(ie.InputError, match="out of data bounds"):
            session.run([4])
        assert session.run([-1])[0].tolist() == [4]


@pytest.mark.parametrize("operator", ["Add", "MatMul", "Concat<axis = 0>", "Gemm"])
def test_shapes_that_do_not_fit_each_other_are_an_input_error(operator):
    square = np.ones((2, 2), "f")
    with ie.load(over(f"y = {operator}(a, b)", [square, square], dynamic=True)) as session:
        with pytest.raises(ie.InputError):
            session.run(np.ones((2, 3), "f"), np.ones((4, 5), "f"))
        assert session.run(square, square)[0].shape[1] == 2


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ("y = Add(a, nothing)", "damaged"),
        ("y = Add(a, y)", "damaged"),
        ("z = Neg(a)", "damaged"),
        ("y = Mystery(a)", None),
        ("y = local.Mystery(a)", None),
    ],
)
def test_a_damaged_graph_is_told_from_an_unknown_operator(body, code):
    with pytest.raises(ie.ModelError, match="ONNX Runtime cannot load") as caught:
        ie.load(over(body, [X]), "onnxruntime")
    assert (caught.value.code, caught.value.transient) == (code, False)
