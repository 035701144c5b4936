import json

import numpy as np
import pytest
from PIL import Image

import inference_engine as ie
from inference_engine.testing import GraphBuilder
from inference_engine.tizen import (
    BackendType,
    CallOrderError,
    EngineConfig,
    InferenceEngineCommon,
    NpuType,
    TargetDevice,
)
from tests.support import DIGITS, require, shared


@pytest.fixture
def engine():
    with InferenceEngineCommon() as engine:
        yield engine


@pytest.mark.parametrize("subject", ["seven", "cat"])
@pytest.mark.parametrize("backend", ["tflite", "one", "opencv", "armnn"])
def test_a_picture_is_classified_in_tizens_call_order(
    engine, backend, subject, ini, tmp_path, monkeypatch, capsys
):
    require(backend)
    if subject == "seven":
        model, answer = DIGITS / "digits.tflite", 7
        pixels = np.asarray(Image.open(DIGITS / "seven.png").resize((8, 8)))[..., None] / 255
    else:
        model, answer = shared("models/resnet8_float.tflite"), 3
        pixels = np.asarray(Image.open(shared("inputs/cat.bmp")).resize((32, 32), Image.BILINEAR))
    monkeypatch.chdir(tmp_path)

    engine.enable_profiler(True)
    engine.load_config_file(ini("[ARMNN]\nAPI framework = MLAPI"))
    engine.bind_backend(EngineConfig(backend, -1, TargetDevice.CPU))
    assert "tflite" in engine.get_backend_capacity().supported_nn_models
    engine.set_target_devices(TargetDevice.CPU)
    engine.load([model])
    inputs, outputs = engine.get_input_tensor_buffers(), engine.get_output_tensor_buffers()
    (input_name,), (output_name,) = (
        engine.get_input_layer_property(),
        engine.get_output_layer_property(),
    )
    inputs[input_name][...] = pixels
    engine.run(inputs, outputs)
    route = engine.get_session().route
    engine.dump_profile_to_console()
    engine.unbind_backend()
    engine.dump_profile_to_file()

    assert outputs[output_name].argmax() == answer
    assert (route.runtime, route.framework == "mlapi") == (backend, backend in ("one", "armnn"))
    dump = (tmp_path / "dump.txt").read_text()
    assert dump.strip() == capsys.readouterr().out.strip()
    for row in (model.name, "bind_backend | 1", "load | 1", "run | 1"):
        assert f"| {row} |" in dump


@pytest.mark.parametrize(
    ("arguments", "backend"),
    [
        ((BackendType.MLAPI, TargetDevice.CPU), "mlapi"),
        ((1, 1), "tflite"),
        ((EngineConfig("opencv", BackendType.TFLITE),), "tflite"),
        (({"backend_name": "MLAPI", "backend_type": -1, "target_devices": 1},), "mlapi"),
    ],
)
def test_the_ways_to_bind(engine, add, arguments, backend):
    engine.bind_backend(*arguments)
    engine.load(add, "TFLITE")
    assert engine.get_session().route.backend == backend


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((EngineConfig("tflit"),), ie.ConfigError, "Did you mean tflite"),
        ((-1, 1), ie.ConfigError, "backend_name must name"),
        ((9, 1), ie.ConfigError, r"9 is not a backend type: they are OPENCV \(0\)"),
        ((EngineConfig("tflite"), TargetDevice.GPU), ie.ConfigError, "its target_devices"),
        ((1, 0), ie.ConfigError, "not a device mask"),
        ((1, 8), ie.ConfigError, "not a device mask"),
        (({"name": "tflite"},), ie.ConfigError, "backend_name, backend_type and target_devices"),
        ((1, TargetDevice.CUSTOM), ie.BackendUnavailableError, "no NPU"),
    ],
)
def test_a_failed_bind_leaves_nothing_bound(engine, arguments, error, words):
    with pytest.raises(error, match=words):
        engine.bind_backend(*arguments)
    with pytest.raises(CallOrderError):
        engine.get_backend_capacity()


@pytest.mark.parametrize("kind", [EngineConfig, dict])
def test_a_type_that_is_looked_up_is_written_back_and_yields_to_a_new_name(engine, add, kind):
    config = kind(backend_name="", backend_type=-1)
    fields = config if kind is dict else vars(config)
    for name, number, backend in [("TFLite", 1, "tflite"), ("mlapi", 3, "mlapi"), ("", 3, "mlapi")]:
        fields["backend_name"] = name
        engine.bind_backend(config)
        engine.load(add)
        assert (fields["backend_type"], engine.get_session().route.backend) == (number, backend)
        engine.unbind_backend()


@pytest.mark.parametrize(("number", "name"), [(5, "nntrainer"), (6, "snpe")])
def test_tizens_later_types_are_served_by_a_plugin_of_that_name(
    engine, add, install_plugin, number, name
):
    assert BackendType(number).name == name.upper()
    with pytest.raises(ie.BackendUnavailableError, match=f"no plugin.*{name}"):
        engine.bind_backend(number, TargetDevice.CPU)
    source = f"""
        from inference_engine.plugin import Backend, hookimpl
        @hookimpl
        def inference_engine_backends():
            runner = "inference_engine_tflite.runner:open_tflite"
            return [Backend(name="{name}", runner=runner, formats=["tflite"])]
    """
    install_plugin(name, source=source)
    engine.bind_backend(number, TargetDevice.CPU)
    engine.load(add)
    assert engine.get_session().route.backend == name


def test_an_empty_path_is_passed_over(engine, add):
    engine.bind_backend(BackendType.TFLITE)
    for paths in ([add, ""], ("", add)):
        engine.load(paths)
        assert engine.get_session().run([[1, 2, 3, 4]])[0].tolist() == [[3, 4, 5, 6]]
    with pytest.raises(ie.ModelError):
        engine.load(["", ""])


def test_a_mask_with_custom_tries_the_npu_first(engine, add, ini):
    engine.load_config_file(ini("[NPU backend]\ntype = TRIV2"))
    engine.bind_backend(BackendType.TFLITE, TargetDevice.CPU | TargetDevice.CUSTOM)
    capacity = engine.get_backend_capacity()
    assert (capacity.npu_type, capacity.supported_accel_devices) == (NpuType.TRIV2, 7)
    engine.load(add)
    route = engine.get_session().route
    assert (route.device, route.reasons[0].partition(" ")[0]) == ("cpu", "tflite/npu")


def test_a_call_out_of_order_says_which_call_is_missing(engine, add):
    def missing(call, *arguments):
        with pytest.raises(CallOrderError) as caught:
            call(*arguments)
        return str(caught.value).partition("Call ")[2]

    assert (
        missing(engine.load, add)
        == missing(engine.set_target_devices, 1)
        == "bind_backend() first."
    )
    assert missing(engine.run, {}, {}) == "bind_backend() and then load() first."
    assert missing(engine.dump_profile_to_file) == "enable_profiler() first."
    engine.bind_backend(BackendType.TFLITE)
    assert missing(engine.get_input_tensor_buffers) == "load() first."
    assert missing(engine.bind_backend, 1) == "unbind_backend() first."
    assert missing(engine.load_config_file) == "unbind_backend()."
    engine.load(add)
    engine.set_target_devices(TargetDevice.CPU | TargetDevice.CUSTOM)
    assert missing(engine.get_output_layer_property) == "load() first."


def test_buffers_are_checked(engine, add):
    engine.bind_backend(BackendType.TFLITE)
    with pytest.raises(ie.ModelError, match="tflite format, not onnx"):
        engine.load(add, "onnx")
    engine.load(add)
    x, y = np.ones((1, 4), "f"), np.zeros((1, 4), "f")
    cases = [
        ({}, {"y": y}, 'input layer "x" has no buffer'),
        ({"x": x}, {"yy": y}, 'no output layer "yy". Did you mean y'),
        ({"x": None}, {"y": y}, "not numbers"),
        ({"x": x}, {"y": y[:, :2]}, r"needs float32\[1,4\]"),
        ([x], [], "list of 1 output"),
        (x, y, "dict by layer name"),
    ]
    for inputs, outputs, words in cases:
        with pytest.raises(ie.InputError, match=words):
            engine.run(inputs, outputs)
    engine.run([x], [y])
    assert y.tolist() == [[3] * 4]


@pytest.mark.parametrize("between", ["nothing", "a new binding", "a pause"])
def test_a_profile_is_about_one_model(engine, add, tmp_path, between):
    def profile_after(runs):
        for _ in range(runs):
            engine.run(engine.get_input_tensor_buffers(), engine.get_output_tensor_buffers())
        engine.dump_profile_to_file(tmp_path / "profile.json")
        report = json.loads((tmp_path / "profile.json").read_text())
        run = report["steps"]["run"]
        return report["model"], run["count"], run["workers_kib"] > 0

    engine.enable_profiler()
    engine.bind_backend(BackendType.MLAPI if between == "a new binding" else BackendType.TFLITE)
    engine.load(add)
    with pytest.raises(ie.ModelError):
        engine.load(tmp_path / "absent.tflite")
    assert profile_after(5) == ("add.tflite", 5, between == "a new binding")
    if between == "a new binding":
        engine.unbind_backend()
        engine.bind_backend(BackendType.TFLITE)
    engine.enable_profiler(between != "a pause")
    engine.load(DIGITS / "digits.tflite")
    engine.enable_profiler()
    assert profile_after(2) == ("digits.tflite", 2, False)


def test_an_output_that_is_listed_twice_has_two_buffers(engine, tmp_path):
    graph = GraphBuilder()
    y = graph.op("NEG", [graph.input("x", [1])], name="y")
    engine.bind_backend(BackendType.TFLITE)
    engine.load(graph.save(tmp_path / "m.tflite", [y, y]))
    outputs = engine.get_output_tensor_buffers()
    engine.run({"x": [2.0]}, outputs)
    assert {name: array.item() for name, array in outputs.items()} == {"y": -2, "y#1": -2}
