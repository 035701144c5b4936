import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import inference_engine as ie
from inference_engine.isolation.deadline import Deadline
from inference_engine.service.scheduler import PATIENCE, Scheduler
from tests.support import eventually


def served(calls):
    """The order in which these (client, priority) run, all having waited behind another call."""
    scheduler, order, threads = Scheduler(), [], []

    def call(client, priority):
        scheduler.enter("call", client, priority, math.inf, 100, Deadline())
        order.append(client)
        scheduler.leave()

    scheduler.enter("call", "first", "low", math.inf, 100, Deadline())
    for each in calls:
        threads.append(threading.Thread(target=call, args=each))
        threads[-1].start()
        eventually(lambda: len(scheduler.waiting()) == len(threads))
    scheduler.leave()
    for thread in threads:
        thread.join()
    return "".join(order)


@pytest.mark.parametrize(
    ("calls", "order"),
    [
        ([("l", "low"), ("n", "normal"), ("h", "high")], "hnl"),
        ([("a", "normal")] * 3 + [("b", "normal")] * 2 + [("c", "normal")], "abcaba"),
        ([("l", "low")] + [("h", "high")] * 10, "h" * PATIENCE + "l" + "h" * (10 - PATIENCE)),
        ([("l", "low"), ("n", "normal")] + [("h", "high")] * 9, "h" * PATIENCE + "nlh"),
    ],
    ids=["by priority", "fairly by client", "none starves", "not even between two others"],
)
def test_the_order_of_calls(calls, order):
    assert served(calls) == order


def test_a_full_queue_refuses_that_client_alone_and_a_late_call_leaves_it():
    scheduler = Scheduler()
    scheduler.enter("call", "holder", "normal", 1, 1, Deadline())
    waiter = threading.Thread(
        target=scheduler.enter, args=("call", "a", "normal", 60, 1, Deadline())
    )
    waiter.start()
    eventually(lambda: len(scheduler.waiting()) == 1)
    with pytest.raises(ie.InferenceError, match=r"queue is full.*max waiting") as full:
        scheduler.enter("call", "a", "normal", 60, 1, Deadline())
    assert full.value.transient
    with pytest.raises(ie.InferenceTimeoutError, match="waiting for its turn"):
        scheduler.enter("call", "b", "normal", 0.01, 1, Deadline())
    assert len(scheduler.waiting()) == 1
    scheduler.leave()
    waiter.join()
    scheduler.leave()
    scheduler.enter("call", "b", "normal", 0, 1, Deadline())


def test_a_pause_does_not_count_against_a_waiting_call_and_its_caller_is_told():
    scheduler, deadline = Scheduler(), Deadline()
    scheduler.enter("call", "holder", "normal", 1, 1, Deadline())
    with ThreadPoolExecutor() as threads:
        with scheduler.paused():
            call = threads.submit(scheduler.enter, "call", "a", "normal", 0.1, 1, deadline)
            eventually(lambda: deadline.extension > 0.3)
            assert len(scheduler.waiting()) == 1
        with pytest.raises(ie.InferenceTimeoutError):
            call.result()
