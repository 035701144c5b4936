"""`compiled`, and the choice of file in a descriptor's list."""

import json
import shutil
from hashlib import sha256

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.tensors import Quantization
from inference_engine.testing import GraphBuilder
from tests.onnx_models import over
from tests.support import add_model, cli, counter_model, eventually, quantized_model, shared

X = np.float32([[1, 2, 3, 4]])


@pytest.fixture
def board(install_plugin, ini, cache):
    """Writes the INI of a board whose NPU is LiteRT, and so really computes a quantised file."""
    install_plugin(
        "lite",
        source="""
        from inference_engine.plugin import Backend, hookimpl

        @hookimpl
        def inference_engine_backends():
            runner = "inference_engine_tflite.runner:TFLiteRunner"
            return [Backend(name="lite", runner=runner, formats=["tflite"], devices=["npu"])]
        """,
    )

    def write(compiled, *lines, name="app.tflite"):
        section = [f"[model {name}]", f"compiled = {compiled}", *lines]
        return ini("\n".join(["[NPU backend]", "type = LITE", *section]))

    return write


def doubling(path, shape=(1, 4), dtype="float32", steps=(None, None), names=("y",)):
    graph = GraphBuilder()
    x = graph.input("x", shape, dtype, steps[0])
    return graph.save(path, [graph.op("ADD", [x, x], name=n, quantization=steps[1]) for n in names])


@pytest.fixture
def app(tmp_path):
    return doubling(tmp_path / "app.tflite")


@pytest.fixture
def int8(tmp_path):
    """The app's model in steps of 0.5."""
    return quantized_model(tmp_path / "int8.tflite")


def test_the_npu_runs_the_compiled_file_and_the_app_sees_its_own(board, app, int8):
    config, x = board("int8.tflite"), np.float32([[1.1, 2, 3, -4]])
    with ie.load(app, device="npu", config=config) as npu, ie.load(app, config=config) as cpu:
        assert (npu.inputs, npu.outputs, npu.digest) == (cpu.inputs, cpu.outputs, cpu.digest)
        assert npu.run(x)[0].tolist() == [[2, 4, 6, -8]]
        assert npu.run(X, out=[np.empty_like(X)])[0].tolist() == [[2, 4, 6, 8]]
        assert np.array_equal(cpu.run(x)[0], 2 * x)
        with pytest.raises(ie.InputError, match="NaN"):
            npu.run(X * np.nan)
    assert npu.route.verified
    assert (npu.route.file, cpu.route.file) == ("int8.tflite", None)
    assert "from int8.tflite" in str(npu.route)
    assert any("this route runs the app's own file" in reason for reason in cpu.route.reasons)
    json.dumps(npu.route.to_dict())


def test_a_quantised_app_may_be_served_by_a_float_file(board, app, int8):
    config = board(app, name="int8.tflite")
    with ie.load(int8, device="npu", config=config) as session:
        assert session.run(np.int8([[10, 12, 14, 0]]))[0].tolist() == [[20, 22, 24, 10]]
        assert session.route.verified


def test_another_version_is_refused_and_a_fallback_runs_the_apps_file(board, app, tmp_path):
    config = board(doubling(tmp_path / "build.tflite"))
    ie.load(app, device="npu", config=config).close()
    add_model(tmp_path / "build.tflite")
    with pytest.raises(ie.ModelError, match=r"build.tflite on lite/npu does not compute app"):
        ie.load(app, device="npu", config=config)
    for asked in {"device": "npu,cpu"}, {"device": "npu", "fallback": "tflite"}:
        with ie.load(app, config=config, **asked) as session:
            assert (session.route.label, session.route.file) == ("tflite", None)
            assert session.run(X)[0].tolist() == [[2, 4, 6, 8]]


@pytest.mark.parametrize(
    ("build", "words"),
    [
        ({"shape": (1, 5)}, r'its input "x" is float32\[1,5\], not float32\[1,4\]'),
        ({"shape": (4,)}, r"float32\[4\], not float32\[1,4\]"),
        ({"dtype": "int32"}, r"int32\[1,4\], not float32"),
        ({"names": ("y", "z")}, "it has 2 outputs, not 1"),
        (None, "keeps a state"),
    ],
)
@pytest.mark.parametrize("verify", ["auto", "no"])
def test_any_other_difference_is_named(board, app, tmp_path, build, words, verify):
    path = tmp_path / "build.tflite"
    config = board(doubling(path, **build) if build else counter_model(path))
    with pytest.raises(ie.ModelError, match=f"build.tflite does not match app.tflite.*{words}"):
        ie.load(app, device="npu", config=config, verify=verify)


def test_other_steps_and_another_order_are_differences_too(board, int8, tmp_path):
    build = doubling(tmp_path / "b.tflite", dtype="int8", steps=[Quantization(0.25, 10)] * 2)
    with pytest.raises(ie.ModelError, match=r"scale 0.25, zero point 10.*scale 0.5"):
        ie.load(int8, device="npu", config=board(build, name="int8.tflite"))
    app = doubling(tmp_path / "app.tflite", names="yz")
    with pytest.raises(ie.ModelError, match=r"outputs are in another order \(z, y\)"):
        ie.load(app, device="npu", config=board(doubling(build, names="zy")))


def test_a_compiler_may_fix_a_dynamic_size(board, tmp_path):
    app = doubling(tmp_path / "app.tflite", shape=(-1, -1))
    config = board(doubling(tmp_path / "build.tflite"))
    with ie.Pool(app, config=config, members=[{"device": "npu"}, {"device": "cpu"}]) as pool:
        assert pool.inputs[0].shape == (1, 4)
        assert [y.tolist() for (y,) in pool.map([X] * 4)] == [[[2, 4, 6, 8]]] * 4
        assert pool.routes[0].verified


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("absent.tflite", None, "does not exist"),
        ("m.rknn", b"RKNN" + bytes(60), "Rockchip's RKNN.*plugin API"),
        ("m.bin", over("y = Add(a, a)", [X]), "lite cannot read m.bin"),
    ],
)
def test_a_file_that_cannot_serve_harms_only_its_route(board, app, tmp_path, name, content, words):
    if content:
        (tmp_path / name).write_bytes(content)
    config = board(name)
    with pytest.raises(ie.ModelError, match=f"`compiled` cannot be used.*{words}"):
        ie.load(app, device="npu", config=config)
    assert "`compiled` cannot be used" in cli("explain", app, "-d", "npu", "-c", config).stdout
    with ie.load(app, device="npu,cpu", config=config) as session:
        assert session.route.label == "tflite"


def test_it_serves_on_a_backend_that_does_not_read_the_apps_file(board, app, tmp_path):
    onnx = tmp_path / "app.onnx"
    onnx.write_bytes(over("y = Add(a, a)", [X]))
    config = board(app, "backend = ONNXRUNTIME", name="app.onnx")
    with ie.load(onnx, "tflite", config=config) as session:
        assert (session.route.file, session.route.verified) == ("app.tflite", True)
        assert session.infer({"a": X})["y"].tolist() == [[2, 4, 6, 8]]
    assert ie.route("openvino", model=onnx, config=config).options["compiled"] is None
    with pytest.raises(ie.ModelError, match="onnx format, which ncnn does not read"):
        ie.route("ncnn", model=onnx, config=config)


def test_auto_passes_over_a_backend_that_reads_only_an_npus_file(tmp_path):
    graph = GraphBuilder()
    graph.save(tmp_path / "tpu.tflite", [graph.op("edgetpu-custom-op", [graph.input("x", [1, 4])])])
    (tmp_path / "app.onnx").write_bytes(over("y = Add(a, a)", [X]))
    (tmp_path / "app.yaml").write_text("model: [tpu.tflite, app.onnx]")
    with ie.load(tmp_path / "app.yaml") as session:
        assert session.route.file == "app.onnx"
        assert session.run(X)[0].tolist() == [[2, 4, 6, 8]]
    with pytest.raises(ie.ModelError, match="compiled for the EDGETPU"):
        ie.load(tmp_path / "app.yaml", "tflite")


def test_the_key_belongs_to_one_model_and_names_no_library(board, ini, app, caplog):
    with pytest.raises(ie.ConfigError, match="names a library"):
        ie.route(config=board("net.nb, libnet.so.1"))
    with pytest.raises(ie.ConfigError, match="is not a model"):
        ie.route(config=board("yes"))
    config = ini("[DEFAULT]\ncompiled = other.tflite")
    assert ie.route(model=app, config=config).options["compiled"] is None
    assert "belongs in the section [model NAME]" in caplog.text


def test_samples_show_a_file_that_was_quantised_for_other_values(board, app, int8, tmp_path):
    np.save(tmp_path / "small.npy", 10 * X)
    np.save(tmp_path / "large.npy", 100 * X - 300)
    with ie.load(app, device="npu", config=board(int8, "samples = small.npy")) as session:
        assert "on 1 trial input, 1 of them from its samples" in session.route.reasons[-1]
    doubling(int8, dtype="int8", steps=[Quantization(0.5), Quantization(4)])
    with pytest.raises(ie.ModelError, match=r"on large.npy"):
        ie.load(app, device="npu", config=board(int8, "samples = large.npy"))


def test_spot_checks_hold_it_to_the_apps_file(board, app, int8, tmp_path):
    for build, disagreements in (int8, 0), (add_model(tmp_path / "old.tflite"), 1):
        config = board(build, "verify = no", "spot check = 1")
        with ie.load(app, device="npu", config=config) as session:
            session.run(X + 0.2)
            eventually(lambda: session.stats.spot_checks)
            assert session.stats.disagreements == disagreements


def test_the_tools_try_the_compiled_file(board, app, int8):
    config = board(int8, "device = npu")
    done = cli("doctor", app, "--strict", "-b", "lite", "-c", config, "--json")
    (check,) = json.loads(done.stdout)["checks"]
    assert (check["status"], check["route"]["file"]) == ("ok", "int8.tflite")
    assert cli("doctor", "-d", "npu", "-c", config).returncode == 0
    add_model(int8)
    assert "disagrees" in cli("compare", app, "-d", "npu", "-c", config).stdout
    assert "absent, which is missing" in cli("doctor", "-d", "npu", "-c", board("absent")).stdout


@pytest.mark.slow
def test_mlperfs_int8_resnet_stands_in_for_the_float_one_unless_that_is_retrained(board, tmp_path):
    from inference_engine.models.schema import Editor

    app = shutil.copy(shared("models/resnet8_float.tflite"), tmp_path / "app.tflite")
    config = board(shared("models/resnet8_int8.tflite"))
    with ie.load(app, device="npu", config=config) as session:
        (scores,) = session.run(session.preprocess(shared("inputs/cat.bmp"), mean=0, std=1))
        assert session.route.verified
    assert (scores.dtype, scores.argmax()) == (np.float32, 3)
    assert scores.max() == pytest.approx(0.93, abs=0.02)
    editor, random = Editor.open(app.read_bytes()), np.random.default_rng(0)
    for operator in (each for each in editor.operators if editor.kind(each) == "CONV_2D"):
        weights = np.frombuffer(editor.data(operator.inputs[1]), np.float32)
        moved = weights + random.normal(0, 0.2 * weights.std(), weights.shape).astype("f")
        editor.tensors[operator.inputs[1]].buffer = editor.add_buffer(moved)
    app.write_bytes(editor.pack())
    with pytest.raises(ie.ModelError, match="does not compute"):
        ie.load(app, device="npu", config=config)


@pytest.mark.parametrize("order", [1, -1])
def test_a_descriptor_may_list_a_file_for_a_plugin_that_this_board_lacks(app, tmp_path, order):
    (tmp_path / "app.rknn").write_bytes(b"RKNN" + bytes(60))
    files = ["app.rknn", "app.tflite"][::order]
    digests = [sha256((tmp_path / name).read_bytes()).hexdigest() for name in files]
    (descriptor := tmp_path / "app.yaml").write_text(f"model: {files}\nsha256: {digests}")
    with ie.load(descriptor) as session:
        assert session.run(X)[0].tolist() == [[2, 4, 6, 8]]
    descriptor.write_text("model: [app.rknn]")
    with pytest.raises(ie.ModelError, match="RKNN, which no installed plugin reads"):
        ie.load(descriptor)


def test_doctor_checks_a_compiled_file_only_through_its_model(board, app, int8, tmp_path):
    done = cli("doctor", "--models", tmp_path, "-c", board(int8), "--device", "npu", "--json")
    (checked,) = json.loads(done.stdout)["models"]
    assert (checked["path"], checked["status"]) == (str(app), "ok")
    assert "from int8.tflite" in checked["route"]
