"""ncnn on what its own converter makes, against NumPy and published answers."""

import os
import shutil

import numpy as np
import pytest

import inference_engine as ie
from inference_engine import TensorSpec
from tests.plugins.ncnn.converting import convert, describe, onnx_file
from tests.support import missing, require, shared

RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.normal(size=(8, 3, 1, 1)).astype("f")
PICTURE = RANDOM.random((1, 3, 6, 10), "f")
RIGHT = np.einsum("oc,nchw->nohw", WEIGHTS[:, :, 0, 0], PICTURE)
X, Y = TensorSpec("x", PICTURE.shape, "float32"), TensorSpec("y", RIGHT.shape, "float32")
METADATA = "author: Ultralytics\ntask: detect\nbatch: 1\nimgsz:\n- 6\n- 10\nnames:\n  0: cat\n"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    require("ncnn")
    text = "(float[1,3,6,10] x) => (float[1,8,6,10] y) { y = Conv(x, w) }"
    return convert(onnx_file(tmp_path_factory.mktemp("ncnn") / "m.onnx", text, w=WEIGHTS))


@pytest.fixture
def param(original, tmp_path):
    for suffix in (".param", ".bin"):
        shutil.copy(original.with_suffix(suffix), tmp_path)
    return tmp_path / original.name


@pytest.fixture
def vulkan():
    require("ncnn")
    if not os.environ.get("VK_ICD_FILENAMES"):
        missing("$VK_ICD_FILENAMES names no Vulkan driver")


def by_hand(folder, layers, inputs, outputs):
    """A model without weights."""
    blobs = sum(int(layer.split()[3]) for layer in layers)
    (folder / "m.param").write_text("\n".join(["7767517", f"{len(layers)} {blobs}", *layers, ""]))
    (folder / "m.bin").touch()
    return describe(folder / "m.param", inputs, outputs)


def test_a_descriptor_names_the_param_and_gives_the_tensors(param):
    with ie.load(describe(param, [X], [Y])) as session:
        np.testing.assert_allclose(session.infer({"x": PICTURE})["y"], RIGHT, atol=1e-5)
        route = session.route
        assert (route.runtime, route.isolation, route.shares) == ("ncnn", "process", {"ncnn": 1})
        assert "ncnn computes on the CPU, in float32." in route.reasons


@pytest.mark.parametrize("files", ["m.ncnn.param", "m.ncnn.param, m.ncnn.bin", None])
def test_the_apps_own_onnx_gives_the_tensors_and_is_the_reference(original, param, ini, files):
    app = shutil.copy(original.with_name("m.onnx"), param.parent)
    config = ini(f"[model m.onnx]\nbackend = NCNN\ncompiled = {files}")
    if files is None:
        app = param.with_name("both.yaml")
        app.write_text("model: [m.onnx, m.ncnn.param]")
    with ie.load(app, "auto" if files else "ncnn", config=config, fast_math=True) as session:
        assert (session.inputs, session.outputs) == ((X,), (Y,))
        np.testing.assert_allclose(session.infer({"x": PICTURE})["y"], RIGHT, atol=1e-2)
        route = session.route
    assert (route.runtime, route.file, route.verified) == ("ncnn", "m.ncnn.param", True)
    assert route.fast_math != any("has no 16-bit floats" in reason for reason in route.reasons)


def test_a_published_model_as_the_converter_writes_it_by_default(tmp_path):
    app = shutil.copy(shared("models/mnist.onnx"), tmp_path)
    known = np.load(shared("inputs/mnist_test_data_0.npz"))
    with ie.load(app, "ncnn", compiled=convert(app, "fp16=1")) as session:
        (scores,) = session.run(known["inputs"][None])
        assert session.route.verified
    np.testing.assert_allclose(scores, known["outputs"], atol=3e-3 * np.abs(scores).max())


@pytest.mark.parametrize("named", ["folder", "param", "both"])
def test_ultralytics_metadata_gives_the_tensors(param, named):
    (param.parent / "metadata.yaml").write_text(METADATA)
    model = {"folder": param.parent, "param": param, "both": [param, param.with_suffix(".bin")]}
    with ie.load(model[named]) as session:
        assert [spec.shape for spec in session.inputs + session.outputs] == [X.shape, Y.shape]
        assert session.labels == ("cat",)
        assert session.preprocess(np.full((6, 10, 3), 51, np.uint8)) == pytest.approx(0.2)
        np.testing.assert_allclose(session.run(PICTURE)[0], RIGHT, atol=1e-5)


@pytest.mark.parametrize(
    "text",
    [
        None,
        METADATA.replace("Ultralytics", "someone else"),
        METADATA.replace("- 10\n", ""),
        METADATA.replace("- 10", "- -10"),
        METADATA + "}{",
    ],
)
def test_without_a_signature_it_asks_for_a_descriptor(param, text):
    if text:
        (param.parent / "metadata.yaml").write_text(text)
    with pytest.raises(ie.ModelError, match=r"state no shapes.*`inputs` and `outputs`"):
        ie.load(param)


def test_a_param_that_windows_saved_is_the_same(param):
    param.write_text(param.read_text(), "utf-8-sig", newline="\r\n")
    with ie.load(describe(param, [X], [Y])) as session:
        np.testing.assert_allclose(session.run(PICTURE)[0], RIGHT, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda data: data[:-4], "ncnn cannot load"),
        (lambda data: b"", "ncnn cannot load"),
        (lambda data: data + bytes(4), "weights to spare"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ],
)
def test_weights_of_another_size_are_refused(param, change, words):
    weights = param.with_suffix(".bin")
    weights.write_bytes(change(weights.read_bytes()))
    with pytest.raises(ie.ModelError, match=words):
        ie.load(describe(param, [X], [Y]))


def test_a_missing_or_misplaced_bin_is_named(param):
    listed = param.with_name("listed.yaml")
    listed.write_text("model: [m.ncnn.param, m.ncnn.bin]")
    with pytest.raises(ie.ModelError, match=r"name only the \.param"):
        ie.load(listed)
    param.with_suffix(".bin").unlink()
    with pytest.raises(ie.ModelError, match=r"m\.ncnn\.bin does not exist"):
        ie.load(param)


@pytest.mark.parametrize(
    ("inputs", "outputs", "words"),
    [
        ([TensorSpec("x", (1, 1, 6, 10), "float32")], [Y], r"as \[batch, 3, height, width\]"),
        ([TensorSpec("x", (1, 6, 10, 3), "float32")], [Y], r"as \[batch, 3, height, width\]"),
        ([X], [TensorSpec("y", (1, 6, 10, 8), "float32")], "does not fit its signature"),
        ([TensorSpec("x", X.shape, "uint8")], [Y], "only float32"),
        ([X], [Y, X], "has the outputs out0"),
    ],
)
def test_a_signature_that_is_not_the_models_is_refused(param, inputs, outputs, words):
    with pytest.raises(ie.ModelError, match=words):
        ie.load(describe(param, inputs, outputs))


def test_where_the_batch_axis_matters_it_must_be_stated(tmp_path):
    require("ncnn")
    text = "(float[1,4,5] x) => (float[1,4,5] y) { y = Softmax<axis = 1>(x) }"
    specs = [TensorSpec("x", (1, 4, 5), "float32")]
    model = describe(convert(onnx_file(tmp_path / "m.onnx", text)), specs, specs)
    with pytest.raises(ie.ModelError, match="`batch axis = kept` if"):
        ie.load(model)
    assert "batch_index=233" in (tmp_path / "m_ncnn.py").read_text()
    x = RANDOM.random((1, 4, 5), "f")
    with ie.load(model, batch_axis="kept") as session:
        np.testing.assert_allclose(session.run(x)[0], np.exp(x) / np.exp(x).sum(1), atol=1e-6)


def test_blobs_with_their_own_names_go_by_name(tmp_path):
    require("ncnn")
    layers = ["Input a 0 1 a", "Input b 0 1 b", "BinaryOp sub 2 1 a b gap 0=1"]
    b, a, gap, other = (TensorSpec(name, (1, 2), "float32") for name in ("b", "a", "gap", "c"))
    with ie.load(by_hand(tmp_path, layers, [b, a], [gap])) as session:
        assert session.run([[1, 2]], [[10, 30]])[0].tolist() == [[9, 28]]
    with pytest.raises(ie.ModelError, match="has the inputs a, b, but its signature has b, c"):
        ie.load(by_hand(tmp_path, layers, [b, other], [gap]))


def test_the_published_mnist_gives_its_published_answers(tmp_path):
    require("ncnn")
    source = shutil.copyfile(shared("models/mnist.onnx"), tmp_path / "mnist.onnx")
    with ie.load(source) as own:
        model = describe(convert(source), own.inputs, own.outputs)
    with ie.load(model) as session:
        for number in range(3):
            known = np.load(shared(f"inputs/mnist_test_data_{number}.npz"))
            (scores,) = session.run(known["inputs"][None])
            np.testing.assert_allclose(scores.ravel(), known["outputs"].ravel(), 1e-4, 1e-2)


def test_a_named_software_gpu_serves_and_the_route_says_so(param, vulkan):
    with ie.load(describe(param, [X], [Y]), device="gpu") as session:
        np.testing.assert_allclose(session.run(PICTURE)[0], RIGHT, atol=1e-5)
        assert session.route.shares == {"ncnn/gpu": 1}
        assert any("software GPU" in reason for reason in session.route.reasons)


def test_half_precision_is_used_only_where_allowed(param, vulkan):
    with ie.load(describe(param, [X], [Y]), device="gpu", allow_fp16=True) as session:
        assert 1e-5 < np.abs(session.run(PICTURE)[0] - RIGHT).max() < 1e-2
        assert any(reason.endswith("in float16.") for reason in session.route.reasons)


def test_a_software_gpu_that_nobody_named_is_refused(param, vulkan, monkeypatch):
    drivers = param.parent / "vulkan" / "icd.d"
    drivers.mkdir(parents=True)
    driver = os.environ["VK_ICD_FILENAMES"]
    (drivers / "found.json").symlink_to(driver)
    monkeypatch.delenv("VK_ICD_FILENAMES")
    monkeypatch.setenv("XDG_DATA_DIRS", str(param.parent))
    with pytest.raises(ie.BackendUnavailableError, match="imitates one on the CPU"):
        ie.load(describe(param, [X], [Y]), device="gpu")


def test_no_gpu_is_refused_unless_the_cpu_is_allowed(param, monkeypatch):
    monkeypatch.setenv("VK_ICD_FILENAMES", str(param.with_name("absent.json")))
    model = describe(param, [X], [Y])
    with pytest.raises(ie.BackendUnavailableError, match="finds no GPU"):
        ie.load(model, device="gpu")
    with ie.load(model, device="gpu,cpu") as session:
        assert session.route.device == "cpu"


def test_the_shares_count_what_vulkan_took_and_none_is_an_error(tmp_path, vulkan):
    specs = [TensorSpec("x", (1, 4), "float32")]
    layers = ["Input in0 0 1 in0", "Threshold over 1 1 in0 out0 0=0.5"]
    with pytest.raises(ie.ModelError, match=r"would run all of m\.param on the CPU"):
        ie.load(by_hand(tmp_path, layers, specs, specs), device="gpu")
    layers = [layers[0], "ReLU relu 1 1 in0 1", "Threshold over 1 1 1 out0 0=0.5"]
    with ie.load(by_hand(tmp_path, layers, specs, specs), device="gpu") as session:
        assert session.route.shares == {"ncnn/gpu": 1, "ncnn": 1}
        assert session.run([[-1, 0.2, 0.7, 3]])[0].tolist() == [[0, 0, 1, 1]]
