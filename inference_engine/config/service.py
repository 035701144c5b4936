"""The keys of the INI's [service] section."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING, NamedTuple

from inference_engine.config import options
from inference_engine.plugin import Option

if TYPE_CHECKING:
    from inference_engine.config.reader import Config


class ServiceSettings(NamedTuple):
    """The section's values, with their defaults."""

    socket: str = "/run/inference-engine/socket"
    socket_mode: int = 0o660
    #: An IP address and a port, or the path of a Unix socket. None leaves HTTP off.
    http: tuple[str, int] | str | None = None
    token_file: str | None = None
    hosts: tuple[str, ...] = ()
    models: str | None = None
    request_log: str | None = None
    unload_after: float | None = 60.0
    max_sessions: int = 128
    max_waiting: int = 32
    max_request_size: int = 64 << 20
    max_model_size: int | None = 2 << 30


def _address(text: str) -> tuple[str, int] | str | None:
    import ipaddress

    if text.lower() in ("none", "no", "off"):
        return None
    if unix := re.fullmatch(r"(?i)unix:\s*(?://(?=/))?(.+)", text):
        return unix[1]
    host, _, port = text.lower().removeprefix("http://").rstrip("/").rpartition(":")
    if host in ("", "localhost"):
        host = "127.0.0.1"
    try:
        if re.fullmatch("[0-9]{1,5}", port) and int(port) < 1 << 16 and text[:1] != ":":
            if host.startswith("[") and host.endswith("]"):
                return str(ipaddress.IPv6Address(host[1:-1])), int(port)
            return str(ipaddress.IPv4Address(host)), int(port)
    except ValueError:
        pass
    raise ValueError("is not an address. Write it as unix:PATH, 127.0.0.1:8000 or [::1]:8000.")


def _mode(text: str) -> int:
    if not re.fullmatch("(0o?)?[0-7]{3}", text):
        raise ValueError("is not a file mode. Write it as chmod takes it: 660, or 666 for all.")
    return int(text, 8)


def _hosts(text: str) -> tuple[str, ...]:
    names = tuple(name for name in re.split(r"[\s,\"']+", text.lower()) if name)
    if not all(re.fullmatch(r"[\w.-]+|\[[0-9a-f:.]+\]", name, re.ASCII) for name in names):
        raise ValueError("is not a list of host names, with no scheme or port: board.local, cam1.")
    return tuple(name.strip("[]") for name in names)


def _count(text: str) -> int:
    if not re.fullmatch("[0-9]{1,4}", text) or not 1 <= int(text) <= 4096:
        raise ValueError("is not a whole number from 1 to 4096.")
    return int(text)


def _size(text: str) -> int:
    nbytes = options.size(text)
    if nbytes is None or not 1 << 10 <= nbytes <= 1 << 30:
        raise ValueError("is not a size from 1 KiB to 1 GiB.")
    return nbytes


def _idle_time(text: str) -> float | None:
    return None if text.lower() == "never" else options.duration(text)


OPTIONS = (
    Option(name="socket", path=True),
    Option(name="socket_mode", type=_mode),
    Option(name="http", type=_address),
    Option(name="token_file", path=True),
    Option(name="hosts", type=_hosts),
    Option(name="models", path=True),
    Option(name="request_log", path=True),
    Option(name="unload_after", type=_idle_time),
    Option(name="max_sessions", type=_count),
    Option(name="max_waiting", type=_count),
    Option(name="max_request_size", type=_size),
    Option(name="max_model_size", type=options.size),
)


def service_settings(config: Config) -> ServiceSettings:
    section = config.section("service")
    values = {key: setting.value for key, setting in section.items()}
    for key, value in values.items():
        if isinstance(value, str):  # Only paths are. Even a bare name lies beside the INI.
            values[key] = os.path.join(section[key].directory, value)
    return ServiceSettings(**values)
