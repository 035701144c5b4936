"""doctor --lint and --models, and the tools under an integrator's policy."""

import json
import os
import shutil
import time

import pytest

import inference_engine as ie
from inference_engine.routing.request import Request
from inference_engine.session.loader import Loader
from inference_engine.testing import GraphBuilder
from inference_engine.tools.compare import compare
from inference_engine.tools.deployed import find_models
from inference_engine.tools.doctor import doctor
from inference_engine.tools.routes import choices
from inference_engine.tools.tune import carried_safeguards, tune
from tests.plans.graphs import chain
from tests.support import add_model, cli, python


@pytest.fixture(autouse=True)
def _mimic(install_plugin):
    install_plugin("mimic", module="tests.doubles.mimic_plugin")


@pytest.fixture
def models(tmp_path):
    (tmp_path / "models").mkdir()
    add_model(tmp_path / "models" / "add.tflite")
    return tmp_path / "models"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("[NPU backend]\ntype = TRIV2\n[ARMNN]\nthreads = 2\n[MIMIC]\nfault = crash", None),
        ("[TFLITE]\nthreads = many", "not valid"),
        ("[TFLITE]\nfallback = VIVANTE", "vivante/npu does not work"),
        ("[model a.tflite]\nisolation = none\ntimeout = 1", "does not work"),
        ("[DEFAULT]\nisolation = none\nnice = 5", "cannot be applied"),
        ("[ONE]\nserved by = TFLITE\n[TFLITE]\nserved by = ONE", "not valid"),
        ("[ARMNN]\nenabled = no\n[TFLITE]\nfallback = ARMNN", None),
    ],
)
def test_lint_finds_what_is_wrong_on_any_machine(ini, text, complaint):
    failures = doctor(str(ini(text)), lint=True).failures
    assert complaint in failures[0] if complaint else failures == []


def test_lint_imports_no_runtime_and_starts_no_process(ini):
    code = """
import atexit, subprocess, sys
subprocess.Popen.__init__ = None
atexit.register(lambda: print(set(sys.modules) & {"ai_edge_litert", "cv2", "onnxruntime", "onert"}))
from inference_engine.cli.main import main
main()
"""
    config = ini("[NPU backend]\ntype = VIVANTE\n[ONE]\nop fallback = OPENCV\nspeed = 2")
    result = python(code, "doctor", "--lint", "-c", config)
    assert result.returncode == 0 and result.stdout.endswith("no route was tried.\nset()\n")
    assert "speed" in result.stdout
    assert doctor(str(config), lint=True, strict=True).failures


def test_models_are_found_by_content_or_name_and_other_files_are_left(models):
    (models / "sub" / "pkg" / "metadata").mkdir(parents=True)
    (models / "sub" / "pkg" / "metadata" / "MANIFEST").write_text("{}")
    (models / "sub" / "up").symlink_to(models)
    for name in ("sub/pkg/inner.tflite", "unnamed.bin", ".hidden.tflite"):
        shutil.copy(models / "add.tflite", models / name)
    texts = {"cut.TFLITE": "", "add.yaml": "model: gone", "names.yaml": "names: [a]", "a.txt": "a"}
    for name, text in texts.items():
        (models / name).write_text(text)
    found = [os.path.relpath(path, models) for path in find_models(str(models), Loader())]
    assert found == ["add.tflite", "add.yaml", "cut.TFLITE", "unnamed.bin", "sub/pkg"]
    with pytest.raises(ie.ConfigError, match="cannot be listed"):
        list(find_models(str(models / "absent"), Loader()))


@pytest.mark.slow
def test_each_model_is_loaded_by_its_own_section(models, ini):
    chain(models / "custom.tflite", "ADD", "Mystery")
    for name in ("crash", "saved"):
        add_model(models / f"{name}.tflite")
    config = ini("""
        [model custom*]
        backend = TFLITE
        [model crash.tflite]
        backend = MIMIC
        fault = crash
        verify = no
        [model saved.tflite]
        backend = MIMIC
        fault = wrong
        fallback = TFLITE
        """)
    result = cli("doctor", "--models", models, "-c", config, "-d", "cpu", "--json")
    report = json.loads(result.stdout)
    rows = {os.path.basename(row["path"])[:-7]: row for row in report["models"]}
    statuses = {name: row["status"] for name, row in rows.items()}
    assert statuses == {"add": "ok", "crash": "crashed", "custom": "refused", "saved": "fell back"}
    assert "Mystery" in rows["custom"]["detail"] and "disagrees" in rows["saved"]["detail"]
    assert result.returncode == 1
    assert sum("does not load and run" in failure for failure in report["failures"]) == 2


@pytest.mark.parametrize("more", ["", pytest.param("op fallback = TFLITE", marks=pytest.mark.slow)])
def test_the_caches_that_doctor_warms_serve_an_app_from_another_place(
    models, ini, tmp_path, monkeypatch, more
):
    config = ini(f"[DEFAULT]\ncache = /var/cache/absent\n[MIMIC]\n{more}")
    options = {"cache": str(tmp_path / "rootfs")}
    report = doctor(str(config), folders=[str(models)], backend="mimic", options=options)
    assert (report.failures, report.models[0].status) == ([], "ok")
    installed = shutil.copytree(tmp_path / "rootfs", tmp_path / "board")
    later = time.time() + 1e8
    monkeypatch.setattr(time, "time", lambda: later)
    model = shutil.copy(models / "add.tflite", tmp_path)
    with ie.load(model, "mimic", config=config, cache=installed) as session:
        assert "from the cache" in session.route.reasons[-1]


def test_disabled_and_redirected_backends_are_left_out_unless_named(ini):
    loader = Loader(ini("[MIMIC]\nserved by = TFLITE\n[RIVAL]\nenabled = no"))
    assert {"tflite", "mimic", "rival"} & {each.backend for each in choices(loader)} == {"tflite"}
    assert list(map(str, choices(loader, "rival"))) == ["rival/cpu"]


def test_doctor_checks_the_route_that_really_serves(ini):
    config = ini("[MIMIC]\nfault = crash\nenabled = no\nserved by = TFLITE")
    result = cli("doctor", "-b", "mimic", "-c", config, "--set", "threads=1")
    assert result.returncode == 0 and "mimic/cpu (served by tflite)" in result.stdout


def test_set_reaches_the_route_unless_the_key_is_locked(ini):
    def status(text):
        return doctor(str(ini(text)), backend="mimic", options={"fault": "wrong"}).checks[0].status

    assert [status(""), status("[MIMIC]\nlocked = fault")] == ["wrong", "ok"]


def test_locks_do_not_let_a_fallback_stand_in_for_the_route_under_test(ini, add):
    text = "[MIMIC]\nfault = wrong\nfallback = TFLITE\nverify = yes\nlocked = fallback, verify"
    loader = Loader(ini(text))
    assert compare(loader, loader.read(add), backend="mimic").rows[0].status == "disagrees"


def test_tune_varies_locked_threads_and_shows_only_times_from_the_race(ini, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1})
    (tmp_path / "net.blob").write_text("weights")
    loader = Loader(ini("[MIMIC]\nthreads = 1\nlocked = threads"))
    source = loader.read(tmp_path / "net.blob")
    report = tune(loader, source, backend="mimic", options={"costs": "9 3"})
    rows = [(e["threads"], e["status"], e["latency_ms"]) for e in report.to_dict()["entries"]]
    assert rows == [(2, "ok", pytest.approx(3)), (1, "slower", None)]


def test_tune_writes_where_it_takes_effect_and_keeps_the_globs_safeguards(ini, tmp_path):
    (model := tmp_path / "net.blob").write_text("weights")
    vendor = "[model *.blob]\ntimeout = 9 s\nlocked = timeout\n"
    config = ini(vendor)
    (product := tmp_path / "board.ini.d" / "50.ini").parent.mkdir()
    product.write_text("[model *.blob]\nbackend = RIVAL\n")
    result = cli("tune", model, "-b", "mimic", "-c", config, "--write", "-s", "threads=2")
    assert result.returncode == 0, result.stderr
    assert config.read_text() == vendor and f"Stored in {product}" in result.stderr
    route = ie.route("auto", model=model, config=config, timeout=1)
    assert (route.runtime, route.options["threads"], route.options["timeout"]) == ("mimic", 2, 9)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["bench", "compare", "doctor", "plan", "tune"])
def test_commands_take_a_signature_and_escape_control_characters(tmp_path, command):
    graph = GraphBuilder()
    x = graph.input("x\x1b[2J", [1, 4])
    graph.signature("broken", {"x": x}, {"y": graph.op("Mystery", [x])})
    graph.subgraph("second")
    x = graph.input("x\x1b[2J", [1, 4])
    graph.signature("sound", {"x": x}, {"y": graph.op("NEG", [x], name="y\x07")})
    model = graph.save(tmp_path / "a\x1b[31m.tflite")
    result = cli(command, model, "-b", "tflite", "-d", "cpu", "--signature", "nope")
    assert result.returncode == 1 and '"broken" and "sound"' in result.stderr
    result = cli(command, model, "-b", "tflite", "-d", "cpu", "--signature", "sound")
    assert result.returncode == 0, result.stderr
    assert not {"\x1b", "\x07"} & set(result.stdout + result.stderr)


def test_tune_carries_the_safeguards_of_the_backend_that_it_leaves(ini, tmp_path):
    (model := tmp_path / "net.blob").write_text("weights")
    config = ini(
        "[model *.blob]\nbackend = RIVAL\nverify = no\n[RIVAL]\ntimeout = 9 s\nlocked = timeout"
    )
    assert cli("tune", model, "-b", "mimic", "-c", config, "--write").returncode == 0
    route = ie.route("auto", model=model, config=config, timeout=1)
    assert (route.runtime, route.options["timeout"]) == ("mimic", 9)


@pytest.mark.parametrize(
    "text",
    [
        "backend = ONE\n[MLAPI]",
        "backend = OPENCV\n[OPENCV]\nserved by = ONE\n[ONE]",
        "backend = ONE\n[ONE]\nserved by = TFLITE\n[MLAPI]",
        "device = npu, cpu\n[TFLITE]",
    ],
)
def test_tune_carries_safeguards_from_wherever_they_reach_the_model(ini, add, text):
    loader = Loader(ini(f"[model *]\n{text}\ntimeout = 9 s\nverify = strict\nlocked = timeout"))
    carried = carried_safeguards(loader, loader.read(add), Request("armnn", "cpu"))
    assert carried == {"timeout": "9 s", "verify": "strict", "locked": "timeout"}


def test_lint_fails_on_any_unknown_key_of_the_service(ini):
    assert "speed" in doctor(str(ini("[service]\nspeed = 2")), lint=True).failures[0]
