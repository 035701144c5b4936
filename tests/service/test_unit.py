"""The systemd unit, and the daemon's side of its watchdog."""

import configparser
import os
import socket

import pytest

from inference_engine.config.service import ServiceSettings
from inference_engine.service.daemon import DRAIN
from tests.support import ROOT


def test_the_unit_fits_the_daemon_and_needs_no_other_group_and_no_network():
    unit = configparser.ConfigParser(interpolation=None, strict=False)
    unit.read(ROOT / "etc" / "inference-engine.service")
    keys = unit["Service"]
    assert (keys["Type"], keys["KillMode"], keys["User"]) == ("notify", "mixed", "inference")
    assert float(keys["TimeoutStopSec"].removesuffix("s")) > DRAIN
    assert os.path.dirname(ServiceSettings().socket) == f"/run/{keys['RuntimeDirectory']}"
    cache = keys["Environment"].removeprefix("INFERENCE_ENGINE_CACHE=")
    assert keys["ExecStartPre"].endswith(f"-m 0700 -o inference -g inference {cache}")
    assert (keys["ReadWritePaths"], keys["WatchdogSec"]) == (f"-{cache}", "30s")
    assert "SupplementaryGroups" not in keys and "network" not in unit["Unit"]["After"]


@pytest.mark.slow
def test_the_watchdog_is_fed_until_the_http_server_hangs(service):
    prelude = """
import time
from inference_engine.service import daemon, endpoints
daemon._LONGEST_STALL = 2
async def hang(self, request): time.sleep(3600)
endpoints.Endpoints._live = hang
"""
    daemon = service(http=True, prelude=prelude)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(daemon.home / "notify"))
        daemon.start(NOTIFY_SOCKET=manager.getsockname(), WATCHDOG_USEC="30000000")
        manager.settimeout(3)
        assert {manager.recv(100) for _ in range(12)} <= {b"WATCHDOG=1", b"READY=1"}
        with daemon.connect() as connection, pytest.raises(TimeoutError):
            connection.sendall(b"GET /v2/health/live HTTP/1.1\r\nHost: localhost\r\n\r\n")
            for _ in range(100):
                manager.recv(100)
