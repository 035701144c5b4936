"""Calls that wait in the service share a run."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import inference_engine as ie
from tests import batches
from tests.batches import x
from tests.doubles.faulty_runner import trigger
from tests.session.helpers import HELD, first
from tests.support import add_model, eventually

gate = batches.gate


class Board:
    """A daemon with one model on the gated backend, for apps and over HTTP."""

    def __init__(self, service, gate, stack, text=""):
        self.gate, self.stack = gate, stack
        settings = f"[model add.tflite]\nbackend = gated\nmax batch = 8\n{text}"
        self.daemon = service(f"[GATED]\ngate = {gate.path}\n{settings}", http=True)
        self.model = add_model(self.daemon.models / "add.tflite", (-1, 4))
        self.daemon.start()
        self.threads = stack.enter_context(ThreadPoolExecutor(16))
        stack.callback(gate.open)

    def app(self, **options):
        return self.stack.enter_context(self.daemon.load(self.model, **options))

    @property
    def state(self):
        (state,) = self.daemon.loaded("add.tflite")
        return state

    def behind_another(self, calls):
        """The outcomes of these (function, input), which join the queue in this order."""
        self.gate.shut(HELD)
        self.threads.submit(self.app().run, x(HELD))
        self.gate.wait_until_held()
        futures = []
        for call in calls:
            futures.append(self.threads.submit(*call))
            eventually(lambda: self.state["waiting"] == len(futures))
        self.gate.open()
        return [future.exception() or future.result() for future in futures]

    def over_http(self, array):
        return [np.array(self.daemon.infer("add", array)[1]["outputs"][0]["data"])]


@pytest.fixture
def board(service, gate):
    with contextlib.ExitStack() as stack:
        yield lambda text="": Board(service, gate, stack, text)


def test_apps_and_http_clients_of_one_priority_and_shape_share_a_run(board):
    board = board()
    apps = [board.app() for _ in range(4)] + [board.app(service_priority="low")]
    calls = [(apps[0].run, x(0)), (board.over_http, x(1)), (apps[1].run, np.ones((2, 4), "f"))]
    calls += [
        (apps[4].run, x(3)),
        (apps[2].run, x(4)),
        (board.over_http, x(5)),
        (apps[3].run, x(6)),
    ]
    outcomes = [y.ravel().tolist() for (y,) in board.behind_another(calls)]
    assert outcomes == [[2] * 4, [3] * 4, [3] * 8, [5] * 4, [6] * 4, [7] * 4, [8] * 4]
    assert [app.stats.batches for app in apps] == [1, 0, 1, 1, 0]
    assert any("joined, up to 8 rows" in reason for reason in apps[0].route.reasons)
    assert (board.state["stats"]["runs"], board.state["stats"]["batches"]) == (8, 1)
    assert board.daemon.metrics()["batches_total", "add"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "error"), [("raise", ie.InferenceError), ("segfault", ie.BackendCrashError)]
)
def test_a_bad_input_fails_alone(board, fault, error):
    board = board()
    calls = [(board.app().run, each) for each in (trigger(fault), x(1), x(2))]
    outcomes = board.behind_another([*calls, (board.over_http, x(3))])
    assert list(map(first, outcomes)) == [error, 3, 4, 5]


@pytest.mark.slow
def test_a_joined_run_that_hangs_leaves_its_calls_time_to_run_alone(board):
    board = board("timeout = 8 s")
    apps = [board.app() for _ in range(4)]
    board.gate.shut(HELD)
    board.threads.submit(apps[3].run, x(HELD))
    board.gate.wait_until_held()
    futures = []
    for app, value in zip(apps, [200, 1, 2], strict=False):
        futures.append(board.threads.submit(app.run, x(value + HELD)))
        eventually(lambda: board.state["waiting"] == len(futures))
    board.gate.shut(HELD + 100)
    eventually(lambda: board.state["stats"]["timeouts"] == 1)
    board.gate.open()
    assert [first(future.result()) - HELD for future in futures] == [202, 3, 4]
