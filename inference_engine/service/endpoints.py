"""What each HTTP path does: KServe v2, pictures and metrics."""

from __future__ import annotations

import contextlib
import json
import threading
import traceback
import zlib
from collections.abc import Callable
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

import inference_engine
from inference_engine._util.json_data import plain
from inference_engine._util.text import did_you_mean
from inference_engine.errors import (
    BackendUnavailableError,
    InferenceEngineError,
    InferenceTimeoutError,
    InputError,
    ModelError,
    RouteGivenUpError,
)
from inference_engine.models.source import formats_of
from inference_engine.service import kserve, metrics, wire
from inference_engine.service.repository import Entry, Repository
from inference_engine.service.scheduler import QUEUE_FULL
from inference_engine.service.store import Lease, Loaded, Store

#: All the bodies in hand together may be this many times `max request size`.
_BODIES = 4
#: A body up to this size is taken even so, or a few large ones could shut everyone out.
_SMALL_BODY = 1 << 20
#: A small file can be a picture of 200 MiB, so only this many are decoded at once.
_PICTURES = 2
_JSON_LENGTH = "inference-header-content-length"

_Work = Callable[[Request, bytes, Lease, Loaded], Response]


class Endpoints:
    """Each connection has a thread and an event loop to itself, so an endpoint may block."""

    def __init__(self, store: Store, repository: Repository) -> None:
        self._store, self._repository = store, repository
        self._metrics = metrics.Metrics(store)
        self._decoding = threading.Semaphore(_PICTURES)
        self._counting, self._held_bytes = threading.Lock(), 0
        model = "/v2/models/{name}"
        routes = [
            Route(f"{model}/infer", self._infer, methods=["POST"]),
            Route(f"{model}/predict", self._predict, methods=["POST"]),
            Route(f"{model}/ready", self._model_ready),
            Route(f"{model}/versions/{{rest:path}}", self._versioned, methods=["GET", "POST"]),
            Route(model, self._model),
            Route("/v2/health/live", self._live),
            Route("/v2/health/ready", self._ready),
            Route("/v2/repository/index", self._index, methods=["POST"]),
            Route("/v2", self._server),
            Route("/v2/", self._server),
            Route("/metrics", self._scrape),
        ]
        kinds = (HTTPException, InferenceEngineError, ClientDisconnect, Exception)
        self.app = Starlette(routes=routes, exception_handlers=dict.fromkeys(kinds, _failure))
        self.app.router.redirect_slashes = False

    async def _live(self, request: Request) -> Response:
        return answer({"live": True})

    async def _ready(self, request: Request) -> Response:
        ready = self._repository.ready
        return answer({"live": True, "ready": ready}, 200 if ready else 503)

    async def _server(self, request: Request) -> Response:
        version, extensions = inference_engine.__version__, ["binary_tensor_data"]
        return answer({"name": "inference-engine", "version": version, "extensions": extensions})

    async def _scrape(self, request: Request) -> Response:
        return Response(self._metrics.text(), headers={"content-type": metrics.CONTENT_TYPE})

    async def _index(self, request: Request) -> Response:
        body = await self._body(request, 1 << 10)
        self._hold(-len(body))
        only_ready = bool(body.strip()) and kserve.read_json(body, 1 << 12).get("ready")
        return answer(
            [
                {
                    "name": name,
                    "state": "READY" if entry.lease else "UNAVAILABLE",
                    "reason": _reason(entry),
                }
                for name, entry in sorted(self._repository.entries.items())
                if entry.lease or not only_ready
            ]
        )

    async def _model_ready(self, request: Request) -> Response:
        entry = self._entry(request)
        return answer({"name": entry.name, "ready": bool(entry.lease)}, 200 if entry.lease else 503)

    async def _versioned(self, request: Request) -> Response:
        raise HTTPException(404, "Models have no versions here. Leave /versions/… out of the path.")

    async def _model(self, request: Request) -> Response:
        model = self._lease(request).model
        session, tensors = model.session, kserve.tensors_of(model.session)
        formats = "_".join(sorted(formats_of(session._source.forms[0])))
        return answer(
            {
                "name": request.path_params["name"],
                "platform": f"{session.route.runtime}_{formats}",
                "inputs": kserve.describe(tensors.inputs),
                "outputs": kserve.describe(tensors.outputs),
                "parameters": {"digest": model.digest, "route": str(session.route)},
            }
        )

    async def _infer(self, request: Request) -> Response:
        return await self._call(request, self._run_tensors)

    async def _predict(self, request: Request) -> Response:
        if request.headers.get("content-type", "").startswith("multipart/"):
            raise HTTPException(415, "Send the picture as the whole body: curl --data-binary @FILE")
        return await self._call(request, self._run_picture)

    def _run_tensors(self, request: Request, body: bytes, lease: Lease, model: Loaded) -> Response:
        session, room = model.session, self._store.settings.max_request_size
        if (tensors := model.derived.get("tensors")) is None:
            tensors = model.derived["tensors"] = kserve.tensors_of(session)
        length = _number(request, _JSON_LENGTH, len(body))
        asked = kserve.read_inference(body, length, session, tensors, room)
        results = lease.run(model, asked.inputs, _peer(request), entry=asked.signature, afresh=True)
        header = {"model_name": request.path_params["name"], "parameters": {"digest": model.digest}}
        body, json_length = kserve.write_inference(header, asked, results, room)
        if json_length is None:
            return Response(body, media_type="application/json")
        return Response(body, 200, {_JSON_LENGTH: str(json_length)}, "application/octet-stream")

    def _run_picture(self, request: Request, body: bytes, lease: Lease, model: Loaded) -> Response:
        if (predictor := model.derived.get("predictor")) is None:
            from inference_engine.vision import Predictor

            predictor = model.derived["predictor"] = Predictor(model.session)
        with self._decoding:
            inputs, origin = predictor.prepare(body)
        outputs = lease.run(model, inputs, _peer(request), afresh=True)
        with self._decoding:  # A mask is as large as the picture.
            return answer(predictor.finish(outputs, origin).to_dict())

    async def _call(self, request: Request, work: _Work) -> Response:
        lease, settings = self._lease(request), self._store.settings
        scheduler = self._store.scheduler_of(lease.model)
        scheduler.check_room(_peer(request), lease.priority, settings.max_waiting)
        body = await self._body(request, settings.max_request_size)
        try:
            model = lease.pin()
            try:
                return work(request, body, lease, model)
            finally:
                lease.unpin(model)
        finally:
            self._hold(-len(body))

    def _hold(self, nbytes: int) -> int:
        with self._counting:
            self._held_bytes += nbytes
            return self._held_bytes

    async def _body(self, request: Request, limit: int) -> bytes:
        """It counts in `_held_bytes`, for the caller to take off."""
        if (announced := _number(request, "content-length", 0)) > limit:
            raise wire.too_large(InputError, "body", announced, limit)
        encoding = request.headers.get("content-encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise HTTPException(415, "The body's Content-Encoding may be gzip or deflate.")
        inflater = None if encoding == "identity" else zlib.decompressobj(32 + zlib.MAX_WBITS)
        pieces, size = [], 0
        try:
            async for piece in request.stream():
                if inflater is not None:
                    piece = b"" if inflater.eof else inflater.decompress(piece, limit - size + 1)
                pieces.append(piece)
                size += len(piece)
                held = self._hold(len(piece))
                if size > limit:
                    raise wire.too_large(InputError, "body", size, limit)
                if size > _SMALL_BODY and held > _BODIES * limit:
                    raise HTTPException(
                        503, "The service holds too many large requests. Try again."
                    )
            return b"".join(pieces)
        except BaseException as error:
            self._hold(-size)
            if isinstance(error, zlib.error):
                raise InputError(f"The body is not valid {encoding}: {error}.") from None
            raise

    def _entry(self, request: Request) -> Entry:
        name, entries = request.path_params["name"], self._repository.entries
        if name not in entries:
            hint = did_you_mean(name[:200], entries) or " POST /v2/repository/index lists them."
            raise HTTPException(404, f'There is no model "{name:.200}".{hint}')
        return entries[name]

    def _lease(self, request: Request) -> Lease:
        entry = self._entry(request)
        if entry.lease is None:
            raise HTTPException(503, f"{entry.name} is not loaded: {_reason(entry)}")
        return entry.lease


def answer(data: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(plain(data)) + "\n", status, headers, "application/json")


async def _failure(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return answer({"error": error.detail}, error.status_code, dict(error.headers or {}))
    if not isinstance(error, InferenceEngineError):
        return answer({"error": f"The service failed: {type(error).__name__}."}, 500)
    if error.code == QUEUE_FULL:
        return answer({"error": str(error)}, 503, {"retry-after": "1"})
    statuses = {
        InputError: 413 if error.code == wire.TOO_LARGE else 400,
        ModelError: 400,
        InferenceTimeoutError: 504,
        RouteGivenUpError: 503,
        BackendUnavailableError: 503,
    }
    traceback.clear_frames(error.__traceback__)  # They hold the body, in a cycle.
    return answer({"error": str(error)}, statuses.get(type(error), 500))


def _reason(entry: Entry) -> str:
    return entry.problem or ("" if entry.lease else "It is being loaded.")


def _peer(request: Request) -> str:
    client = request.scope.get("client")
    return client[0] if client else ""


def _number(request: Request, header: str, default: int) -> int:
    if (text := request.headers.get(header)) is None:
        return default
    with contextlib.suppress(ValueError):
        if text.isdecimal():
            return int(text)
    raise InputError(f"The header {header} must be a number of bytes, not {text!r:.40}.")
