"""ARMNN on the real PyArmNN."""

import platform
from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from PIL import Image

import inference_engine as ie
from inference_engine.testing import GraphBuilder
from tests.support import add_model, python, require, shared, shared_names

X = np.array([[1, 2, 3, 4]], np.float32)


@pytest.fixture(autouse=True)
def _installed():
    require("armnn")


def load(model, **options):
    """Unverified, so that the plugin alone is what keeps an answer right."""
    return ie.load(model, "armnn", **{"delegate": "none", "verify": False, **options})


def test_it_works_unconfigured_and_quietly_and_stays_out_of_the_app(add):
    code = """if True:
        import sys, inference_engine as ie
        with ie.load(sys.argv[1], "armnn") as session:
            print(session.run([[1, 2, 3, 4.0]])[0].tolist(), session.route.isolation)
        print("pyarmnn" in sys.modules, "libarmnn" in open("/proc/self/maps").read())
    """
    result = python(code, add)
    assert (result.stdout, result.stderr) == ("[[3.0, 4.0, 5.0, 6.0]] process\nFalse False\n", "")


def test_the_route_names_the_release_and_the_backend(add):
    with load(add, threads=2) as session:
        assert session.route.version.startswith("Arm NN ")
        reasons = " ".join(session.route.reasons)
    assert "Arm NN computes on Cpu" in reasons
    assert "Only CpuAcc through Arm NN's delegate takes a number of threads." in reasons


def test_a_gpu_request_is_served_by_gpuacc_or_refused(add):
    try:
        with load(add, device="gpu") as session:
            assert "Arm NN computes on GpuAcc, in fp32." in session.route.reasons
    except ie.BackendUnavailableError as error:
        lacks = "This Arm NN has no GpuAcc backend (it has Cpu", "GpuAcc has no OpenCL driver: "
        assert lacks[platform.machine() == "aarch64"] in str(error)
        assert "parser" not in str(error)  # What it prints at import would only mislead.


def test_a_directory_is_refused_before_it_can_abort(tmp_path):
    with pytest.raises(ie.ModelError):
        load(tmp_path)


def test_a_dynamic_dimension_loads_as_1_and_other_sizes_are_refused(tmp_path):
    with load(add_model(tmp_path / "m.tflite", [-1, 4])) as session:
        assert session.inputs[0].shape == session.outputs[0].shape == (1, 4)
        assert any("dynamic dimension is loaded as 1" in r for r in session.route.reasons)
        with pytest.raises(ie.InputError, match=r"needs float32\[1,4\], got float32\[3,4\]"):
            session.run(np.ones([3, 4], np.float32))
        assert session.run(X)[0].tolist() == [[3, 4, 5, 6]]


def test_scalars_stay_scalars(pyarmnn):
    graph = GraphBuilder()
    y = graph.op("MUL", [graph.input("x", []), graph.constant(np.float32(3))])
    with pyarmnn(graph.build([y])) as runner:
        assert runner.inputs[0].shape == runner.outputs[0].shape == ()
        (result,) = runner.run([np.array(2.5, np.float32)])
    assert (result.shape, result.item()) == ((), 7.5)


@pytest.mark.parametrize("name", ["", "same"])
def test_tensors_that_share_a_name_keep_their_places(pyarmnn, name):
    graph = GraphBuilder()
    a, b = graph.input(name, [1, 4]), graph.input(name, [1, 4])
    outputs = [graph.op(kind, [a, b], name=name) for kind in ("SUB", "DIV")]
    with pyarmnn(graph.build(outputs[::-1])) as runner:
        assert [spec.name for spec in runner.inputs + runner.outputs] == [name] * 4
        np.testing.assert_array_equal(runner.run([4 * X, X]), [[[4] * 4], 3 * X])


def test_closing_one_network_leaves_another_in_the_worker_running(pyarmnn, add):
    with open(add, "rb") as file:
        data = file.read()
    with pyarmnn(data) as kept:
        with pyarmnn(data) as other:
            other.run([2 * X])
        with pyarmnn(data) as later:
            assert later.run([X])[0].tolist() == kept.run([X])[0].tolist() == [[3, 4, 5, 6]]


def test_an_operator_that_it_lacks_is_named(pyarmnn):
    graph = GraphBuilder()
    data = graph.build([graph.op("COS", [graph.input("x", [4])])])
    with pytest.raises(ie.ModelError, match=r"it has no COS operator\. .* op fallback"):
        pyarmnn(data)


def test_an_operator_that_came_after_it_is_refused_in_plain_words(pyarmnn):
    graph = GraphBuilder()
    data = graph.build([graph.op("SIGN", [graph.input("x", [4])])])
    with pytest.raises(ie.ModelError, match=r"newer than this release|it has no SIGN operator"):
        pyarmnn(data)


@pytest.mark.parametrize("name", shared_names("cases/graphs/*.tflite"))
def test_each_edge_case_is_right_or_refused(pyarmnn, name):
    path = shared(name)
    case = np.load(path.with_suffix(".npz"))
    refused = {"bool", "duplicate_output", "float16_input", "int64", "unused_input"}
    if path.stem in refused:
        with pytest.raises(ie.ModelError):
            pyarmnn(path.read_bytes())
        return
    rows = slice(1) if path.stem == "resize_dynamic_batch" else ...
    with pyarmnn(path.read_bytes()) as runner:
        assert [spec.name for spec in runner.inputs] == list(case["inn"])
        assert [spec.name for spec in runner.outputs] == list(case["outn"])
        results = runner.run([case[f"x{i}"][rows] for i in range(len(runner.inputs))])
    for i, result in enumerate(results):
        expected = case[f"y{i}"][rows]
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(result, expected, atol=1e-5)


def picture(name, size, mode="RGB"):
    image = Image.open(shared(f"inputs/{name}")).convert(mode)
    return np.asarray(image.resize((size, size), Image.BILINEAR)).reshape(1, size, size, -1)


def test_resnet8_float_agrees_with_litert():
    model, cat = shared("models/resnet8_float.tflite"), picture("cat.bmp", 32).astype(np.float32)
    with load(model) as session, ie.load(model, "tflite") as reference:
        for ours, theirs in zip(
            session.inputs + session.outputs, reference.inputs + reference.outputs, strict=True
        ):
            assert ours == replace(theirs, shape=theirs.smallest_shape)
        np.testing.assert_allclose(session.run(cat), reference.run(cat), rtol=0, atol=1e-5)


def test_person_detect_runs_though_its_biases_name_an_axis_that_they_lack():
    with load(shared("models/person_detect.tflite")) as session:
        images = [picture(name, 96, "L").view(np.int8) for name in ("no_person.bmp", "person.bmp")]
        assert [session.run(image)[0].argmax() for image in images] == [0, 1]


def test_a_quantised_model_stays_close_to_tflites_reference_kernels_on_noise():
    model = shared("models/kws_ref_model.tflite")
    reference = Interpreter(str(model), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    reference.allocate_tensors()
    (source,), (target,) = reference.get_input_details(), reference.get_output_details()
    with load(model) as session:
        for sound in np.random.default_rng(0).normal(83, 2, (4, 1, 49, 10, 1)).astype(np.int8):
            reference.set_tensor(source["index"], sound)
            reference.invoke()
            difference = session.run(sound)[0].astype(int) - reference.get_tensor(target["index"])
            assert np.abs(difference).max() <= 16


def test_a_quantised_model_gives_its_known_result():
    sound = np.fromfile(shared("inputs/kws_input_int8.raw"), np.int8)
    labels = shared("models/kws_labels.txt").read_text().split()
    with load(shared("models/kws_ref_model.tflite")) as session:
        (scores,) = session.run(sound.reshape(session.inputs[0].shape))
    assert (labels[scores.argmax()], scores.max()) == ("on", 127)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ssd_traffic_postprocess", r"\(TFLite_Detection_PostProcess\) is a custom operator"),
        ("mobilenet_v1_0.25_128_quant_edgetpu", "compiled for the EDGETPU NPU"),
        ("trained_lstm", "keeps state between runs"),
    ],
)
def test_a_model_that_it_cannot_run_is_refused_and_does_not_abort(name, message):
    with pytest.raises(ie.ModelError, match=message):
        load(shared(f"models/{name}.tflite"))
