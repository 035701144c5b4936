"""What the INI's limits do to a worker, as the kernel reports it."""

import os
import resource
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.testing import GraphBuilder
from tests.isolation.helpers import X, Y
from tests.support import add_model, missing, python


def test_limits_reach_every_thread_of_each_new_worker_and_not_the_app(add, ini):
    cpus, nice = os.sched_getaffinity(0), os.getpriority(os.PRIO_PROCESS, 0)
    config = ini(f"""
        [TFLITE]
        cpus = {max(cpus)}
        nice = 19
        memory limit = 512 MiB
        environment = BOARD=rev b, OPENBLAS_NUM_THREADS=2
        threads = 2
    """)
    with ie.load(add, config=config) as session:
        for _ in range(2):
            assert session.run(X)[0].tolist() == Y
            (pid,) = session.worker_pids
            threads = list(map(int, os.listdir(f"/proc/{pid}/task")))
            assert len(threads) > 1
            assert all(os.sched_getaffinity(thread) == {max(cpus)} for thread in threads)
            assert all(os.getpriority(os.PRIO_PROCESS, thread) == 19 for thread in threads)
            assert resource.prlimit(pid, resource.RLIMIT_DATA)[0] == 512 << 20
            assert "BOARD=rev b" in Path(f"/proc/{pid}/environ").read_text().split("\0")
            os.kill(pid, 9)
    assert (os.sched_getaffinity(0), os.getpriority(os.PRIO_PROCESS, 0)) == (cpus, nice)


def test_a_worker_is_named_for_its_backend_and_model(tmp_path):
    with ie.load(add_model(tmp_path / "face\x1b[2J.tflite"), "mlapi") as session:
        process = Path(f"/proc/{session.worker_pids[0]}")
        words = (process / "cmdline").read_text().split("\0")
        assert words[-4:] == ["inference-engine-worker", "tflite", "face\\x1b[2J.tflite", ""]
        assert (process / "comm").read_text() == "tflite:face\\x1b\n"


def test_cpus_that_the_board_lacks_are_named(add):
    here = min(os.sched_getaffinity(0))
    with pytest.raises(
        ie.ConfigError, match=f"absent or forbidden: 1000, 1001. Choose from {here}"
    ):
        ie.load(add, cpus="1000-1001")
    with ie.load(add, cpus=f"{here}, 1000") as session:
        assert "absent or forbidden: 1000." in session.route.reasons[-1]


@pytest.mark.slow
def test_a_nice_value_that_needs_a_privilege_is_a_warning(add):
    dropping = ["setpriv", "--bounding-set=-sys_nice"] if os.geteuid() == 0 else []
    if dropping and not shutil.which("setpriv"):
        missing("setpriv is not installed")
    code = f"""
import os, resource, sys
resource.setrlimit(resource.RLIMIT_NICE, (0, 0))
os.nice(19)
app = "import inference_engine as ie; print(ie.load({add!r}, nice=-5).run([[1, 2, 3, 4]])[0])"
os.execvp((command := {[*dropping, sys.executable]} + ["-c", app])[0], command)
"""
    result = python(code)
    assert result.stdout == "[[3. 4. 5. 6.]]\n"
    assert "stays at nice 19, because `nice = -5` needs CAP_SYS_NICE" in result.stderr


def test_a_limit_too_low_to_load_the_runtime_is_named(add):
    with pytest.raises(ie.InferenceEngineError, match="over 1 MiB, raise `memory limit`"):
        ie.load(add, memory_limit="1 MiB")


def test_a_real_runtime_that_reaches_the_memory_limit_says_so(tmp_path):
    def outer_sum(path, rows):
        graph = GraphBuilder()
        x, row = graph.input("x", [rows, 1]), graph.constant(np.ones((1, 1 << 14), np.float32))
        return graph.save(path, [graph.op("ADD", [x, row])])

    advice = "(?s)ran out of memory.*over 200 MiB, raise `memory limit`"
    with pytest.raises(ie.ModelError, match=advice):
        ie.load(outer_sum(tmp_path / "large.tflite", 1 << 14), memory_limit="200 MiB")
    with ie.load(outer_sum(tmp_path / "open.tflite", -1), memory_limit="200 MiB") as session:
        with pytest.raises(ie.BackendCrashError, match=advice):
            session.run(np.zeros((1 << 14, 1), np.float32))
        assert session.run(np.float32([[2]]))[0].min() == 3


def test_weights_that_xnnpack_has_no_room_for_do_not_move_to_slower_kernels(tmp_path, cache):
    graph = GraphBuilder()
    x, weights = graph.input("x", [1, 2048]), graph.constant(np.ones((2048, 2048), np.float32))
    model = graph.save(tmp_path / "m.tflite", [graph.op("FULLY_CONNECTED", [x, weights, -1])])
    with ie.load(model, memory_limit="4 GiB", weight_cache="no") as session:
        status = Path(f"/proc/{session.worker_pids[0]}/status").read_text()
    needed = int(status.partition("VmData:")[2].split()[0])
    with pytest.raises(ie.ModelError, match=r"(?s)ran out of memory.*raise `memory limit`"):
        ie.load(model, memory_limit=f"{needed - 8192} KiB", weight_cache="no")
