"""Computes with OpenVINO. The core checks the inputs, and wraps whatever is raised here."""

import os

from inference_engine.errors import BackendUnavailableError, ModelError
from inference_engine.runner import Runner, deliver


class OpenVINORunner(Runner):
    def __init__(self, model, device, options):
        super().__init__(model, device, options)
        os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")  # Or the import reports to Intel.
        import openvino

        if self.stateful or any(spec.is_string for spec in self.inputs + self.outputs):
            raise ModelError(f"{model.name} has state or strings, which this plugin does not take.")
        # Asked for one device by name, OpenVINO never turns to another.
        core, target = openvino.Core(), device.upper()
        if not any(name.startswith(target) for name in core.available_devices):
            raise BackendUnavailableError(
                f"OpenVINO finds no {target}.", advice="Install its driver, or ask for the CPU."
            )
        settings = {"PERFORMANCE_HINT": options["performance_hint"].upper()}
        if device == "npu" and not options["allow_fp16"]:
            raise BackendUnavailableError(
                "Intel's NPU computes in half precision.", advice="Set [OPENVINO] allow fp16 = yes."
            )
        if device == "cpu" or not options["allow_fp16"]:
            settings["INFERENCE_PRECISION_HINT"] = "f32"  # Even a CPU may default to less.
        if device == "cpu" and options["threads"]:
            settings["INFERENCE_NUM_THREADS"] = options["threads"]
        with model.as_files(copy=False) as paths:
            compiled = core.compile_model(paths[0], target, settings)
        self._request = compiled.create_infer_request()
        hint = compiled.get_property("PERFORMANCE_HINT")
        notes = [f"OpenVINO compiled it for {hint} on the {target}."]
        self.info = {"version": openvino.get_version(), "notes": notes}

    def run(self, inputs, out=None):
        # By default `infer` copies both ways, so it keeps no input and the results are ours.
        return deliver(list(self._request.infer(list(inputs)).to_tuple()), out)

    def close(self):
        self._request = None
