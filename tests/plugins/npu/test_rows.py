"""Every row of the table: the delegates on a double of their library, with their failures."""

import os

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.config.registry import discover
from tests.doubles.delegate import build_delegate, chain_model
from tests.onnx_models import over
from tests.support import ROOT, python, require

X = np.array([[1, 2, 3, 4]], np.float32)
LIBRARIES = {
    "edgetpu": "libedgetpu.so.1",
    "ethosu": "libethosu_delegate.so",
    "neutron": "libneutron_delegate.so",
    "teflon": "libteflon.so",
    "vivante": "libvx_delegate.so",
    "qnn": "libQnnTFLiteDelegate.so",
    "tidl": "libtidl_tfl_delegate.so",
    "delegate": "libacme.so",
}
#: What a row needs beyond its library, on a machine that is no board.
NEEDS = {"qnn": "emulator = yes", "tidl": "emulator = yes\ndelegate options = artifacts_folder:/a"}
on_x86 = pytest.mark.skipif(os.uname().machine != "x86_64", reason="emulators are for x86-64")


@pytest.fixture
def load(board, tmp_path, add):
    """Loads a model on a row's double, in this process, and returns the session and the double."""

    def load(row, *lines, model=add, **behaviour):
        delegate = build_delegate(tmp_path, LIBRARIES[row], **behaviour)
        config = board(delegate, NEEDS.get(row, ""), *lines, type=row)
        return ie.load(model, device="npu", config=config, isolation="none"), delegate

    return load


@pytest.mark.parametrize("row", LIBRARIES)
def test_each_row_finds_its_library_and_is_verified_in_a_worker(board, tmp_path, monkeypatch, row):
    delegate = build_delegate(tmp_path / "lib", LIBRARIES[row])
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "lib"))
    named = delegate if row == "delegate" else None
    config = board(named, NEEDS.get(row, ""), type=row.upper(), verify=None)
    model = chain_model(tmp_path / "m.tflite", "ADD", "MUL", "SUB")
    with ie.load(model, device="npu", config=config) as session:
        assert session.run(X)[0].tolist() == [[9, 12, 15, 18]]
        route = session.route
    assert (route.runtime, route.framework, route.isolation) == (row, "mlapi", "process")
    assert route.shares == {LIBRARIES[row]: 2, "tflite": 1}
    assert route.verified


@pytest.mark.parametrize("row", LIBRARIES)
def test_each_row_refuses_a_model_that_it_takes_none_of(load, tmp_path, row):
    with pytest.raises(ie.ModelError, match="took none of the 1 operators"):
        load(row, model=chain_model(tmp_path / "m.tflite", "SUB"))


@pytest.mark.parametrize("row", LIBRARIES)
def test_each_row_says_when_its_delegate_does_not_start(load, row):
    with pytest.raises(ie.BackendUnavailableError, match="did not start: it gave no reason"):
        load(row, fault="silent")


@pytest.mark.parametrize("row", [*LIBRARIES, "vitisai", "provider"])
def test_a_row_whose_software_is_absent_is_not_found(row):
    assert discover().probe(row, {}).unavailable


@pytest.mark.parametrize(
    ("row", "behaviour", "kind", "advice"),
    [
        ("edgetpu", {"fault": "silent"}, ie.BackendUnavailableError, "Only one process"),
        ("edgetpu", {"custom": "edgetpu-custom-op"}, ie.ModelError, "with edgetpu_compiler"),
        ("teflon", {"fault": "silent"}, ie.BackendUnavailableError, "mainline kernel"),
        ("neutron", {"fault": "invoke"}, ie.ModelError, "matches the board's firmware"),
        (
            "ethosu",
            {"fault": "prepare", "words": "Failed to create ethos_u driver"},
            ie.BackendUnavailableError,
            "device_name:PATH",
        ),
    ],
)
def test_a_known_failure_comes_with_its_advice(load, tmp_path, row, behaviour, kind, advice):
    (tmp_path / "node").touch()
    with pytest.raises(kind, match=advice):
        load(row, "device node = ./node", **behaviour)


@pytest.mark.parametrize(
    ("row", "node"),
    [("edgetpu", "/dev/apex_"), ("ethosu", "/dev/ethosu0"), ("neutron", "/dev/neutron0")],
)
def test_a_failure_without_the_rows_node_blames_the_device(load, row, node):
    with pytest.raises(ie.BackendUnavailableError, match=f"device is missing: there is no {node}"):
        load(row, fault="create")


def test_the_inis_options_are_laid_over_the_rows(load):
    session, delegate = load("qnn", "delegate options = htp_performance_mode:2")
    session.close()
    assert delegate.calls("option") == ["option backend_type=htp", "option htp_performance_mode=2"]


@pytest.mark.parametrize(
    ("row", "line"), [("ethosu", ""), ("delegate", "delegate options = store:{cache}/graph")]
)
def test_each_model_gets_a_cache_of_its_own(board, tmp_path, cache, add, row, line):
    delegate = build_delegate(tmp_path, LIBRARIES[row])
    config = board(delegate, line, type=row)
    for model in add, chain_model(tmp_path / "m.tflite", "MUL"):
        ie.load(model, device="npu", config=config, isolation="none").close()
    paths = [call.partition("=")[2] for call in delegate.calls("option")]
    assert paths[0] != paths[1]
    assert all(path.startswith(f"{cache}/compiled/") for path in paths)


def test_tidl_takes_its_artifacts_from_the_models_section(board, tmp_path, add):
    delegate = build_delegate(tmp_path, LIBRARIES["tidl"])
    section = "[model add.tflite]\ndelegate options = artifacts_folder:/opt/add"
    config = board(delegate, "emulator = yes", "verify = no", section, type="TIDL", verify=None)
    ie.load(add, device="npu", config=config).close()
    assert delegate.calls("option") == ["option artifacts_folder=/opt/add"]
    with pytest.raises(ie.ModelError, match="needs the option artifacts_folder"):
        ie.load(chain_model(tmp_path / "m.tflite", "ADD"), device="npu", config=config)


@pytest.mark.parametrize(("line", "shape"), [("", (-1, 4)), ("fixed shapes = yes", (1, 4))])
def test_the_ini_says_whether_its_own_row_needs_fixed_shapes(load, tmp_path, line, shape):
    model = chain_model(tmp_path / "m.tflite", "ADD", shape=(-1, 4))
    with load("delegate", line, model=model)[0] as session:
        assert session.inputs[0].shape == shape
        assert session.run(X)[0].tolist() == [[4, 5, 6, 7]]


@pytest.mark.parametrize(
    ("row", "line"),
    [
        pytest.param("qnn", "", marks=on_x86),
        pytest.param("tidl", "delegate options = artifacts_folder:/a", marks=on_x86),
        ("vivante", "environment = VSIMULATOR_CONFIG=VIPNANOQI"),
        ("delegate", "delegate options = backends:CpuAcc"),
        ("delegate", "delegate options = backend_type:GPU"),
        ("delegate", "delegate options = device_type:AUTO:NPU"),
    ],
)
def test_what_is_no_npu_is_refused_unless_allowed_and_then_named(board, tmp_path, add, row, line):
    config = board(build_delegate(tmp_path, LIBRARIES[row], backends="CpuAcc"), line, type=row)
    with pytest.raises(ie.BackendUnavailableError, match="emulator = yes"):
        ie.load(add, device="npu", config=config)
    with ie.load(add, device="npu", config=config, emulator=True) as session:
        assert "emulator" in str(session.route)
        assert any("does not run on an NPU" in reason for reason in session.route.reasons)


@pytest.mark.parametrize(
    ("lines", "kind", "words"),
    [
        ("PROVIDER", ie.BackendUnavailableError, "execution provider is not set"),
        ("PROVIDER\nexecution provider = cpu", ie.BackendUnavailableError, "on the CPU"),
        ("PROVIDER\nexecution provider = Xnnpack", ie.BackendUnavailableError, "on the CPU"),
        ("PROVIDER\nexecution provider = Azure", ie.ModelError, "took none of the 1"),
        ("PROVIDER\nexecution provider = Acme", ie.BackendUnavailableError, "has no Acme"),
        ("VITISAI", ie.BackendUnavailableError, "Ryzen AI"),
        ("VITISAI\nexecution provider = vitisai", ie.BackendUnavailableError, "has no VitisAIEx"),
        (
            "TIDL\nexecution provider = TIDL\nemulator = 1\nprovider options = artifacts_folder:/a",
            ie.BackendUnavailableError,
            "has no TIDL",
        ),
        (
            "PROVIDER\nexecution provider = Acme\nprovider library = ./absent.so",
            ie.BackendUnavailableError,
            "cannot load .*absent.so",
        ),
    ],
)
def test_the_cpu_never_stands_in_for_a_provider(ini, lines, kind, words):
    require("onnxruntime")
    config = ini(f"[NPU backend]\nisolation = none\nverify = no\ntype = {lines}")
    with pytest.raises(kind, match=words):
        ie.load(over("y = Neg(a)", [X]), device="npu", config=config)


def test_a_makers_build_of_onnx_runtime_is_found_by_its_files(tmp_path):
    (tmp_path / "onnxruntime" / "capi").mkdir(parents=True)
    (tmp_path / "onnxruntime" / "__init__.py").write_text("raise SystemExit")
    (tmp_path / "onnxruntime" / "capi" / "libonnxruntime_providers_vitisai.so").touch()
    code = """if True:
        from inference_engine.config.registry import discover
        print([not discover().probe(name, {}).unavailable for name in ("vitisai", "tidl")])
    """
    assert python(code, cwd=tmp_path).stdout == "[True, False]\n"


@pytest.mark.parametrize(
    ("board_name", "runtime"),
    [
        ("coral", "edgetpu"),
        ("imx8m-plus", "vivante"),
        ("imx93", "ethosu"),
        ("imx95", "neutron"),
        ("rk3588", "teflon"),
        ("qualcomm", "qnn"),
        ("ti-edge-ai", "tidl"),
        ("ryzen-ai", "vitisai"),
        ("intel", "openvino"),
    ],
)
def test_each_boards_ini_routes_to_its_row_and_imports_no_more_than_the_table(board_name, runtime):
    code = """if True:
        import sys, inference_engine as ie
        config = ie.read_config(sys.argv[1])
        print(ie.route(device="npu", config=config).runtime, *config.warnings)
        words = "_npu.", "onnxruntime", "litert"
        print(*sorted(name for name in sys.modules if any(word in name for word in words)))
    """
    printed = python(code, ROOT / "etc" / f"{board_name}.ini").stdout.splitlines()
    assert printed == [runtime, "inference_engine_npu.plugin inference_engine_npu.table"]
