"""No client harms another, be it by leaving, by its inputs or by its pictures."""

import io
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from tests.doubles.faulty_runner import trigger
from tests.service.helpers import INFER, X, tensor
from tests.support import DIGITS, add_model, alive, eventually

pytestmark = pytest.mark.slow
Y = [[3, 4, 5, 6]]
FAULTY = "[TFLITE]\nserved by = FAULTY\n[FAULTY]\n"
HANGING_APP = """
import sys, inference_engine as ie
from tests.doubles.faulty_runner import trigger
with ie.load(sys.argv[1], "faulty", config=sys.argv[2]) as session:
    print(*session.worker_pids, flush=True)
    session.run(trigger("hang"))
"""


def test_the_run_of_a_killed_app_is_ended_and_its_next_instances_are_kept_apart(
    faulty, service, add, tmp_path
):
    log = tmp_path / "calls"
    daemon = service(f"[FAULTY]\ntimeout = 10 min\nlog = {log}\n").start()
    command, shared = [sys.executable, "-c", HANGING_APP, add, daemon.ini], []
    with daemon.load(add, "faulty") as innocent, ThreadPoolExecutor() as threads:
        for _ in range(4):
            runs = log.read_text().count("run")
            with subprocess.Popen(command, stdout=subprocess.PIPE) as app:
                worker = int(app.stdout.readline())
                shared.append(innocent.worker_pids == (worker,))
                eventually(lambda runs=runs: log.read_text().count("run") > runs)
                call = threads.submit(innocent.run, X)
                if shared[-1]:
                    eventually(lambda: daemon.loaded("add.tflite")[0]["waiting"])
                else:
                    call.result(30)
                app.kill()
            assert call.result(30)[0].tolist() == Y
            eventually(lambda worker=worker: not alive(worker))
    assert shared == [True, True, False, False]


def test_the_run_of_an_http_client_that_has_gone_is_ended(faulty, service, tmp_path):
    log = tmp_path / "calls"
    daemon = service(f"{FAULTY}timeout = 10 min\nlog = {log}\n", http=True)
    add_model(daemon.models / "add.tflite")
    body = json.dumps({"inputs": [tensor(trigger("hang"))]})
    head = f"POST {INFER} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    with daemon.start().connect() as running, daemon.connect() as waiting:
        runs = log.read_text().count("run")
        running.sendall((head + body).encode())
        eventually(lambda: log.read_text().count("run") > runs)
        waiting.sendall((head + body).encode())
        eventually(lambda: daemon.loaded("add.tflite")[0]["waiting"])
    assert daemon.infer("add")[1]["outputs"][0]["data"] == Y[0]
    assert log.read_text().count("run") == runs + 2


@pytest.mark.parametrize(("fault", "status"), [("hang", 504), ("segfault", 500)])
def test_an_http_client_that_keeps_failing_gets_a_copy_of_its_own(faulty, service, fault, status):
    daemon = service(f"{FAULTY}timeout = 1 s\ngive up after = 3\n", http=True)
    add_model(daemon.models / "add.tflite")
    daemon.start()
    for _ in range(2):  # Others' good calls in between do not excuse it.
        assert daemon.infer("add", trigger(fault), "127.0.0.2")[0] == status
        assert daemon.infer("add")[0] == 200
    (shared,) = (each for each in daemon.loaded("add.tflite") if not each["owner"])
    answers = [daemon.infer("add", trigger(fault), "127.0.0.2")[0] for _ in range(3)]
    assert answers == [status, status, 503]
    assert daemon.http("GET", "/v2/health/ready", source="127.0.0.2")[0] == 503
    assert daemon.http("GET", "/v2/health/ready")[0] == daemon.infer("add")[0] == 200
    assert [each["workers"] for each in daemon.loaded("add.tflite") if each["http"]] == [
        shared["workers"]
    ]
    assert "add.tflite for 127.0.0.2" in daemon.status()["problems"]


def slow_picture():
    """A progressive JPEG whose last scan comes 3,000 times. It takes minutes to decode."""
    Image.new("L", (8000, 8000)).save(file := io.BytesIO(), "JPEG", progressive=True)
    data = file.getvalue()
    return data[:-2] + data[data.rindex(b"\xff\xda") : -2] * 3000 + data[-2:]


def test_decoding_ends_at_the_timeout_and_holds_up_no_other_model(service):
    daemon = service("[model digits.yaml]\ntimeout = 2 s\n", http=True)
    for name in ("digits.tflite", "digits.yaml", "labels.txt"):
        shutil.copy(DIGITS / name, daemon.models)
    shutil.copy(DIGITS / "digits.yaml", daemon.models / "other.yaml")
    seven, slow = (DIGITS / "seven.png").read_bytes(), slow_picture()
    assert daemon.start().predict("other", seven)[0] == daemon.predict("digits", seven)[0] == 200
    with ThreadPoolExecutor() as threads:
        calls = [threads.submit(daemon.predict, "digits", slow) for _ in range(2)]
        eventually(lambda: daemon.metrics()["queue_depth", "digits"])
        assert daemon.predict("other", seven)[1]["labels"][0] == "seven"
        assert not all(call.done() for call in calls)
        assert [call.result()[0] for call in calls] == [504, 504]
    assert any("still being decoded" in call.result()[1]["error"] for call in calls)
    assert daemon.predict("digits", seven)[1]["labels"][0] == "seven"
