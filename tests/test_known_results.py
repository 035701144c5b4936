"""Public models give their published results, and exactly the same ones through MLAPI."""

import platform

import numpy as np
import pytest
from PIL import Image

import inference_engine as ie
from inference_engine.inputs.patterns import seeded_inputs
from tests.support import shared, shared_names


def both(model, *samples, **options):
    """The outputs for each sample under Internal, once MLAPI is seen to give the very same."""
    answers = []
    for framework in ("internal", "mlapi"):
        with ie.load(shared(model), "tflite", api_framework=framework, **options) as session:
            assert session.route.framework == framework
            answers.append([session.reset() or session.run(*inputs) for inputs in samples])
    for direct, through_mlapi in zip(*answers, strict=True):
        for a, b in zip(direct, through_mlapi, strict=True):
            np.testing.assert_array_equal(a, b, strict=True)
    return answers[0]


def pixels(name, size, mode="RGB"):
    with Image.open(shared(f"inputs/{name}")) as picture:
        return np.asarray(picture.convert(mode).resize((size, size), Image.BILINEAR))[None]


def best(scores, labels):
    names = shared(f"models/{labels}_labels.txt").read_text().splitlines()
    return names[scores.argmax()], round(float(scores.max()), 3)


@pytest.mark.parametrize(("kind", "score"), [("float", 0.945), ("int8", 0.930)])
def test_resnet8_sees_a_cat(kind, score):
    cat = pixels("cat.bmp", 32).astype(np.float32)
    [[scores]] = both(f"models/resnet8_{kind}.tflite", [cat], float_io=True)
    assert best(scores, "cifar10") == ("cat", score)


def test_keyword_spotting_hears_on():
    features = np.fromfile(shared("inputs/kws_input_int8.raw"), np.int8).reshape(1, 49, 10, 1)
    [[scores]] = both("models/kws_ref_model.tflite", [features])
    assert best((scores + 128.0) / 256, "kws") == ("on", 0.996)


def test_mobilenet_sees_a_macaw():
    [[scores]] = both("models/mobilenet_v1_0.25_128_quant.tflite", [pixels("parrot.jpg", 128)])
    score = 0.762 if platform.machine() == "x86_64" else pytest.approx(0.78, abs=0.03)
    assert best(scores / 256, "imagenet") == ("macaw", score)


def test_hello_world_gives_a_sine():
    [[sine]] = both("models/hello_world_float.tflite", [[[1.57]]])
    assert sine.item() == pytest.approx(0.996, abs=5e-4)


def test_the_lstm_reads_ten_digits():
    digits = [[pixels(f"digit_sample{n}.png", 28, "L") / 255] for n in range(10)]
    assert [s.argmax() for (s,) in both("models/trained_lstm.tflite", *digits)] == list(range(10))


@pytest.mark.parametrize("path", ["nnpkg_add", "nnpkg_add/add.tflite"])
def test_add_gives_three(path):
    assert both(f"models/{path}", [[1.0]])[0][0].tolist() == [3.0]


@pytest.mark.parametrize("backend", ["tflite", "mlapi"])
def test_an_edge_tpu_model_is_refused_by_the_name_of_its_operator(backend):
    with pytest.raises(ie.ModelError, match='custom operator "edgetpu-custom-op"'):
        ie.load(shared("models/mobilenet_v1_0.25_128_quant_edgetpu.tflite"), backend)


@pytest.mark.parametrize(
    "name", ["deeplabv3_257_mv_gpu", "ssd_traffic_postprocess", "split_concat", "hello_world_int8"]
)
def test_outputs_fit_their_specs(name):
    with ie.load(shared(f"models/{name}.tflite")) as session:
        (outputs,) = both(f"models/{name}.tflite", seeded_inputs(session.inputs))
    assert all(s.accepts(y.shape) for s, y in zip(session.outputs, outputs, strict=True))


@pytest.mark.parametrize("model", shared_names("cases/graphs/*.tflite"))
def test_edge_case_graphs(model):
    with np.load(shared(model).with_suffix(".npz")) as case, ie.load(shared(model)) as session:
        assert [spec.name for spec in session.inputs] == list(case["inn"])
        assert [spec.name for spec in session.outputs] == list(case["outn"])
        inputs = [case[f"x{i}"] for i in range(len(session.inputs))]
        for outputs in both(model, inputs, inputs):
            assert len(outputs) == len(case["outn"])
            for i, output in enumerate(outputs):
                assert (output.dtype, output.shape) == (case[f"y{i}"].dtype, case[f"y{i}"].shape)
                np.testing.assert_allclose(output, case[f"y{i}"], atol=1e-5)
