"""A model gives LiteRT's tensors on onert or is refused, without the help of a trial run."""

import contextlib
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import inference_engine as ie
from inference_engine.tensors import Quantization
from inference_engine.testing import GraphBuilder
from tests.plugins.opencv.reference import (
    alone,
    assert_agrees,
    check_resnet8,
    check_shared_case,
    compare_random_graphs,
    noise,
)
from tests.support import counter_model, quantized_model, shared, shared_names

UNIT = Quantization(1.0, 0)


def ints(g, values):
    return g.constant(np.array(values, np.int32))


def save(directory, build, format="tflite"):
    graph = GraphBuilder(format)
    return graph.save(directory / f"model.{format}", np.ravel(build(graph)).tolist())


def hybrid_conv(g, batch):
    """Doubles its input, with int8 weights."""
    kernel = g.constant(np.int8([[[[4]]]]), quantization=Quantization((0.5,), (0,), 0))
    inputs = [g.input("x", [batch, 1, 2, 1]), kernel, g.constant(np.float32([0]))]
    return g.op("CONV_2D", inputs, strideH=1, strideW=1)


def hybrid_dense(g, scales, **options):
    kernel = g.constant(
        np.eye(2, dtype=np.int8), quantization=Quantization(scales, (0,) * len(scales), 0)
    )
    return g.op("FULLY_CONNECTED", [g.input("x", [1, 2]), kernel, -1], **options)


def whole_image_kernel(g, image, kernel=(2, 2), result=None, **options):
    weights, bias = (g.constant(np.ones(shape, np.float32)) for shape in ([1, *kernel, 1], [1]))
    inputs = [g.input("x", [1, *image, 1]), weights, bias]
    return g.op("CONV_2D", inputs, result, **{"strideH": 1, "strideW": 1} | options)


def int8_resize(g):
    inputs = [g.input("x", [1, 2, 2, 1], "int8", UNIT), ints(g, [4, 4])]
    return g.op("RESIZE_BILINEAR", inputs, [1, 4, 4, 1], quantization=UNIT, halfPixelCenters=True)


REFUSED = [
    (r"\(Mystery\).*custom operator", lambda g: g.op("Mystery", [g.input("x", [4])])),
    ("above four", lambda g: g.op("MAXIMUM", [g.input("x", [2] * 5), g.input("y", [1])])),
    (
        "above four",
        lambda g: g.op("SLICE", [g.input("x", [2] * 5), ints(g, [0] * 5), ints(g, [2] * 5)]),
    ),
    ("the image's size", lambda g: whole_image_kernel(g, [2, 2], result=[1, 2, 1, 1], strideW=2)),
    ("the image's size", lambda g: whole_image_kernel(g, [-1, -1], strideW=2)),
    ("half-pixel centres", int8_resize),
    ("crashes on a batch", lambda g: hybrid_conv(g, 2)),
    ("per-channel", lambda g: hybrid_dense(g, (0.5, 2.0))),
    ("exits on", lambda g: hybrid_dense(g, (0.5,), fusedActivationFunction=2)),
    (r"which is float16\[4\]", lambda g: g.op("CAST", [g.input("x", [4], "float16")], None, "f")),
    ("up to 6 dimensions", lambda g: g.op("RELU", [g.input("x", [1] * 7)])),
    ("Unsupported operation: HARD_SWISH", lambda g: g.op("HARD_SWISH", [g.input("x", [4])])),
    # onert would write eight numbers into a buffer made for two.
    (
        r"float32\[1,8\], but .* float32\[1,2\]",
        lambda g: g.op("RELU", [g.input("x", [1, 8])], [1, 2]),
    ),
]


@pytest.mark.parametrize(("cause", "build"), REFUSED)
def test_what_onert_crashes_on_or_gets_wrong_is_refused(tmp_path, cause, build):
    with pytest.raises(ie.ModelError, match=cause):
        alone(save(tmp_path, build), "one")


def test_a_stateful_model_is_refused(tmp_path):
    with pytest.raises(ie.ModelError, match=r"operator 0 \(RNN\).*variable tensor"):
        alone(counter_model(tmp_path / "m.tflite"), "one")


@pytest.mark.slow
def test_no_random_graph_gives_a_wrong_answer(tmp_path):
    agreed = compare_random_graphs("one", tmp_path, range(400), 1)
    agreed += compare_random_graphs("one", tmp_path, range(300), 3)
    assert len(agreed) >= 30
    assert agreed.total() > 600


@pytest.mark.parametrize("format", ["tflite", "circle"])
def test_fully_connected_keeps_its_dimensions(tmp_path, format):
    def build(g):
        inputs = [g.input("x", [-1, 2, 2]), g.constant(np.float32([[1, 10]])), -1]
        y = g.op("FULLY_CONNECTED", inputs, [-1, 2, 1], keepNumDims=True)
        return g.op("CONCATENATION", [y, y], [-1, 2, 2], axis=2)

    with alone(save(tmp_path, build, format), "one") as session:
        (y,) = session.run(np.arange(8.0).reshape(2, 2, 2))
    assert y.tolist() == [[[10, 10], [32, 32]], [[54, 54], [76, 76]]]


@pytest.mark.parametrize(
    ("image", "kernel", "options"),
    [
        ([2, 2], [2, 2], {}),
        ([-1, -1], [2, 2], {}),
        ([1, -1], [1, 2], {}),
        ([-1, -1], [2, 2], {"dilationHFactor": 2, "dilationWFactor": 2}),
    ],
)
def test_a_kernel_may_have_the_images_size(tmp_path, image, kernel, options):
    path = save(tmp_path, lambda g: whole_image_kernel(g, image, kernel, **options))
    with alone(path, "one") as session, ie.load(path, "tflite") as reference:
        for extent in (2, 1, 5):
            shape = [1, *(extent if size == -1 else size for size in image), 1]
            x = np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)
            np.testing.assert_array_equal(session.run(x), reference.run(x), strict=True)


def test_quantised_weights_hold_a_dynamic_batch_at_one(tmp_path):
    with alone(save(tmp_path, lambda g: hybrid_conv(g, -1)), "one") as session:
        with pytest.raises(ie.InputError, match=r"float32\[1,1,2,1\]"):
            session.run(np.ones((2, 1, 2, 1)))
        (y,) = session.run(np.reshape([1.0, -1.0], (1, 1, 2, 1)))
    np.testing.assert_allclose(y.ravel(), [2, -2], atol=0.02)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_names_and_scales_come_from_the_file(tmp_path, dtype):
    with alone(quantized_model(tmp_path / "m.tflite", dtype), "one") as session:
        (y,) = session.run([[10, 12, 14, 30]])
        assert (session.inputs[0].name, session.outputs[0].name) == ("x", "y")
        assert session.outputs[0].quantization == Quantization(1, 20)
    assert (y.dtype, y.tolist()) == (dtype, [[20, 22, 24, 40]])


def test_two_outputs_are_the_callers_to_keep(tmp_path):
    def build(g):
        positive = g.op("RELU", [g.input("x", [2, 2])])
        return [g.op("NEG", [positive]), positive]

    with alone(save(tmp_path, build), "one") as session:
        first = session.run(np.float32([[1, -2], [3, 4]]).T)  # Not contiguous.
        session.run(np.zeros((2, 2)))
    assert [y.tolist() for y in first] == [[[-1, -3], [0, -4]], [[1, 3], [0, 4]]]


@pytest.mark.parametrize(("bad", "cause"), [((2, 3), "broadcast"), ((0, 0), "no empty tensors")])
def test_dynamic_sizes_follow_the_input_and_must_fit_together(tmp_path, bad, cause):
    path = save(tmp_path, lambda g: g.op("ADD", [g.input("x", [-1]), g.input("y", [-1])]))
    with alone(path, "one") as session:
        for size in (3, 1000, 1):
            assert session.run([*range(size)], np.ones(size))[0].tolist() == [*range(1, size + 1)]
            with pytest.raises(ie.InputError, match=cause):
                session.run(*map(np.ones, bad))


def fill(shape):
    return lambda g: g.op(
        "FILL", [g.input("n", [2], "int32"), g.constant(np.float32(7))], shape, "f"
    )


def test_an_output_may_take_its_size_from_values(tmp_path):
    with alone(save(tmp_path, fill([-1, -1])), "one") as session:
        for shape in [(4, 5), (1, 2), (300, 300), (2, 1)]:
            np.testing.assert_array_equal(
                session.run(shape)[0], np.full(shape, 7, "f"), strict=True
            )


def test_a_shape_that_strays_from_a_fixed_one_is_an_error(tmp_path):
    with alone(save(tmp_path, fill([2, 3])), "one") as session:
        with pytest.raises(ie.InferenceError, match=r"gave float32\[3,2\] .* as float32\[2,3\]"):
            session.run([3, 2])
        assert session.run([2, 3])[0].tolist() == [[7] * 3] * 2


def test_a_failed_run_gives_onerts_reason(tmp_path):
    def build(g):
        kernel = g.constant(np.eye(2, dtype=np.int8), quantization=UNIT)
        inputs = [g.input("x", [1, 2], "int8", UNIT), kernel, -1]
        return g.op("FULLY_CONNECTED", inputs, quantization=UNIT)

    cause, path = "FullyConnected: unsupported data type", save(tmp_path, build)
    with alone(path, "one") as session, pytest.raises(ie.InferenceError, match=cause):
        session.run([[1, 2]])
    with pytest.raises(ie.ModelError, match=cause):
        ie.load(path, "one")


@pytest.mark.parametrize("name", ["MODEL.TFLITE", "model.circle", "model"])
def test_the_files_name_does_not_choose_the_loader(add, tmp_path, name):
    with alone(shutil.copy(add, tmp_path / name), "one") as session:
        assert session.run([[1, 2, 3, 4]])[0].tolist() == [[3, 4, 5, 6]]


def test_a_truncated_or_foreign_file_never_reaches_onert(add, tmp_path):
    data = Path(add).read_bytes()
    for content in (data[: len(data) // 2], data[:12], b"GIF89a" + data[6:]):
        (tmp_path / "bad.tflite").write_bytes(content)
        with pytest.raises(ie.ModelError, match=r"bad\.tflite"):
            alone(tmp_path / "bad.tflite", "one")


def test_a_damaged_file_never_takes_the_app_down(add, tmp_path):
    data = Path(add).read_bytes()
    numbers, refused = random.Random(1), 0
    for _ in range(25):
        damaged = bytearray(data)
        damaged[numbers.choice([i for i, byte in enumerate(data) if byte])] ^= 0x55
        (path := tmp_path / "damaged.tflite").write_bytes(damaged)
        refused += 1
        with contextlib.suppress(ie.InferenceEngineError), ie.load(path, "one", verify="no") as s:
            s.run(*(np.ones(spec.smallest_shape, spec.dtype) for spec in s.inputs))
            refused -= 1
    assert refused > 10


@pytest.mark.parametrize("name", shared_names("cases/graphs/*.tflite"))
def test_edge_case_graphs(name):
    refused = ("float16_input", "float16_weights")
    check_shared_case(name, "one", refused)


def test_resnet8_agrees_with_litert():
    assert check_resnet8("one").version.startswith("onert 1.")


def test_deeplab_agrees_with_litert():
    path = shared("models/deeplabv3_257_mv_gpu.tflite")
    with alone(path, "one") as session:
        assert_agrees(session, path, noise(session), 1e-3)


@pytest.mark.parametrize(("picture", "is_person"), [("person", True), ("no_person", False)])
def test_person_detect(picture, is_person):
    with Image.open(shared(f"inputs/{picture}.bmp")) as image:
        pixels = np.asarray(image.convert("L")).view(np.int8).reshape(1, 96, 96, 1)
    with ie.load(shared("models/person_detect.tflite"), "one") as session:
        assert session.run(pixels)[0].argmax() == is_person


def test_a_circle_model_from_onnx_runs():
    with ie.load(shared("models/test_onnx.circle"), "one") as session:
        (first,), (second,) = (session.run(*noise(session, seed)) for seed in (0, 1))
    assert first.shape == (1, 3, 110, 110)
    assert np.isfinite(first).all()
    assert not np.array_equal(first, second)


def test_an_nnpackage_runs():
    with ie.load(shared("models/nnpkg_add"), "one") as session:
        assert session.run([1.0])[0].tolist() == [3.0]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("while_000.circle", r"\(BatchMatMulV2\) of subgraph 2"),
        ("trained_lstm.tflite", "variable tensor"),
        ("ssd_traffic_postprocess.tflite", "TFLite_Detection_PostProcess"),
        ("mobilenet_v1_0.25_128_quant_edgetpu.tflite", "edgetpu-custom-op"),
    ],
)
def test_public_models_that_it_cannot_run_are_refused(name, cause):
    with pytest.raises(ie.ModelError, match=cause):
        alone(shared(f"models/{name}"), "one")
