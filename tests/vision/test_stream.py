"""Streams from files, an app's own frames, and servers on the loopback address."""

import base64
import contextlib
import functools
import http.server
import itertools
import json
import shutil
import socket
import ssl
import subprocess
import threading
import time
import traceback

import av
import numpy as np
import pytest

import inference_engine as ie
from inference_engine._util.text import without_secrets
from inference_engine.vision import Predictor
from inference_engine.vision.drawing import encoded
from inference_engine.vision.video import Recorder
from tests.support import cli, eventually
from tests.vision.models import mean_color, plain

SECRET = "hunter2"


@pytest.fixture(params=["session", "pool"])
def predict(request, tmp_path):
    """Its best score is a frame's red."""
    model = mean_color(tmp_path / "m.tflite")
    with ie.load(model) if request.param == "session" else ie.Pool(model, size=2) as session:
        yield Predictor(session, std=1)


@pytest.fixture
def alone(tmp_path):
    with ie.load(mean_color(tmp_path / "m.tflite")) as session:
        yield Predictor(session, std=1)


def red(level):
    return plain((level, 0, 0))


def film(path, count):
    recorder = Recorder(str(path), 10)
    for n in range(count):
        recorder.write(red(8 * n + 8)[..., ::-1].copy())
    recorder.close()
    return path


def readers():
    return [thread for thread in threading.enumerate() if thread.name == "inference-engine-video"]


@contextlib.contextmanager
def serving(handler, certificate=None):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.handle_error = lambda *failure: None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"admin:{SECRET}@127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def camera(*connections):
    """Serves Motion JPEG as an IP camera does. Each connection has its own levels of red."""
    waiting = list(connections)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            login = base64.b64encode(f"admin:{SECRET}".encode()).decode()
            is_known = self.headers["Authorization"] == f"Basic {login}"
            self.send_response(401 if not is_known else 200 if waiting else 503)
            self.send_header("WWW-Authenticate", 'Basic realm="camera"')
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            for level in waiting.pop(0) if is_known and waiting else ():
                jpeg = encoded(red(level), "frame.jpg")
                head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
                self.wfile.write(head.encode() + jpeg + b"\r\n")
                time.sleep(0.005)

        def log_message(self, *arguments):
            pass

    return Handler


def stalling(levels, until):
    yield from levels
    until.wait(30)


def test_a_file_gives_every_frame_however_slowly_it_is_read(predict, tmp_path):
    stream = predict.stream(film(tmp_path / "v.mkv", 20))
    for n, (frame, found) in enumerate(stream):
        time.sleep(0.002)
        assert [frame[0, 0, 0], found.scores[0]] == pytest.approx([8 * n + 8] * 2, abs=4)
        assert (stream.number, stream.seconds) == (n, pytest.approx(n / 10))
    assert (n, stream.dropped, stream.live, readers()) == (19, 0, False, [])
    frame, found = next(predict.stream(tmp_path / "v.mkv", "bgr"))
    assert (frame[0, 0].argmax(), found.class_ids[0], found.color) == (2, 0, "bgr")
    eventually(lambda: not readers())


def test_the_newest_frame_wins_and_no_result_waits_for_the_next(alone):
    sent, wanted = threading.Event(), threading.Event()

    def frames():
        yield (buffer := red(1))
        assert wanted.wait(30)
        for level in range(2, 11):
            buffer[..., 0] = level
            yield buffer
        buffer[:] = 0
        sent.set()

    stream = alone.stream(frames())
    assert next(stream)[1].scores[0] == 1
    wanted.set()
    assert sent.wait(30)
    assert [found.scores[0] for _, found in stream] == [10]
    assert (stream.number, stream.dropped) == (9, 8)


def test_a_result_comes_while_the_source_is_silent_and_closing_ends_the_wait(predict):
    over = threading.Event()
    stream = predict.stream(stalling([red(7)], over))
    assert next(stream)[1].scores[0] == 7
    threading.Timer(0.05, stream.close).start()
    assert list(stream) == []
    over.set()
    eventually(lambda: not readers())


def test_a_sources_error_comes_after_its_frames(predict):
    def frames():
        yield red(7)
        raise KeyError("the app's own")

    stream = predict.stream(frames())
    assert next(stream)[1].scores[0] == 7
    with pytest.raises(KeyError):
        next(stream)


@pytest.mark.parametrize("fault", ["ends", "stalls"])
def test_a_stream_is_reconnected_and_then_is_a_clear_error(alone, caplog, fault):
    over, levels = threading.Event(), []
    first = stalling([100] * 30, over) if fault == "stalls" else [100] * 30
    with serving(camera(first, [200] * 30)) as host, pytest.raises(ie.InputError) as raised:
        for _, found in alone.stream(f"http://{host}/door?password={SECRET}", timeout=2):
            levels.append(round(found.scores[0], -1))
    over.set()
    assert [level for level, _ in itertools.groupby(levels)] == [100, 200]
    assert "has given no frame for 2 s" in str(raised.value)
    assert "connected again" in caplog.text and "http://127.0.0.1:" in caplog.text
    assert SECRET not in caplog.text + "".join(traceback.format_exception(raised.value))


def test_the_command_counts_dropped_frames_and_shows_no_password(tmp_path):
    model = mean_color(tmp_path / "m.tflite")
    with serving(camera(itertools.repeat(100))) as host:
        flags = "--std", 1, "--json", "--frames", 3, "--draw", tmp_path / "o.mp4"
        run = cli("predict", model, f"http://{host}/", *flags)
        wrong = cli("predict", model, f"http://{host.replace('admin', 'guest')}/", *flags)
    rows = [json.loads(line) for line in run.stdout.splitlines()]
    assert (run.returncode, [row["frame"] - row["dropped"] for row in rows]) == (0, [0, 1, 2])
    assert (wrong.returncode, "401 Unauthorized" in wrong.stderr) == (1, True)
    assert SECRET not in run.stdout + run.stderr + wrong.stderr


@pytest.mark.parametrize("kind", ["mkv", "avi"])
def test_a_recording_at_a_url_is_read_as_a_file_is(alone, tmp_path, kind):
    film(tmp_path / f"v.{kind}", 20)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with serving(handler) as host:
        assert len(list(stream := alone.stream(f"http://{host}/v.{kind}"))) == 20
    assert not stream.live


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_a_servers_certificate_must_be_trusted(alone, tmp_path, monkeypatch):
    pem = tmp_path / "camera.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes".split()  # noqa: SIM905
    command += ["-subj", "/CN=camera", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command, "-keyout", pem, "-out", pem], check=True, capture_output=True)
    with serving(camera(itertools.repeat(100)), pem) as host:
        with pytest.raises(ie.InputError, match="cannot be opened"):
            alone.stream(f"https://{host}/")
        monkeypatch.setenv("SSL_CERT_FILE", str(pem))
        assert next(alone.stream(f"https://{host}/"))[0].shape == (48, 64, 3)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("rtsp://me:hunter2@door:554/live", "rtsp://door:554"),
        ("rtsp://me:hunte#r@2@[::1]/live", "rtsp://[::1]"),
        ("rtsp://me:hun/ter2@door/live", "rtsp://..."),
        ("rtsp://door/me_hun@ter2/live", "rtsp://..."),
        ("rtsp+tcp://door/hunter2", "rtsp+tcp://door"),
        ("runs/12:00/lr=0.1.onnx", "runs/12:00/lr=0.1.onnx"),
        ("rtsp://door/user=me_password=hunter2", "rtsp://door"),
        ("http://door/video?pwd=me@hunter2", "http://..."),
        ("rtsp://me:hunter2", "rtsp://..."),
        ("rtsp:/me:hunter2@door/live", "door"),
        ("holiday: me.mp4", "holiday: me.mp4"),
    ],
)
def test_only_a_urls_host_is_ever_shown(url, shown):
    assert without_secrets(url) == shown


@pytest.mark.parametrize(
    ("source", "settings", "words"),
    [
        ("absent.mp4", {}, "does not exist"),
        (None, {}, "not NoneType"),
        (plain(0), {}, "not ndarray"),
        (["a.png"], {}, "must be an array"),
        ("v.mp4", {"color": "nv12"}, "rgb or bgr"),
        ("v.mp4", {"timeout": 0}, "above 0"),
        ("nothing://127.0.0.1", {}, "cannot be opened"),
    ],
)
def test_a_bad_source_is_an_input_error(alone, source, settings, words):
    with pytest.raises(ie.InputError, match=words):
        list(alone.stream(source, **settings))


MEDIAMTX = """
rtspAddress: 127.0.0.1:{port}
rtspTransports: [tcp]
rtmp: no
hls: no
webrtc: no
srt: no
authInternalUsers:
- {{user: admin, pass: {password}, permissions: [{{action: publish}}, {{action: read}}]}}
paths: {{door: }}
"""


@contextlib.contextmanager
def publishing(url, level):
    def publish():
        with av.open(url, "w", "rtsp", options={"rtsp_transport": "tcp"}) as container:
            stream = container.add_stream("libx264", 50, {"tune": "zerolatency", "g": "10"})
            stream.width, stream.height = 64, 48
            while not over.wait(0.02):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(red(level), "rgb24")))
                begun.set()

    begun, over = threading.Event(), threading.Event()
    (thread := threading.Thread(target=publish)).start()
    try:
        assert begun.wait(30)
        yield
    finally:
        over.set()
        thread.join()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("mediamtx"), reason="needs the RTSP server MediaMTX")
def test_h264_over_rtsp_outlives_a_restart_of_its_camera(alone, tmp_path):
    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (tmp_path / "server.yml").write_text(MEDIAMTX.format(port=port, password=SECRET))
    url = f"rtsp://admin:{SECRET}@127.0.0.1:{port}/door"
    with subprocess.Popen(["mediamtx", "server.yml"], cwd=tmp_path) as server:
        try:
            eventually(is_listening)
            with publishing(url, 100):
                stream = alone.stream(url, timeout=5)
                levels = (np.round(found.scores[0], -1) for _, found in stream)
                assert (stream.live, next(levels)) == (True, 100)
            with publishing(url, 200):
                assert 200 in levels
            with pytest.raises(ie.InputError, match="no frame for 5 s"):
                list(levels)
        finally:
            server.terminate()


def test_a_url_in_place_of_a_file_keeps_its_password_too(predict, tmp_path):
    url = f"rtsp://me:{SECRET}@door/live"
    for call in (predict, ie.load):
        with pytest.raises(ie.InferenceEngineError, match=r"^rtsp://door (cannot be|does not)"):
            call(url)
    done = cli("run", tmp_path / "m.tflite", url)
    assert "rtsp://door cannot be read" in done.stderr
