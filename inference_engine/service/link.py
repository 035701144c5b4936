"""An app's way to the daemon: dialling it, and describing a request to it."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Iterator
from typing import TYPE_CHECKING

from inference_engine.config.options import as_text, option_text
from inference_engine.errors import (
    BackendUnavailableError,
    ModelError,
)
from inference_engine.models.source import Package, models_of
from inference_engine.service import wire
from inference_engine.worker import channel

if TYPE_CHECKING:
    from inference_engine.dispatch.request import Request

#: How long a daemon that is alive may take to answer a greeting.
_GREETING = 5.0
#: Options that concern the app's own side.
_LOCAL = ("float_io", "isolation", "cache")


def dial(path: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(_GREETING)
        connection.connect(path)
        checked(wire.finish(connection, b""))
    except BaseException:
        connection.close()
        raise
    return connection


@contextlib.contextmanager
def reaching(path: str) -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise BackendUnavailableError(
            f"This user may not connect to the service at {path}.",
            advice="Add the user to the socket's group, or set [service] socket mode.",
        ) from None
    except (FileNotFoundError, ConnectionRefusedError):
        raise BackendUnavailableError(
            f"No service is listening at {path}.",
            advice="Start it with `inference-engine serve`, or correct [service] socket.",
            transient=True,
        ) from None
    except (OSError, ValueError) as error:
        raise BackendUnavailableError(
            f"The service at {path} does not answer: {getattr(error, 'strerror', None) or error}.",
            advice="Read its log, and restart it if it has hung or is of another release.",
            transient=True,
        ) from None


@contextlib.contextmanager
def described(request: Request) -> Iterator[tuple[wire.Message, list[int]]]:
    """The message that opens a request, and its model's open files. No path is in it."""
    assert request.source is not None
    forms, descriptors = [], list[int]()
    with contextlib.ExitStack() as stack:
        for form in request.source.forms:
            models = []
            for model in models_of(form):
                fields, own = stack.enter_context(model.shared())
                names = [path.rpartition("/")[2] for path in fields["paths"]]
                models.append({**fields, "paths": names, "descriptors": len(own)})
                descriptors += own
            wiring = {**form._asdict(), "models": None} if isinstance(form, Package) else None
            forms.append({"models": models, "package": wiring})
        if len(descriptors) > wire.MOST_DESCRIPTORS:
            raise ModelError(
                f"{request.source.name} has {len(descriptors)} large files, and the service takes "
                f"{wire.MOST_DESCRIPTORS}.",
                advice="Export it with its weights in one file.",
            )
        options = {
            key.lower(): option_text(key.lower(), value)
            for key, value in request.options.items()
            if key.lower() not in _LOCAL and (value is not None or key.lower().endswith("timeout"))
        }
        message = {
            "do": "open",
            "name": request.source.name,
            "forms": forms,
            "backend": request.backend,
            "device": request.device and as_text(request.device),
            "options": options,
        }
        yield message, descriptors


def checked(reply: wire.Message) -> wire.Message:
    if "error" in reply:
        raise channel.decode_error(reply, "The service", "")
    return reply
