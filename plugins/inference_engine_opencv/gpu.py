"""Puts a network on the GPU, or says why it would stay on the CPU."""

from __future__ import annotations

import contextlib
import re
from typing import Any

import cv2

from inference_engine.errors import BackendUnavailableError
from inference_engine.runner import captured_stderr

_STAYS_ON_CPU = re.compile(r".*(switching to CPU|not supported by the new graph engine).*")


def use_gpu(net: Any, allow_fp16: bool) -> str:
    """Return the target's name. CUDA's are the only ones that OpenCV 5.1 does not ignore."""
    dnn = cv2.dnn
    available = list(dnn.getAvailableTargets(dnn.DNN_BACKEND_CUDA))
    wanted = ["CUDA_FP16"] * allow_fp16 + ["CUDA"]
    name = next((n for n in wanted if getattr(dnn, f"DNN_TARGET_{n}") in available), None)
    if name is None:
        raise _on_cpu("it has no CUDA device or was built without CUDA, and it ignores OpenCL")
    # A warning on stderr is the only sign that OpenCV gives of going back to the CPU.
    logging = cv2.utils.logging
    with captured_stderr() as printed, contextlib.ExitStack() as restore:
        restore.callback(logging.setLogLevel, logging.getLogLevel())
        logging.setLogLevel(logging.LOG_LEVEL_WARNING)
        net.setPreferableBackend(dnn.DNN_BACKEND_CUDA)
        net.setPreferableTarget(getattr(dnn, f"DNN_TARGET_{name}"))
        net.enableTF32(allow_fp16)  # On by default, and as coarse as half precision.
        net.finalizeNet()
    if warning := _STAYS_ON_CPU.search(printed.text):
        raise _on_cpu(f'it warns "{warning[0].partition("] ")[2] or warning[0]}"')
    return name


def _on_cpu(cause: str) -> BackendUnavailableError:
    return BackendUnavailableError(
        f"OpenCV {cv2.__version__} would compute on the CPU: {cause}. "
        "Install an OpenCV built with CUDA and cuDNN, or ask for the CPU."
    )
