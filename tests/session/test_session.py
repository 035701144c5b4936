"""The tensor contract, in process and through MLAPI's worker."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import inference_engine as ie
from inference_engine.tensors import Quantization
from inference_engine.testing import GraphBuilder
from tests.support import add_model, counter_model, python, quantized_model

X = np.array([[1, 2, 3, 4]], np.float32)
Y = [[3, 4, 5, 6]]


@pytest.fixture(scope="module", params=["tflite", "mlapi"])
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def session(backend, tmp_path_factory):
    with ie.load(add_model(tmp_path_factory.mktemp("m") / "add.tflite"), backend) as session:
        yield session


def identity(path, shape, dtype, quantization=None):
    graph = GraphBuilder()
    return graph.save(path, [graph.input("image", shape, dtype, quantization)])


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def test_specs_are_the_files_own(session):
    assert session.inputs == (ie.TensorSpec("x", (1, 4), np.dtype("float32")),)
    assert session.outputs == (ie.TensorSpec("y", (1, 4), np.dtype("float32")),)


@pytest.mark.parametrize(
    "value",
    [
        X,
        {"x": X},
        X.tolist(),
        [[1, 2, 3, 4]],
        X.astype(np.float64),
        X.astype(np.float16),
        X.astype(">f4"),
        np.repeat(X, 2, axis=1)[:, ::2],
        X[:, ::-1].copy()[:, ::-1],
        read_only(X),
        np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(1, 4),
        np.ma.masked_array(X),
    ],
)
def test_any_form_of_the_right_numbers_works(session, value):
    before = copy.deepcopy(value)
    session.run(X * 0)  # So that an array like this one takes the short path.
    (y,) = session.run(value)
    assert (type(y), y.dtype, y.tolist()) == (np.ndarray, np.float32, Y)
    np.testing.assert_equal(value, before)


def test_the_caller_owns_the_outputs(session):
    (first,) = session.run(X)
    session.run(X * 10)[0][:] = 0
    assert first.tolist() == session.run(X)[0].tolist() == Y


@pytest.mark.parametrize("target", [np.zeros((1, 4), "f"), np.zeros((1, 8), "f")[:, ::2]])
def test_out_is_written_and_returned(session, target):
    assert session.run(X, out=[target])[0] is target
    session.run(X * 10)
    assert target.tolist() == Y


@pytest.mark.parametrize(
    ("arguments", "out", "words"),
    [
        ((), None, r'takes 1 input \("x" float32\[1,4\]\), got 0'),
        ((X, X), None, "got 2"),
        (({"xx": X},), None, 'no input "xx". Did you mean x'),
        (({},), None, 'Input "x" is missing'),
        ((X[0],), None, r"needs float32\[1,4\], got float32\[4\]. The batch axis is missing"),
        ((X[None],), None, "one axis too many"),
        ((X.repeat(3, 0),), None, "batch size is fixed at 1"),
        ((X.reshape(4, 1),), None, "reshape"),
        ((X.astype(np.uint8),), None, r"got uint8\[1,4\]. Convert it"),
        (([X[0].astype(np.uint8)],), None, "Convert it"),
        ((X.astype(complex),), None, "got complex128"),
        ((X.astype(float) * 1e300,), None, "too large for float32"),
        (([[1, 2], [3]],), None, "no array"),
        (("cat.jpg",), None, "not numbers"),
        ((None,), None, "not numbers"),
        ((X,), X.copy(), "must be a list of 1 output"),
        ((X,), [[0, 0, 0, 0]], "must be a NumPy array"),
        ((X,), [np.zeros((1, 4))], r"needs float32\[1,4\], got float64"),
        ((X,), [np.zeros(4, "f")], r"got float32\[4\]"),
        ((X,), [read_only(X)], "read-only"),
        ((X,), [X], "shares memory"),
    ],
)
def test_a_wrong_call_says_why_and_leaves_the_session_usable(session, arguments, out, words):
    with pytest.raises(ie.InputError, match=words):
        session.run(*arguments, out=out)
    assert session.run(X)[0].tolist() == Y


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (np.zeros((1, 3, 8, 6), "B"), r"NCHW: use x.transpose\(0, 2, 3, 1\)"),
        (np.zeros((3, 8, 6), "B"), r"NCHW: use x\[None\].transpose"),
        (np.zeros((1, 8, 6, 3), "f"), "quantised .* float_io=True"),
        (np.full((1, 8, 6, 3), 256), "values from 256 to 256, which do not fit 0 to 255"),
        (np.full((1, 8, 6, 3), -1, "b"), "do not fit"),
    ],
)
def test_the_likely_slip_is_named(tmp_path, value, words):
    model = identity(tmp_path / "m.tflite", [1, 8, 6, 3], "uint8", Quantization(0.5, 3))
    with pytest.raises(ie.InputError, match=words):
        ie.load(model).run(value)


@pytest.mark.parametrize("dtype", ["q", "l", ">i8", "B"])
def test_integers_that_fit_are_converted(tmp_path, dtype):
    session = ie.load(identity(tmp_path / "m.tflite", [2], "int64"))
    for _ in range(2):
        assert session.run(np.array([1, 200], dtype))[0].tolist() == [1, 200]


def test_inputs_go_by_order_or_by_name(tmp_path, backend):
    graph = GraphBuilder()
    a, b = graph.input("a", []), graph.input("b", [])
    model = graph.save(tmp_path / "m.tflite", [graph.op("SUB", [a, b]), b])
    with ie.load(model, backend) as session:
        for outputs in (session.run(5, 3.0), session.run({"b": 3.0, "a": np.float32(5)})):
            assert [(type(y), y.tolist()) for y in outputs] == [(np.ndarray, 2), (np.ndarray, 3)]
        with pytest.raises(ie.InputError, match=r"run\(\*inputs\)"):
            session.run([5.0, 3.0])


def test_a_dynamic_dimension_follows_the_input(tmp_path, backend):
    with ie.load(add_model(tmp_path / "m.tflite", (-1, 4)), backend) as session:
        assert session.inputs[0].shape == session.outputs[0].shape == (-1, 4)
        for batch in (1, 3, 3, 100_000, 0, 2):
            x = np.arange(batch * 4, dtype=np.float32).reshape(batch, 4)
            np.testing.assert_array_equal(session.run(x)[0], x + 2, strict=True)
        with pytest.raises(ie.InputError, match=r"must be float32\[1,4\] for this input"):
            session.run(X, out=[np.zeros((2, 4), "f")])
        assert session.run(X, out=[np.zeros((1, 4), "f")])[0].tolist() == Y


def test_shapes_that_the_model_cannot_combine_leave_the_session_usable(tmp_path, backend):
    graph = GraphBuilder()
    a, b = graph.input("a", [-1]), graph.input("b", [-1])
    with ie.load(graph.save(tmp_path / "m.tflite", [graph.op("ADD", [a, b])]), backend) as session:
        for _ in range(2):
            with pytest.raises((ie.InputError, ie.InferenceError)):
                session.run([1, 2], [1, 2, 3])
            assert session.run([1, 2], [3, 4])[0].tolist() == [4, 6]


def test_float_io_quantises_and_dequantises(tmp_path, backend):
    model = quantized_model(tmp_path / "m.tflite")
    with ie.load(model, backend) as raw, ie.load(model, backend, float_io=True) as real:
        assert raw.inputs[0].quantization == ie.Quantization(0.5, 10)
        assert raw.run([[10, 12, 0, 30]])[0].tolist() == [[20, 22, 10, 40]]
        assert real.inputs[0] == ie.TensorSpec("x", (1, 4), np.dtype("float32"))
        out = [np.zeros((1, 4), "f")]
        # 1.25 rounds away from zero to 1.5, and -1000 saturates at (-128 - 10) / 2.
        assert real.run([[0, 1.25, -5, -1000]], out=out)[0].tolist() == [[0, 3, -10, -138]]
        assert out[0][0, 1] == 3
        with pytest.raises(ie.InputError, match="NaN"):
            real.run(X * np.nan)


@given(st.floats(-60, 50), st.sampled_from(["int8", "int16"]))
def test_quantising_loses_at_most_half_a_step(value, dtype):
    per_channel = Quantization((0.5, 2.0), (3, -4), axis=1)
    real = np.full((1, 2), value)
    restored = per_channel.dequantize(per_channel.quantize(real, np.dtype(dtype)))
    assert (abs(restored - real) <= [0.25, 1.0]).all()


def test_reset_clears_a_stateful_model(tmp_path, backend):
    with ie.load(counter_model(tmp_path / "m.tflite"), backend) as session:
        assert session.stateful
        assert [session.run(X)[0][0, 1] for _ in range(3)] == [2, 4, 6]
        session.reset()
        assert session.run(X)[0][0, 1] == 2


def test_a_resize_never_clears_state_in_silence(tmp_path, backend):
    graph = GraphBuilder()
    x, one = graph.input("x", [1, -1, 1]), graph.constant(np.ones((1, 1), "f"))
    state = graph.tensor("state", [1, 1])
    graph.graph.tensors[state].isVariable = True
    operands = [x, one, one, graph.constant(np.zeros(1, "f")), state]
    total = graph.op("UNIDIRECTIONAL_SEQUENCE_RNN", operands)
    graph.graph.operators[0].builtinOptionsType = graph.schema.BuiltinOptions.SequenceRNNOptions
    graph.graph.operators[0].builtinOptions = graph.schema.SequenceRNNOptionsT()
    with ie.load(graph.save(tmp_path / "m.tflite", [total]), backend) as session:
        assert session.run(np.ones((1, 2, 1)))[0].max() == 2
        with pytest.raises(ie.InputError, match="would clear the state"):
            session.run(np.ones((1, 3, 1)))
        assert session.run(np.ones((1, 2, 1)))[0].max() == 4
        session.reset()
        assert session.run(np.ones((1, 3, 1)))[0].max() == 3


def test_threads_may_share_a_session(session):
    def work(n):
        return all((session.run(X + n)[0] == X + n + 2).all() for _ in range(200))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, range(8)))


def test_closing_twice_is_harmless_and_use_afterwards_is_an_error(add, backend):
    session = ie.load(add, backend)
    session.close()
    session.close()
    for call in (lambda: session.run(X), lambda: session.run([1]), session.reset):
        with pytest.raises(ie.InferenceError, match="closed"):
            call()


def test_a_runtimes_own_exception_is_wrapped(add, faulty):
    with pytest.raises(ie.InferenceError, match="faulty failed: RuntimeError: status 1"):
        ie.load(add, "faulty").run(np.full((1, 4), -1009.0))


def test_the_library_keeps_off_stdout(add, backend):
    code = "import sys, inference_engine as ie; ie.load(*sys.argv[1:]).run([[1, 2, 3, 4]])"
    result = python(code, add, backend)
    assert (result.returncode, result.stdout) == (0, "")


@pytest.mark.parametrize(
    ("shape", "given", "hint"),
    [
        ((1, 8, 8, 3), np.zeros((1, 8, 8, 3), np.uint8), "/ 255"),
        ((15600,), np.zeros(15600, np.int16), "audio is x.astype('float32') / 32768"),
        ((15600,), np.zeros(16000, np.float32), "takes 15,600 values at a time, not 16,000"),
        ((1, 15600), np.zeros(16000, np.float32), "takes 15,600 values at a time, not 16,000"),
        ((1, 49, 40), np.zeros((1, 40, 49), np.float32), "transpose it"),
        ((1, 49, 40), np.zeros((3, 49, 40), np.float32), "run the samples in turn"),
    ],
)
def test_a_hint_fits_the_input(tmp_path, shape, given, hint):
    with pytest.raises(ie.InputError) as refusal:
        ie.load(add_model(tmp_path / "m.tflite", shape)).run(given)
    assert hint in str(refusal.value)


def test_an_error_is_not_transient_for_what_the_app_was_handling():
    try:
        raise MemoryError
    except MemoryError:
        with pytest.raises(ie.ModelError) as refusal:
            ie.load(b"junk")
    assert refusal.value.transient is False
