"""Runtimes that crash or hang in the service, and a daemon that goes away."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import inference_engine as ie
from tests.doubles.faulty_runner import trigger
from tests.service.helpers import X, freeze
from tests.support import alive, counter_model, eventually, python

pytestmark = pytest.mark.slow
Y = [[3, 4, 5, 6]]


def test_an_app_whose_inputs_keep_crashing_a_shared_model_gives_up_alone(faulty, service, add):
    daemon = service("[FAULTY]\ngive up after = 3\n").start()
    with daemon.load(add, "faulty") as innocent:
        culprit = python(
            """
import sys, inference_engine as ie
from tests.doubles.faulty_runner import trigger
with ie.load(sys.argv[1], "faulty", config=sys.argv[2]) as session:
    for _ in range(4):
        try:
            session.run(trigger("segfault"))
        except ie.BackendCrashError as error:
            print(type(error).__name__, error.signal)
    print(session.stats.crashes)
""",
            add,
            daemon.ini,
        )
        assert culprit.stdout == "BackendCrashError 11\n" * 3 + "RouteGivenUpError None\n3\n"
        assert innocent.run(X)[0].tolist() == Y
        assert innocent.stats.errors == 0


def test_a_hang_ends_at_the_timeout_and_loading_again_does_not_count(faulty, service, add):
    daemon = service("[FAULTY]\nat load = slow\n").start()
    with daemon.load(add, "faulty", timeout=0.5) as session:
        (worker,) = session.worker_pids
        with pytest.raises(ie.InferenceTimeoutError):
            session.run(trigger("hang"))
        eventually(lambda: not alive(worker))
        assert session.run(X)[0].tolist() == Y
        (worker,) = session.worker_pids
        os.kill(worker, signal.SIGKILL)
        eventually(lambda: not alive(worker))
        assert session.run(X)[0].tolist() == Y
        assert session.stats.timeouts == 1


def test_a_run_with_no_timeout_ends_with_its_app(faulty, service, add, tmp_path):
    log = tmp_path / "calls"
    daemon = service(f"[FAULTY]\nlog = {log}\n").start()
    before = daemon.idle_holdings()
    code = """
import sys, inference_engine as ie
from tests.doubles.faulty_runner import trigger
ie.load(sys.argv[1], "faulty", config=sys.argv[2], timeout=None).run(trigger("hang"))
"""
    with subprocess.Popen([sys.executable, "-c", code, add, daemon.ini]) as app:
        try:
            eventually(lambda: log.exists() and "run" in log.read_text(), 60)
        finally:
            app.kill()
    eventually(lambda: daemon.holdings() == before)
    assert daemon.status()["models"] == []


def test_the_daemons_fallback_shows_in_the_apps_route(faulty, service, add):
    daemon = service("[FAULTY]\ngive up after = 1\nfallback = TFLITE\n").start()
    with daemon.load(add, "faulty") as session:
        with pytest.raises(ie.BackendCrashError):
            session.run(trigger("abort"))
        assert session.run(X)[0].tolist() == Y
        assert (session.route.runtime, session.route.isolation) == ("tflite", "service")


def test_apps_connect_again_after_a_restart_and_lost_state_is_said(service, add, tmp_path):
    daemon = service().start()
    counter = counter_model(tmp_path / "sum.tflite")
    with daemon.load(add) as stateless, daemon.load(counter) as stateful:
        stateful.run(X)
        workers = stateless.worker_pids + stateful.worker_pids
        daemon.stop(signal.SIGKILL)
        eventually(lambda: not any(map(alive, workers)))
        for kind in [ie.BackendUnavailableError] * 4 + [ie.RouteGivenUpError] * 2:
            with pytest.raises(kind, match="No service is listening"):
                stateless.run(X)
        daemon.start()
        assert stateless.run(X)[0].tolist() == Y
        with pytest.raises(ie.InferenceError, match="lost its state"):
            stateful.run(X)
        stateful.reset()
        assert stateful.run(X)[0].tolist() == X.tolist()

        assert daemon.stop() == 0
        daemon.start()
        assert stateless.run(X)[0].tolist() == Y
        assert (stateless.stats.errors, stateless.stats.restarts) == (6, 2)


def test_an_app_moves_to_its_fallback_while_the_daemon_is_away_and_comes_back(faulty, service, add):
    text = "[FAULTY]\ngive up after = 1\nretry after = 0.1 s\nfallback = TFLITE\n"
    daemon = service(text + "[TFLITE]\nisolation = none\n").start()
    with daemon.load(add, "faulty") as session:
        daemon.stop()
        assert session.run(X)[0].tolist() == Y
        assert session.route.isolation == "none"
        daemon.start()
        eventually(lambda: session.run(X)[0].tolist() == Y and session.route.isolation == "service")
        assert session.stats.errors == 0


def test_each_call_to_a_frozen_daemon_times_out_until_the_fallback_serves(faulty, service, add):
    text = "[FAULTY]\ntimeout = 500 ms\ngive up after = 3\nfallback = TFLITE\n"
    daemon = service(text + "[TFLITE]\nisolation = none\ntimeout = none\n").start()
    with daemon.load(add, "faulty") as session:
        freeze(daemon.process.pid)
        for words in ("had not finished", "does not answer in time"):
            with pytest.raises(ie.InferenceTimeoutError, match=words):
                session.run(X)
        assert session.run(X)[0].tolist() == Y
        assert session.route.isolation == "none"


def test_a_daemon_that_freezes_while_it_loads_is_a_timeout_too(faulty, service, add, tmp_path):
    log = tmp_path / "calls"
    daemon = service(f"[FAULTY]\nat load = slow\ntimeout = 500 ms\nlog = {log}\n").start()
    with daemon.load(add, "faulty") as session, ThreadPoolExecutor() as threads:
        with pytest.raises(ie.BackendCrashError):
            session.run(trigger("abort"))
        call = threads.submit(session.run, X)
        eventually(lambda: log.read_text().count("open") == 2)
        freeze(daemon.process.pid)
        assert isinstance(call.exception(30), ie.InferenceTimeoutError)


def test_a_frozen_daemon_is_a_timeout_and_its_late_answer_is_never_taken(service, add):
    daemon = service("timeout = 1 s\n").start()
    with daemon.load(add) as session:
        session.run(X)
        freeze(daemon.process.pid)
        with pytest.raises(ie.InferenceTimeoutError):
            session.run(100 * X)
        os.kill(daemon.process.pid, signal.SIGCONT)
        assert session.run(X)[0].tolist() == Y
