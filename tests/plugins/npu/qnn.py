"""Qualcomm's real emulator of its NPU, and its compiler."""

import importlib.util
import os

import pytest

from tests.support import missing, python

HALF_PRECISION_CHIP = """
[NPU backend]
type = QNN
provider options = soc_model:57, htp_arch:75
emulator = yes
"""
_COMPILE = """
import sys, onnxruntime as ort, onnxruntime_qnn as qnn
source, target, embed = sys.argv[1:]
ort.register_execution_provider_library(qnn.get_ep_name(), qnn.get_library_path())
settings = ort.SessionOptions()
devices = [each for each in ort.get_ep_devices() if each.ep_name == qnn.get_ep_name()]
settings.add_provider_for_devices(devices, dict(backend_type="htp", soc_model="57", htp_arch="75"))
for key, value in dict(enable="1", embed_mode=embed, file_path=target).items():
    settings.add_session_config_entry(f"ep.context_{key}", value)
ort.InferenceSession(source, settings)
"""


def require_emulator():
    if os.uname().machine != "x86_64":
        pytest.skip("Qualcomm's emulator is for x86-64")
    if importlib.util.find_spec("onnxruntime_qnn") is None:
        missing("onnxruntime-qnn is not installed")


def compile_ahead(source, target, *, one_file=True):
    done = python(_COMPILE, source, target, int(one_file))
    assert done.returncode == 0, done.stderr
    return target
