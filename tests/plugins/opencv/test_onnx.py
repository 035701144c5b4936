import dataclasses

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.runner import Model, RunnerSpec, open_runner
from inference_engine.tensors import Signature, TensorSpec
from tests.plugins.opencv.reference import alone
from tests.support import missing, shared

RUNNER = "inference_engine_opencv.runner:open_opencv"


@pytest.fixture
def write(tmp_path):
    """Writes an .onnx from a graph in ONNX's text syntax."""
    try:
        import onnx.parser
    except ImportError:
        missing("onnx is not installed")

    def write(text):
        header = '<ir_version: 8, opset_import: ["" : 17]>'
        onnx.save(onnx.parser.parse_model(header + text), tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return write


@pytest.mark.parametrize("number", range(3))
def test_mnist_gives_its_published_outputs(write, number):
    case = np.load(shared(f"inputs/mnist_test_data_{number}.npz"))
    with ie.load(shared("models/mnist.onnx"), "opencv") as session:
        assert str(session.inputs[0]) == "float32[1,1,28,28]"
        (scores,) = session.run(case["inputs"][None])
    np.testing.assert_allclose(scores, case["outputs"], rtol=1e-4, atol=1e-3)


def test_outputs_keep_the_files_order_and_layout(write):
    path = write("""g (float[1,2,2,2] a, float[1,2,2,2] b) => (float[1,2,2,2] z, float[1,2,2,2] y) {
        y = Sub(a, b)
        z = Neg(y)
    }""")
    a = np.arange(8, dtype=np.float32).reshape(1, 2, 2, 2)
    with alone(path, "opencv") as session:
        first = session.run(a, 3 * a)
        session.run(a, a)
    np.testing.assert_array_equal(first, [2 * a, -2 * a])


@pytest.mark.parametrize(
    ("kind", "dtype", "value"),
    [
        ("int32", "int32", 2**24 + 1),
        ("int64", "int64", 2**55 + 1),
        ("uint8", "uint8", 100),
        ("double", "float64", 1 + 1e-12),
    ],
)
def test_numbers_keep_their_type_and_every_bit(write, kind, dtype, value):
    with alone(write(f"g ({kind}[1] x) => ({kind}[1] y) {{ y = Add(x, x) }}"), "opencv") as session:
        (y,) = session.run(np.array([value], dtype))
    assert (y.dtype, y.tolist()) == (dtype, [2 * value])


def test_dynamic_sizes_follow_the_input_and_must_fit_together(write):
    path = write("g (float[n,m] a, float[k,m] b) => (float[n,m] y) { y = Add(a, b) }")
    with alone(path, "opencv") as session:
        with pytest.raises(ie.InputError, match=r"\[\(2, 3\), \(3, 3\)\].*Incompatible"):
            session.run(np.ones((2, 3)), np.ones((3, 3)))  # OpenCV would drop a row.
        assert session.run([[1, 2], [3, 4]], [[10, 20]])[0].tolist() == [[11, 22], [13, 24]]


def test_an_image_smaller_than_the_kernel_is_an_input_error(write):
    ones = ", ".join(["1"] * 400)
    path = write(f"""g (float[1,1,h,w] x) => (float[1,1,?,?] y)
        <float[1,1,20,20] kernel = {{{ones}}}> {{ y = Conv(x, kernel) }}""")
    with alone(path, "opencv") as session:
        with pytest.raises(ie.InputError, match='"y" would hold no numbers'):
            session.run(np.ones((1, 1, 19, 19)))
        assert session.run(np.ones((1, 1, 20, 21)))[0].tolist() == [[[[400, 400]]]]


def test_a_shape_that_the_file_leaves_out_is_learnt(write):
    with alone(write("g (float[2,3] x) => (float[] y) { y = Transpose(x) }"), "opencv") as session:
        assert session.outputs[0].shape == (3, 2)


def test_an_output_unlike_its_declaration_is_refused(write):
    with pytest.raises(ie.ModelError, match=r"gave float32\[3,2\] .* declares as float32\[2,3\]"):
        alone(write("g (float[2,3] x) => (float[2,3] y) { y = Transpose(x) }"), "opencv")


def test_a_constant_output_is_a_tensor(write):
    path = write("""g (float[2] x) => (float[2] y, float[2] c) {
        y = Neg(x)
        c = Constant <value = float[2] {4, 5}> ()
    }""")
    with alone(path, "opencv") as session:
        assert [y.tolist() for y in session.run([1, 2])] == [[-1, -2], [4, 5]]


def test_an_unknown_operator_is_named(write):
    with pytest.raises(ie.ModelError, match=r"OpenCV cannot run model.onnx: .*Mystery"):
        alone(write("g (float[2] x) => (float[2] y) { y = Mystery(x) }"), "opencv")


def test_without_the_onnx_package_the_error_says_to_install_it(write):
    data = write("g (float[2] x) => (float[2] y) { y = Neg(x) }").read_bytes()
    model = Model(format="onnx", data=data)
    with pytest.raises(ie.BackendUnavailableError, match="pip install onnx"):
        open_runner(RunnerSpec(runner=RUNNER, model=model))
    x, y = (TensorSpec(name, (2,), "float32") for name in "xy")
    model = dataclasses.replace(model, signature=Signature(inputs=(x,), outputs=(y,)))
    runner = open_runner(RunnerSpec(runner=RUNNER, model=model))
    assert runner.run([np.float32([1, 2])])[0].tolist() == [-1, -2]
