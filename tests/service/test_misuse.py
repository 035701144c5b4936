"""Clients of the socket that do not behave. None may harm another, or leave anything behind."""

import contextlib
import json
import mmap
import os
import random
import socket

import numpy as np
import pytest

import inference_engine as ie
from inference_engine._util.contents import sealed_file
from inference_engine.isolation import channel
from inference_engine.isolation.channel import DONE, HEADER
from inference_engine.isolation.service import GREETING
from inference_engine.testing import GraphBuilder
from tests.service.helpers import Service, X
from tests.support import add_model, eventually

ROWS = {"do": "run", "layout": [["float32", [1, 4]]], "strings": []}


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    path = add_model(tmp_path_factory.mktemp("misuse") / "rows.tflite", (-1, 4))
    daemon = Service(max_request_size="1 MiB", max_model_size="1 MiB", max_sessions=8)
    with contextlib.closing(daemon), daemon.start().load(path) as bystander:
        daemon.model = path
        bystander.run(np.zeros((60_000, 4), np.float32))  # Its memory grows once, and stays.
        daemon.before = daemon.idle_holdings()
        yield daemon, bystander


@pytest.fixture
def daemon(running):
    """After each test another app is served as before, and the daemon holds nothing more."""
    daemon, bystander = running
    yield daemon
    assert bystander.run(X)[0].tolist() == [[3, 4, 5, 6]]
    assert bystander.stats.errors == bystander.stats.restarts == 0
    eventually(lambda: all(count <= daemon.before[key] for key, count in daemon.holdings().items()))


@contextlib.contextmanager
def connected(daemon):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(60)
        connection.connect(str(daemon.socket))
        assert channel.receive(connection) == GREETING
        yield connection


def opening(size, **changes):
    model = {"format": "tflite", "paths": ["rows.tflite"], "signature": None, "external": []}
    model |= {"operator_numbers": [], "layout": [size], "descriptors": 1}
    forms = [{"models": [model | changes.pop("model", {})], "package": None}]
    request = {"backend": "auto", "device": None, "options": {}, "timeout": None}
    return {"do": "open", "name": "rows.tflite", "forms": forms, **request, **changes}


@contextlib.contextmanager
def opened(daemon, path=None, **changes):
    """A session by hand: its socket, the daemon's reply, and the descriptors that came with it."""
    descriptors = []
    with connected(daemon) as connection, open(path or daemon.model, "rb") as file:
        channel.send(
            connection, opening(os.fstat(file.fileno()).st_size, **changes), [file.fileno()]
        )
        try:
            yield (
                connection,
                channel.receive(connection, channel.receive_start(connection, descriptors)),
                descriptors,
            )
        finally:
            channel.close_all(descriptors)


def ask(connection, message):
    channel.send(connection, message)
    return channel.receive(connection)


def test_the_shared_memory_cannot_be_resized_and_holds_nothing_of_others(daemon, running):
    running[1].run(X + 1000)
    with opened(daemon) as (connection, _, (memory,)):
        for size in (0, 1 << 40):
            with pytest.raises(PermissionError):
                os.ftruncate(memory, size)
        with mmap.mmap(memory, 0) as view:
            assert not view[:].strip(b"\0")
            view.madvise(mmap.MADV_REMOVE)
        assert ask(connection, ROWS)["layout"] == [["float32", [1, 4]]]


@pytest.mark.parametrize(
    "changes",
    [
        {"layout": [["object", [1, 4]]]},
        {"layout": [["float32", [1 << 40, 4]]]},
        {"layout": [["float32", [0, 1 << 60]]]},
        {"layout": [["float32", [-1, 4]]]},
        {"layout": [["float32", [1.5, 4]]]},
        {"layout": [["float32", [1] * 100]]},
        {"layout": [["float32", [65536, 4]]] * 2},
        {"layout": [["float32", [1, 5]]]},
        {"layout": []},
        {"layout": 7},
        {"strings": [[0, [1 << 40]]]},
        {"strings": [[0, [1]]] * 1000},
        {"strings": [[5, [1]]]},
        {"entry": ["nothing"]},
    ],
    ids=lambda changes: str(changes)[:40],
)
def test_a_bad_call_is_an_error_and_the_session_goes_on(daemon, changes):
    with opened(daemon) as (connection, _, _):
        assert ask(connection, ROWS | changes)["error"] in ("InputError", "ModelError")
        connection.sendall(DONE)
        assert channel.receive(connection)["error"] == "InputError"
        assert "error" not in ask(connection, ROWS)


@pytest.mark.parametrize(
    "changes",
    [
        {"model": {"layout": [1 << 40]}},
        {"model": {"layout": [["a digest"]]}},
        {"model": {"descriptors": 0}},
        {"model": {"layout": [100]}},
        {"forms": []},
        {"forms": None},
        {"name": 5},
        {"backend": ["tflite"]},
        {"options": {"python": "/nowhere/python"}},
        {"options": {"cache": "/nowhere"}},
        {"options": {"float_io": "yes"}},
        {"timeout": "soon"},
        {"do": None, "forms": 1},
    ],
    ids=lambda changes: str(changes)[:40],
)
def test_a_bad_load_is_an_error(daemon, changes):
    with opened(daemon, **changes) as (connection, reply, descriptors):
        assert reply["error"] in ("InputError", "ModelError", "ConfigError")
        assert (descriptors, connection.recv(1)) == ([], b"")


def test_a_path_is_never_opened(daemon):
    with connected(daemon) as connection, sealed_file([]) as empty:
        channel.send(
            connection, opening(0, name=daemon.model, model={"paths": [daemon.model]}), [empty]
        )
        assert "rows.tflite is empty" in channel.receive(connection)["reason"]


def test_a_model_past_the_limit_is_not_read(daemon, tmp_path):
    with open(tmp_path / "sparse.tflite", "wb") as file:
        file.truncate(2 << 20)
    with opened(daemon, file.name) as (_, reply, _):
        assert "max model size" in reply["fields"]["advice"]


def test_a_pipe_is_not_waited_for(daemon):
    reading, writing = os.pipe()
    with connected(daemon) as connection, open(reading), open(writing, "w"):
        channel.send(connection, opening(100), [reading])
        assert "not a regular file" in channel.receive(connection)["reason"]


def test_nonsense_and_stray_descriptors(daemon):
    noise = random.Random(0)
    deep = b"[" * 100_000
    messages = [noise.randbytes(noise.randrange(1, 64)) for _ in range(30)]
    messages += [HEADER.pack(1, 0xFFFFFFFF), HEADER.pack(1, len(deep)) + deep, DONE]
    messages += [HEADER.pack(1, len(text)) + text for text in (b"[]", b"\xff", b'{"do": 1}')]
    for data in messages:
        with connected(daemon) as first, opened(daemon) as (second, _, _), sealed_file([]) as file:
            for connection in (first, second):
                socket.send_fds(connection, [data], [file] * 20)
                connection.shutdown(socket.SHUT_WR)
                with contextlib.suppress(ConnectionResetError):
                    while connection.recv(1 << 16):
                        pass


def test_clients_that_stall_hold_up_nobody(daemon, running):
    text = json.dumps(ROWS).encode()
    with connected(daemon), opened(daemon) as (halfway, _, _), opened(daemon) as (deaf, _, _):
        halfway.sendall(HEADER.pack(1, len(text)) + text[:5])
        deaf.settimeout(0.5)
        with pytest.raises(TimeoutError):  # It never reads, until both directions are full.
            while True:
                deaf.sendall(HEADER.pack(1, len(text)) + text)
        assert running[1].run(X)[0].tolist() == [[3, 4, 5, 6]]


def test_one_process_may_have_half_of_the_sessions(daemon):
    with contextlib.ExitStack() as sessions:
        for _ in range(3):
            sessions.enter_context(daemon.load(daemon.model))
        with pytest.raises(ie.BackendUnavailableError, match="max sessions"):
            daemon.load(daemon.model)
        eventually(lambda: daemon.holdings()["threads"] == daemon.before["threads"] + 3)
        assert daemon.status()["models"][0]["clients"][0]["sessions"] == 4


@pytest.mark.slow
def test_a_file_that_is_cut_short_after_its_load_changes_nothing(service, tmp_path):
    graph = GraphBuilder()
    x, weights = graph.input("x", [1, 4]), np.ones((100_000, 4), np.float32)
    path = graph.save(tmp_path / "large.tflite", [graph.op("ADD", [graph.constant(weights), x])])
    daemon, descriptors = service().start(), []
    with connected(daemon) as connection, open(path, "r+b") as file, sealed_file([]) as empty:
        model = {"layout": [["0" * 64]], "descriptors": 2}
        channel.send(connection, opening(0, model=model), [empty, file.fileno()])
        assert "error" not in channel.receive(
            connection, channel.receive_start(connection, descriptors)
        )
        with ie.load(path) as own:
            assert daemon.status()["models"][0]["digest"] == own.digest
        file.truncate(0)
        assert ask(connection, ROWS)["layout"] == [["float32", [100_000, 4]]]
        assert os.pread(descriptors[0], 4, 128 + 1_599_996) == np.float32(1).tobytes()
        channel.close_all(descriptors)
