"""What only an Arm board shows. `.ci/aarch64` runs these on an emulated Cortex-A53."""

import json
import os
import platform
import signal
from pathlib import Path

import pytest

import inference_engine as ie
from tests.support import DIGITS, alive, cli, eventually, require

pytestmark = pytest.mark.skipif(platform.machine() != "aarch64", reason="run by .ci/aarch64")


def test_doctor_finds_every_cpu_route_right_and_nothing_crashes():
    require("one", "opencv", "armnn", "ncnn")
    result = cli("doctor", "--json")
    assert result.returncode == 0, result.stdout + result.stderr
    status = {check["request"]: check["status"] for check in json.loads(result.stdout)["checks"]}
    cpu = {request: each for request, each in status.items() if request.endswith("/cpu")}
    # OpenVINO is not installed there, and `doctor` can build no model for ncnn.
    assert (cpu.pop("openvino/cpu"), cpu.pop("ncnn/cpu")) == ("unavailable", "answered")
    assert cpu == dict.fromkeys(cpu, "ok") and len(cpu) >= 6
    assert set(status.values()) <= {"ok", "answered", "unavailable"}, status


@pytest.mark.parametrize("backend", ["mlapi", "one", "armnn"])
def test_a_worker_reads_the_seven_also_after_a_crash(backend):
    require(backend)
    with ie.load(DIGITS / "digits.yaml", backend) as session:
        seven = session.preprocess(DIGITS / "seven.png")
        assert session.run(seven)[0].argmax() == 7
        assert (backend == "armnn") == ("Arm NN computes on CpuAcc." in session.route.reasons)
        (first,) = session.worker_pids
        os.kill(first, signal.SIGKILL)
        eventually(lambda: not alive(first))
        assert session.run(seven)[0].argmax() == 7 and session.worker_pids != (first,)


def test_the_gpu_of_litert_is_refused_on_a_cpu_without_atomics(add):
    if "atomics" in Path("/proc/cpuinfo").read_text().split():
        pytest.skip("this CPU has ARMv8.1 atomics")
    with pytest.raises(ie.BackendUnavailableError, match="atomics"):
        ie.load(add, "tflite", "gpu")
