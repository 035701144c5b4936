"""A worker starts under the programs that host Python apps, or the error has the true cause."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import inference_engine as ie
from tests.support import missing, python, require

#: It loads on the backends in $BACKENDS. With the first it also lives through a crash and a hang.
APP = """
import os, signal, threading, time
import inference_engine as ie

with open("starts", "a") as log:
    log.write("started\\n")
options = {"python": os.environ["OTHER"]} if "OTHER" in os.environ else {}
for number, backend in enumerate(os.environ.get("BACKENDS", "tflite").split()):
    with ie.load("add.tflite", backend, timeout=1, **options) as session:
        print("answer", backend, session.run([[1, 2, 3, 4]])[0], len(session.worker_pids))
        for fault in () if number else (signal.SIGSEGV, signal.SIGSTOP):
            os.kill(session.worker_pids[0], fault)
            try:
                print("after", fault.name, session.run([[1, 2, 3, 4]])[0])
            except ie.InferenceTimeoutError:
                print("after", fault.name, "a timeout")
"""
SAID = [
    "answer tflite [[3. 4. 5. 6.]] 1",
    "after SIGSEGV [[3. 4. 5. 6.]]",
    "after SIGSTOP a timeout",
]


def run(folder, *command, **variables):
    """What the app said, which must have started only once."""
    (folder / "starts").unlink(missing_ok=True)
    result = subprocess.run(
        command, cwd=folder, env=os.environ | variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert (folder / "starts").read_text() == "started\n"
    lines = (result.stdout + result.stderr).splitlines()  # uWSGI prints to stderr.
    return [line for line in lines if line.startswith(("answer", "after"))]


def program(name):
    return shutil.which(name, path=os.path.dirname(sys.executable)) or missing(f"no {name}")


@pytest.mark.slow
def test_a_plain_pyinstaller_build_has_its_plugins_and_workers(add, tmp_path):
    require("one")
    (tmp_path / "app.py").write_text(APP)
    subprocess.run([program("pyinstaller"), "app.py", "--log-level=WARN"], cwd=tmp_path, check=True)
    app = tmp_path / "dist/app/app"
    assert run(tmp_path, app, BACKENDS="tflite one opencv") == [
        *SAID,
        "answer one [[3. 4. 5. 6.]] 1",
        "answer opencv [[3. 4. 5. 6.]] 1",
    ]
    assert run(tmp_path, app, OTHER=sys.executable) == SAID
    shutil.rmtree(tmp_path / "dist")


@pytest.mark.slow
def test_under_gevent_a_call_lets_other_greenlets_run(add, tmp_path, faulty):
    if importlib.util.find_spec("gevent") is None:
        missing("gevent is not installed")
    code = f"""
from gevent import monkey; monkey.patch_all()
import gevent, subprocess
subprocess.run(["true"])  # From here on, gevent reaps every child.
{APP}
from tests.doubles.faulty_runner import trigger
with ie.load("add.tflite", "faulty", isolation="process") as session:
    slow = gevent.spawn(session.run, trigger("slow"))
    gevent.sleep(0.1)
    print("after a moment", slow.ready(), slow.get()[0][0, 0])
    try:
        session.run(trigger("abort"))
    except ie.BackendCrashError as error:
        print("after abort", error.signal)
with ie.Pool("add.tflite", "mlapi", size=2) as pool:
    print("answers", [int(y[0][0, 0]) for y in pool.map([[n] * 4] for n in range(4))])
"""
    assert run(tmp_path, sys.executable, "-c", code) == [
        *SAID,
        "after a moment False -1008.0",
        "after abort 6",
        "answers [2, 3, 4, 5]",
    ]


@pytest.mark.slow
def test_under_uwsgi_a_worker_starts_and_holds_none_of_its_sockets(add, tmp_path):
    (tmp_path / "app.py").write_text(f"""{APP}
def sockets(pid):
    links = (f"/proc/{{pid}}/fd/{{n}}" for n in os.listdir(f"/proc/{{pid}}/fd"))
    return {{each for each in map(os.path.realpath, links) if "socket:" in each}}
before = {{os.path.basename(each) for each in sockets("self")}}
with ie.load("add.tflite", "mlapi") as session:
    held = map(os.path.basename, sockets(session.worker_pids[0]))
    print("after all", bool(before), before.intersection(held))
""")
    command = [program("uwsgi"), "--socket", "app.socket", "--pyrun", "app.py"]
    assert run(tmp_path, *command) == [*SAID, "after all True set()"]


@pytest.mark.slow
@pytest.mark.parametrize("spare", ["/dev/shm", None])
def test_without_a_writable_temporary_directory(add, tmp_path, spare):
    require("one")
    unshare = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no mount namespace")
    code = """
import sys, inference_engine as ie
for backend in ("mlapi", "one"):
    try:
        print(ie.load(sys.argv[1], backend).run([[1, 2, 3, 4]])[0])
    except ie.BackendUnavailableError as error:
        print(*error.advice.split()[:2])
"""
    # These mounts exist only in the new namespace.
    script = f"""
for place in /tmp /var/tmp {"" if spare else "/dev/shm"} /; do
    [ $place = / ] || mount --rbind $place $place
    mount -o remount,bind,ro $place
done
cd / && exec "$@"
"""
    names = ("TMPDIR", "TEMP", "TMP", "XDG_RUNTIME_DIR")
    result = subprocess.run(
        [*unshare, "sh", "-ec", script, "sh", sys.executable, "-c", code, add],
        env={name: value for name, value in os.environ.items() if name not in names},
        capture_output=True,
        text=True,
    )
    answer = "[[3. 4. 5. 6.]]"
    last = answer if spare else "Set TMPDIR"
    assert result.stdout.splitlines() == [answer, last], result.stderr


def test_an_app_frozen_without_the_hook_is_not_started_again(add, monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    with pytest.raises(ie.BackendUnavailableError, match="without inference-engine's PyInstaller"):
        ie.load(add, "mlapi")
    with ie.load(add, "mlapi", python=sys.executable) as session:
        assert session.run([[1, 2, 3, 4]])[0][0, 0] == 3


@pytest.mark.parametrize("executable", ["/bin/false", "", None])
def test_an_embedded_python_finds_its_command_or_asks_for_one(add, monkeypatch, executable):
    monkeypatch.setattr(sys, "executable", executable)
    with ie.load(add, "mlapi") as session:
        command = Path(f"/proc/{session.worker_pids[0]}/cmdline").read_text()
        assert command.startswith(f"{sys.exec_prefix}/bin/python3.")
    monkeypatch.setattr(sys, "exec_prefix", "/nowhere")
    monkeypatch.setattr(sys, "base_exec_prefix", "/nowhere")
    with pytest.raises(ie.BackendUnavailableError, match=r"embedded in .*/nowhere/bin.*`python`"):
        ie.load(add, "mlapi")


def test_a_python_without_memfd_create_has_workers(add):
    code = """
import os, sys
vars(os).pop("memfd_create", None)
import inference_engine as ie
print(ie.load(sys.argv[1], "mlapi").run([[1, 2, 3, 4]])[0])
"""
    assert python(code, add).stdout == "[[3. 4. 5. 6.]]\n"


@pytest.mark.parametrize(
    ("newest", "words"),
    [
        ((3, 9), r"no build for Python 3\.\d+\. .*Python 3\.9, with `python = .*\[OLD\].*: pip it"),
        ((3, 99), r"absent\. To install it: pip it$"),
    ],
)
def test_a_runtime_that_this_python_cannot_have_shows_the_way(add, install_plugin, newest, words):
    source = f"""
        from inference_engine.plugin import Backend, Probe, hookimpl
        @hookimpl
        def inference_engine_backends():
            return [Backend(name="old", runner="old:Old", formats=["tflite"], install="pip it",
                            probe=lambda _: Probe(unavailable="absent"), newest_python={newest})]
    """
    install_plugin("old", source=source)
    with pytest.raises(ie.BackendUnavailableError, match=words):
        ie.load(add, "old")
