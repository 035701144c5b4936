import pytest

from inference_engine.cli.template import templates
from inference_engine.models.source import Source
from inference_engine.routing.request import Request
from inference_engine.session.loader import Loader
from inference_engine.tools.doctor import doctor
from inference_engine.tools.ini_routes import named_routes
from inference_engine.tools.known_answers import tiny_models
from tests.doubles.delegate import build_delegate
from tests.doubles.ml_api import build_ml_api
from tests.doubles.npu_engine import build_npu_engine
from tests.doubles.stand_in import Controls, write_model
from tests.support import require


@pytest.fixture(autouse=True)
def _mimic(install_plugin):
    install_plugin("mimic", module="tests.doubles.mimic_plugin")


@pytest.fixture
def examine(ini):
    """The report, and its checks by name."""

    def run(text, model=None, **arguments):
        report = doctor(str(ini(text)), model, **arguments)
        return report, {str(check): check for check in report.checks}

    return run


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (templates()["backend_path"], []),
        ("[ARMNN]\nthreads = 2", ["armnn/cpu"]),
        ("[NPU backend]\ntype = TRIV2\n[VIVANTE]\nthreads = 1", ["triv2/npu"]),
        ("[NPU backend]\nthreads = 1", ["auto/npu"]),
        ("[ONE]\nfallback = TFLITE/gpu, OPENCV", ["one/cpu", "tflite/gpu", "opencv/cpu"]),
        (
            "[ONE]\nop fallback = ARMNN\nop backends = 3:MIMIC",
            ["one/cpu", "armnn/cpu", "mimic/cpu"],
        ),
        ("[NPU backend]\ntype = VIVANTE\nfallback = ONE/npu", ["vivante/npu"]),
        ("[model a]\nbackend = ONE\ndevice = gpu,cpu\nthreads = 2", ["one/gpu", "one/cpu"]),
        ("[model a*]\nbackend = ONE\nlibrary = x.so", ["one/cpu for [model a*]"]),
        ("[model a]\ndevice = gpu", ["auto/gpu for [model a]"]),
    ],
)
def test_the_routes_that_an_ini_names(ini, text, expected):
    assert list(map(str, named_routes(Loader(ini(text))))) == expected


@pytest.mark.parametrize(
    ("backend", "format"), [("tflite", "tflite"), ("one", "circle"), ("opencv", "onnx")]
)
def test_each_tiny_models_answer_is_what_a_real_runtime_computes(backend, format):
    require(backend)
    tinies = list(tiny_models({format}, "cpu"))
    assert tinies
    for model, trial in tinies:
        with Loader().load(Request(backend, "cpu", source=Source("tiny", (model,)))) as session:
            (y,) = session.run(*trial.inputs)
        gap = abs(y.astype(float) - trial.expected[0]).max()
        assert gap <= (1 if y.dtype == "uint8" else 1e-4) and y.max() - y.min() > 50


def test_the_shipped_template_passes_and_every_cpu_runtime_is_right(examine):
    require("tflite", "one", "opencv", "armnn")
    report, checks = examine(templates()["backend_path"], strict=True)
    assert report.failures == []
    for name in ("tflite", "one", "opencv", "armnn", "mlapi"):
        assert checks[f"{name}/cpu"].status == "ok" and checks[f"{name}/cpu"].route.version
    assert "triv2/npu" not in checks and checks["rival/cpu"].status == "answered"


@pytest.mark.parametrize(
    ("fault", "status"),
    [("wrong", "wrong"), ("crash", "crashed"), ("refuse", "refused"), ("absent", "unavailable")],
)
def test_a_named_route_that_is_broken_fails_whatever_its_fallback(examine, fault, status):
    report, checks = examine(f"[MIMIC]\nfault = {fault}\nfallback = TFLITE", backend="mimic")
    assert checks["mimic/cpu"].status == status
    assert checks["mimic/cpu"].more["fix"].endswith("pip install mimic")
    assert "board.ini:2: [MIMIC] fault" in report.failures[0]


def test_a_route_that_cannot_meet_the_inis_timeout_fails(examine):
    report, checks = examine("[MIMIC]\nfault = hang\ntimeout = 50 ms", backend="mimic")
    assert checks["mimic/cpu"].status == "timed out" and report.failures


def test_a_model_sections_own_settings_are_tried(examine):
    report, checks = examine("[model net*]\nbackend = MIMIC\nfault = wrong", backend="mimic")
    assert [check.status for check in checks.values()] == ["ok", "wrong"]
    assert report.failures[0].startswith("mimic/cpu for [model net*] does not work")


def test_a_broken_plugin_is_shown_and_fails_only_where_named(examine, install_plugin):
    install_plugin("cracked", source="raise ImportError('libfoo.so is gone')")
    report, checks = examine("", device="cpu")
    assert "libfoo.so is gone" in report.plugin_problems[0]
    assert (checks["cracked/cpu"].status, report.failures) == ("unavailable", [])
    report, _ = examine("[MIMIC]\nfallback = CRACKED", backend="cracked")
    assert report.failures[0].startswith("cracked/cpu does not work")


def test_a_bad_ini_fails_and_is_still_read_as_tizen_would(examine):
    report, checks = examine("[TFLITE] ; cpu\nAPI framework = MLAIP")
    assert report.failures and not checks
    assert "Did you mean MLAPI?" in report.config_error
    assert [(finding.line, finding.fatal) for finding in report.tizen] == [(1, True)]


@pytest.mark.parametrize("text", ["[TFLITE]\nspeed = 2", "[TFLITE]\nAPI framework = mlapi"])
def test_a_warning_fails_only_when_strict(examine, text):
    outcomes = [examine(text, backend="mimic", strict=strict)[0] for strict in (False, True)]
    assert [bool(report.failures) for report in outcomes] == [False, True]


def test_asking_for_a_device_that_nothing_has_fails(examine):
    assert examine("", device="npu")[0].failures == ["No route that was tried runs a model."]


def test_the_users_model_is_compared_with_tflite(examine, add):
    _, checks = examine("", add, backend="mimic")
    assert checks["mimic/cpu"].detail == "add.tflite: right answer"
    _, checks = examine("[MIMIC]\nfault = wrong", add, backend="mimic")
    assert checks["mimic/cpu"].status == "wrong" and "--locate" in checks["mimic/cpu"].more["fix"]


@pytest.mark.parametrize(
    ("behaviour", "status", "words"),
    [
        ({}, "ok", "a float convolution: right answer"),
        ({"first": 1}, "wrong", "On a uint8 convolution"),
        ({"fault": "create"}, "unavailable", "NPU device is missing"),
    ],
)
def test_vivante_runs_a_model_on_its_delegate(examine, tmp_path, behaviour, status, words):
    delegate = build_delegate(tmp_path / "lib", **behaviour)
    report, checks = examine(
        f"[NPU backend]\ntype = VIVANTE\ndelegate = {delegate.path}", device="npu"
    )
    check = checks["vivante/npu"]
    assert check.status == status and words in check.detail
    assert bool(report.failures) == (status != "ok")
    assert bool(delegate.calls("invoke")) == (status != "unavailable")


def test_triv2_is_checked_as_far_as_its_model_allows(examine, tmp_path, monkeypatch):
    text, controls = build_npu_engine(tmp_path).ini, Controls(tmp_path, monkeypatch)
    report, checks = examine(text, device="npu")
    assert (checks["triv2/npu"].status, report.failures) == ("answered", [])
    assert "no model was run" in checks["triv2/npu"].detail
    assert controls.calls("getNPUdeviceByType") and not controls.calls("runNPU_model")

    report, checks = examine(text, write_model(tmp_path / "net.tvn"), device="npu")
    assert (checks["triv2/npu"].status, report.failures) == ("not compared", [])
    assert "no reference runs this model" in checks["triv2/npu"].detail
    assert controls.calls("runNPU_model") and not controls.live()

    controls.fail("runNPU_model", -5)
    report, checks = examine(text, tmp_path / "net.tvn", device="npu")
    assert checks["triv2/npu"].status == "failed" and report.failures

    controls.fail("getNPUdeviceByType", -13)
    report, checks = examine(text, device="npu")
    assert "Permission" in checks["triv2/npu"].detail and report.failures


def test_the_platforms_filter_is_not_taken_for_a_working_device(examine, tmp_path, monkeypatch):
    library, controls = build_ml_api(tmp_path / "lib"), Controls(tmp_path, monkeypatch)
    text = f"[NPU backend]\ntype = TRIV2\nprovider = platform\nmlapi library = {library}"
    _, checks = examine(text, device="npu")
    assert not any(call.function.startswith("ml_single_open") for call in controls.calls())
    assert checks["triv2/npu"].status == "answered"
    assert "neither the driver nor the device was reached" in checks["triv2/npu"].detail
