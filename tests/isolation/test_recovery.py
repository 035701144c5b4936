"""A worker comes back after a fault, and tells of each step once."""

import contextlib
import os
import resource
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import inference_engine as ie
from inference_engine.isolation.health import Health
from inference_engine.isolation.sharing import SharedProcess
from tests.doubles.faulty_runner import trigger
from tests.isolation.helpers import APP, X, Y, events, holdings, load, watched
from tests.support import alive, counter_model, eventually, python

pytestmark = pytest.mark.usefixtures("faulty")


def fail(runner, fault, kind=ie.BackendCrashError):
    with pytest.raises(kind) as caught:
        runner.run([trigger(fault)])
    return caught.value


def test_a_given_up_route_is_tried_again_and_each_event_is_reported_once(add):
    runner, reported = watched(add, give_up_after=2, retry_after=0.4, timeout=0.5)
    with runner:
        fail(runner, "abort")
        fail(runner, "hang", ie.InferenceTimeoutError)
        for _ in range(2):
            assert "tried again in 1 s" in str(fail(runner, "abort", ie.RouteGivenUpError))
        assert reported == ["crash", "restart", "timeout", "give-up"]
        time.sleep(0.4)
        assert fail(runner, "abort").signal == signal.SIGABRT
        time.sleep(0.4)
        assert fail(runner, "abort", ie.RouteGivenUpError).code == "retry-due"
        assert [runner.run([X])[0].tolist() for _ in range(2)] == [Y, Y]
    assert reported[4:] == ["restart", "crash", "restart", "return"]


def test_restarts_back_off_and_never_means_never(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 100.0)
    recovery, pauses = Health("tflite", 10, None), []
    for _ in range(9):
        recovery.failed(ie.BackendCrashError("It died."))
        pauses.append(round(max(recovery.back_off_until - 100, 0), 3))
    assert pauses == [0, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 2, 2]
    recovery.failed(ie.BackendCrashError("It died."))
    monkeypatch.setattr(time, "monotonic", lambda: 1e9)
    with pytest.raises(ie.RouteGivenUpError, match="Load the model again"):
        recovery.check()


def test_a_call_waits_for_its_restart_until_the_session_is_closed(add, monkeypatch):
    monkeypatch.setattr(Health, "back_off_until", property(lambda self: time.monotonic() + 60))
    with load(add) as session, ThreadPoolExecutor(1) as thread:
        with pytest.raises(ie.BackendCrashError):
            session.run(trigger("abort"))
        run = thread.submit(session.run, X)
        time.sleep(0.1)
        assert session.worker_pids == () and not run.done()
        session.close()
        assert str(run.exception()).startswith("This session is closed")


def test_a_shortage_of_descriptors_gives_no_route_up(add):
    runner, reported = watched(add, give_up_after=2, retry_after="never")
    with runner:
        fail(runner, "abort")
        before = holdings()
        with contextlib.ExitStack() as stack:
            limits = resource.getrlimit(resource.RLIMIT_NOFILE)
            stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
            for spare in range(10):
                resource.setrlimit(resource.RLIMIT_NOFILE, (3 + spare, limits[1]))
                error = fail(runner, "abort", ie.BackendUnavailableError)
                assert error.transient and "Too many open files" in str(error)
        assert holdings() == before
        assert runner.run([X])[0].tolist() == Y
    assert reported == ["crash", "restart"]


def test_a_shortage_before_a_call_is_sent_costs_no_worker(add):
    runner, reported = watched(add, give_up_after=1)
    with runner:
        pids, limits = runner.pids, resource.getrlimit(resource.RLIMIT_NOFILE)
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
            error = fail(runner, "abort", ie.InferenceError)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert error.transient and "Too many open files" in str(error)
        assert (runner.run([X])[0].tolist(), runner.pids, reported) == (Y, pids, [])


@pytest.mark.parametrize("noticed", [False, True], ids=["just now", "long ago"])
def test_a_worker_that_died_while_idle_is_replaced_before_the_call(add, tmp_path, noticed):
    runner, reported = watched(add, give_up_after=1, log=tmp_path / "log")
    with runner:
        for _ in range(2):
            os.kill(pid := runner.pids[0], signal.SIGKILL)
            if noticed:
                eventually(lambda pid=pid: not alive(pid))
                runner.ready()
            assert runner.run([X])[0].tolist() == Y
        assert reported == ["crash", "restart"] * 2
        fail(runner, "segfault")
    assert events(tmp_path / "log").count("run") == 3  # The call that crashed was not repeated.


def test_an_idle_death_loses_only_a_state_that_there_was(tmp_path):
    with load(counter_model(tmp_path / "m.tflite")) as session:
        os.kill(session.worker_pids[0], signal.SIGKILL)
        assert session.run(X)[0][0, 1] == 2
        os.kill(session.worker_pids[0], signal.SIGKILL)
        session.reset()
        assert session.run(X)[0][0, 1] == 2
        os.kill(session.worker_pids[0], signal.SIGKILL)
        with pytest.raises(ie.InferenceError, match="lost its state"):
            session.run(X)


@pytest.mark.parametrize(("fault", "cause"), [("leak", "MemoryError"), ("no thread", "new thread")])
def test_a_worker_that_runs_out_is_replaced(add, fault, cause):
    runner, reported = watched(add, memory_limit="300 MiB")
    with runner:
        (pid,) = runner.pids
        error = fail(runner, fault)
        assert error.transient and "over 300 MiB, raise `memory limit`" in error.advice
        assert "ran out of memory" in error.reason and cause in error.reason
        assert runner.run([X])[0].tolist() == Y and not alive(pid)
        assert fail(runner, "raise", ie.InferenceError).advice == ""
    assert reported == ["crash", "restart"]


def test_no_status_is_made_up_where_sigchld_is_ignored(add):
    code = f"""{APP}
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
try:
    session.run(trigger("segfault"))
except ie.BackendCrashError as error:
    print(error.reason)
print(session.run([[1, 2, 3, 4]])[0])
"""
    reason, answer = python(code, add).stdout.splitlines()
    assert "ignores SIGCHLD" in reason and "status" not in reason
    assert answer == "[[3. 4. 5. 6.]]"


def test_workers_that_share_a_process_keep_their_own_failures(add, tmp_path):
    before, shared = holdings(), SharedProcess()
    good, heard = watched(add, shared, give_up_after=1)
    bad, reported = watched(add, shared, give_up_after=1)
    other, _ = watched(add, shared, log=tmp_path / "log")
    assert good.pids == bad.pids == other.pids != ()

    def runs(runner, n):
        return all((runner.run([X * n + i])[0] == X * n + i + 2).all() for i in range(200))

    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(runs, (good, bad, other), (1, 2, 3)))
    pids = good.pids
    other.interrupt()
    other.close()
    assert (events(tmp_path / "log")[-1], good.pids) == ("close", pids)
    fail(bad, "abort")
    assert good.run([X])[0].tolist() == Y
    fail(bad, "abort", ie.RouteGivenUpError)
    assert (heard, reported) == ([], ["crash", "give-up"])
    good.close()
    bad.close()
    assert holdings() == before
