"""LiteRT's real WebGPU path, on whichever Vulkan driver $VK_ICD_FILENAMES names."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.testing import GraphBuilder
from tests.doubles.delegate import build_delegate, chain_model
from tests.support import add_model, missing, python, shared, shared_names

X = np.array([[1, 2, 3, 4]], np.float32)


@pytest.fixture
def driver():
    if not os.environ.get("VK_ICD_FILENAMES"):
        missing("$VK_ICD_FILENAMES names no Vulkan driver")
    return Path(os.environ["VK_ICD_FILENAMES"].split(":")[0])


@pytest.fixture
def lavapipe(driver):
    if "lvp" not in driver.name:
        missing("$VK_ICD_FILENAMES does not name lavapipe")
    return driver


@pytest.fixture
def gpu(driver):
    """Loads in this process and unverified, so that the runner alone must get it right."""

    def load(model, **options):
        return ie.load(model, "tflite", "gpu", **{"isolation": "none", "verify": "no"} | options)

    return load


def test_only_the_gpu_asks_for_a_worker_and_a_trial_run():
    routes = [ie.route("tflite", device) for device in ("gpu", "cpu")]
    assert [(r.isolation, r.options["verify"]) for r in routes] == [
        ("process", "yes"),
        ("none", "no"),
    ]


def test_the_cpu_path_imports_nothing_of_the_gpus(add):
    code = "import sys, inference_engine as ie; ie.load(sys.argv[1]); print(*sys.modules)"
    modules = python(code, add, check=True).stdout.split()
    assert "inference_engine_tflite.runner" in modules
    unwanted = ("inference_engine_tflite.gpu", "compiled_model", "ml_dtypes", "models.schema")
    assert [name for name in modules if name.endswith(unwanted)] == []


def test_the_default_route_computes_in_a_worker_and_prints_nothing(driver, add, capfd):
    with ie.load(add, "tflite", "gpu") as session:
        assert session.run(X)[0].tolist() == [[3, 4, 5, 6]]
        assert len(session.worker_pids) == 1
        assert session.route.shares == {"tflite/gpu": 1}
        assert session.route.version.startswith("LiteRT 2.")
    assert capfd.readouterr() == ("", "")


def test_progress_lines_go_to_the_log_even_in_the_apps_process(gpu, add, capfd, caplog):
    with caplog.at_level("DEBUG", "inference_engine"), gpu(add) as session:
        session.run(X)
    printed = capfd.readouterr()
    assert (printed.out, "INFO" in printed.err) == ("", False)
    assert "Selected adapter" in caplog.text


def test_what_the_app_prints_meanwhile_is_passed_on(capfd):
    from inference_engine_tflite.gpu_log import capture

    with capture():
        os.write(2, b"INFO: [environment.cc:36] Creating\nINFO: the app's own line\n")
    assert capfd.readouterr().err == "INFO: the app's own line\n"


def test_precision_is_fp32_unless_the_ini_allows_fp16(gpu, lavapipe, ini, tmp_path):
    model, x = add_model(tmp_path / "m.tflite", amount=0.25), np.full([1, 4], 2048, np.float32)
    with gpu(model) as session:
        assert session.run(x)[0][0, 0] == 2048.25
        assert "in fp32." in " ".join(session.route.reasons)
    with gpu(model, config=ini("[TFLITE]\nallow fp16 = yes")) as session:
        assert session.run(x)[0][0, 0] == 2048  # Halves are 2 apart from here on.
        assert "in fp16" in " ".join(session.route.reasons)


def test_a_software_gpu_that_was_named_is_used_and_declared(gpu, lavapipe, add):
    with gpu(add) as session:
        reasons = " ".join(session.route.reasons)
    assert "computes on llvmpipe" in reasons
    assert "software GPU, which really computes on the CPU" in reasons


def test_a_software_gpu_that_nobody_named_is_refused(lavapipe, add, tmp_path, monkeypatch):
    manifest = json.loads(lavapipe.read_text())
    manifest["ICD"]["library_path"] = str(lavapipe.parent / manifest["ICD"]["library_path"])
    folder = tmp_path / "vulkan" / "icd.d"
    folder.mkdir(parents=True)
    (folder / "found_icd.json").write_text(json.dumps(manifest))
    monkeypatch.delenv("VK_ICD_FILENAMES")
    monkeypatch.delenv("VK_DRIVER_FILES", raising=False)
    monkeypatch.setenv("XDG_DATA_DIRS", str(tmp_path))
    monkeypatch.setenv("VK_LOADER_DRIVERS_SELECT", "found_icd.json")
    with pytest.raises(ie.BackendUnavailableError, match=r"only llvmpipe.*\$VK_ICD_FILENAMES"):
        ie.load(add, "tflite", "gpu")


def test_without_a_vulkan_driver_the_gpu_is_unavailable(add, tmp_path, monkeypatch):
    for variable in ("VK_ICD_FILENAMES", "VK_DRIVER_FILES"):
        monkeypatch.setenv(variable, str(tmp_path / "absent.json"))
    with pytest.raises(ie.BackendUnavailableError, match=r"found no GPU.*Vulkan driver"):
        ie.load(add, "tflite", "gpu")
    with ie.load(add, "tflite", "gpu,cpu") as session:
        assert session.route.device == "cpu"
        assert "found no GPU" in session.route.reasons[0]


def test_tflite_runtime_alone_has_no_gpu_path(add, tmp_path):
    (tmp_path / "tflite_runtime").mkdir()
    (tmp_path / "tflite_runtime" / "__init__.py").touch()
    code = """
import sys, inference_engine as ie
sys.modules["ai_edge_litert"] = None
try:
    ie.load(sys.argv[1], "tflite", "gpu", isolation="none", verify="no")
except ie.BackendUnavailableError as error:
    print(error)
"""
    printed = python(code, add, check=True, cwd=tmp_path).stdout
    assert "tflite_runtime does not have" in printed
    assert "[TFLITE] delegate" in printed


def test_a_named_delegate_serves_the_gpu_only_if_it_takes_everything(ini, tmp_path):
    delegate = build_delegate(tmp_path, "libgpu.so")
    config = ini(f"[TFLITE]\ndelegate = {delegate.path}\nverify = no\n")
    whole = chain_model(tmp_path / "whole.tflite", "ADD", "MUL")
    with ie.load(whole, "tflite", "gpu", config=config) as session:
        assert session.run(X)[0].tolist() == [[12, 15, 18, 21]]
        assert session.route.shares == {"libgpu.so": 2}
    assert delegate.calls("invoke") == ["invoke"]
    with pytest.raises(ie.ModelError, match=r"took 1 of the 2 operators.*on the CPU"):
        ie.load(chain_model(tmp_path / "part.tflite", "ADD", "SUB"), "tflite", "gpu", config=config)


def test_one_operator_left_to_the_cpu_is_a_refusal_that_names_it(gpu, tmp_path):
    graph = GraphBuilder()
    x = graph.input("x", [1, 4])
    y = graph.op("L2_NORMALIZATION", [graph.op("ADD", [x, x])])
    with pytest.raises(ie.ModelError, match=r"would run on the CPU.*L2_NORMALIZATION") as caught:
        gpu(graph.save(tmp_path / "m.tflite", [y]))
    assert ".cc:" not in str(caught.value)


@pytest.mark.parametrize(
    ("shape", "dtype", "shown"), [([0, 4], "float32", "float32.0,4"), ([1, 4], "int16", "int16")]
)
def test_tensors_that_the_gpu_cannot_take_are_refused_at_load(gpu, tmp_path, shape, dtype, shown):
    graph = GraphBuilder()
    x = graph.input("x", shape, dtype)
    with pytest.raises(ie.ModelError, match=f'tensor "x".*{shown}'):
        gpu(graph.save(tmp_path / "m.tflite", [graph.op("ADD", [x, x])]))


def test_work_that_webgpu_drops_in_silence_is_an_error(gpu, lavapipe, tmp_path):
    # Lavapipe binds at most 128 MiB. LiteRT prints the fault and reports success.
    too_large = np.zeros([1, 2900, 2900, 4], np.float32)
    with pytest.raises(ie.ModelError, match=r"did not compute.*Binding size"):
        gpu(add_model(tmp_path / "m.tflite", too_large.shape))
    with gpu(add_model(tmp_path / "m.tflite", [1, -1, -1, 4])) as session:
        for _ in range(2):
            with pytest.raises(ie.InferenceError, match=r"did not compute.*Binding size"):
                session.run(too_large)


def test_compiling_shaders_is_not_held_to_the_timeout_of_a_run(gpu, monkeypatch):
    # Lavapipe takes seconds for this model's first run, and milliseconds for each later one.
    monkeypatch.setenv("MESA_SHADER_CACHE_DISABLE", "true")
    features = np.fromfile(shared("inputs/kws_input_int8.raw"), np.int8).reshape(1, 49, 10, 1)
    model = shared("models/kws_ref_model.tflite")
    with gpu(model, isolation="process", timeout=0.5) as session, ie.load(model) as cpu:
        assert session.run(features)[0].argmax() == cpu.run(features)[0].argmax()


@pytest.mark.parametrize("names", ["ab", "aa", ["", ""]])
@pytest.mark.parametrize("signature_def", [False, True])
def test_tensors_keep_the_graphs_order_whatever_their_names(gpu, tmp_path, names, signature_def):
    graph = GraphBuilder()
    a, b = (graph.input(name, [1, 4]) for name in names)
    outputs = [graph.op(op, [a, b], name=names[0] * 2) for op in ("SUB", "MUL")]
    if signature_def:
        graph.model.signatureDefs = [reversed_signature(graph.schema, [a, b], outputs)]
    with gpu(graph.save(tmp_path / "m.tflite", outputs)) as session:
        assert [spec.name for spec in session.inputs] == list(names)
        results = session.run(X, X * 3)
    assert [result.tolist() for result in results] == [[[-2, -4, -6, -8]], [[3, 12, 27, 48]]]


def reversed_signature(schema, inputs, outputs):
    def entry(position, index):
        pair = schema.TensorMapT()
        pair.name, pair.tensorIndex = f"n{position}", index
        return pair

    signature = schema.SignatureDefT()
    signature.signatureKey = "serving_default"
    signature.inputs = [entry(*pair) for pair in enumerate(reversed(inputs))]
    signature.outputs = [entry(*pair) for pair in enumerate(reversed(outputs))]
    return signature


def test_repeated_and_passed_through_outputs_are_all_filled(gpu, tmp_path):
    graph = GraphBuilder()
    x = graph.input("x", [1, 4])
    y = graph.op("ADD", [x, x])
    with gpu(graph.save(tmp_path / "m.tflite", [y, x, y])) as session:
        np.testing.assert_array_equal(session.run(X), [2 * X, X, 2 * X])


def test_a_dynamic_model_follows_its_input_and_outlives_a_bad_shape(gpu, tmp_path):
    graph = GraphBuilder()
    x = graph.input("x", [-1, 4])
    y = graph.op("RESHAPE", [graph.op("ADD", [x, x]), graph.constant(np.int32([-1, 2]))], [-1, 2])
    z = graph.op("ADD", [x, graph.input("z", [-1, 4])])
    with gpu(graph.save(tmp_path / "m.tflite", [y, z])) as session:
        for rows, bad in ((3, (0, 0)), (1, (2, 3)), (5, (0, 0))):
            value = np.arange(rows * 4, dtype=np.float32).reshape(rows, 4)
            doubled, summed = session.run(value, value + 1)
            np.testing.assert_array_equal(doubled, 2 * value.reshape(-1, 2), strict=True)
            np.testing.assert_array_equal(summed, 2 * value + 1, strict=True)
            with pytest.raises(ie.InputError, match="cannot take inputs of the shapes"):
                session.run(*(np.ones([size, 4], np.float32) for size in bad))


@pytest.mark.parametrize("case", shared_names("cases/graphs/*.tflite"))
def test_edge_case_graphs_are_right_or_refused(gpu, case):
    path = shared(case)
    if path.stem == "int64":
        with pytest.raises(ie.ModelError, match="INT64"):
            gpu(path)
        return
    known = np.load(path.with_suffix(".npz"))
    with gpu(path) as session:
        results = session.run(*(known[f"x{i}"] for i in range(len(session.inputs))))
    assert len(results) == len(known["outn"])
    for index, result in enumerate(results):
        np.testing.assert_allclose(result, known[f"y{index}"], atol=1e-5, strict=True)


def test_resnet8_agrees_with_the_cpu(gpu):
    model = shared("models/resnet8_float.tflite")
    image = np.random.default_rng(0).uniform(100, 140, [1, 32, 32, 3])
    with gpu(model) as session, ie.load(model, "tflite") as reference:
        np.testing.assert_allclose(session.run(image)[0], reference.run(image)[0], atol=1e-5)


def test_a_quantised_model_that_the_gpu_gets_wrong_is_refused(lavapipe):
    with pytest.raises(ie.ModelError, match="disagrees with tflite"):
        ie.load(shared("models/resnet8_int8.tflite"), "tflite", "gpu")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("trained_lstm", "keeps state"),
        ("person_detect", "quantized_dimension"),
        ("mobilenet_v1_0.25_128_quant_edgetpu", "edgetpu-custom-op"),
        ("ssd_traffic_postprocess", "TFLite_Detection_PostProcess"),
    ],
)
def test_a_refusal_gives_its_cause_and_not_a_source_line(gpu, name, cause):
    with pytest.raises(ie.ModelError, match=cause) as caught:
        gpu(shared(f"models/{name}.tflite"))
    assert ".cc:" not in str(caught.value)
