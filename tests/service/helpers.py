"""A daemon for a test, on a socket in a temporary directory and on 127.0.0.1 alone."""

import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import numpy as np

import inference_engine as ie
from inference_engine.isolation import service as client
from inference_engine.testing import GraphBuilder
from tests.support import ROOT, eventually

X = np.array([[1, 2, 3, 4]], np.float32)
INFER = "/v2/models/add/infer"
_MAIN = "from inference_engine.cli.main import main; main()"


class Service:
    """`text` is the INI but for [service], which takes `keys`. Apps read the same file."""

    def __init__(self, text="", *, http=False, prelude="", **keys):
        # Not pytest's own directory, whose path may be too long for a socket.
        self.home = Path(tempfile.mkdtemp(prefix="ie-"))
        self.socket, self.ini = self.home / "socket", self.home / "board.ini"
        self.models, self._log = self.home / "models", self.home / "log"
        self.models.mkdir()
        self._keys = {"socket": self.socket, "models": self.models}
        self._keys |= {"http": "127.0.0.1:0" if http is True else http} if http else {}
        self._prelude, self.process, self.port = prelude, None, None
        self.configure(text, **keys)

    def configure(self, text="", **keys):
        self._keys |= keys
        lines = [f"{key.replace('_', ' ')} = {value}" for key, value in self._keys.items()]
        text = textwrap.dedent(text)
        whole = ["[service]", *lines, "[DEFAULT]", "isolation = service", text, ""]
        (new := self.home / "new.ini").write_text("\n".join(whole))
        new.replace(self.ini)

    def start(self, **environment):
        readiness = self.log.count("Ready at")
        with open(self._log, "a") as log:
            command = [sys.executable, "-c", self._prelude + _MAIN, "serve", "--config", self.ini]
            environment = {**os.environ, **environment}
            self.process = subprocess.Popen(command, stderr=log, cwd=ROOT, env=environment)
        eventually(lambda: self.log.count("Ready at") > readiness or self.process.poll(), 120)
        assert self.process.poll() is None, self.log
        if (url := self.status()["http"]) and not url.startswith("unix:"):
            self.port = int(url.rpartition(":")[2])
        return self

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.process.wait(90)

    def close(self):
        if self.process is not None:
            self.stop(signal.SIGKILL)
        log = self.log
        shutil.rmtree(self.home)
        assert "Traceback" not in log, log

    @property
    def log(self):
        return self._log.read_text() if self._log.exists() else ""

    def status(self):
        return client.status(ie.read_config(self.ini))

    def loaded(self, name):
        return [model for model in self.status()["models"] if model["name"] == name]

    def load(self, model, *arguments, **options):
        return ie.load(model, *arguments, config=self.ini, **options)

    def holdings(self):
        """What a leak would add to: descriptors, mappings of memory files, threads and workers."""
        home = Path(f"/proc/{self.process.pid}")
        tasks = list((home / "task").iterdir())
        parents = subprocess.run(["ps", "-eo", "ppid="], capture_output=True, text=True).stdout
        return {
            "descriptors": len(list((home / "fd").iterdir())),
            "mappings": (home / "maps").read_text().count("memfd:"),
            "threads": len(tasks),
            "children": parents.split().count(str(self.process.pid)),
        }

    def idle_holdings(self):
        """`holdings`, once the connections that have just been closed are gone."""
        return min((self.holdings() for _ in range(5)), key=lambda counts: sum(counts.values()))

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=30)

    def http(self, method, path, body=None, headers=(), source="127.0.0.1"):
        """The status and the body, parsed if it is JSON. `source` is the client's address."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, 60, (source, 0))
        try:
            data = json.dumps(body) if isinstance(body, dict | list) else body
            connection.request(method, path, data, dict(headers))
            response = connection.getresponse()
            data = response.read()
        finally:
            connection.close()
        is_json = response.getheader("content-type") == "application/json"
        return response.status, json.loads(data) if is_json else data

    def infer(self, name, x=X, source="127.0.0.1", **fields):
        body = {"inputs": [tensor(x)], **fields}
        return self.http("POST", f"/v2/models/{name}/infer", body, source=source)

    def predict(self, name, picture, query=""):
        return self.http("POST", f"/v2/models/{name}/predict{query}", picture)

    def metrics(self, **headers):
        """Each value by its name and its model, less the histograms' buckets."""
        from prometheus_client.parser import text_string_to_metric_families

        text = self.http("GET", "/metrics", headers=headers)[1].decode()
        return {
            (sample.name.removeprefix("inference_engine_"), sample.labels["model"]): sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if sample.labels.keys() == {"model", "route"}
        }


def freeze(pid):
    """SIGSTOP, which takes a moment to reach every thread."""

    def stopped(task):
        try:
            return (task / "stat").read_text().rpartition(")")[2].split()[0] == "T"
        except OSError:
            return True

    os.kill(pid, signal.SIGSTOP)
    eventually(lambda: all(map(stopped, Path(f"/proc/{pid}/task").iterdir())))


def tensor(x=X, **changes):
    data = x.ravel().tolist()
    return {"name": "x", "datatype": "FP32", "shape": list(x.shape), "data": data, **changes}


def signatures_model(path):
    """`serving_default` gives difference = a - b, and `other` gives twice = 2c."""
    graph = GraphBuilder()
    first, second = graph.input("arg0", [1, 4]), graph.input("arg1", [1, 4])
    total = graph.op("SUB", [first, second], name="call:0")
    graph.signature("serving_default", {"a": first, "b": second}, {"difference": total})
    graph.subgraph("other")
    third = graph.input("arg2", [2])
    graph.signature("other", {"c": third}, {"twice": graph.op("ADD", [third, third])})
    return graph.save(path)


def pair_model(path):
    """y = a + b as ONNX, where each has its own number of rows."""
    import onnx
    from onnx import helper

    a, b, y = (helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, [n, 4]) for n in "aby")
    graph = helper.make_graph([helper.make_node("Add", ["a", "b"], ["y"])], "pair", [a, b], [y])
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)


def strings_model(path):
    """Picks the words at positions 1 and 0."""
    graph = GraphBuilder()
    words, order = graph.input("words", [2], "string"), graph.constant(np.int32([1, 0]))
    return graph.save(path, [graph.op("GATHER", [words, order], name="swapped")])


def endless_model(path):
    """Its loop never ends."""
    graph = GraphBuilder()
    x = graph.input("x", [1, 4])
    graph.graph.outputs = [graph.op("WHILE", [x], condSubgraphIndex=1, bodySubgraphIndex=2)]
    graph.subgraph("condition")
    given = graph.input("given", [1, 4])
    zero = graph.op("SUM", [graph.op("SUB", [given, given]), graph.constant(np.int32([1]))], [1])
    graph.graph.outputs = [graph.op("EQUAL", [zero, zero], dtype="bool")]
    graph.subgraph("body")
    graph.graph.outputs = [graph.op("ABS", [graph.input("carried", [1, 4])])]
    return graph.save(path)


def binary(data, **changes):
    given = tensor(parameters={"binary_data_size": len(data)}) | changes
    del given["data"]
    text = json.dumps({"inputs": [given]}).encode()
    return text + data, {"Inference-Header-Content-Length": len(text)}


def all_binary(rows):
    """X in each row, as binary data, and the same asked of the answer."""
    given = {"name": "x", "datatype": "FP32", "shape": [rows, 4]}
    given["parameters"] = {"binary_data_size": 16 * rows}
    text = json.dumps({"inputs": [given], "parameters": {"binary_data_output": True}}).encode()
    return text + X.tobytes() * rows, {"Inference-Header-Content-Length": len(text)}
