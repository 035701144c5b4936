import os

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.errors import ConfigError, InferenceTimeoutError, InputError, ModelError
from inference_engine.session.loader import Loader
from inference_engine.tools import compare as tool
from inference_engine.tools.routes import choices
from tests.doubles.npu_engine import build_npu_engine
from tests.support import counter_model, require, shared


@pytest.fixture(autouse=True)
def _mimic(install_plugin):
    install_plugin("mimic", module="tests.doubles.mimic_plugin")


@pytest.fixture
def compare(ini):
    def run(model, text="", inputs=(), backend="mimic", **arguments):
        loader = Loader(ini(text))
        source = loader.read(model)
        return tool.compare(loader, source, list(map(str, inputs)), backend=backend, **arguments)

    return run


@pytest.fixture
def blob(tmp_path):
    (tmp_path / "net.blob").write_text("weights")
    return tmp_path / "net.blob"


@pytest.fixture
def folder(tmp_path):
    """Five samples whose best class is the last. Two hold a value above 100."""
    (tmp_path / "set" / "deep").mkdir(parents=True)
    for name, peak in {"a": 9, "b": 200, "c": 50, "deep/d": 300, "e": 4}.items():
        np.save(tmp_path / "set" / f"{name}.npy", np.float32([[1, 2, 3, peak]]))
    return tmp_path / "set"


def test_a_third_party_that_is_right_agrees_and_is_timed_without_its_worker(compare, add):
    report = compare(add, "[MIMIC]\ncosts = 0.004")
    (row,) = report.rows
    assert report.passed and report.baseline.startswith("tflite/cpu")
    assert (str(row), row.status, row.compared, row.largest_difference) == (
        "mimic/cpu",
        "agrees",
        4,
        0,
    )
    assert row.latency_ms == pytest.approx(0.004)
    assert (row.route.version, row.route.isolation) == ("mimic 1.0", "none")


@pytest.mark.parametrize(
    "aid",
    ["", "verify = yes", "fallback = TFLITE", "op fallback = TFLITE", "op backends = 0:TFLITE"],
)
def test_a_wrong_runtime_disagrees_whatever_would_hide_it(compare, add, tmp_path, aid):
    np.save(tmp_path / "x.npy", np.float32([[0, 1, 2, 3]]))
    report = compare(add, f"[MIMIC]\nfault = wrong\n{aid}", [tmp_path / "x.npy"])
    (row,) = report.rows
    assert not report.passed
    assert (row.status, row.largest_difference) == ("disagrees", 6)
    assert "11.0 for 5.0" in row.detail


@pytest.mark.parametrize(
    ("setting", "status", "words"),
    [
        ("fault = crash", "crashed", "SIGABRT"),
        ("fault = crash\nisolation = none", "crashed", "SIGABRT"),
        ("fault = crash later", "crashed", "SIGABRT"),
        ("fault = refuse", "refused", "will not take"),
        ("fault = absent", "unavailable", "unplugged"),
    ],
)
def test_a_route_that_gives_no_answer_is_a_row_and_no_fallback_serves(
    compare, add, setting, status, words
):
    (row,) = compare(add, f"[MIMIC]\nfallback = TFLITE\n{setting}").rows
    assert (row.status, row.latency_ms) == (status, None)
    assert words in row.detail


def test_a_hang_is_a_row(compare, blob):
    report = compare(blob, "[RIVAL]\nfault = hang", backend="rival", timeout=5)
    assert [row.status for row in report.rows] == ["timed out"]


def test_a_baseline_that_is_out_of_time_is_not_replaced(compare, add):
    with pytest.raises(InferenceTimeoutError, match="baseline, tflite/cpu"):
        compare(add, timeout=1e-4)


def test_a_slow_route_runs_once_unless_thorough(compare, add, monkeypatch):
    monkeypatch.setattr(tool, "_PATIENCE", 0.05)
    slow = "[MIMIC]\nsleep = 0.1"
    (row,) = compare(add, slow).rows
    assert (row.status, row.compared) == ("agrees", 1) and row.latency_ms >= 100
    assert compare(add, slow, thorough=True).rows[0].compared == 4


def test_the_first_route_that_runs_is_the_baseline_where_tflite_cannot(compare, blob):
    report = compare(blob, "[RIVAL]\nfault = wrong", backend=None, device="cpu")
    statuses = {str(row): row.status for row in report.rows}
    assert report.baseline.startswith("mimic/cpu, the first route that runs")
    assert [statuses[f"{name}/cpu"] for name in ("tflite", "mimic", "rival")] == [
        "refused",
        "baseline",
        "disagrees",
    ]


def test_a_route_that_only_loads_is_no_baseline_for_a_folder(compare, blob, folder):
    report = compare(blob, "[MIMIC]\nfault = crash", [folder], backend="rival")
    assert (report.inputs, report.rows[0].status) == (5, "baseline")


def test_a_model_that_nothing_runs_gives_every_cause(compare, blob):
    with pytest.raises(ModelError, match=r"(?s)mimic/cpu crashed.*rival/cpu refused"):
        compare(blob, "[MIMIC]\nfault = crash\n[RIVAL]\nfault = refuse")


def test_a_stateful_model_is_compared_over_a_sequence(compare, tmp_path, folder):
    model = counter_model(tmp_path / "counter.tflite")
    assert [compare(model, inputs=i).rows[0].status for i in ([], [folder])] == ["agrees"] * 2


def test_a_folder_gives_top1_agreement_and_passes_over_a_bad_file(compare, add, folder):
    (folder / "bad.npy").write_text("not an array")
    report = compare(add, "[MIMIC]\nfault = reversed", [folder])
    (row,) = report.rows
    assert (report.inputs, report.skipped, report.passed) == (5, 1, False)
    assert (row.compared, row.same_top1, row.wrong) == (5, 3, 2)
    assert row.detail.startswith("On b.npy") and "bad.npy" in report.skip_reasons[0]


def test_a_folder_without_samples_is_an_error(compare, add, tmp_path):
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match="no sample"):
        compare(add, inputs=[tmp_path / "empty"])


def test_an_input_that_does_not_fit_is_the_users_error_and_no_routes(compare, add, tmp_path):
    np.save(tmp_path / "x.npy", np.zeros(5, np.float32))
    with pytest.raises(InputError, match=r"needs float32\[1,4\]"):
        compare(add, inputs=[tmp_path / "x.npy"])


def test_locate_names_the_operator(compare, add):
    (row,) = compare(add, "[MIMIC]\nfault = wrong", locate=True).rows
    assert (row.more["location"]["operator"], row.more["location"]["type"]) == (0, "ADD")
    assert "mimic miscomputes operator 0 (ADD)" in row.more["located"]


def test_no_worker_is_left(compare, add, folder):
    def children():
        with open(f"/proc/self/task/{os.getpid()}/children") as file:
            return set(file.read().split())

    before = children()
    compare(add, inputs=[folder])
    assert children() <= before


def test_only_the_inis_npu_and_those_that_are_installed_are_listed(ini, tmp_path):
    def npus(text):
        return [str(choice) for choice in choices(Loader(ini(text)), device="npu")]

    assert "triv2/npu" not in npus("") and "tflite/npu" not in npus("")
    assert "triv2/npu" in npus("[NPU backend]\ntype = TRIV2")
    installed = build_npu_engine(tmp_path).ini.replace("[NPU backend]", "[TRIV2]")
    assert "triv2/npu" in npus(installed.replace("type = TRIV2", ""))


def test_resnet_agrees_on_all_four_runtimes(compare):
    require("tflite", "one", "opencv", "armnn")
    model, picture = shared("models/resnet8_float.tflite"), shared("inputs/cat.bmp")
    report = compare(model, "", [picture], None, device="cpu", preprocess=ie.Preprocess(std=1))
    rows = {row.request.backend: row for row in report.rows}
    for name in ("tflite", "one", "opencv", "armnn"):
        assert (rows[name].status, rows[name].same_top1) == ("agrees", 1)
        assert rows[name].largest_difference < 1e-5


def test_a_backend_and_device_that_no_route_has_is_an_error(compare, add):
    with pytest.raises(ConfigError, match="No route has that"):
        compare(add, backend="tflite", device="npu")
