"""What an HTTP client can make the daemon hold: headers, connections and bodies."""

import contextlib
import http.client
import socket

import pytest

from tests.service.helpers import INFER, Service, X, all_binary, binary
from tests.support import add_model, eventually


@pytest.fixture(scope="module")
def daemon():
    with contextlib.closing(Service(http=True, max_request_size="1 MiB")) as service:
        add_model(service.models / "add.tflite", (-1, 4))
        yield service.start()


def test_endless_headers_are_cut_off(daemon):
    with daemon.connect() as connection, pytest.raises(ConnectionError):
        connection.sendall(b"GET /v2 HTTP/1.1\r\nHost: localhost\r\nX: ")
        for _ in range(4096):
            connection.sendall(b"x" * 16384)


def test_connections_are_limited_and_leave_nothing_behind(daemon):
    daemon.infer("add")  # The first call maps the worker's tensors, which takes a descriptor.
    before = daemon.holdings()["descriptors"]
    with contextlib.ExitStack() as stalled:
        for _ in range(130):
            stalled.enter_context(daemon.connect())
        assert daemon.infer("add")[0] == 503
    eventually(lambda: daemon.holdings()["descriptors"] <= before)
    assert daemon.infer("add")[0] == 200


@pytest.mark.slow
@pytest.mark.parametrize(
    "sent",
    ["", "GET /v2 HT", f"POST {INFER} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n"],
)
def test_connections_that_stall_are_ended(service, sent):
    daemon = service(
        http=True, prelude="from inference_engine.service import web; web.PATIENCE = 2; "
    )
    add_model(daemon.models / "add.tflite")
    daemon.start()
    with contextlib.ExitStack() as stack:
        stalled = [stack.enter_context(daemon.connect()) for _ in range(128)]
        for connection in stalled:
            connection.sendall(sent.encode())
        assert {connection.recv(1) for connection in stalled} == {b""}
        eventually(lambda: daemon.infer("add")[0] == 200)


@pytest.mark.slow
def test_uploads_that_stall_hold_bounded_memory(service):
    daemon = service(http=True, max_request_size="4 MiB")
    add_model(daemon.models / "add.tflite", (-1, 4))
    daemon.start()
    large = binary(bytes(2 << 20), shape=[1 << 17, 4])
    head = f"POST {INFER} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {4 << 20}\r\n\r\n"
    with contextlib.ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(daemon.connect()).sendall(head.encode() + bytes((4 << 20) - 999))
        # The server reads more of the uploads with each of these, and has all of them by the last.
        assert {daemon.infer("add")[0] for _ in range(100)} == {200}
        assert daemon.http("POST", INFER, *large)[0] == 503
    # It is read now, and only its answer is too long for JSON.
    eventually(lambda: "binary_data" in daemon.http("POST", INFER, *large)[1]["error"])


@pytest.mark.slow
def test_answers_that_are_not_read_count_among_the_bodies(service):
    daemon = service(http=True, max_request_size="16 MiB")
    add_model(daemon.models / "add.tflite", (-1, 4))
    daemon.start()
    rows = 15 << 16
    large = all_binary(rows)
    with contextlib.ExitStack() as stack:
        responses = []
        for _ in range(4):
            connection = http.client.HTTPConnection("127.0.0.1", daemon.port, timeout=60)
            stack.callback(connection.close)
            connection.connect()
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
            connection.request("POST", INFER, *large)
            responses.append(stack.enter_context(connection.getresponse()))
        status, reply = daemon.http("POST", INFER, *large)
        assert (status, "too many large" in reply["error"]) == (503, True)
        assert daemon.infer("add")[0] == 200
        assert responses[0].read().endswith((X + 2).tobytes() * rows)
        eventually(lambda: daemon.http("POST", INFER, *large)[0] == 200)
