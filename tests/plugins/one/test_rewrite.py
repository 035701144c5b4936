"""What onert alone gets wrong for some values, or crashes on, is made right or fails clearly."""

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.models.schema import pack
from inference_engine.tensors import Quantization
from inference_engine.testing import GraphBuilder
from tests.plugins.opencv.reference import alone
from tests.support import shared

TABLE = np.arange(15, dtype=np.float32).reshape(5, 3)
OUT_OF_RANGE = "an index of a GATHER or SLICE is out of range, or an integer divisor is zero"


def grouped(graph, dtype, groups, image, kernel):
    numbers, channels = np.random.default_rng(0), 2 * groups
    shape = channels, *kernel, 3
    steps = result = None
    if dtype == "float32":
        weights = graph.constant(numbers.normal(size=shape).astype("f"))
        bias = graph.constant(numbers.normal(size=channels).astype("f"))
    else:
        steps, result = Quantization(0.5, 3), Quantization(8.0, 60)
        own = Quantization(0.1, 128)
        if dtype == "int8":
            own = Quantization(tuple(np.linspace(0.05, 0.2, channels)), (0,) * channels, 0)
        values = numbers.integers(-9, 9, shape) + (128 if dtype == "uint8" else 0)
        weights = graph.constant(values.astype(dtype), quantization=own)
        scale = Quantization(np.multiply(own.scale, 0.5), np.multiply(own.zero_point, 0), own.axis)
        bias = graph.constant(numbers.integers(-99, 99, channels, "i4"), quantization=scale)
    x = graph.input("x", [*image, 3 * groups], dtype, steps)
    options = {"strideH": 1, "strideW": 1, "fusedActivationFunction": 1, "quantization": result}
    return graph.build([graph.op("CONV_2D", [x, weights, bias], [*image, channels], **options)])


@pytest.mark.parametrize("dtype", ["float32", "int8", "uint8"])
@pytest.mark.parametrize(
    ("groups", "image", "kernel"),
    [(2, [1, 4, 5], [3, 3]), (5, [-1, 3, 3], [1, 1]), (3, [1, -1, -1], [2, 2])],
)
def test_a_convolution_with_groups_agrees_with_litert(dtype, groups, image, kernel):
    model = grouped(GraphBuilder(), dtype, groups, image, kernel)
    with alone(model, "one") as session, ie.load(model, "tflite") as reference:
        for extent in (2, 3):
            shape = [extent if size == -1 else size for size in session.inputs[0].shape]
            x = np.random.default_rng(extent).uniform(0, 100, shape).astype(dtype)
            (given,), (wanted,) = session.run(x), reference.run(x)
            assert len(np.unique(wanted)) > 5
            slack = 1e-3 if dtype == "float32" else 1
            np.testing.assert_allclose(given.astype("f"), wanted.astype("f"), 0, slack, strict=True)


def test_groups_whose_weights_vary_are_refused():
    graph = GraphBuilder()
    inputs = [graph.input("x", [1, 1, 1, 4]), graph.input("w", [2, 1, 1, 2])]
    inputs.append(graph.constant(np.zeros(2, "f")))
    model = graph.build([graph.op("CONV_2D", inputs, [1, 1, 1, 2], strideH=1, strideW=1)])
    with pytest.raises(ie.ModelError, match=r"operator 0 \(CONV_2D\).*ignores groups"):
        alone(model, "one")


@pytest.mark.parametrize("format", ["tflite", "circle"])
@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize(("axis", "shape"), [(0, []), (0, [-1]), (-1, [1, 2]), (1, [-1, -1])])
def test_an_index_outside_the_table_fails_the_run_and_no_later_one(format, dtype, axis, shape):
    graph = GraphBuilder(format)
    result = [*shape, 3] if axis == 0 else [5, *shape]
    inputs = [graph.constant(TABLE), graph.input("i", shape, dtype)]
    size, limits = TABLE.shape[axis], np.iinfo(dtype)
    with alone(graph.build([graph.op("GATHER", inputs, result, axis=axis)]), "one") as session:
        for bad in (size, -1, limits.max, limits.min, limits.max // 2 + 2):
            indices = np.full([4 if n == -1 else n for n in shape], size - 1, dtype)
            np.testing.assert_array_equal(session.run(indices)[0], TABLE.take(indices, axis))
            indices.flat[-1] = bad
            with pytest.raises(ie.InferenceError, match=OUT_OF_RANGE):
                session.run(indices)


def test_computed_indices_are_held_to_a_table_of_any_size():
    graph = GraphBuilder()
    table, i = graph.input("table", [-1, 3]), graph.input("i", [1], "int32")
    y = graph.op("GATHER", [table, graph.op("ADD", [i, i])], [1, 3])
    with alone(graph.build([graph.op("NEG", [y])]), "one") as session:
        assert session.run(TABLE, [2])[0].tolist() == [[-12, -13, -14]]
        with pytest.raises(ie.InferenceError, match=OUT_OF_RANGE):
            session.run(TABLE[:4], [2])


@pytest.mark.parametrize(
    ("indices", "options", "cause"),
    [
        ([0, 5], {}, "outside its table of 5"),
        ([[0]] * 5, {"axis": 1, "batchDims": 1}, "batch_dims"),
    ],
)
def test_a_gather_that_cannot_be_right_is_refused(indices, options, cause):
    graph = GraphBuilder()
    inputs = [graph.input("x", [5, 3]), graph.constant(np.int32(indices))]
    with pytest.raises(ie.ModelError, match=cause):
        alone(graph.build([graph.op("GATHER", inputs, **options)]), "one")


@pytest.mark.parametrize(
    ("kind", "dtype", "result"), [("FLOOR_DIV", "int32", [3, -4]), ("FLOOR_MOD", "int64", [1, -1])]
)
def test_an_integer_divisor_of_zero_fails_the_run(kind, dtype, result):
    graph = GraphBuilder()
    y = graph.op(kind, [graph.input("a", [2], dtype), graph.input("b", [2], dtype)])
    with alone(graph.build([y]), "one") as session:
        with pytest.raises(ie.InferenceError, match=OUT_OF_RANGE):
            session.run([7, 7], [2, 0])
        assert session.run([7, 7], [2, -2])[0].tolist() == result


def test_weights_may_lie_after_the_flatbuffer():
    graph = GraphBuilder()
    graph.graph.outputs = [graph.op("ADD", [graph.input("x", [5, 3]), graph.constant(TABLE)])]
    weights = graph.model.buffers[-1]
    weights.data, weights.offset, weights.size = None, 4096, TABLE.nbytes
    model = pack(graph.model, "tflite").ljust(4096, b"\0") + TABLE.tobytes()
    with ie.load(model, "one", verify="no") as session:
        np.testing.assert_array_equal(session.run(TABLE)[0], 2 * TABLE)


def test_the_field_cases():
    case = shared("cases/field/onert-offset-weights")
    with ie.load(case / "model.tflite", "one") as session, np.load(case / "data.npz") as data:
        np.testing.assert_allclose(session.run(data["in_x"])[0], data["out_y"], atol=1e-5)
    case = shared("cases/field/onert-gather-out-of-range")
    with ie.load(case / "model.tflite", "one") as session, np.load(case / "data.npz") as data:
        session.run(data["in_ids"] % 11)
        with pytest.raises(ie.InferenceError, match=OUT_OF_RANGE):
            session.run(data["in_ids"])
