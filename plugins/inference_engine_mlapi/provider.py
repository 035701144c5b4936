"""Opens a model through the platform's ML API, or says why that cannot honour the request."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

from inference_engine.errors import BackendUnavailableError, InferenceEngineError, ModelError
from inference_engine.runner import Model, Runner
from inference_engine_mlapi import capi, filters
from inference_engine_mlapi.library import CallError, Library
from inference_engine_mlapi.single import SingleRunner


def open_platform(
    library: Library, model: Model, device: str, options: Mapping[str, Any], *, has_builtin: bool
) -> Runner:
    """With `has_builtin`, it refuses a model that it could serve only in part or as a copy.

    Without, dynamic dimensions that the filter cannot follow are fixed at 1.
    """
    start = f"The platform's ML API cannot serve {model.name}"
    filter = filters.FILTERS.get(options["filter"])
    if filter is None:
        raise BackendUnavailableError(f"{start}: it has no filter for {options['filter']}.")
    if obstacle := next(filters.request_obstacles(filter, device, options), None):
        raise BackendUnavailableError(f"{start}: {obstacle}.")
    try:
        choices = [each for each in filter.hardware[device] if library.offers(filter.nnfw, each)]
        if not choices:
            raise BackendUnavailableError(
                f"{start}: its {filter.name} filter (libnnstreamer_filter_{filter.name}.so) is not "
                f"installed, or not for the {device.upper()}."
            )
        if obstacle := next(filters.model_obstacles(filter, model, library), None):
            raise ModelError(f"{start}: {obstacle}.")
        dynamic = model.signature and any(spec.dynamic for spec in model.signature.inputs)
        if dynamic and has_builtin and not filters.resizes(filter, library):
            raise ModelError(
                f"{start}: its {filter.name} filter cannot follow dynamic shapes here."
            )

        def open_filter(model: Model) -> Runner:
            *preferred, last = itertools.product(choices, filters.custom_options(filter, options))
            for hardware, custom in preferred:
                try:
                    return SingleRunner(library, filter, model, hardware, custom)
                except CallError as error:
                    # The library's list is fixed, so it may offer hardware that this build lacks.
                    if error.code is None:
                        raise
            return SingleRunner(library, filter, model, *last)

        is_tflite = filter.nnfw == capi.NNFW_TENSORFLOW_LITE
        if not is_tflite and not (dynamic and filter.nnfw == capi.NNFW_NNFW):
            return open_filter(model)
        from inference_engine_mlapi import mends

        if is_tflite:
            for position, kind in mends.unwritten_outputs(model) if has_builtin else ():
                raise CallError(f"its filter would not write output {position}, which is {kind}")
            return mends.open_tflite(model, open_filter)
        return open_filter(mends.without_dynamic_sizes(model))
    except CallError as error:
        if scalar := _scalar(model) if "is NULL" in str(error) else None:
            raise ModelError(f"{start}: it has no scalar tensors, and {scalar} is one.") from None
        raise _refusal(f"{start}: {error}.", error.code, filter) from None


def _scalar(model: Model) -> str | None:
    specs = (*model.signature.inputs, *model.signature.outputs) if model.signature else ()
    return next((f'"{spec.name}"' for spec in specs if not spec.shape), None)


def _refusal(message: str, code: str | None, filter: filters.Filter) -> InferenceEngineError:
    if code == "PERMISSION_DENIED":
        return BackendUnavailableError(f"{message} Check the app's privileges and device access.")
    if code == "NOT_SUPPORTED":
        return BackendUnavailableError(message)
    if code == "STREAMS_PIPE":
        message += (
            " Either the model or the filter's device is at fault; the system log says which."
        )
    if code == "INVALID_PARAMETER" and filter.nnfw == capi.NNFW_TENSORFLOW_LITE:
        message += (
            " Check that framework_priority_tflite in nnstreamer.ini starts with this filter."
        )
    return ModelError(message)
