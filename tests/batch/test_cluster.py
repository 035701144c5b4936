"""A real Dask scheduler and real worker processes, all on 127.0.0.1."""

import importlib.util
import itertools
import os
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.batch import cluster as module
from inference_engine.batch.folders import Tally, run_folder
from tests import batches
from tests.batches import Gate, answers, interrupted, read_rows, sums, write_samples, x
from tests.doubles.faulty_runner import trigger
from tests.support import alive, cli, eventually, missing

gate = batches.gate

NODE = """
import asyncio, os, sys

def watch(event, arguments):
    if event in ("socket.bind", "socket.connect") and arguments[1][0] != "127.0.0.1":
        raise OSError(f"{event} {arguments[1]} is not on 127.0.0.1")
    if event == "open" and "only-here" in str(arguments[0]):
        raise FileNotFoundError("the client's files are not on this machine")

sys.addaudithook(watch)
scheduler, *absent = sys.argv[1:]
sys.modules.update(dict.fromkeys(absent))
from distributed import Scheduler, Worker

async def main():
    local = dict(host="127.0.0.1", port=0, dashboard=False, dashboard_address="127.0.0.1:0")
    limit = os.environ.get("MEMORY_LIMIT", 0)
    node = Worker(scheduler, memory_limit=limit, **local) if scheduler else Scheduler(**local)
    async with node:
        print(node.address, flush=True)
        await node.finished()

asyncio.run(main())
"""


class Cluster:
    def __init__(self, root):
        self._root, self._numbers, self.processes = root, itertools.count(), []

    def start(self):
        self.address = self._node("", "inference_engine").stdout.readline().strip()

    def add(self, *settings, absent=()):
        """Start a worker for each text, which goes in the [GATED] section of its own INI."""
        workers = []
        for text in settings:
            gate = Gate(self._root / f"machine{next(self._numbers)}")
            config, log = gate.path / "board.ini", gate.path / "log"
            config.write_text(f"[GATED]\ngate = {gate.path}\nlog = {log}\n{text}")
            log.touch()
            workers.append(self._node(self.address, *absent, INFERENCE_ENGINE_CONFIG=str(config)))
            workers[-1].gate, workers[-1].log = gate, log
        for worker in workers:
            worker.address = worker.stdout.readline().strip()
            assert worker.address.startswith("tcp://127.0.0.1:")
        return workers

    def _node(self, *arguments, **environment):
        environment = os.environ | environment | {"TMPDIR": str(self._root)}
        environment["DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES"] = "1"
        command = [sys.executable, "-c", NODE, *arguments]
        self.processes.append(
            subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)
        )
        return self.processes[-1]


def count(worker, event):
    return worker.log.read_text().count(event)


def need_dask():
    if importlib.util.find_spec("distributed") is None:
        missing("Dask is not installed")


@pytest.fixture
def cluster(tmp_path, gate):
    need_dask()
    cluster = Cluster(tmp_path)
    try:
        cluster.start()
        yield cluster
    finally:
        for process in cluster.processes:
            process.kill()
            process.wait()
            process.stdout.close()


@pytest.fixture
def folder(tmp_path):
    return write_samples(tmp_path / "only-here", range(300))


@pytest.fixture
def start(add, folder, output, cluster):
    """Starts the run on a thread, and returns its future."""
    model = shutil.move(add, folder / "add.tflite")
    threads = ThreadPoolExecutor()
    yield lambda **options: threads.submit(
        run_folder, model, folder, output, "gated", scheduler=cluster.address, **options
    )
    threads.shutdown(wait=False)


def test_no_row_is_lost_or_doubled_when_a_worker_is_killed(cluster, start, output):
    (isolated,) = cluster.add("API framework = MLAPI")
    # A lone worker is sent this many samples only once its first rows have been collected.
    isolated.gate.shut(40)
    run = start(jobs=1)
    isolated.gate.wait_until_held()
    (direct,) = cluster.add("")
    isolated.kill()
    assert run.result() == Tally(300, 0, 300, 0)
    rows = read_rows(output)
    assert answers(rows) == sums(range(300))
    assert {row["route"].split()[2] for row in rows} == {"Internal", "MLAPI"}
    assert (count(direct, "open"), count(isolated, "open")) == (1, 1)
    eventually(lambda: count(direct, "close") == 1)
    eventually(lambda: not alive(int(isolated.log.read_text().split()[1])))


def test_a_worker_that_joins_after_all_others_died_is_used(
    cluster, start, folder, output, monkeypatch
):
    from distributed import Client

    sent, submit = [], Client.submit
    monkeypatch.setattr(Client, "submit", lambda *a, **k: sent.extend(a) or submit(*a, **k))
    (early,) = cluster.add("")
    early.gate.shut(50)
    run = start(jobs=2)
    early.gate.wait_until_held()
    early.kill()
    (late,) = cluster.add("")
    assert run.result().failed == 0
    assert answers(read_rows(output)) == sums(range(300))
    assert count(late, "open") == 2
    assert count(late, "run") >= 250
    model = (folder / "add.tflite").read_bytes()
    assert sum(isinstance(argument, bytes) and model in argument for argument in sent) == 1


def test_a_cluster_that_cannot_serve_is_an_error_and_no_row(cluster, start, output, monkeypatch):
    monkeypatch.setattr(module, "_TIME_WITHOUT_WORKERS", 0.1)
    with pytest.raises(ie.BackendUnavailableError, match="there is none"):
        start().result()
    (worker,) = cluster.add("")
    worker.gate.unplug()
    with pytest.raises(ie.BackendUnavailableError, match=f"{worker.address} .*: the device is unp"):
        start().result()
    assert read_rows(output) == []


def test_a_sample_that_kills_every_worker_it_meets_fails_alone(cluster, start, folder, output):
    workers = cluster.add(*[""] * 5)
    np.save(folder / "0100.npy", trigger("exit"))
    assert start().result().failed == 1
    expected = sums(range(300))
    expected[100] = ("0100.npy", "BackendCrashError")
    assert answers(read_rows(output)) == expected
    # Two in its batch, and two alone.
    eventually(lambda: [worker.poll() for worker in workers].count(3) == 4)


@pytest.mark.slow
def test_samples_that_waited_on_a_dying_worker_are_not_blamed(cluster, start, folder, output):
    killers = ["0000.npy", "0001.npy", "0002.npy"]  # The first batches have one sample each.
    for name in killers:
        np.save(folder / name, trigger("exit"))
    (worker,) = cluster.add("")
    run = start()
    while not run.done():
        eventually(lambda last=worker: run.done() or last.poll() is not None, 60)
        if not run.done():
            (worker,) = cluster.add("")
    assert run.result().failed == 3
    crashes = [(name, "BackendCrashError") for name in killers]
    assert answers(read_rows(output)) == crashes + sums(range(3, 300))


def test_a_load_that_kills_one_worker_after_another_stops_the_run(cluster, start, output):
    run = start(at_load="exit")
    for _ in range(2):  # As Dask's nanny replaces a worker that ends.
        (worker,) = cluster.add("")
        assert worker.wait(60) == 3
    with pytest.raises(ie.BackendCrashError, match=r"workers kept ending while .* add\.tflite"):
        run.result(20)
    assert read_rows(output) == []


def test_the_command_gives_the_rows_of_a_local_run_and_resumes_one(add, cluster, tmp_path, gate):
    cluster.add("isolation = process")
    folder, output = write_samples(tmp_path / "only-here", range(3)), tmp_path / "rows.jsonl"
    (local := tmp_path / "local.ini").write_text(f"[GATED]\ngate = {gate.path}")
    arguments = ["run", add, folder, "-b", "gated", "-o", output]
    assert cli(*arguments, "--config", local).returncode == 0
    np.save(folder / "crash.npy", trigger("segfault"))
    (folder / "gone.png").symlink_to("nowhere")
    (folder / "short.raw").write_bytes(b"123")
    (folder / "\udcff\n.raw").write_bytes(x(7).tobytes())
    result = cli(*arguments, "--scheduler", cluster.address)
    assert result.stderr == f"7 of 7 samples (3 from before), 3 failed; rows are in {output}\n"
    rows = read_rows(output)
    assert answers(rows[3:]) == [
        ("crash.npy", "BackendCrashError"),
        ("gone.png", "InputError"),
        ("short.raw", "InputError"),
        ("\udcff\n.raw", 9),
    ]
    assert rows[5]["error"].startswith("short.raw is not a picture")


@pytest.mark.parametrize(("how", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_an_interrupted_run_leaves_no_model_on_the_workers(add, cluster, folder, how, status):
    (worker,) = cluster.add("")
    worker.gate.shut(50)
    arguments = [add, folder, "-b", "gated", "--scheduler", cluster.address]
    assert interrupted(arguments, how, (worker.gate.path / "held").exists) == status
    worker.gate.open()
    eventually(lambda: count(worker, "close") == 1, 60)


def test_losing_the_scheduler_is_an_error(cluster, start, output, monkeypatch):
    monkeypatch.setattr(module, "_TIME_TO_CONNECT", 3)
    (worker,) = cluster.add("")
    worker.gate.shut(50)
    run = start()
    worker.gate.wait_until_held()
    cluster.processes[0].kill()
    with pytest.raises(ie.BackendUnavailableError, match="lost its scheduler"):
        run.result()
    rows = read_rows(output)
    assert answers(rows) == sums(range(len(rows)))


def test_no_scheduler_at_the_address_is_a_clear_error(add, folder, output, monkeypatch):
    need_dask()
    monkeypatch.setattr(module, "_TIME_TO_CONNECT", 0.3)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(ie.BackendUnavailableError, match=f"No Dask scheduler .* {address}"):
            run_folder(add, folder, output, scheduler=address)


@pytest.mark.parametrize(
    ("address", "complaint"),
    [("tcp://127.0.0.1:1", r"pip install .dask\[distributed\]"), ("", "must be an address")],
)
def test_without_dask_or_an_address_the_error_says_so(
    add, folder, output, monkeypatch, address, complaint
):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(ie.InferenceEngineError, match=complaint):
        run_folder(add, folder, output, scheduler=address)


def test_a_worker_with_another_release_is_a_clear_error(cluster, start, output, monkeypatch):
    monkeypatch.setattr("inference_engine.batch.node.VERSION", "9.9")
    cluster.add("")
    with pytest.raises(ie.BackendUnavailableError, match=r"the run needs 9\.9"):
        start().result()
    assert read_rows(output) == []


def test_a_worker_that_spills_everything_loads_the_model_once(cluster, start, output, monkeypatch):
    monkeypatch.setenv("MEMORY_LIMIT", "4GB")
    monkeypatch.setenv("DASK_DISTRIBUTED__WORKER__MEMORY__SPILL", "0.0001")
    monkeypatch.setenv("DASK_DISTRIBUTED__WORKER__MEMORY__TARGET", "0.00000000001")
    (worker,) = cluster.add("")
    assert start().result() == Tally(300, 0, 300, 0)
    assert count(worker, "open") == 1
