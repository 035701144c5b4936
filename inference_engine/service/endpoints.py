"""What each HTTP path does: KServe v2, pictures and metrics."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from inference_engine._util.json_data import plain
from inference_engine._util.text import did_you_mean
from inference_engine._util.version import VERSION
from inference_engine.errors import (
    BackendUnavailableError,
    InferenceEngineError,
    InferenceTimeoutError,
    InputError,
    ModelError,
    RouteGivenUpError,
)
from inference_engine.isolation import channel
from inference_engine.isolation.deadline import Deadline
from inference_engine.models.source import formats_of
from inference_engine.service import bodies, kserve, metrics
from inference_engine.service.bodies import Headers
from inference_engine.service.codec import Codec
from inference_engine.service.leases import Lease, Loaded
from inference_engine.service.repository import Entry, Repository
from inference_engine.service.scheduler import QUEUE_FULL
from inference_engine.service.store import Store
from inference_engine.tensors import Array

if TYPE_CHECKING:
    from inference_engine.models.descriptor import Descriptor
    from inference_engine.session.session import Session
    from inference_engine.vision import Predictor

#: JSON and strings grow tenfold as Python objects, so large ones are converted one at a time.
_LIGHT = 1 << 16
_AT_ONCE = contextlib.nullcontext()
#: A small file can be a picture that takes 0.5 GB, so only this many are decoded at once.
_PICTURES = 2
_JSON_LENGTH = b"inference-header-content-length"


class _Call(NamedTuple):
    name: str
    lease: Lease
    peer: str
    headers: Headers
    body: bytes
    deadline: Deadline

    def run(self, model: Loaded, inputs: Sequence[Array], entry: str | None = None) -> list[Array]:
        return self.lease.run(model, inputs, self.peer, self.deadline, entry, afresh=True)


class _LargeResponse(Response):
    """It counts among the bodies in hand until the client has read it."""

    def __init__(self, response: Response, held: bodies.Bodies) -> None:
        super().__init__(response.body, response.status_code)
        self.raw_headers, self._held = response.raw_headers, held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            head = {"status": self.status_code, "headers": self.raw_headers}
            await send({"type": "http.response.start", **head})
            await send({"type": "http.response.body", "body": self.body, "more_body": True})
            await send({"type": "http.response.body"})  # It waits for the buffer to drain.
        finally:
            self._held.release(len(self.body))


class Endpoints:
    """Each call waits and runs on one of `threads`, so that none holds up the event loop."""

    def __init__(self, store: Store, repository: Repository, threads: int) -> None:
        self._store, self._repository = store, repository
        self._metrics = metrics.Metrics(store)
        self._decoding = threading.Semaphore(_PICTURES)
        self._bodies, self._converting = bodies.Bodies(), threading.Lock()
        self._threads = ThreadPoolExecutor(threads, "http-call")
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
        handlers = dict.fromkeys([HTTPException, InferenceEngineError, Exception], _handle)
        self.app = Starlette(routes=routes, exception_handlers=handlers)
        self.app.router.redirect_slashes = False

    async def _live(self, request: Request) -> Response:
        return answer({"live": True})

    async def _ready(self, request: Request) -> Response:
        ready = self._repository.ready
        return answer({"live": True, "ready": ready}, 200 if ready else 503)

    async def _server(self, request: Request) -> Response:
        version, extensions = VERSION, ["binary_tensor_data"]
        return answer({"name": "inference-engine", "version": version, "extensions": extensions})

    async def _scrape(self, request: Request) -> Response:
        return Response(self._metrics.text(), headers={"content-type": metrics.CONTENT_TYPE})

    async def _index(self, request: Request) -> Response:
        body = await self._bodies.read(dict(request.headers.raw), request.receive, 1 << 10)
        self._bodies.release(len(body))
        only_ready = bool(body.strip()) and kserve.read_json(body, 1 << 12).get("ready")
        index = []
        for name, entry in sorted(self._repository.entries.items()):
            if entry.lease or not only_ready:
                state = "READY" if entry.lease else "UNAVAILABLE"
                index.append({"name": name, "state": state, "reason": _reason(entry)})
        return answer(index)

    async def _model_ready(self, request: Request) -> Response:
        entry = self._entry(request.path_params["name"])
        return answer({"name": entry.name, "ready": bool(entry.lease)}, 200 if entry.lease else 503)

    async def _versioned(self, request: Request) -> Response:
        raise HTTPException(404, "Models have no versions here. Leave /versions/... out.")

    async def _model(self, request: Request) -> Response:
        model = self._lease(name := request.path_params["name"]).model
        route, tensors = model.session.route, kserve.tensors_of(model.session)
        reads = self._store.loader.registry.get(route.runtime).format_names
        formats = next((f for f in map(formats_of, model.source.forms) if f & reads), reads)
        return answer(
            {
                "name": name,
                "platform": "_".join([route.runtime, *sorted(formats)]),
                "inputs": kserve.describe(tensors.inputs),
                "outputs": kserve.describe(tensors.outputs),
                "parameters": {"digest": model.digest, "route": str(route)},
            }
        )

    async def _infer(self, request: Request) -> Response:
        return await self._call(request, self._run_tensors)

    async def _predict(self, request: Request) -> Response:
        if request.url.query:
            raise HTTPException(400, "predict takes no query. Put settings in a descriptor.")
        if request.headers.get("content-type", "").startswith("multipart/"):
            raise HTTPException(415, "Send the picture as the whole body: curl --data-binary @FILE")
        return await self._call(request, self._run_picture)

    async def _call(self, request: Request, run: Callable[[_Call, Loaded], Response]) -> Response:
        name, headers = request.path_params["name"], dict(request.scope["headers"])
        lease, room = self._lease(name), self._store.settings.max_request_size
        peer = request.client.host if request.client else ""
        lease.check_room(peer)
        body = await self._bodies.read(headers, request.receive, room)
        call = _Call(name, lease, peer, headers, body, Deadline())
        try:
            loop = asyncio.get_running_loop()
            response = await loop.run_in_executor(self._threads, _pinned, run, call)
        finally:
            self._bodies.release(len(body))
        if len(response.body) <= bodies.SMALL:
            return response
        self._bodies.hold(len(response.body), room)
        return _LargeResponse(response, self._bodies)

    def _run_tensors(self, call: _Call, model: Loaded) -> Response:
        body, room = call.body, self._store.settings.max_request_size
        if (codec := model.derived.get(("codec", call.name))) is None:
            codec = model.derived["codec", call.name] = Codec(call.name, model)
        with self._converting if len(body) > _LIGHT else _AT_ONCE:
            asked = codec.read(body, bodies.number(call.headers, _JSON_LENGTH, len(body)), room)
        results = call.run(model, asked.inputs, asked.signature)
        with self._converting if sum(each.nbytes for each in results) > _LIGHT else _AT_ONCE:
            body, json_length = codec.write(asked, results, room)
        if json_length is None:
            return Response(body, media_type="application/json")
        response = Response(body, media_type="application/octet-stream")
        response.raw_headers.append((_JSON_LENGTH, b"%d" % json_length))
        return response

    def _run_picture(self, call: _Call, model: Loaded) -> Response:
        with self._decoding:
            descriptor, key = model.descriptors[call.lease], ("predictor", call.name)
            made_for, predictor = model.derived.get(key, (None, None))
            if predictor is None or made_for is not descriptor:
                predictor = _predictor(model.session, descriptor)
                model.derived[key] = descriptor, predictor
            inputs, origin = predictor.prepare(call.body)
        outputs = call.run(model, inputs)
        with self._decoding:  # A mask is as large as the picture.
            return answer(predictor.finish(outputs, origin).to_dict())

    def _entry(self, name: str) -> Entry:
        if name not in (entries := self._repository.entries):
            hint = did_you_mean(name[:200], entries) or " POST /v2/repository/index lists them."
            raise HTTPException(404, f'There is no model "{name:.200}".{hint}')
        return entries[name]

    def _lease(self, name: str) -> Lease:
        if (entry := self._entry(name)).lease is None:
            raise HTTPException(503, f"{name} is not loaded: {_reason(entry)}")
        return entry.lease


def _pinned(run: Callable[[_Call, Loaded], Response], call: _Call) -> Response:
    model = call.lease.pin(call.deadline)
    try:
        return run(call, model)
    finally:
        call.lease.unpin(model)


def _predictor(session: Session, descriptor: Descriptor | None) -> Predictor:
    from inference_engine.vision import Predictor

    if descriptor is None:
        return Predictor(session)
    return Predictor(
        session,
        task=descriptor.task,
        labels=descriptor.labels or None,
        preprocess=descriptor.preprocess,
        decode=descriptor.decode,
    )


def answer(data: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(plain(data)) + "\n", status, headers, "application/json")


async def _handle(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return answer({"error": error.detail}, error.status_code, error.headers)
    if not isinstance(error, InferenceEngineError):
        logging.getLogger("inference_engine.service").error("A request failed.", exc_info=error)
        return answer({"error": f"The service failed: {type(error).__name__}."}, 500)
    traceback.clear_frames(error.__traceback__)  # They hold the body, in a cycle.
    if error.code == QUEUE_FULL:
        return answer({"error": str(error)}, 503, {"retry-after": "1"})
    statuses = {
        InputError: {channel.TOO_LARGE: 413, bodies.UNSUPPORTED: 415}.get(error.code or "", 400),
        ModelError: 400,
        InferenceTimeoutError: 504,
        RouteGivenUpError: 503,
        BackendUnavailableError: 503,
    }
    return answer({"error": str(error)}, statuses.get(type(error), 500))


def _reason(entry: Entry) -> str:
    return entry.problem or ("" if entry.lease else "It is being loaded.")
