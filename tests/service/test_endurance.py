"""Eight client processes, while models are swapped and workers and clients are killed."""

import hashlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.service.helpers import freeze
from tests.support import add_model, eventually

# Each checks every answer, with inputs that no other call has. A line on stdin asks for its counts.
CLIENT = """
import hashlib, http.client, json, select, sys, time, collections
import numpy as np, inference_engine as ie
number, config, port, model, amounts = int(sys.argv[1]), *sys.argv[2:6]
amounts, counts, versions = json.loads(amounts), collections.Counter(), set()
if model:
    session = ie.load(model, config=config)
else:
    connection = http.client.HTTPConnection("127.0.0.1", port)

def call(x):
    if model:
        return session.run(x)[0], session.digest
    given = {"name": "x", "datatype": "FP32", "shape": x.shape, "data": x.tolist()}
    connection.request("POST", "/v2/models/add/infer", json.dumps({"inputs": [given]}))
    reply = json.load(response := connection.getresponse())
    if response.status != 200:
        raise (ie.BackendCrashError if "SIGKILL" in reply["error"] else ie.InferenceError)(reply)
    return np.reshape(reply["outputs"][0]["data"], x.shape), reply["parameters"]["digest"]

for step in range(10**9):
    x = np.full((1 + step // 3 % 5, 4), number * 100_000 + step % 100_000, np.float32)
    try:
        y, digest = call(x)
        counts["right" if np.array_equal(y, x + amounts[digest]) else "wrong"] += 1
        versions.add(amounts[digest])
    except ie.InferenceEngineError as error:
        counts[type(error).__name__] += 1
    if select.select([sys.stdin], [], [], 0.01)[0]:
        if not sys.stdin.readline():
            break
        print(json.dumps({**counts, "versions": sorted(versions)}), flush=True)
        counts.clear()
"""


@pytest.mark.slow
def test_no_wrong_answer_no_call_lost_to_a_swap_and_no_leak(service, tmp_path):
    daemon, chance = service(http=True, unload_after="0.2 s"), random.Random(0)
    files = {n: add_model(tmp_path / f"plus{n}.tflite", (-1, 4), n) for n in range(1, 7)}
    amounts = {hashlib.sha256(Path(f).read_bytes()).hexdigest(): n for n, f in files.items()}
    shutil.copy(files[1], daemon.models / "add.tflite")
    daemon.start().infer("add")
    before = daemon.idle_holdings()

    def start(number):
        model = files[number % 2 + 1] if number < 5 else ""
        arguments = [number, daemon.ini, daemon.port, model, json.dumps(amounts)]
        command = [sys.executable, "-c", CLIENT, *map(str, arguments)]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def counts():
        for client in clients:
            print(file=client.stdin, flush=True)
        return [json.loads(client.stdout.readline()) for client in clients]

    def swap(amount):
        shutil.copy(files[amount], daemon.models / "add.tflite")
        serving = lambda: [m for m in daemon.status()["models"] if m["http"]]  # noqa: E731
        eventually(lambda: amounts[serving()[0]["digest"]] == amount, 60)

    def kill_a_client():
        number = chance.randrange(5)
        with clients[number]:
            clients[number].kill()
        clients[number] = start(number)

    clients = [start(number) for number in range(8)]
    try:
        counts()
        for amount in (3, 4):
            swap(amount)
            reloads = daemon.log.count("Reloaded")
            daemon.configure(f"threads = {amount % 2 + 1}\n")
            eventually(lambda reloads=reloads: daemon.log.count("Reloaded") > reloads, 60)
        calm = counts()
        assert all(each.keys() == {"right", "versions"} for each in calm), calm
        assert [each["versions"] for each in calm[5:]] == [[1, 3, 4]] * 3

        kills, stormy = 0, []
        for amount in (5, 6):
            stormy += counts()
            used = [m for m in daemon.status()["models"] if m["clients"] or m["http"]]
            workers = [pid for model in used for pid in model["workers"]]
            if amount == 5:
                # All eight are then within a call: one on each copy, and the others behind those.
                for worker in workers:
                    freeze(worker)
                eventually(lambda: sum(m["waiting"] for m in daemon.status()["models"]) == 8 - 3)
            kill_a_client()
            for worker in workers:
                os.kill(worker, signal.SIGKILL)
                kills += 1
            swap(amount)
            stormy += counts()
        assert {key for each in stormy for key in each} <= {
            "right",
            "versions",
            "BackendCrashError",
        }
        # A killed worker fails the one call that it was running, and no other.
        assert sum(each.get("BackendCrashError", 0) for each in stormy) <= kills == 6
        assert all(each.keys() == {"right", "versions"} for each in counts())
    finally:
        for client in clients:
            with client:
                client.kill()

    # HTTP keeps a thread for each call that it has had at once.
    eventually(lambda: daemon.holdings() | {"threads": 0} == before | {"threads": 0})
    assert daemon.holdings()["threads"] <= before["threads"] + 8
    assert [(m["name"], m["clients"]) for m in daemon.status()["models"]] == [("add.tflite", [])]
