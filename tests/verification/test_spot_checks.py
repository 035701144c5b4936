import gc
import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.verification import kept
from tests.support import alive, cli, counter_model, eventually

X = np.float32([[1, 2, 3, 4]])

pytestmark = pytest.mark.usefixtures("faulty")


def checker(session):
    return session._runner.serving.runner._checker


def checked(session, *inputs):
    """Make one call, and wait until it has been checked."""
    before = session.stats.spot_checks
    outputs = session.run(*inputs)
    eventually(lambda: (session.stats.spot_checks > before and checker(session).idle)
               or checker(session).health.given_up)  # fmt: skip
    return outputs


def reference_pid(session):
    return checker(session)._runner.pids[0]


def test_one_call_in_n_is_checked_at_low_priority_and_the_worker_ends_with_the_session(add):
    with ie.load(add, "faulty", spot_check=3) as session:
        assert "One call in 3 is checked against tflite." in session.route.reasons
        for _ in range(2):
            session.run(X), session.run(X), checked(session, X)
        assert (session.stats.runs, session.stats.spot_checks) == (6, 2)
        assert (session.stats.disagreements, session.worker_pids) == (0, ())
        pid = reference_pid(session)
        assert os.getpriority(os.PRIO_PROCESS, pid) == 19
    assert not alive(pid)


def test_disagreements_are_logged_and_end_the_route_for_good(add, caplog):
    options = {"plant": "shifted", "give_up_after": 2, "retry_after": "1 ms", "fallback": "tflite"}
    with ie.load(add, "faulty", spot_check=1, **options) as session:
        for _ in range(2):
            assert checked(session, X)[0].tolist() == [[6, 3, 4, 5]]
        eventually(lambda: session.stats.spot_checks == 2)
        for _ in range(50):
            assert session.run(X)[0].tolist() == [[3, 4, 5, 6]]
        assert (session.route.runtime, session.stats.disagreements) == ("tflite", 2)
    events = [record.event for record in caplog.records if hasattr(record, "event")]
    assert events == ["disagreement", "disagreement", "give-up"]
    assert 'output "y" differs by 3' in caplog.text


def test_without_a_fallback_a_wrong_route_answers_no_more(add):
    with ie.load(add, "faulty", spot_check=1, plant="shifted", give_up_after=1) as session:
        checked(session, X)
        for _ in range(2):
            with pytest.raises(ie.RouteGivenUpError, match="1 wrong answer in spot checks"):
                session.run(X)


def test_a_busy_or_dead_reference_neither_delays_the_caller_nor_counts_against_the_route(add):
    with ie.load(add, "faulty", spot_check=1) as session:
        checked(session, X)
        os.kill(pid := reference_pid(session), signal.SIGSTOP)
        x = X.copy()
        for _ in range(100):  # The caller may reuse its arrays at once.
            session.run(x)[0][...] = x[...] = len(x) + x.sum() % 7
        assert session.stats.spot_checks == 1
        os.kill(pid, signal.SIGCONT)
        eventually(lambda: checker(session).idle)
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: session.run(X) and session.stats.spot_checks > 2)
        assert (session.stats.disagreements, session.stats.crashes) == (0, 0)


def test_a_stateful_model_is_not_checked_and_says_so(tmp_path, caplog):
    with ie.load(counter_model(tmp_path / "m.tflite"), "faulty", spot_check=1) as session:
        assert [session.run(X)[0][0, 0] for _ in range(3)] == [1, 2, 3]
        assert "gets no spot checks: a stateful model" in session.route.reasons[-1]
        assert "gets no spot checks" in caplog.text and session.stats.spot_checks == 0


def test_a_session_that_is_dropped_leaves_no_thread_or_worker(add):
    before = set(threading.enumerate())
    session = ie.load(add, "faulty", spot_check=1)
    checked(session, X)
    pid = reference_pid(session)
    del session
    gc.collect()
    eventually(lambda: set(threading.enumerate()) <= before and not Path(f"/proc/{pid}").exists())


@pytest.fixture
def sometimes_wrong(install_plugin, add):
    """Loads a route that is wrong on inputs with a value above 100."""
    install_plugin("mimic", module="tests.doubles.mimic_plugin")
    return lambda **more: ie.load(add, "mimic", fault="reversed", verify="no", spot_check=1, **more)


def test_old_disagreements_expire(sometimes_wrong):
    with sometimes_wrong(give_up_after=2) as session:
        for _ in range(3):
            checked(session, 100 * X)
            for _ in range(39):
                checked(session, X)
        assert session.stats.disagreements == 3
        checked(session, 100 * X), checked(session, 100 * X)
        with pytest.raises(ie.RouteGivenUpError, match="2 wrong answers"):
            session.run(X)


def test_disagreements_are_kept_privately_for_compare_to_replay(sometimes_wrong, add, tmp_path):
    with sometimes_wrong(keep_disagreements=tmp_path / "kept") as session:
        for x in (X, 100 * X, 200 * X):
            checked(session, x)
    paths = [tmp_path / "kept", *(tmp_path / "kept").rglob("*")]
    assert sorted(path.stat().st_mode & 0o777 for path in paths) == [0o600] * 2 + [0o700] * 2
    result = cli("compare", add, tmp_path / "kept", "-b", "mimic", "-s", "fault=reversed")
    assert result.returncode == 1 and "disagrees on 2 of 2" in result.stdout


def test_kept_inputs_stay_within_their_limit_and_other_files_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(kept, "LIMIT", 1 << 20)
    (tmp_path / "m").mkdir()
    (tmp_path / "m" / "mine.npz").write_bytes(bytes(1 << 20))
    for n in range(5):
        assert "are in" in kept.keep_disagreement(tmp_path, "m", [np.full(100_000, n, "f")])
        time.sleep(0.02)
    assert "not kept" in kept.keep_disagreement(tmp_path, "m", [np.zeros(1 << 20, "f")])
    assert sorted(np.load(path)["arr_0"][0] for path in tmp_path.glob("m/dis*")) == [3, 4]
    assert (tmp_path / "m" / "mine.npz").exists()
    assert "cannot be kept" in kept.keep_disagreement(tmp_path / "m" / "mine.npz", "m", [X])
