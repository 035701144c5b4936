"""The board's service: a call over its socket and over HTTP, its memory and its priorities."""

from __future__ import annotations

import contextlib
import json
import multiprocessing
import os
import shutil
import socket
import statistics
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from multiprocessing.synchronize import Event
from pathlib import Path
from typing import Any

import numpy as np

import inference_engine as ie
from benchmarks.harness import Row, interleave, median_pair, model
from inference_engine.inputs.patterns import seeded_inputs
from tests.doubles.npu_engine import build_npu_engine
from tests.doubles.stand_in import PIXELS, write_model
from tests.service.helpers import Service
from tests.support import add_model

_MOBILENET = "mobilenet_v1_0.25_128_quant.tflite"
#: MLServer 1.7.1 with the same two models on x86-64, in MiB. It is not measured here.
_MLSERVER = 136
_RUN, _IDLE = 0.005, 20.0
_SPAWN = multiprocessing.get_context("spawn")


def rows() -> Iterator[Row]:
    with contextlib.closing(Service("threads = 1", http=True)) as service:
        add_model(service.models / "add.tflite")
        shutil.copy(model(_MOBILENET), service.models / "mobilenet.tflite")
        service.start()
        for name in ("add", "mobilenet"):
            yield from _over_http(service, name)
        workers = [pid for each in service.status()["models"] for pid in each["workers"]]
        total = sum(map(_pss, [service.process.pid, *workers]))
        what = "PSS of the service and its workers, with both models"
        yield Row(what, "MLServer, as recorded", total, _MLSERVER, "MiB", at_most=1)
        own, served = median_pair(partial(_over_socket, service))
        what = "a call through the service, MobileNet 0.25"
        yield Row(what, "a worker of the app's own", served * 1e6, own * 1e6, "µs", at_most=1.4)
    yield _priorities()
    yield from (_idle(readable) for readable in (True, False))


def _idle(readable: bool) -> Row:
    """The readable ones have the same bytes, so that they share a worker."""
    with contextlib.closing(Service(http=True)) as service:
        data = Path(add_model(service.home / "add.tflite")).read_bytes()
        for number in range(200):
            (service.models / f"{number}.tflite").write_bytes(data if readable else data[:100])
        process = Path(f"/proc/{service.start().process.pid}")
        time.sleep(5)
        before = _cpu_seconds(process)
        time.sleep(_IDLE)
        share = 100 * (_cpu_seconds(process) - before) / _IDLE
    what = f"the idle daemon, with 200 {'' if readable else 'un'}readable models"
    return Row(what, "the limit", share, 1, "% of a core", at_most=1)


def _cpu_seconds(process: Path) -> float:
    user, system = (process / "stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def _over_socket(service: Service) -> list[float]:
    path = model(_MOBILENET)
    with (
        ie.load(path, config=ie.Config(), isolation="process", threads=1) as own,
        service.load(path) as served,
    ):
        (x,) = seeded_inputs(own.inputs)
        return interleave(lambda: own.run(x), lambda: served.run(x), seconds=1)


def _over_http(service: Service, name: str) -> Iterator[Row]:
    """The service parses with h11, since httptools, which is faster, puts no limit on headers."""
    import tritonclient.http as triton

    ports, bares = [], []
    for parser in ("h11", "httptools"):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            path = str(service.models / f"{name}.tflite")
            bares.append(_SPAWN.Process(target=_serve_bare, args=(listener, path, parser)))
            bares[-1].start()
            ports.append(listener.getsockname()[1])
    try:
        clients = [triton.InferenceServerClient(f"127.0.0.1:{n}") for n in (service.port, *ports)]
        (spec,) = clients[0].get_model_metadata(name)["inputs"]
        x = np.ones(spec["shape"], triton.triton_to_np_dtype(spec["datatype"]))
        output = clients[0].get_model_metadata(name)["outputs"][0]["name"]

        def request(client: Any) -> np.ndarray:
            given = triton.InferInput(spec["name"], spec["shape"], spec["datatype"])
            return client.infer(name, [given.set_data_from_numpy(x)]).as_numpy(output)

        for client in clients[1:]:
            np.testing.assert_array_equal(request(client), request(clients[0]))
        ours, *theirs = interleave(*(partial(request, client) for client in clients))
    finally:
        for bare in bares:
            bare.kill()
            bare.join()
    what = f"an HTTP request by tritonclient, {'add' if name == 'add' else 'MobileNet 0.25'}"
    for parser, seconds in zip(("h11", "httptools"), theirs, strict=True):
        baseline = f"a bare ASGI handler on {parser}"
        yield Row(what, baseline, ours * 1e6, seconds * 1e6, "µs", at_most=1.8)


def _serve_bare(listener: socket.socket, path: str, parser: str) -> None:
    """LiteRT on uvicorn's event loop, with no routing, checks, queue or worker."""
    import uvicorn
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(path, num_threads=1)
    interpreter.allocate_tensors()
    (source,), (target,) = interpreter.get_input_details(), interpreter.get_output_details()

    async def app(scope: Any, receive: Any, send: Any) -> None:
        body, more = b"", True
        while more:
            message = await receive()
            body, more = body + message["body"], message["more_body"]
        length = int(dict(scope["headers"])[b"inference-header-content-length"])
        (given,) = json.loads(body[:length])["inputs"]
        x = np.frombuffer(body, source["dtype"], offset=length).reshape(given["shape"])
        interpreter.set_tensor(source["index"], x)
        interpreter.invoke()
        y = interpreter.get_tensor(target["index"])
        output = {"name": target["name"], "datatype": given["datatype"], "shape": y.shape}
        output["parameters"] = {"binary_data_size": y.nbytes}
        text = json.dumps({"model_name": "model", "outputs": [output]}).encode()
        headers = [
            (b"inference-header-content-length", b"%d" % len(text)),
            (b"content-length", b"%d" % (len(text) + y.nbytes)),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": text + y.tobytes()})

    config = uvicorn.Config(app, http=parser, lifespan="off", log_level="error", access_log=False)
    uvicorn.Server(config).run([listener])


def _pss(pid: int) -> float:
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("Pss:")) / 1024


def _priorities() -> Row:
    """The double's run sleeps for 5 ms. Rounds alone and beside the others take turns."""
    with tempfile.TemporaryDirectory() as scratch:
        text = build_npu_engine(scratch).ini + "[model face.tvn]\nservice priority = high\n"
        text += "[model other.tvn]\nservice priority = low\n"
        face, other = (write_model(Path(scratch, name)) for name in ("face.tvn", "other.tvn"))
        other.write_text(other.read_text() + "\n")
        with contextlib.closing(Service(text)) as service:
            service.start(DOUBLE_SLEEP_US=str(int(_RUN * 1e6)), DOUBLE_DEVICES="1")
            go = _SPAWN.Event()
            lows = [
                _SPAWN.Process(target=_saturate, args=(other, service.ini, go)) for _ in range(4)
            ]
            try:
                for low in lows:
                    low.start()
                while sum(len(each["clients"]) for each in service.status()["models"]) < 4:
                    time.sleep(0.1)
                alone, beside = list[float](), list[float]()
                with service.load(face, device="npu") as session:
                    for _ in range(5):
                        go.clear()
                        alone += _times(session, 40)
                        go.set()
                        beside += _times(session, 100)
            finally:
                for low in lows:
                    low.kill()
                    low.join()
    what = "TRIV2 double, a high priority's p99 beside four low ones"
    allowed = statistics.median(alone) + _RUN
    p99 = statistics.quantiles(beside, n=100)[-1]
    return Row(what, "its median alone, plus one run", p99 * 1e3, allowed * 1e3, "ms", at_most=1.3)


def _saturate(path: Path, config: Path, go: Event) -> None:
    with ie.load(path, device="npu", config=config) as session:
        while go.wait():
            session.run(np.ones(PIXELS.shape, np.uint8))


def _times(session: ie.Session, count: int) -> list[float]:
    time.sleep(10 * _RUN)
    x, times = np.ones(PIXELS.shape, np.uint8), []
    for _ in range(count):
        start = time.perf_counter()
        session.run(x)
        times.append(time.perf_counter() - start)
    return times
