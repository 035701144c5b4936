"""Faults leave a trace, and sessions and pools get over them."""

import hashlib
import logging
import threading
from pathlib import Path

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.session import faults
from tests.doubles.faulty_runner import trigger
from tests.support import alive, counter_model, eventually, python

X, Y = np.ones((1, 4), np.float32), [[3, 3, 3, 3]]


@pytest.fixture
def switches(install_plugin, tmp_path):
    install_plugin("brittle", module="tests.doubles.brittle_plugin")
    (tmp_path / "switches").mkdir()
    return tmp_path / "switches"


def events(caplog):
    return [record.event for record in caplog.records if hasattr(record, "event")]


def given_up(model, switches, **options):
    session = ie.load(model, "brittle", switches=switches, give_up_after=1, **options)
    (switches / "crash").touch()
    with pytest.raises(ie.BackendCrashError):
        session.run(X)
    return session


def none_is_retrying():
    return all("recovery" not in each.name for each in threading.enumerate())


def serving(session):
    assert session.run(X)[0].tolist() == Y
    return session.route.runtime


def test_a_boards_life_with_one_unchanged_app(add, switches, tmp_path, monkeypatch, caplog):
    def app():
        return ie.load(add, "brittle", timeout=None)

    vendor, drop_ins = tmp_path / "board.ini", tmp_path / "board.ini.d"
    vendor.write_text("[BRITTLE]\nswitches = ./switches\ntimeout = 9 s\ngive up after = 2\n")
    monkeypatch.setenv("INFERENCE_ENGINE_CONFIG", str(vendor))
    with app() as session:
        assert (serving(session), session.route.options["timeout"]) == ("brittle", None)

    drop_ins.mkdir()
    (drop_ins / "10-product.ini").write_text(
        "[DEFAULT]\nlocked = timeout\nretry after = 0.2 s\n"
        "[BRITTLE]\ntimeout = 20\nfallback = TFLITE"
    )
    running = app()
    assert running.route.options["timeout"] == 20
    (warning,) = caplog.messages
    assert f"timeout=None, which is ignored: {drop_ins}/10-product.ini:2:" in warning

    (switches / "crash").touch()
    for _ in range(2):
        with pytest.raises(ie.BackendCrashError, match="SIGABRT"):
            running.run(X)
    assert serving(running) == "tflite"
    assert events(caplog) == ["crash", "restart", "crash", "give-up"]
    crash = next(record for record in caplog.records if hasattr(record, "event"))
    assert crash.model == "add.tflite" and "brittle/cpu" in crash.route and "SIGABRT" in crash.cause

    (drop_ins / "90-hot-fix.ini").write_text("[BRITTLE]\nserved by = TFLITE\n")
    with app() as session:
        assert (serving(session), session.stats) == ("tflite", (1, 0, 0, 0, 0, 0, 0, 0))
        assert (
            f"{drop_ins}/90-hot-fix.ini:2: [BRITTLE] served by = TFLITE." in session.route.reasons
        )

    (switches / "crash").unlink()
    with running:
        eventually(lambda: serving(running) == "brittle", 60)
        assert events(caplog)[-1] == "return"
        assert (running.stats.errors, running.stats.restarts) == (2, 1)


def test_calls_go_on_while_the_given_up_route_loads_and_closing_frees_it(add, switches):
    with given_up(add, switches, fallback="tflite", retry_after=0.01) as session:
        (switches / "hold").touch()
        (switches / "crash").unlink()
        eventually(lambda: serving(session) == "tflite" and (switches / "held").exists(), 60)
        assert [serving(session) for _ in range(3)] == ["tflite"] * 3
    (switches / "hold").unlink()
    eventually(lambda: all("recovery" not in each.name for each in threading.enumerate()), 60)
    children = (path.read_text() for path in Path("/proc/self/task").glob("*/children"))
    names = [Path(f"/proc/{p}/comm").read_text() for c in children for p in c.split() if alive(p)]
    assert not [name for name in names if name.startswith("brittle")]


def test_a_route_that_still_crashes_never_gets_a_call_back(add, switches):
    with given_up(add, switches, fallback="tflite", retry_after=0.01) as session:
        eventually(lambda: serving(session) == "tflite" and session.stats.crashes > 2, 60)
        assert session.stats.errors == 1


@pytest.mark.parametrize("case", ["never", "stateful"])
def test_some_sessions_stay_on_their_fallback(add, switches, tmp_path, case):
    model = add if case == "never" else counter_model(tmp_path / "m.tflite")
    pause = "never" if case == "never" else 1e-6
    eventually(none_is_retrying)  # An earlier test's attempt may outlive its session.
    with given_up(model, switches, fallback="tflite", retry_after=pause) as session:
        (switches / "crash").unlink()
        session.reset()
        for _ in range(3):
            session.run(X)
        assert session.route.runtime == "tflite"
        assert none_is_retrying()


def test_without_a_fallback_the_route_itself_is_tried_again(add, switches, caplog):
    with given_up(add, switches, retry_after=1) as session:
        with pytest.raises(ie.RouteGivenUpError):
            session.run(X)
        (switches / "crash").unlink()

        def works():
            try:
                return serving(session)
            except ie.RouteGivenUpError:
                return None

        eventually(works, 60)
    assert events(caplog) == ["crash", "give-up", "restart", "return"]


def test_a_pool_regains_a_member(add, switches, caplog):
    members = [{"backend": "brittle", "switches": switches}, {"backend": "tflite"}]
    with ie.Pool(add, members=members, give_up_after=1, retry_after=0.1) as pool:
        (switches / "crash").touch()
        outcomes = []

        def shrunk():
            outcomes.extend(pool.map([X] * 8, return_exceptions=True))
            return any("pool goes on without" in message for message in caplog.messages)

        eventually(shrunk, 60)
        (switches / "crash").unlink()
        eventually(lambda: "return" in events(caplog), 60)
        assert len(pool.routes) == 2
        with pytest.raises(ie.InputError):
            pool.submit([1]).result()
        failed = sum(isinstance(each, Exception) for each in outcomes)
        assert (failed, pool.stats.errors, pool.stats.runs) == (1, 2, len(outcomes) - 1)
        assert pool.stats.crashes >= 2


STARVED = """
import os, resource, signal, sys, time, numpy as np, inference_engine as ie
x = np.ones((1, 4), "f")
with ie.Pool(sys.argv[1], "tflite", size=4, isolation="process") as pool:
    list(pool.map([x] * 8))
    for member in pool.executor.members:
        os.kill(member.session.worker_pids[0], signal.SIGKILL)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    end = time.monotonic() + 0.15
    while time.monotonic() < end:
        list(pool.map([x] * 8, return_exceptions=True))
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    end = time.monotonic() + 25  # Less than `retry after`.
    while len(pool.routes) < 4 and time.monotonic() < end:
        assert all(y[0][0, 0] == 3 for y in pool.map([x] * 8))
    print(len(pool.routes))
"""


def test_a_moment_without_descriptors_costs_a_pool_no_member(add):
    result = python(STARVED, add)
    assert result.stdout == "4\n", result.stderr


def test_stats_and_the_profiler_tell_good_runs_from_failed_ones(faulty, add, caplog):
    profiler = ie.Profiler()
    with ie.load(add, "punctual", timeout=0.2, isolation="none", profiler=profiler) as session:
        session.run(X), session.run(X), session.run(X, out=[np.empty_like(X)])
        for bad in (trigger("own deadline"), trigger("own deadline"), trigger("raise"), [1]):
            with pytest.raises(ie.InferenceEngineError):
                session.run(bad)
    assert session.stats.to_dict() == {
        **dict.fromkeys(["crashes", "restarts", "spot_checks", "disagreements", "batches"], 0),
        "runs": 3,
        "errors": 4,
        "timeouts": 2,
    }
    assert events(caplog) == ["timeout"] * 2
    steps = profiler.to_dict()["steps"]
    assert (steps["run"]["count"], steps["failed run"]["count"]) == (3, 3)


def test_a_crash_while_loading_is_logged(faulty, add, caplog):
    with pytest.raises(ie.BackendCrashError):
        ie.load(add, "faulty", isolation="process", at_load="abort")
    assert events(caplog) == ["crash"]


def test_a_storm_is_logged_in_proportion(add, caplog, monkeypatch):
    now, route, log = [0.0], ie.route("tflite"), faults.FaultLog()
    monkeypatch.setattr(faults.time, "monotonic", lambda: now[0])
    for now[0] in [0.0] * 100 + [11.0]:
        log.write("crash", "m\x1b[2J", route, "it died\nERROR: forged", logging.WARNING)
    assert [record.suppressed for record in caplog.records] == [0] * 10 + [90]
    assert all(message.isprintable() for message in caplog.messages)


def test_the_digest_is_that_of_the_file(add):
    expected = hashlib.sha256(Path(add).read_bytes()).hexdigest()
    with ie.load(add) as session, ie.Pool(Path(add).read_bytes(), size=1) as pool:
        pass
    assert session.digest == pool.digest == expected


def test_a_pool_that_cannot_start_its_threads_says_so(add, monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with pytest.raises(ie.InferenceError, match="cannot start a thread"):
        ie.Pool(add, size=2)
