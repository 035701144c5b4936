import socket

import pytest

import inference_engine as ie
from inference_engine.config.service import service_settings
from inference_engine.service.daemon import Daemon, read_token
from tests.support import cli, python


@pytest.mark.parametrize(
    ("line", "key", "value"),
    [
        ("", "http", None),
        ("http = 8000", "http", ("127.0.0.1", 8000)),
        ("HTTP = http://localhost:81/", "http", ("127.0.0.1", 81)),
        ("http = [::1]:8000", "http", ("::1", 8000)),
        ("http = UNIX:/run/a b/HTTP", "http", "/run/a b/HTTP"),
        ("http = unix:///run/http", "http", "/run/http"),
        ("socket mode = 0666", "socket_mode", 0o666),
        ("hosts = Board.local, cam1", "hosts", ("board.local", "cam1")),
        ("unload after = never", "unload_after", None),
        ("max request size = 2 MiB", "max_request_size", 2 << 20),
    ],
)
def test_values(ini, line, key, value):
    assert getattr(service_settings(ie.read_config(ini(f"[service]\n{line}\n"))), key) == value


def test_a_bare_name_lies_beside_the_ini(ini, tmp_path):
    config = ie.read_config(ini("[service]\nmodels = models\nhttp = unix:http\n"))
    assert service_settings(config).http == str(tmp_path / "http")
    assert service_settings(config).models == str(tmp_path / "models")


@pytest.mark.parametrize(
    "line",
    [
        "http = :8000",
        "http = board.local:8000",
        "http = 127.0.0.1",
        "http = ::1:8000",
        "http = 127.0.0.1:70000",
        "socket mode = 888",
        "hosts = board:8000",
        "max waiting = 0",
        "max request size = 64",
    ],
)
def test_a_wrong_value_is_refused_with_its_line(ini, line):
    with pytest.raises(ie.ConfigError, match=r"board.ini:2: \[service\]"):
        ie.read_config(ini(f"[service]\n{line}\n"))


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("http = 0.0.0.0:8000", "needs a `token file`"),
        ("http = [::]:8000", "needs a `token file`"),
        ("http = 192.0.2.1:8000", "needs a `token file`"),
        ("http = 0.0.0.0:8000\ntoken file = absent", "cannot be read"),
        ("http = 0.0.0.0:8000\ntoken file = short", "one word of 16"),
        ("http = 127.0.0.1:0\ntokenfile = t", "tokenfile is not a known key. Did you mean token f"),
        ("request log = absent/log", "cannot be written"),
        ("models = absent", "cannot be listed"),
    ],
)
def test_a_daemon_refuses_before_it_makes_any_socket(ini, tmp_path, monkeypatch, lines, words):
    (tmp_path / "short").write_text("secret\n")
    monkeypatch.setattr(socket, "socket", lambda *_, **__: pytest.fail("it made a socket"))
    with pytest.raises(ie.ConfigError, match=words):
        Daemon(str(ini(f"[service]\nsocket = socket\n{lines}\n")))


def test_an_unknown_key_fails_the_check_and_stops_no_app(ini, add):
    config = ini("[service]\ntokenfile = t\n")
    result = cli("serve", "--check", "--config", config)
    assert (result.returncode, "tokenfile" in result.stderr) == (1, True)
    assert cli("serve", "--check", "--config", ini("[service]\n")).returncode == 0
    with ie.load(add, config=config) as session:
        assert session.run([[1, 2, 3, 4]])[0].tolist() == [[3, 4, 5, 6]]


def test_a_token_allows_an_address_beyond_loopback(ini, tmp_path):
    (tmp_path / "token").write_text("0123456789abcdef\n")
    config = ie.read_config(ini("[service]\nhttp = 192.0.2.1:8000\ntoken file = token\n"))
    assert read_token(service_settings(config)) == b"0123456789abcdef"


def test_a_file_in_the_sockets_place_is_kept(ini, tmp_path):
    (tmp_path / "s").write_text("mine")
    with pytest.raises(ie.ConfigError, match=r"not a socket|108 bytes"):
        Daemon(str(ini("[service]\nsocket = s\n")))
    assert (tmp_path / "s").read_text() == "mine"


def test_http_without_the_extra_says_what_to_install(ini):
    code = "import sys; sys.modules['uvicorn'] = None; import runpy; "
    code += "runpy.run_module('inference_engine', run_name='__main__')"
    result = python(
        code, "serve", "-c", ini("[service]\nsocket = s\nhttp = 127.0.0.1:0\n"), timeout=60
    )
    assert (result.returncode, "inference-engine[serve]" in result.stderr) == (1, True)
