"""A worker lives as long as its session, and nothing outlives that."""

import gc
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import inference_engine as ie
from tests.doubles.faulty_runner import trigger
from tests.isolation.helpers import APP, X, Y, events, holdings, load
from tests.support import alive, eventually, python

pytestmark = pytest.mark.usefixtures("faulty")


@pytest.mark.parametrize("ending", ["close", "garbage", "failed load", "crash at load"])
def test_nothing_outlives_a_session(add, tmp_path, monkeypatch, ending):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setattr(tempfile, "tempdir", None)
    before = holdings()
    if "load" in ending:
        with pytest.raises(ie.InferenceEngineError):
            load(add, at_load="raise" if ending == "failed load" else "segfault")
    else:
        session = load(add, log=tmp_path / "log")
        session.run(X)
        assert holdings() != before
        session = session.close() if ending == "close" else None
        gc.collect()
        assert events(tmp_path / "log") == ["open", "run", "close"]
    assert holdings() == before
    assert list(scratch.iterdir()) == []


@pytest.mark.parametrize("doing", ["time.sleep(60)", "session.run(trigger('hang with the GIL'))"])
def test_the_worker_dies_with_an_app_that_is_killed(add, doing):
    # A forked child that lives on must not keep the worker alive either.
    code = APP + f"""
child = os.fork() or os._exit(time.sleep(60) or 0)
print(session.worker_pids[0], child, flush=True)
{doing}"""  # fmt: skip
    with subprocess.Popen([sys.executable, "-c", code, add], stdout=subprocess.PIPE) as app:
        worker, child = map(int, app.stdout.readline().split())
        time.sleep(0.2)
        assert alive(worker)
        app.kill()
    try:
        eventually(lambda: not alive(worker))
    finally:
        os.kill(child, signal.SIGKILL)


def test_the_worker_outlives_the_thread_that_loaded_it(add):
    with ThreadPoolExecutor(1) as thread:
        session = thread.submit(load, add).result()
    time.sleep(0.1)
    with session:
        assert session.run(X)[0].tolist() == Y


def test_close_from_another_thread_ends_a_run(add, tmp_path):
    before = holdings()
    session = load(add, timeout=None, log=tmp_path / "log")
    with ThreadPoolExecutor(1) as thread:
        run = thread.submit(session.run, trigger("hang"))
        eventually(lambda: "run" in events(tmp_path / "log"))
        session.close()
        assert str(run.exception()).startswith("This session is closed")
    del run
    assert holdings() == before


@pytest.mark.parametrize("isolation", ["process", "none"])
def test_a_forked_child_is_refused_and_leaves_the_parent_alone(add, isolation):
    result = python(
        APP.replace('"process"', f'"{isolation}", threads=2') + """
pids = session.worker_pids
if os.fork() == 0:
    try:
        session.run([[1, 2, 3, 4]])
    except ie.InferenceError as error:
        print(error)
    session.close()
    print(ie.load(sys.argv[1], "mlapi").run([[0, 0, 0, 0]])[0])
    sys.exit()
print(os.wait()[1], session.run([[1, 2, 3, 4]])[0], session.worker_pids == pids)
""",
        add,
    )  # fmt: skip
    refusal, child, parent = result.stdout.splitlines()
    assert "Load the model after forking" in refusal
    assert (child, parent) == ("[[2. 2. 2. 2.]]", "0 [[3. 4. 5. 6.]] True")
