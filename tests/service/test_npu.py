"""One worker owns the NPU for all apps. The TRIV2 double here admits one process."""

import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.tensors import TensorSpec
from tests.doubles.npu_engine import build_npu_engine
from tests.doubles.stand_in import PIXELS, Controls, write_model
from tests.service.helpers import freeze, tensor
from tests.support import alive, eventually, python

pytestmark = pytest.mark.slow
ONES = np.ones(PIXELS.shape, np.uint8)
APP = """
import sys, numpy as np, inference_engine as ie
with ie.load(sys.argv[1], device="npu", config=sys.argv[2]) as session:
    x = np.full(session.inputs[0].smallest_shape, 4, np.uint8)
    print({int(y) for _ in range(20) for y in session.run(x)[0].flat}, *session.worker_pids)
"""


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    return build_npu_engine(tmp_path_factory.mktemp("npu-engine"))


@pytest.fixture
def driver(tmp_path, monkeypatch):
    controls = Controls(tmp_path, monkeypatch)
    controls.set(exclusive=tmp_path / "device.lock", devices=1)
    return controls


def test_two_apps_share_an_npu_that_admits_one_process(service, engine, driver, tmp_path, ini):
    first = write_model(tmp_path / "first.tvn")
    line = TensorSpec("line", (1, 1, 1, 4), np.uint8, PIXELS.quantization)
    second = write_model(tmp_path / "second.tvn", [line], [line])
    daemon = service(engine.ini + "verify = yes\n", unload_after="0.2 s").start()
    with daemon.load(first, device="npu") as session:
        (worker,) = session.worker_pids
        assert "in use" in python(APP, second, ini(engine.ini)).stderr
        with ThreadPoolExecutor() as threads:
            other = threads.submit(python, APP, second, daemon.ini)
            while not other.done():
                assert session.run(ONES)[0].ravel().tolist() == [3] * 6
        assert other.result().stdout == f"{{9}} {worker}\n", other.result().stderr

        os.kill(worker, signal.SIGKILL)
        eventually(lambda: not alive(worker))
        assert session.run(ONES)[0].ravel().tolist() == [3] * 6
        (worker,) = session.worker_pids
    eventually(lambda: not alive(worker))
    assert python(APP, second, ini(engine.ini)).stdout.startswith("{9}")


def test_calls_wait_by_priority_within_their_timeouts_and_bounds(service, engine, driver, tmp_path):
    sections = "timeout = 60 s\n[model face*.tvn]\nservice priority = high\n"
    daemon = service(engine.ini + sections, http=True, max_waiting=1)
    face, other = (write_model(daemon.models / name) for name in ("face.tvn", "other.tvn"))
    driver.set(sleep_us=300_000)
    daemon.start()
    with (
        daemon.load(other, device="npu") as normal,
        daemon.load(other, device="npu", service_priority="low") as low,
        daemon.load(face, device="npu") as high,
        daemon.load(other, device="npu", timeout=0.05) as hurried,
        ThreadPoolExecutor() as threads,
    ):
        (worker,) = normal.worker_pids
        (given,) = daemon.http("GET", "/v2/models/other")[1]["inputs"]
        body = {"inputs": [tensor(4 * ONES, name=given["name"], datatype="UINT8")]}

        def waiting(count):
            eventually(lambda: sum(m["waiting"] for m in daemon.status()["models"]) == count)

        finished = []

        def call(name, function, *arguments):
            future = threads.submit(function, *arguments)
            future.add_done_callback(lambda _: finished.append(name))
            return future

        freeze(worker)
        try:
            # It takes the turn and gives up on it, but must not cost the others their worker.
            with pytest.raises(ie.InferenceTimeoutError, match="had not finished"):
                hurried.run(ONES)
            with pytest.raises(ie.InferenceTimeoutError, match="waiting for its turn"):
                hurried.run(ONES)
            waiting(0)
            calls = [call("low", low.run, ONES)]
            waiting(1)
            calls.append(call("normal", normal.run, 2 * ONES))
            waiting(2)
            calls.append(call("high", high.run, 3 * ONES))
            waiting(3)
            over_http = call("http", daemon.http, "POST", "/v2/models/other/infer", body)
            waiting(4)
            status, reply = daemon.http("POST", "/v2/models/other/infer", body)
            assert (status, "queue is full" in reply["error"]) == (503, True)
            metrics = daemon.metrics()
            assert (metrics["queue_depth", "face"], metrics["queue_depth", "other"]) == (1, 3)
            assert metrics["turned_away_total", "other"] == 2
        finally:
            os.kill(worker, signal.SIGCONT)
        assert [each.result()[0].flat[0] for each in calls] == [3, 5, 7]
        assert over_http.result()[1]["outputs"][0]["data"] == [9] * 6
        eventually(lambda: len(finished) == 4)
        assert finished == ["high", "normal", "http", "low"]
        assert high.worker_pids == (worker,)


def test_calls_that_wait_for_a_slow_load_on_the_npu_are_not_lost(service, engine, driver, tmp_path):
    daemon = service(engine.ini + "timeout = 1 s\nverify = no\n", http=True)
    first = write_model(daemon.models / "first.tvn")
    line = TensorSpec("line", (1, 1, 1, 4), np.uint8, PIXELS.quantization)
    second = write_model(tmp_path / "second.tvn", [line], [line])
    daemon.start()
    (given,) = daemon.http("GET", "/v2/models/first")[1]["inputs"]
    body = {"inputs": [tensor(4 * ONES, name=given["name"], datatype="UINT8")]}
    with (
        daemon.load(first, device="npu") as one,
        daemon.load(first, device="npu") as other,
        ThreadPoolExecutor(4) as threads,
    ):
        (worker,) = one.worker_pids
        freeze(worker)
        try:
            loading = threads.submit(daemon.load, second, device="npu")
            eventually(lambda: has_mail(worker))
            calls = [threads.submit(one.run, ONES), threads.submit(other.run, 2 * ONES)]
            over_http = threads.submit(daemon.http, "POST", "/v2/models/first/infer", body)
            eventually(lambda: daemon.loaded("first.tvn")[0]["waiting"] == 2)
            time.sleep(1.5)  # The load outlasts every call's timeout.
        finally:
            os.kill(worker, signal.SIGCONT)
        loading.result().close()
        assert [each.result()[0].flat[0] for each in calls] == [3, 5]
        assert over_http.result()[1]["outputs"][0]["data"] == [9] * 6


def has_mail(worker):
    """Whether the worker has been sent a model's open files, and has not taken them."""
    files = Path(f"/proc/{worker}/fdinfo").iterdir()
    return any(re.search(r"scm_fds:\s*[1-9]", each.read_text()) for each in files)
