"""What readiness, `status`, the metrics and the request log tell an operator."""

import datetime
import hashlib
import json
import os
import shutil
import signal
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.doubles.faulty_runner import trigger
from tests.service.helpers import X, freeze
from tests.support import add_model, cli, eventually

slow = pytest.mark.slow
TOKEN = "0123456789abcdef0123"


def readiness(daemon):
    """As the server, the model, the index and `status` each tell it."""
    index = {each["name"]: each for each in daemon.http("POST", "/v2/repository/index")[1]}
    return {
        daemon.http("GET", "/v2/health/ready")[0] == 200,
        daemon.http("GET", "/v2/models/add/ready")[0] == 200,
        index["add"]["state"] == "READY",
        daemon.status()["ready"],
        daemon.status()["served"]["add"]["ready"],
    }


def test_a_truncated_model_is_not_ready_and_status_says_so_with_a_broken_ini(service):
    daemon = service(http=True)
    path = Path(add_model(daemon.models / "add.tflite"))
    whole = path.read_bytes()
    path.write_bytes(whole[:100])
    assert readiness(daemon.start()) == {False}
    good = daemon.ini.read_text()
    daemon.ini.write_text(good + "[unclosed\n")
    result = cli("status", "--config", daemon.ini)
    assert (result.returncode, "Not ready: add" in result.stdout) == (0, True), result.stderr
    assert "truncated" in result.stdout and "[unclosed" in result.stderr
    daemon.ini.write_text(good)
    path.write_bytes(whole)
    eventually(lambda: readiness(daemon) == {True})


@slow
def test_a_route_that_was_given_up_is_not_ready_until_it_works_again(
    install_plugin, service, tmp_path
):
    broken = tmp_path / "broken"
    install_plugin(
        "frail",
        source=f"""
        import os
        from inference_engine.plugin import Backend, hookimpl
        from inference_engine_tflite.runner import TFLiteRunner

        class Frail(TFLiteRunner):
            def run(self, inputs, out=None):
                return os.abort() if os.path.exists("{broken}") else super().run(inputs, out)

        @hookimpl
        def inference_engine_backends():
            return [Backend(name="frail", runner=__name__ + ":Frail", formats={{"tflite"}})]
        """,
    )
    text = "[model add.tflite]\nbackend = FRAIL\ngive up after = 3\nretry after = 2 s\n"
    daemon = service(text, http=True)
    add_model(daemon.models / "add.tflite")
    assert readiness(daemon.start()) == {True}
    broken.touch()
    assert [daemon.infer("add")[0] for _ in range(3)] == [500] * 3
    assert readiness(daemon) == {False}
    assert daemon.infer("add")[0] == 503
    broken.unlink()
    eventually(lambda: readiness(daemon) == {True})  # With no call to try it.
    assert daemon.infer("add")[0] == 200


@slow
def test_a_model_whose_fallback_would_serve_is_ready(faulty, service):
    text = "[model add.tflite]\nbackend = FAULTY\n[FAULTY]\ngive up after = 1\nfallback = TFLITE\n"
    daemon = service(text, http=True)
    add_model(daemon.models / "add.tflite")
    assert daemon.start().infer("add", trigger("abort"))[0] == 500
    assert readiness(daemon) == {True}
    assert daemon.infer("add")[0] == 200


@pytest.mark.parametrize("has_token", [False, pytest.param(True, marks=slow)])
def test_metrics_count_by_the_name_called_and_name_apps_models_only_with_a_token(
    service, tmp_path, has_token
):
    (tmp_path / "token").write_text(TOKEN)
    daemon = service(http=True, **({"token_file": tmp_path / "token"} if has_token else {}))
    for name in ("first", "second"):
        add_model(daemon.models / f"{name}.tflite")
    header = {"Authorization": f"Bearer {TOKEN}", "Inference-Header-Content-Length": "0"}
    with daemon.start().load(add_model(tmp_path / "private.tflite")) as app:
        app.run(X)
        for name in ("second", "second", "first", "second"):
            assert daemon.http("POST", f"/v2/models/{name}/infer", X.tobytes(), header)[0] == 200
        assert len(daemon.status()["models"]) == 1
        with daemon.load(add_model(tmp_path / "first.tflite", amount=5)) as namesake:
            namesake.run(X)
            metrics = daemon.metrics(**header)
    runs = {model: n for (key, model), n in metrics.items() if key == "runs_total"}
    assert runs == {"first": 1, "second": 3} | ({"first": 2, "private": 1} if has_token else {})


def test_the_request_log_and_the_metrics_tell_waiting_from_running(service, tmp_path):
    log = tmp_path / "requests"
    daemon = service(http=True, request_log=log)
    path = Path(add_model(daemon.models / "add.tflite"))
    with daemon.start().load(path) as app, ThreadPoolExecutor() as threads:
        freeze(app.worker_pids[0])
        threads.submit(app.run, X)
        threads.submit(daemon.infer, "add")
        eventually(lambda: daemon.loaded("add.tflite")[0]["waiting"])
        time.sleep(0.2)
        os.kill(app.worker_pids[0], signal.SIGCONT)
    records = sorted(map(json.loads, log.read_text().splitlines()), key=lambda r: r["waiting_ms"])
    ran, waited = records
    assert (ran["waiting_ms"], ran["running_ms"] > 200, waited["waiting_ms"] > 200) == (
        0,
        True,
        True,
    )
    assert {each["client"]["pid"] for each in records} == {os.getpid(), None}
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    for record in records:
        assert (
            record.items()
            >= {"model": "add", "digest": digest, "route": "tflite", "outcome": "ok"}.items()
        )
        assert abs(datetime.datetime.fromisoformat(record["time"]).timestamp() - time.time()) < 600
    metrics = daemon.metrics()
    for part in ("waiting", "running"):
        seconds = sum(record[f"{part}_ms"] for record in records) / 1e3
        assert metrics[f"{part}_seconds_sum", "add"] == pytest.approx(seconds, abs=1e-5)

    log.rename(tmp_path / "rotated")
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": ["secret"] * 4}]}
    assert "secret" in daemon.http("POST", "/v2/models/add/infer", body)[1]["error"]
    assert json.loads(log.read_text())["outcome"] == "InputError"
    assert "secret" not in log.read_text() and not log.stat().st_mode & stat.S_IRWXO


@slow
def test_an_idle_daemon_reads_no_unreadable_model_again_until_a_file_changes(service, add):
    daemon = service()
    for number in range(200):
        (daemon.models / f"{number}.tflite").write_bytes(Path(add).read_bytes()[:100])
    (daemon.models / "late.yaml").write_text("model: below/late.tflite\n")

    def bytes_read():
        return Path(f"/proc/{daemon.process.pid}/io").read_text().split()[1]

    def is_quiet():
        before = bytes_read()
        time.sleep(3)
        return bytes_read() == before

    assert len(daemon.start().status()["problems"]) == 201
    eventually(is_quiet)
    (daemon.models / "below").mkdir()
    shutil.copy(add, daemon.models / "below" / "late.tflite")
    eventually(lambda: daemon.status()["served"]["late"]["ready"], 60)
