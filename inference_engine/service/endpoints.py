"""What each HTTP path does: KServe v2, pictures and metrics."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import re
import threading
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from inference_engine._util.json_data import plain
from inference_engine._util.text import did_you_mean
from inference_engine._util.version import VERSION
from inference_engine.errors import (
    BackendUnavailableError,
    InferenceEngineError,
    InferenceError,
    InferenceTimeoutError,
    InputError,
    ModelError,
    RouteGivenUpError,
)
from inference_engine.isolation import channel
from inference_engine.isolation.deadline import Deadline
from inference_engine.models.source import formats_of
from inference_engine.service import bodies, kserve, metrics
from inference_engine.service.calls import Call
from inference_engine.service.leases import Copy, Lease
from inference_engine.service.pictures import Pictures
from inference_engine.service.repository import Repository, ServedModel
from inference_engine.service.scheduler import QUEUE_FULL
from inference_engine.service.store import Store, passes_trial
from inference_engine.session.session import Session

#: JSON and strings grow tenfold as Python objects, so large ones are converted one at a time.
_LIGHT = 1 << 16
_AT_ONCE = contextlib.nullcontext()
#: While calls come from one connection alone, the event loop waits this many seconds for each. That
#: is quicker than being woken for it.
_SHORT_CALL = 0.002
_JSON_LENGTH = b"inference-header-content-length"
#: The library's advice may name a call or an argument in Python, or a flag of the command.
_NOT_FOR_HTTP = re.compile(r"\b(session|ie|np|predict)\.\w|\w\(| \w+=|--\w|Load the model")
#: One that also names a descriptor's key applies over HTTP too.
_FOR_ALL = re.compile(r"descriptor|`(preprocess|decode):")
_HTTP_ADVICE = "GET /v2/models/NAME describes its tensors. Its settings belong in its descriptor."

_Work = Callable[[Call, Request, bytes], Response]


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
    """Each call waits and runs on one of `threads`, so that none holds up the event loop.

    A request's scope has its `connection`, and says whether it `bears_token`.
    """

    def __init__(self, store: Store, repository: Repository, threads: int) -> None:
        self._store, self._repository = store, repository
        self._bodies, self._converting = bodies.Bodies(), threading.Lock()
        self._threads = ThreadPoolExecutor(threads, "http-call")
        self._last_caller: object = None
        routes = [
            Route(f"/v2/models/{{name}}{version}{path}", endpoint, methods=[method])
            for version in ("", "/versions/1")
            for method, path, endpoint in [
                ("POST", "/infer", self._infer),
                ("POST", "/predict", self._predict),
                ("GET", "/ready", self._model_ready),
                ("GET", "/config", self._config),
                ("GET", "", self._model),
            ]
        ]
        routes += [
            Route("/v2/health/live", self._live),
            Route("/v2/health/ready", self._ready),
            Route("/v2/repository/index", self._index, methods=["POST"]),
            Route("/v2", self._server),
            Route("/v2/", self._server),
            Route("/metrics", self._scrape),
        ]
        self._router = Router(routes, redirect_slashes=False)

    async def app(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = self  # So that the router raises for a path or method that it lacks.
        try:
            await self._router(scope, receive, send)
        except Exception as error:
            await _refusal(error)(scope, receive, send)

    async def _live(self, request: Request) -> Response:
        return answer({"live": True})

    async def _ready(self, request: Request) -> Response:
        ready = self._repository.is_ready(request.scope["connection"].client)
        return answer({"live": True, "ready": ready}, 200 if ready else 503)

    async def _server(self, request: Request) -> Response:
        version, extensions = VERSION, ["binary_tensor_data"]
        return answer({"name": "inference-engine", "version": version, "extensions": extensions})

    async def _scrape(self, request: Request) -> Response:
        # What an app has loaded is its own affair, and without a token anyone may be asking.
        names = None if request.scope["bears_token"] else self._repository.models
        text = metrics.Metrics(self._store, names).text()
        return Response(text, headers={"content-type": metrics.CONTENT_TYPE})

    async def _index(self, request: Request) -> Response:
        body = await self._bodies.read(dict(request.headers.raw), request.receive, 1 << 10)
        self._bodies.release(len(body))
        only_ready = bool(body.strip()) and kserve.read_json(body, 1 << 12).get("ready")
        index = []
        for name, model in sorted(self._repository.models.items()):
            obstacle = self._repository.obstacle(model, request.scope["connection"].client)
            if not (obstacle and only_ready):
                state, reason = "UNAVAILABLE" if obstacle else "READY", obstacle or model.problem
                index.append({"name": name, "version": "1", "state": state, "reason": reason})
        return answer(index)

    async def _model_ready(self, request: Request) -> Response:
        model = self._served(request)
        ready = not self._repository.obstacle(model, request.scope["connection"].client)
        return answer({"name": model.name, "ready": ready}, 200 if ready else 503)

    async def _model(self, request: Request) -> Response:
        lease = self._lease(request)
        copy, tensors = lease.copy, lease.copy.named_tensors
        return answer(
            {
                "name": lease.name,
                "versions": ["1"],
                "platform": _platform(copy),
                "inputs": kserve.describe(tensors.inputs),
                "outputs": kserve.describe(tensors.outputs),
                "parameters": _version(lease) | {"route": str(copy.session.route)},
            }
        )

    async def _config(self, request: Request) -> Response:
        lease = self._lease(request)
        session = lease.copy.session
        # Ultralytics' client takes its settings and class names from here, as a Python literal.
        metadata: dict[str, Any] = dict(session.metadata.properties)
        if labels := (lease.descriptor and lease.descriptor.labels) or session.metadata.labels:
            metadata["names"] = dict(enumerate(labels))
        values = _version(lease) | {"metadata": repr(metadata)}
        parameters = {key: {"string_value": value} for key, value in values.items()}
        config = {"name": lease.name, "platform": _platform(lease.copy), "parameters": parameters}
        return answer(config | kserve.configuration(lease.copy.named_tensors))

    async def _infer(self, request: Request) -> Response:
        return await self._call(request, self._run_tensors)

    async def _predict(self, request: Request) -> Response:
        if request.headers.get("content-type", "").startswith("multipart/"):
            raise HTTPException(415, "Send the picture as the whole body: curl --data-binary @FILE")
        return await self._call(request, self._run_picture)

    async def _call(self, request: Request, run: _Work) -> Response:
        store, lease, connection = self._store, self._lease(request), request.scope["connection"]
        room = store.settings.max_request_size
        with Call(store, lease, connection.client, connection, Deadline()) as call:
            # Now, so that a call which would find the queue full need not send its body.
            queue = store.scheduler_of(call.copy)
            queue.check_room(call.client, lease.priority, store.settings.max_waiting)
            body = await self._bodies.read(dict(request.scope["headers"]), request.receive, room)
            try:
                with connection.excused():
                    response = await self._on_thread(run, call, request, body)
            finally:
                self._bodies.release(len(body))
            if len(response.body) <= bodies.SMALL:
                return response
            self._bodies.hold(len(response.body), room)
            return _LargeResponse(response, self._bodies)

    async def _on_thread(self, work: _Work, call: Call, request: Request, body: bytes) -> Response:
        future = self._threads.submit(work, call, request, body)
        connection = request.scope["connection"]
        is_sole_caller, self._last_caller = connection is self._last_caller, connection
        if is_sole_caller:
            with contextlib.suppress(TimeoutError):
                return future.result(_SHORT_CALL)
        return await asyncio.wrap_future(future)

    def _run_tensors(self, call: Call, request: Request, body: bytes) -> Response:
        copy, room = call.copy, self._store.settings.max_request_size
        json_length = bodies.number(dict(request.scope["headers"]), _JSON_LENGTH, len(body))
        with self._converting if len(body) > _LIGHT else _AT_ONCE:
            asked = kserve.read_inference(body, json_length, copy.session, copy.named_tensors, room)
        try:
            results = call.run(asked.inputs, asked.signature)
        except InferenceError as error:
            if _is_about_shapes(error, call.copy.session):
                raise InputError(error.reason, advice="Check the inputs' shapes.") from None
            raise
        header = {"model_name": call.lease.name, "parameters": _version(call.lease)}
        with self._converting if sum(each.nbytes for each in results) > _LIGHT else _AT_ONCE:
            body, length = kserve.write_inference(header, asked, results, room)
        if length is None:
            return Response(body, media_type="application/json")
        response = Response(body, media_type="application/octet-stream")
        response.raw_headers.append((_JSON_LENGTH, b"%d" % length))
        return response

    def _run_picture(self, call: Call, request: Request, body: bytes) -> Response:
        call.find_copy()
        with self._store.lock:
            pictures = call.copy.pictures = call.copy.pictures or Pictures(call.copy.session)
        result = pictures.predict(call, body, request.query_params)
        return answer(result | _version(call.lease))

    def _served(self, request: Request) -> ServedModel:
        name, models = request.path_params["name"], self._repository.models
        if name not in models:
            hint = did_you_mean(name[:200], models) or " POST /v2/repository/index lists them."
            raise HTTPException(404, f'There is no model "{name:.200}".{hint}')
        return models[name]

    def _lease(self, request: Request) -> Lease:
        model = self._served(request)
        if model.lease is None:
            obstacle = self._repository.obstacle(model)
            raise HTTPException(503, f"{model.name} is not loaded: {obstacle}")
        return model.lease


def _is_about_shapes(error: InferenceError, session: Session) -> bool:
    """A runtime may word shapes that do not go together as a failure, but then runs other ones."""
    is_plain = type(error) is InferenceError and not (error.code or error.transient)
    return is_plain and any(spec.dynamic for spec in session.inputs) and passes_trial(session)


def _version(lease: Lease) -> dict[str, str | None]:
    return {"digest": lease.copy.digest, "revision": lease.revision}


def _platform(copy: Copy) -> str:
    return "_".join([copy.session.route.runtime, *sorted(formats_of(copy.session.source.forms[0]))])


def answer(data: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(plain(data)) + "\n", status, headers, "application/json")


def _refusal(error: Exception) -> Response:
    if isinstance(error, HTTPException):
        if error.detail == "Not Found":  # No path matched.
            text = "There is no such path. Under /v2/models/NAME, and its only version, /versions/1"
            error.detail = f"{text}, there are /infer, /predict, /config and /ready."
        return answer({"error": error.detail}, error.status_code, error.headers)
    if not isinstance(error, InferenceEngineError):
        logging.getLogger("inference_engine.service").error("A request failed.", exc_info=error)
        return answer({"error": f"The service failed: {type(error).__name__}."}, 500)
    traceback.clear_frames(error.__traceback__)  # They hold the body, in a cycle.
    if _NOT_FOR_HTTP.search(error.advice) and not _FOR_ALL.search(error.advice):
        error = error.reworded(error.reason, advice=_HTTP_ADVICE)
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
