import json
import pickle
import sys

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.session.profiler import TRACE_EVENTS
from tests.support import DIGITS

X = np.ones((1, 4), np.float32)


def test_bind_load_and_run_are_measured_with_the_workers_memory(add):
    profiler = ie.Profiler()
    with ie.load(add, "mlapi", profiler=profiler) as session:
        assert [session.run(X)[0][0, 0] for _ in range(7)] == [3] * 7
    report = profiler.to_dict()
    assert (report["model"], report["route"]["framework"]) == ("add.tflite", "mlapi")
    assert {name: step["count"] for name, step in report["steps"].items()} == {
        "bind": 1,
        "load": 1,
        "run": 7,
    }
    for name in ("load", "run"):
        assert report["steps"][name]["workers_kib"] > 10_000 < report["steps"][name]["app_kib"]
    assert "| run | 7 |" in profiler.markdown()


def test_each_segment_of_a_plan_is_measured_inside_its_run(faulty):
    profiler = ie.Profiler()
    options = {"op_backends": "MAX_POOL_2D:faulty", "profiler": profiler}
    with ie.load(DIGITS / "digits.tflite", "tflite", **options) as session:
        session.run(np.zeros((1, 8, 8, 1)))
    _, _, run, *segments = profiler.trace()["traceEvents"]
    assert run["name"] == "run"
    assert ["faulty" in segment["name"] for segment in segments] == [False, True, False]
    for segment in segments:
        assert (
            run["ts"] <= segment["ts"] <= segment["ts"] + segment["dur"] <= run["ts"] + run["dur"]
        )


def test_only_a_profiler_is_taken_for_one(add):
    with pytest.raises(ie.ConfigError, match="profiler must be"):
        ie.load(add, profiler=True)


def test_statistics_and_files(tmp_path):
    profiler = ie.Profiler()
    for milliseconds in range(1, 101):
        profiler.record("run", 5.0, 5.0 + milliseconds / 1000)
    profiler.save(tmp_path / "p.json")
    run = json.loads((tmp_path / "p.json").read_text())["steps"]["run"]
    expected = {"count": 100, "total_ms": 5050, "mean_ms": 50.5, "min_ms": 1, "max_ms": 100}
    assert run == pytest.approx(expected | {"p50_ms": 50, "p99_ms": 99}, rel=0.012)
    profiler.save(tmp_path / "t.json", "trace")
    last = json.loads((tmp_path / "t.json").read_text())["traceEvents"][-1]
    assert (last["ph"], last["dur"]) == ("X", pytest.approx(100_000))
    with pytest.raises(ie.InferenceEngineError, match="cannot be written"):
        profiler.save(tmp_path)


def test_memory_is_bounded_over_a_million_runs():
    profiler, sizes = ie.Profiler(), []
    for count in (2 * TRACE_EVENTS, 1_000_000):
        for n in range(count):
            profiler.record("run", 0.0, 1e-6 * (1 + n % 5000))
        sizes.append(len(pickle.dumps([profiler._events, dict(profiler._steps)])))
    assert profiler.to_dict()["steps"]["run"]["count"] == 1_000_000 + 2 * TRACE_EVENTS
    assert sizes[1] < 1.01 * sizes[0]


def test_no_profiling_code_runs_while_it_is_off(add):
    def files_called():
        seen = set()
        sys.setprofile(lambda frame, event, argument: seen.add(frame.f_code.co_filename))
        session.run(X)
        sys.setprofile(None)
        return {name.rpartition("/")[2] for name in seen}

    with ie.load(add) as session:
        session.profiler = ie.Profiler()
        assert "profiler.py" in files_called()
        session.profiler = None
        assert "profiler.py" not in files_called()
