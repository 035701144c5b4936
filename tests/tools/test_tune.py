import os

import numpy as np
import pytest

from inference_engine.routing.request import Request
from inference_engine.session.loader import Loader
from inference_engine.tools import tune as tool
from inference_engine.tools.survey import Row
from inference_engine.tools.timing import TimedRoute
from inference_engine.tools.tune import pick, section_for
from tests.support import cli

CPU = Request("tflite", "cpu")


@pytest.fixture
def tune(ini, install_plugin, tmp_path, monkeypatch):
    """Tunes, by default a model that only the two mimics read, as if on three cores."""
    install_plugin("mimic", module="tests.doubles.mimic_plugin")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 2})
    (tmp_path / "net.blob").write_text("weights")

    def run(text, model=tmp_path / "net.blob", inputs=(), **arguments):
        loader = Loader(ini(text))
        report = tool.tune(loader, loader.read(model), inputs, **arguments)
        return report, {str(entry): entry for entry in report.rows}

    return run


def test_the_fastest_route_and_thread_count_wins(tune):
    report, entries = tune("[MIMIC]\ncosts = 8 5 6\n[RIVAL]\ncosts = 9 4 4.5")
    assert str(report.winner) == "rival/cpu, 2 threads"
    assert section_for(report.winner) == {"backend": "RIVAL", "device": "cpu", "threads": "2"}
    assert [row.seconds for row in report.rows[:3]] == pytest.approx([4e-3, 4.5e-3, 5e-3])
    assert entries["rival/cpu, 1 thread"].status == "slower"


def test_a_route_that_runs_in_process_is_not_charged_for_the_worker(tune, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0})
    report, _ = tune("[MIMIC]\ncosts = 0.002\n[RIVAL]\nisolation = process")
    assert str(report.winner) == "mimic/cpu, 1 thread"
    assert report.winner.seconds == pytest.approx(2e-6)


def test_threads_are_timed_once_they_have_settled(tune, monkeypatch):
    """Two threads are the slower for 60 ms after any other route has run."""
    real, last = TimedRoute.timed, {"runner": None, "busy": 0.0}

    def timed(runner, inputs, count=1):
        outputs, seconds = real(runner, inputs, count)
        busy = last["busy"] if last["runner"] is runner else 0.0
        last.update(runner=runner, busy=busy + seconds * count)
        unsettled = runner.route.options["threads"] != 1 and busy < 0.06
        return outputs, 0.012 if unsettled else seconds

    monkeypatch.setattr(TimedRoute, "timed", timed)
    report, _ = tune("[MIMIC]\ncosts = 11 7", backend="mimic")
    assert str(report.winner) == "mimic/cpu, 2 threads"


@pytest.mark.parametrize(
    ("fault", "status"), [("wrong", "disagrees"), ("crash", "crashed"), ("crash later", "crashed")]
)
def test_a_fast_route_that_is_bad_is_dropped(tune, fault, status):
    report, entries = tune(f"[MIMIC]\ncosts = 9\n[RIVAL]\ncosts = 6\nfault = {fault}")
    assert entries["rival/cpu, 1 thread"].status == status
    assert str(report.winner) == "mimic/cpu, 1 thread"


def test_a_route_must_be_right_beyond_the_given_input(tune, add, tmp_path):
    np.save(tmp_path / "x.npy", np.float32([[1, 2, 3, 4]]))
    report, entries = tune("[MIMIC]\nfault = reversed", add, [tmp_path / "x.npy"], backend="mimic")
    assert (entries["mimic/cpu, 1 thread"].status, report.winner) == ("disagrees", None)


def test_a_route_that_would_take_an_hour_is_ended(tune):
    report, entries = tune("[MIMIC]\ncosts = 1\n[RIVAL]\nfault = hang", budget=1e5)
    assert entries["rival/cpu, 1 thread"].status == "timed out"
    assert "rival/cpu, 2 threads" not in entries and report.winner.request.backend == "mimic"


@pytest.mark.parametrize(
    ("limit", "winner"),
    [
        ("load timeout = 1 ms\nisolation = process", "mimic/cpu, 1 thread"),
        ("timeout = 2 ms\nsleep = 0.003", "mimic/cpu, 1 thread"),
        ("load timeout = 0.001 ms", "rival/cpu, 1 thread"),  # Only a worker is held to it.
    ],
)
def test_a_route_that_an_apps_timeouts_would_end_cannot_win(tune, monkeypatch, limit, winner):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0})
    report, entries = tune(f"[MIMIC]\ncosts = 200\n[RIVAL]\n{limit}")
    assert str(report.winner) == winner
    assert ("timeout` is" in (entries["rival/cpu, 1 thread"].detail or "")) == ("mimic" in winner)


def test_nothing_is_started_once_the_budget_is_spent(tune, monkeypatch):
    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

    def spend(doing, spent):
        clock.now += 100 * (doing == "mimic/cpu, 1 thread")

    monkeypatch.setattr(tool, "time", clock := Clock())
    _, entries = tune("[MIMIC]\ncosts = 1", budget=100, progress=spend)
    assert entries["rival/cpu, 1 thread"].status == "out of time"
    assert not any(entry.rounds for entry in entries.values())


def test_the_models_other_settings_hold_while_it_is_tuned(tune):
    report, _ = tune("[model *.blob]\nbackend = RIVAL\nthreads = 3\ncosts = 3 1 2", backend="mimic")
    assert str(report.winner) == "mimic/cpu, 2 threads"


def test_a_stored_winner_within_noise_stays(tune):
    stored = "[model net.blob]\nbackend = MIMIC\ndevice = cpu\nthreads = 3"
    report, _ = tune(f"[MIMIC]\ncosts = 10 10 10.5\n{stored}", backend="mimic")
    assert str(report.winner) == "mimic/cpu, 3 threads"


@pytest.mark.parametrize(
    ("times", "jitter", "stored", "threads"),
    [
        ([1.02, 1.0], 0, None, 1),
        ([1.05, 1.0], 0, None, 2),
        ([1.05, 1.0], 0.2, None, 1),
        ([1.09, 1.0], 0.5, None, 2),
        ([1.0, 1.07], 0, 2, 2),
        ([1.0, 1.12], 0, 2, 1),
        ([1.0, 1.12], 0.3, 2, 2),
    ],
)
def test_within_noise_the_stored_winner_and_then_fewer_threads_win(times, jitter, stored, threads):
    entries = [Row(CPU, n, seconds=t) for n, t in enumerate(times, 1)]
    entries[0].rounds = [times[0] * (1 + jitter * step) for step in (-1, 0, 1) * 5]
    entries[1].rounds = [times[1]] * 15
    assert pick(entries, stored and (CPU, stored)).threads == threads


def test_what_was_not_fully_checked_cannot_win(tune, add, monkeypatch):
    monkeypatch.setattr(tool, "_RACE_SHARE", 0.99)
    report, entries = tune("[MIMIC]\ncosts = 50000", add, backend="mimic", budget=1000)
    assert (entries["mimic/cpu, 1 thread"].status, report.winner) == ("out of time", None)


@pytest.mark.parametrize(("cores", "last"), [(1, [1]), (4, [2, 3, 4]), (20, [12, 16, 20])])
def test_thread_counts_follow_the_cores_that_may_be_used(monkeypatch, cores, last):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(cores)))
    assert tool.thread_counts()[-3:] == last


@pytest.mark.parametrize(
    ("flags", "cause"),
    [((), "no [NPU backend] type"), (("-b", "tflite"), "No route has that --backend and --device")],
)
def test_without_a_winner_the_command_says_why(add, flags, cause):
    result = cli("tune", add, "-d", "npu", *flags)
    assert result.returncode == 1 and cause in result.stdout + result.stderr


def test_a_model_that_was_not_compared_has_no_winner_under_strict(tune):
    report, entries = tune("[MIMIC]\ncosts = 1\nverify = strict", backend="mimic")
    assert (entries["mimic/cpu, 1 thread"].status, report.winner) == ("not compared", None)
