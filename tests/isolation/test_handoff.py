"""A worker is pinned to its caller's core only while that pays. The clock here is simulated."""

import itertools
import os
from types import SimpleNamespace

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.isolation import handoff
from inference_engine.isolation.process import Process
from tests.support import add_model

CPUS = os.sched_getaffinity(0)
pytestmark = pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")


@pytest.fixture
def machine(monkeypatch):
    """An idle machine where a call takes `free` or `pinned` seconds. `masks` are the worker's."""
    state = SimpleNamespace(now=0.0, free=4e-4, pinned=3e-4, cpu=max(CPUS), masks=[], cores=1 << 20)
    exchange = Process.exchange

    def timed(process, *arguments, **keywords):
        state.masks.append(os.sched_getaffinity(process.pid))
        state.now += state.pinned if len(state.masks[-1]) == 1 else state.free
        return exchange(process, *arguments, **keywords)

    monkeypatch.setattr(Process, "exchange", timed)
    monkeypatch.setattr(handoff, "time", SimpleNamespace(perf_counter=lambda: state.now))
    monkeypatch.setattr(handoff, "_current_cpu", lambda: state.cpu)
    monkeypatch.setattr(os, "cpu_count", lambda: state.cores)
    return state


def run(session, count, rows=1):
    for n in range(count):
        assert session.run(np.full((rows, 4), n, np.float32))[0][-1, 0] == n + 2


def test_the_worker_follows_its_caller_and_is_freed_for_a_new_shape(tmp_path, machine):
    with ie.load(add_model(tmp_path / "m.tflite", (-1, 4)), "mlapi", threads=1) as session:
        run(session, 60)
        assert machine.masks[-1] == {max(CPUS)}
        machine.cpu = min(CPUS)
        run(session, 1)
        run(session, 1, rows=2)
        assert machine.masks[-2:] == [{min(CPUS)}, CPUS]
    assert os.sched_getaffinity(0) == CPUS


@pytest.mark.parametrize(
    ("conditions", "options", "fewest", "most"),
    [
        ({}, {}, 1100, 1200),
        ({"pinned": 1e-3}, {}, 1, 10),
        ({"free": 0.02, "pinned": 0.01}, {}, 0, 0),
        ({"cores": 1}, {}, 0, 0),
        ({}, {"threads": 2}, 0, 0),
        ({}, {"cpus": ",".join(map(str, CPUS))}, 0, 0),
    ],
    ids=["a gain", "a slower core", "long calls", "no idle core", "several threads", "cpus"],
)
def test_how_many_calls_are_handed_off(add, machine, conditions, options, fewest, most):
    vars(machine).update(conditions)
    with ie.load(add, "mlapi", **{"threads": 1, **options}) as session:
        run(session, 1200)
    assert fewest <= sum(mask != CPUS for mask in machine.masks) <= most


def test_an_affinity_that_someone_else_sets_is_kept(add, machine):
    with ie.load(add, "mlapi", threads=1) as session:
        run(session, 60)
        os.sched_setaffinity(session.worker_pids[0], {min(CPUS)})
        run(session, 1100)
        assert machine.masks[-1100:] == [{min(CPUS)}] * 1100


@pytest.mark.parametrize(("loads", "handed"), [([1, 1, 2], True), ([2, 2, 1], False)])
def test_the_usual_load_decides_and_not_an_instants(add, machine, monkeypatch, loads, handed):
    machine.cores, samples = 2, itertools.cycle(loads)
    monkeypatch.setattr(handoff, "_running", lambda: next(samples))
    with ie.load(add, "mlapi", threads=1) as session:
        run(session, 300)
    assert (sum(mask != CPUS for mask in machine.masks) > 0) == handed
