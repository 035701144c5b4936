"""Changes to the models folder and the INI, and the daemon's signals."""

import contextlib
import hashlib
import os
import re
import shutil
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from inference_engine.testing import GraphBuilder
from tests.onnx_models import over
from tests.service.helpers import X, endless_model, freeze, tensor
from tests.support import DIGITS, add_model, alive, cli, counter_model, eventually, require, shared

slow = pytest.mark.slow


def amount(daemon, name="add"):
    status, reply = daemon.infer(name)
    return reply["outputs"][0]["data"][0] - 1 if status == 200 else status


@contextlib.contextmanager
def calling(call):
    """Calls without a pause on another thread, and gathers each change in the answer."""
    answers, done = [call()], threading.Event()

    def loop():
        while not done.wait(0.005):
            if (answer := call()) != answers[-1]:
                answers.append(answer)

    with ThreadPoolExecutor() as threads:
        future = threads.submit(loop)
        try:
            yield answers
        finally:
            done.set()
        future.result()


def test_a_model_is_replaced_with_no_call_lost_and_a_bad_file_leaves_the_old(service, tmp_path):
    daemon = service(http=True)
    path = Path(add_model(daemon.models / "add.tflite"))
    new = Path(add_model(tmp_path / "new.tflite", amount=5)).read_bytes()
    (old_worker,) = daemon.start().loaded("add.tflite")[0]["workers"]
    with calling(lambda: amount(daemon)) as answers:
        path.unlink()
        path.write_bytes(new[: len(new) // 2])
        eventually(lambda: "last good version goes on serving" in daemon.log)
        assert "add.tflite" in daemon.status()["problems"]["add"]
        path.write_bytes(new)
        eventually(lambda: answers[-1] == 5)
    assert answers == [2, 5]
    eventually(lambda: not alive(old_worker) and not daemon.status()["problems"])

    path.rename(daemon.models / "renamed.tflite")
    eventually(lambda: (amount(daemon), amount(daemon, "renamed")) == (404, 5))


@slow
def test_a_model_that_refuses_made_up_inputs_as_the_old_one_does_takes_over(service):
    def picking(value):
        """Only the position 0 is valid, and it adds 1000 to the one that it is given."""
        graph = GraphBuilder()
        position = graph.op(
            "ADD", [graph.input("x", [1], "int32"), graph.constant(np.int32([1000]))]
        )
        picked = graph.op("GATHER", [graph.constant(np.float32([value])), position])
        graph.save(daemon.models / "pick.tflite", [picked])

    def pick(position):
        body = {"inputs": [tensor(np.int32([position]), datatype="INT32")]}
        status, reply = daemon.http("POST", "/v2/models/pick/infer", body)
        return reply["outputs"][0]["data"][0] if status == 200 else None

    daemon = service(http=True)
    picking(7)
    daemon.start()
    assert (pick(0), pick(-1000)) == (None, 7)
    picking(8)
    eventually(lambda: pick(-1000) == 8)


@slow
def test_a_copy_that_stopped_within_the_labels_does_not_take_over(service):
    daemon, whole = service(), shared("vision/coco_ssd_metadata.tflite").read_bytes()
    (path := daemon.models / "ssd.tflite").write_bytes(whole)
    before = daemon.start().loaded("ssd.tflite")
    path.write_bytes(whole[:-300])
    eventually(lambda: "ends within its labels" in daemon.log)
    eventually(lambda: daemon.loaded("ssd.tflite") == before)


@slow
def test_a_descriptor_follows_its_labels_and_waits_for_its_model(service):
    daemon = service(http=True).start()
    picture = (DIGITS / "seven.png").read_bytes()

    def says(words):
        eventually(lambda: words in str(daemon.http("POST", "/v2/models/digits/predict", picture)))

    for name in ("digits.yaml", "labels.txt"):
        shutil.copy(DIGITS / name, daemon.models)
    says("digits.tflite")
    shutil.copy(DIGITS / "digits.tflite", daemon.models)
    says("classify")
    (daemon.models / "labels.txt").write_text("".join(f"numéro {n}\n" for n in "abcdefghij"))
    says("numéro h")


@slow
def test_a_change_of_the_ini_moves_running_apps_unless_it_is_bad(faulty, service, add, tmp_path):
    daemon = service(http=True)
    add_model(daemon.models / "add.tflite")
    counter = counter_model(tmp_path / "sum.tflite")
    with daemon.start().load(add, "tflite") as app, daemon.load(counter, "tflite") as stateful:
        stateful.run(X)
        with calling(lambda: (amount(daemon), app.run(X)[0].tolist())) as answers:
            good = daemon.ini.read_text()
            daemon.ini.write_text(good + "threads = many\n")
            eventually(lambda: "The INI was not reloaded" in daemon.log)
            result = cli("status", "--config", daemon.ini)
            assert (result.returncode, "was not reloaded" in result.stdout) == (0, True)
            for plant, words in [("error", "status 1"), ("crash", "SIGSEGV")]:
                daemon.configure(f"[TFLITE]\nserved by = FAULTY\n[FAULTY]\nplant = {plant}\n")
                refusal = f"stays on its old route: Its trial run failed.*{words}"
                eventually(lambda refusal=refusal: re.search(refusal, daemon.log), 60)
                assert app.route.runtime == "tflite"
                assert "stays on its old route" in str(daemon.status()["problems"])
            (drop_ins := daemon.home / "board.ini.d").mkdir()
            (drop_ins / "fix.ini").write_text("[TFLITE]\nserved by = none\nthreads = 2\n")
            eventually(lambda: app.route.options["threads"] == 2, 60)
            before = app.worker_pids
            daemon.process.send_signal(signal.SIGHUP)
            eventually(lambda: app.worker_pids != before and not alive(before[0]), 60)
        assert answers == [(2, [[3, 4, 5, 6]])]
        assert stateful.run(X)[0].tolist() == (2 * X).tolist()
        assert len(daemon.loaded("add.tflite")) == 1


@slow
def test_it_tells_systemd_and_drains_on_sigterm(service, add):
    daemon = service(http=True)
    add_model(daemon.models / "add.tflite")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(daemon.home / "notify"))
        manager.settimeout(60)
        daemon.start(NOTIFY_SOCKET=manager.getsockname())
        assert manager.recv(100) == b"READY=1"
        with daemon.load(add) as first, daemon.load(add) as second, ThreadPoolExecutor() as threads:
            (worker,) = first.worker_pids
            freeze(worker)
            calls = [threads.submit(session.run, X) for session in (first, second)]
            over_http = threads.submit(amount, daemon)
            eventually(lambda: daemon.loaded("add.tflite")[0]["waiting"] == 2)
            daemon.process.terminate()
            assert manager.recv(100) == b"STOPPING=1"
            eventually(lambda: not daemon.socket.exists())
            os.kill(worker, signal.SIGCONT)
            assert [call.result()[0].tolist() for call in calls] == [[[3, 4, 5, 6]]] * 2
            assert over_http.result() == 2
            assert daemon.process.wait(30) == 0
    assert not alive(worker)


@slow
def test_nothing_takes_over_while_its_writer_has_it_open(service, tmp_path):
    daemon = service(http=True)
    path, other = (Path(add_model(daemon.models / f"{n}.tflite")) for n in ("add", "other"))
    new = Path(add_model(tmp_path / "new.tflite", amount=5)).read_bytes()
    daemon.start()
    with open(path, "r+b", buffering=0) as writer:
        writer.write(new.replace(np.float32(5).tobytes(), bytes(4)))  # Its weights come later.
        for step in (6, 7):  # So that it has had the time.
            add_model(other, amount=step)
            eventually(lambda step=step: amount(daemon, "other") == step)
        daemon.process.send_signal(signal.SIGHUP)
        eventually(lambda: "Reloaded" in daemon.log)
        assert amount(daemon) == 2
        os.pwrite(writer.fileno(), new, 0)
    eventually(lambda: amount(daemon) != 2)
    assert amount(daemon) == 5


@slow
def test_a_model_its_descriptor_and_its_labels_change_together_or_not_at_all(service):
    daemon = service(http=True)
    for name in ("digits.tflite", "digits.yaml", "labels.txt"):
        shutil.copy(DIGITS / name, daemon.models)
    model, descriptor, labels = (
        daemon.models / n for n in ("digits.tflite", "digits.yaml", "labels.txt")
    )
    text, picture = descriptor.read_text(), (DIGITS / "seven.png").read_bytes()
    first, second = model.read_bytes(), model.read_bytes() + bytes(16)
    digests = [hashlib.sha256(each).hexdigest() for each in (first, second)]

    def answer():
        found = daemon.predict("digits", picture)[1]
        return found["labels"][0], found["digest"], found["revision"]

    def refused(words):
        eventually(lambda: words in daemon.status()["problems"].get("digits", ""))

    daemon.start()
    with calling(answer) as answers:
        descriptor.write_text(f"{text}sha256: {digests[1]}\n")
        labels.write_text(labels.read_text().upper())
        refused("half written")
        assert daemon.status()["ready"]
        model.write_bytes(second)
        eventually(lambda: len(answers) == 2)
        whole = labels.read_text()
        labels.write_text(whole[:20])
        refused("labels")
        descriptor.write_text(text.replace("classify", "detect") + "decode: {kind: ssd}\n")
        labels.write_text(whole.title())
        refused("ssd")
        descriptor.write_text(f"{text}sha256: {digests[1]}\n")
        eventually(lambda: len(answers) == 3)
    names, seen, revisions = zip(*answers, strict=True)
    assert (names, seen) == (("seven", "SEVEN", "Seven"), (*digests, digests[1]))
    assert len(set(revisions)) == 3
    assert revisions[2][:12] in cli("status", "--config", daemon.ini).stdout


@slow
@pytest.mark.parametrize("named_in", ["descriptor", "INI", "backend"])
def test_a_model_that_misses_its_known_answers_does_not_take_over(service, tmp_path, named_in):
    (samples := tmp_path / "samples").mkdir()
    np.savez(samples / "one.npz", x=X, y=X + 2)
    section = {"INI": "[model add.yaml]", "backend": "[TFLITE]"}.get(named_in)
    daemon = service(f"{section}\nsamples = {samples}" if section else "", http=True)
    text = "model: add.tflite\n" + f"samples: {samples}\n" * (named_in == "descriptor")
    (daemon.models / "add.yaml").write_text(text)
    add_model(daemon.models / "add.tflite")
    assert amount(daemon.start()) == 2
    add_model(daemon.models / "add.tflite", amount=5)
    eventually(lambda: "known answer" in daemon.status()["problems"].get("add", ""))
    assert amount(daemon) == 2
    np.savez(samples / "one.npz", x=X, y=X + 5)
    eventually(lambda: amount(daemon) == 5)


@slow
def test_a_detectors_labels_that_were_cut_short_wait_for_a_reload(service):
    daemon, names = service(http=True), [f"thing {n}" for n in range(90)]
    shutil.copy(shared("vision/coco_ssd_metadata.tflite"), daemon.models / "ssd.tflite")
    (daemon.models / "ssd.yaml").write_text("model: ssd.tflite\nlabels: names.txt\n")
    (labels := daemon.models / "names.txt").write_text("\n".join(names))
    before = daemon.start().status()["served"]
    labels.write_text("\n".join(names)[:60])
    eventually(lambda: "stops after 8 of the 90" in daemon.log)
    assert daemon.status()["served"] == before
    daemon.process.send_signal(signal.SIGHUP)
    eventually(lambda: daemon.status()["served"] != before)


@slow
def test_a_trial_that_hangs_delays_no_other_update_nor_its_own_next(service):
    daemon = service("timeout = 10 min\n", http=True)
    for name in ("add", "other"):
        add_model(daemon.models / f"{name}.tflite")
    daemon.start()
    endless_model(daemon.models / "add.tflite")
    eventually(lambda: daemon.log.count("Loaded add.") == 2)
    add_model(daemon.models / "other.tflite", amount=5)
    eventually(lambda: amount(daemon, "other") == 5)
    assert amount(daemon) == 2
    add_model(daemon.models / "add.tflite", amount=6)
    eventually(lambda: amount(daemon) == 6)


@slow
def test_a_model_and_its_compiled_file_may_arrive_apart(service):
    def write_app(amount):
        model = over("y = Add(a, b)", [X], b=np.float32(amount))
        (daemon.models / "add.onnx").write_bytes(model)

    def amount_added():
        _, reply = daemon.http("POST", "/v2/models/add/infer", {"inputs": [tensor(X, name="a")]})
        return reply["outputs"][0]["data"][0] - 1

    daemon = service("[model add.onnx]\nbackend = TFLITE\ncompiled = models/add.tflite", http=True)
    write_app(2)
    add_model(daemon.models / "add.tflite", amount=2)
    assert list(daemon.start().status()["served"]) == ["add"]
    assert amount_added() == 2
    write_app(5)
    eventually(lambda: "does not compute add.onnx" in daemon.log)
    assert amount_added() == 2
    add_model(daemon.models / "add.tflite", amount=5)
    eventually(lambda: amount_added() == 5)
    revision = daemon.status()["served"]["add"]["revision"]
    add_model(daemon.models / "add.tflite", amount=5 + 2**-16)  # Another build of the same model.
    eventually(lambda: daemon.status()["served"]["add"]["revision"] != revision)
    add_model(daemon.models / "add.tflite", amount=9)
    eventually(lambda: "does not compute add.onnx" in daemon.status()["problems"].get("add", ""))
    assert amount_added() == 5 + 2**-16


@slow
def test_the_weights_beside_a_compiled_file_are_part_of_its_revision(service, tmp_path):
    def write_weights(factor):
        (tmp_path / "a.bin").write_bytes(bytes(4) + (factor * np.eye(4, dtype="f")).tobytes())

    def served():
        _, reply = daemon.http("POST", "/v2/models/a/infer", {"inputs": [tensor(X, name="a")]})
        return reply["outputs"][0]["data"][0], reply["parameters"]["revision"]

    require("ncnn", "onnxruntime")
    layers = "Input in0 0 1 in0\nInnerProduct l 1 1 in0 out0 0=4 1=0 2=16\n"
    (tmp_path / "a.param").write_text(f"7767517\n2 2\n{layers}")
    write_weights(2)
    daemon = service(f"[model a.onnx]\nbackend = ncnn\ncompiled = {tmp_path}/a.param", http=True)
    (daemon.models / "a.onnx").write_bytes(over("y = Mul(a, b)", [X], b=np.float32(2)))
    daemon.start()
    value, revision = served()
    assert value == 2
    write_weights(2 + 2**-9)
    eventually(lambda: served()[0] == 2 + 2**-9)
    assert served()[1] != revision
