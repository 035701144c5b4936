"""No crash or hang reaches the app."""

import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import inference_engine as ie
from inference_engine.routing.request import Request
from inference_engine.session.loader import Loader
from tests.doubles.faulty_runner import trigger
from tests.isolation.helpers import APP, X, Y, events, holdings, load
from tests.support import add_model, alive, counter_model, eventually, python

pytestmark = pytest.mark.usefixtures("faulty")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("segfault", "died of SIGSEGV"),
        ("abort", "died of SIGABRT"),
        ("exit", "exited with status 3"),
        ("exit 0", "exited with status 0"),
        ("sys.exit", "exited with status 4"),
    ],
)
def test_a_crash_is_an_error_with_the_signal_and_the_last_words(add, fault, words):
    with pytest.raises(ie.BackendCrashError, match=f"(?s){words}.* loading add.*about to {fault}"):
        load(add, at_load=fault)
    with load(add) as session:
        with pytest.raises(ie.BackendCrashError, match=f"(?s){words}.* running .*about to {fault}"):
            session.run(trigger(fault))
        os.remove(add)
        assert session.run(X)[0].tolist() == Y


def test_what_a_runtime_only_prints_joins_its_errors(add):
    with pytest.raises(ie.ModelError, match=r"(?s)status 1.*driver: about to raise"):
        load(add, at_load="raise")
    with load(add) as session:
        pids = session.worker_pids
        session.run(trigger("flood"))
        with pytest.raises(ie.InferenceError) as caught:
            session.run(trigger("raise"))
        assert str(caught.value).endswith(
            "status 1\n  The runtime printed:\n    driver: about to raise"
        )
        assert (session.run(X)[0].tolist(), session.worker_pids) == (Y, pids)


@pytest.mark.parametrize("fault", ["hang", "hang with the GIL", "flood for ever"])
def test_a_hang_is_ended_at_the_timeout(add, fault):
    with load(add, timeout="700 ms") as session:
        (pid,) = session.worker_pids
        with pytest.raises(ie.InferenceTimeoutError, match=r"its timeout of 0\.7 s"):
            session.run(trigger(fault))
        eventually(lambda: not alive(pid))
        assert session.run(X)[0].tolist() == Y


def test_loading_comes_under_the_load_timeout_alone(add):
    with pytest.raises(ie.InferenceTimeoutError, match="load timeout of 1 s"):
        load(add, at_load="hang", load_timeout=1)
    with load(add, at_load="slow", timeout=0.8) as session:
        with pytest.raises(ie.BackendCrashError):
            session.run(trigger("exit"))
        assert session.run(X)[0].tolist() == Y


def test_a_drivers_own_deadline_gets_a_grace(add, monkeypatch):
    monkeypatch.setattr("inference_engine.isolation.binding.GRACE", 2.0)
    with load(add, "punctual", timeout=0.1) as session:
        pids = session.worker_pids
        with pytest.raises(ie.InferenceTimeoutError, match="the driver's own deadline"):
            session.run(trigger("own deadline"))
        assert session.worker_pids == pids
        with pytest.raises(ie.InferenceTimeoutError, match="its worker was killed"):
            session.run(trigger("hang"))


def test_a_model_that_lost_its_state_says_so_until_reset(tmp_path):
    with load(counter_model(tmp_path / "m.tflite")) as session:
        session.run(X)
        with pytest.raises(ie.BackendCrashError):
            session.run(trigger("abort"))
        for _ in range(2):
            with pytest.raises(ie.InferenceError, match=r"lost its state.*reset\(\)"):
                session.run(X)
        session.reset()
        assert [session.run(X)[0][0, 1] for _ in range(2)] == [2, 4]


def test_a_late_result_never_answers_the_call_after_ctrl_c(add):
    with load(add) as session:
        main = threading.main_thread().ident
        timer = threading.Timer(0.2, signal.pthread_kill, [main, signal.SIGALRM])
        previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            with pytest.raises(KeyboardInterrupt):
                timer.start()
                session.run(trigger("slow"))
                time.sleep(60)
        finally:
            signal.signal(signal.SIGALRM, previous)
        assert session.run(X)[0].tolist() == Y


def test_ctrl_c_at_any_moment_leaves_right_answers(add):
    result = python(
        APP + """
import faulthandler, numpy as np, random
faulthandler.dump_traceback_later(120, exit=True)  # A hang fails, and shows where it is.
signal.signal(signal.SIGALRM, signal.default_int_handler)
chance, n = random.Random(0), 0
def spin():  # Python 3.14 can raise past a `try` that holds such a loop itself.
    global n
    signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 3e-4))
    while True:
        n += 1
        assert session.run(np.full((1, 4), n, "f"))[0][0, 0] == n + 2
for _ in range(25):
    try:
        spin()
    except KeyboardInterrupt:
        assert session.run(np.full((1, 4), -n, "f"))[0][0, 0] == 2 - n
""",
        add_model(add),
    )  # fmt: skip
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("handler", "outcome"),
    [
        (
            "session.close(); kept = open(sys.argv[1], 'rb')",
            "InferenceError This session is closed",
        ),
        ("raise LookupError('mine')", "LookupError mine"),
        ("session.run(trigger('slow'))", "InferenceError A signal handler cannot"),
    ],
)
def test_a_signal_handler_may_break_into_a_run(add, handler, outcome):
    code = f"""{APP}
def handle(*_):
    {handler}
signal.signal(signal.SIGALRM, handle)
signal.setitimer(signal.ITIMER_REAL, 0.3)
try:
    session.run(trigger("hang"))
except Exception as error:
    print(session.worker_pids, type(error).__name__, error)
"""
    assert python(code, add).stdout.startswith(f"() {outcome}")


def test_a_route_that_keeps_failing_is_given_up_with_its_history(add, tmp_path):
    with load(add, give_up_after=2, log=tmp_path / "log") as session:
        for fault in ("abort", None, "exit", "segfault"):
            if fault is None:
                session.run(X)
                continue
            with pytest.raises(ie.BackendCrashError):
                session.run(trigger(fault))
        for _ in range(2):
            with pytest.raises(ie.BackendCrashError, match=r"(?s)given up.*1\. .*3.*2\. .*SIGSEGV"):
                session.run(X)
    assert events(tmp_path / "log").count("open") == 3


def test_a_route_that_is_given_up_moves_to_its_fallback(add, caplog):
    with load(add, give_up_after=1, fallback="tflite") as session:
        with pytest.raises(ie.BackendCrashError):
            session.run(trigger("segfault"))
        assert session.run(trigger("segfault"))[0].tolist() == [[-999] * 4]
        assert session.route.runtime == "tflite"
        assert "given up" in session.route.reasons[0]
        assert "falls back to tflite/cpu" in caplog.text


def test_one_worker_holds_several_runners(tmp_path):
    loader = Loader()
    target = loader.bind(Request("faulty"))
    models = [add_model(tmp_path / f"{n}.tflite", (n, 4), n) for n in (1, 9000)]
    with target.worker() as worker:
        small, large = (worker.open(target.spec(loader.read(m).forms[0])) for m in models)
        for _ in range(2):
            assert small.run([X])[0].tolist() == [[2, 3, 4, 5]]
            assert (large.run([X.repeat(9000, 0)])[0] == X + 9000).all()
            assert small.run([X])[0].tolist() == [[2, 3, 4, 5]]
            assert small.pids == large.pids == worker.pids != ()
            with pytest.raises(ie.BackendCrashError):
                small.run([trigger("exit")])


def test_an_idle_worker_uses_no_cpu(add):
    def switches():
        status = Path(f"/proc/{session.worker_pids[0]}/status").read_text()
        return [line for line in status.splitlines() if "ctxt_switches" in line or "State" in line]

    with load(add) as session:
        for _ in range(100):
            session.run(X)
        eventually(lambda: "sleeping" in switches()[0])
        before = switches()
        time.sleep(0.3)
        assert switches() == before


def test_an_unguarded_script_with_unusual_signals_and_no_stdio_is_safe(add, tmp_path):
    script = tmp_path / "app.py"
    script.write_text(f"""
import os, signal
log = open({str(tmp_path / "log")!r}, "a", buffering=1)
log.write("started\\n")
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
os.closerange(0, 3)
{APP}
os.kill(session.worker_pids[0], signal.SIGKILL)
time.sleep(0.2)
log.write(str(session.run([[1, 2, 3, 4]])[0]))
""")
    (tmp_path / "numpy.py").write_text("raise SystemExit('the working directory was searched')")
    subprocess.run([sys.executable, "-P", script, add], cwd=tmp_path, check=True)
    assert (tmp_path / "log").read_text() == "started\n[[3. 4. 5. 6.]]"


def test_a_python_that_is_not_there_is_named(add):
    with pytest.raises(ie.BackendUnavailableError, match="cannot be started with /no/python"):
        load(add, python="/no/python")


@pytest.mark.slow
def test_two_hundred_faults_give_no_wrong_answer_and_no_leak(add):
    errors = dict.fromkeys(("segfault", "abort", "exit", "sys.exit"), ie.BackendCrashError)
    errors |= dict.fromkeys(("hang", "flood for ever"), ie.InferenceTimeoutError)
    errors |= {"raise": ie.InferenceError, "flood": None}
    chance, before = random.Random(0), holdings()
    with load(add, timeout=0.5) as session:
        for n in range(200):
            fault = chance.choice(list(errors))
            if errors[fault] is None:
                assert session.run(trigger(fault))[0].tolist() == (trigger(fault) + 2).tolist()
            else:
                with pytest.raises(errors[fault]):
                    session.run(trigger(fault))
            for step in range(chance.randint(1, 3)):
                assert session.run(X * step + n)[0].tolist() == (X * step + n + 2).tolist()
    eventually(lambda: holdings() == before)
