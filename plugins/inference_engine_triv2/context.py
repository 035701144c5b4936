"""The device context: every TRIV2 device, with one model registered on each."""

from __future__ import annotations

import contextlib
import errno
import glob
import math
import os
import time
from collections.abc import Mapping
from typing import Any

from inference_engine.errors import (
    BackendUnavailableError,
    InferenceError,
    InferenceTimeoutError,
    ModelError,
)
from inference_engine.runner import Model
from inference_engine.tensors import Signature
from inference_engine_triv2 import binding, locate, metadata

_NODES = "/dev/triv2-*"
_PRIORITIES = {"low": -1, "mid": 0, "high": 1}
#: The kernel's own default. It serves the request with the least time left first, and its wait
#: cannot be killed, so a longer one would put us last and keep a hung process there as long.
_USUAL_TIMEOUT = 4.0
_LONGEST_TIMEOUT = 86_400.0
_DENIED = (-errno.EACCES, -errno.EPERM)


class DeviceContext:
    """Whatever it acquires goes on `cleanup`, which releases models before devices."""

    def __init__(self, options: Mapping[str, Any], cleanup: contextlib.ExitStack) -> None:
        self._cleanup = cleanup
        self._nodes: str = options.get("device_node") or _NODES
        self.priority: str = options.get("priority") or "mid"
        #: For a whole call. The driver has its own for each sample.
        self.timeout: float = options.get("timeout") or math.inf
        chosen = self.timeout < math.inf and not options.get("timeout_is_default")
        self.driver_timeout = min(self.timeout, _LONGEST_TIMEOUT if chosen else _USUAL_TIMEOUT)
        library = locate.library(options.get("library"))
        module = binding.load(options.get("headers"), options.get("binding"), options.get("cache"))
        self.ffi, self._lib = module.ffi, module.lib
        self._driver = self.ffi.new("struct ie_driver *")
        if reason := self._lib.ie_load(self._driver, os.fsencode(library)):
            raise BackendUnavailableError(
                f"The TRIV2 driver library cannot be loaded: {os.fsdecode(self.ffi.string(reason))}"
                ". Reinstall trix-engine, or correct the `library` option."
            )
        count = self._lib.ie_count(self._driver)
        if count <= 0:
            raise self._unreachable("counts no device" + f" ({_cause(count)})" * (count < 0), count)
        self._devices = [self._open(number) for number in range(count)]

    def __len__(self) -> int:
        return len(self._devices)

    def register(self, model: Model) -> Signature:
        """Make every device ready to run the model, and return the tensors of one sample."""
        if not model.buffer:
            raise ModelError(f"{model.name} is empty. Give a .tvn file.")
        self._name = model.name
        # The driver is not known to be done with the file once it is registered.
        path = os.fsencode(self._cleanup.enter_context(model.as_files(copy=False))[0])
        self._model = self.ffi.new("struct ie_model *")
        if self._lib.ie_describe(self._driver, path, self._model) < 0:
            raise ModelError(f"{model.name} has no metadata that the TRIV2 driver can read.")
        signature = metadata.read(self._model, model)
        limits = math.ceil(round(self.driver_timeout * 1000, 6)) or 1, _PRIORITIES[self.priority]
        for number, device in enumerate(self._devices):
            result = self._lib.ie_register(device, path, self._model)
            self._check(result, "registerNPUmodel", number)
            self._cleanup.callback(self._lib.ie_unregister, device)
            self._check(self._lib.ie_set_layout(device, self._model), "setNPU_dataInfo", number)
            self._check(self._lib.ie_constrain(device, *limits), "setNPU_constraint", number)
        return signature

    def run(self, number: int, inputs: list[Any], outputs: list[Any], sample: int) -> None:
        """One blocking call on this thread, on that sample's slice of each buffer."""
        start = time.monotonic()
        result = self._lib.ie_run(self._devices[number], self._model, inputs, outputs, sample)
        if result >= 0:
            return
        what = f"sample {sample} of {self._name} on TRIV2 device {number}: {_cause(result)}"
        # The kernel gives ECANCELED both for a timeout and for a fault, so the clock decides.
        expired = time.monotonic() - start >= self.driver_timeout
        if expired or -result in (errno.ETIMEDOUT, errno.ETIME):
            raise late(f"The driver gave up on {what}.", self.driver_timeout)
        raise InferenceError(f"runNPU_model failed for {what}.")

    def _open(self, number: int) -> Any:
        device = self.ffi.new("struct ie_device *", {"driver": self._driver})
        if (result := self._lib.ie_open(device, number)) < 0:
            raise self._unreachable(f"cannot open device {number} ({_cause(result)})", result)
        self._cleanup.callback(self._lib.ie_close, device)
        return device

    def _check(self, result: int, call: str, number: int) -> None:
        if result in _DENIED:
            raise self._unreachable(f"refused {call} on device {number}", result)
        if result < 0:
            raise ModelError(
                f"TRIV2 device {number} does not take {self._name}: {call} gave {_cause(result)}. "
                "Check that it was compiled for this NPU, and that the NPU has memory free."
            )

    def _unreachable(self, symptom: str, result: int) -> BackendUnavailableError:
        """The driver decides whether there is a device. Its nodes only help to say why not."""
        if result == -errno.EBUSY:
            return BackendUnavailableError(
                f"The TRIV2 device is in use: the driver {symptom}.",
                advice="Close the process that holds it, or share it among apps with "
                "[NPU backend] isolation = service.",
                transient=True,
            )
        nodes = sorted(glob.glob(self._nodes))
        closed = [node for node in nodes if not os.access(node, os.R_OK | os.W_OK)]
        if closed or result in _DENIED:
            return BackendUnavailableError(
                f"Permission to use the TRIV2 device is denied: the driver {symptom}. Give user "
                f"{os.getuid()} read and write access to {', '.join(closed) or self._nodes}, for "
                "example through its group."
            )
        if not nodes:
            return BackendUnavailableError(
                f"The TRIV2 device is missing: the driver {symptom}, and there is no "
                f"{self._nodes}. Load the NPU's kernel module, or pass the node into the container."
            )
        return BackendUnavailableError(
            f"The TRIV2 driver {symptom}, though {nodes[0]} is there and open to this user. Check "
            "that the library matches the kernel module, and read the kernel's log."
        )


def late(what: str, seconds: float) -> InferenceTimeoutError:
    return InferenceTimeoutError(
        f"{what} The timeout is {seconds:g} s.",
        advice="If it needs longer, set a longer `timeout`.",
        limit="timeout",
    )


def _cause(result: int) -> str:
    return f"error {result}" + (f", {os.strerror(-result)}" if -result in errno.errorcode else "")
