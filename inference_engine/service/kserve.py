"""The Open Inference Protocol's bodies, as JSON and with the binary tensor extension."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from inference_engine._util.json_data import plain
from inference_engine._util.text import did_you_mean, listing
from inference_engine.errors import InferenceError, InputError
from inference_engine.isolation import channel
from inference_engine.models.signatures import find_entry
from inference_engine.service.intake import checked_shape
from inference_engine.session.session import Session
from inference_engine.tensors import STRING, Array, EntryPoint, TensorSpec

DATATYPES = {
    np.dtype(bool): "BOOL",
    **{
        np.dtype(f"{kind}{bits}"): f"{kind.upper()}{bits}"
        for kind in ("uint", "int")
        for bits in (8, 16, 32, 64)
    },
    **{np.dtype(f"float{bits}"): f"FP{bits}" for bits in (16, 32, 64)},
    STRING: "BYTES",
}
#: JSON may take this share of `max request size`, since it grows tenfold when it is parsed.
JSON_SHARE = 4
#: How many values are written as JSON at once, which takes about half a millisecond.
_RUN = 1024
#: Triton's other extensions. To ignore one would be to answer another question than was asked.
_UNSUPPORTED = {"classification", "shared_memory_region", "sequence_id"}
_ITEMS: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "f": {int, float}, "O": {str}}


class Inference(NamedTuple):
    """A request, checked. `outputs` has the name, position and binary flag of each wanted one."""

    id: str | None
    signature: str | None
    inputs: list[Array]
    outputs: list[tuple[str, int, bool]]


def describe(tensors: Mapping[str, TensorSpec]) -> list[dict[str, Any]]:
    """The protocol has no shape for an unknown rank, and no field for quantisation."""
    described = []
    for name, spec in tensors.items():
        shape = [-1] if spec.unknown_rank else list(spec.shape)
        parameters: dict[str, Any] = {"unknown_rank": True} if spec.unknown_rank else {}
        if (quantization := spec.quantization) and quantization.axis is None:
            parameters |= {"scale": quantization.scale, "zero_point": quantization.zero_point}
        datatype = DATATYPES.get(spec.dtype, spec.dtype.name.upper())
        fields = {"name": name, "datatype": datatype, "shape": shape}
        described.append({**fields, "parameters": parameters} if parameters else fields)
    return described


def configuration(tensors: EntryPoint) -> dict[str, Any]:
    """Triton's form of the same. With a `max_batch_size` of 0, `dims` are the whole shape."""

    def described(tensor: Mapping[str, Any]) -> dict[str, Any]:
        kind = "STRING" if tensor["datatype"] == "BYTES" else tensor["datatype"]
        return {"name": tensor["name"], "data_type": f"TYPE_{kind}", "dims": tensor["shape"]}

    inputs = list(map(described, describe(tensors.inputs)))
    outputs = list(map(described, describe(tensors.outputs)))
    return {"max_batch_size": 0, "input": inputs, "output": outputs}


def read_raw(body: bytes, tensors: EntryPoint) -> Inference:
    """The body is the one input, and gives the size of its open axis. The answer is binary."""
    specs = list(tensors.inputs.items())
    if len(specs) != 1 or specs[0][1].unknown_rank or specs[0][1].shape.count(-1) > 1:
        raise InputError(
            "With an Inference-Header-Content-Length of 0, the model must have one input with at "
            "most one open axis.",
            advice="Put JSON that gives each input's shape before the data.",
        )
    name, spec = specs[0]
    if spec.dtype.hasobject:
        count, body = 1, len(body).to_bytes(4, "little") + body
    else:
        count = len(body) // spec.dtype.itemsize
    fixed = math.prod(size for size in spec.shape if size >= 0)
    shape = tuple(size if size >= 0 else count // max(fixed, 1) for size in spec.shape)
    array = _from_binary(memoryview(body), name, spec.dtype, shape)
    outputs = [(output, position, True) for position, output in enumerate(tensors.outputs)]
    return Inference(None, None, [array], outputs)


def read_json(text: bytes, room: int) -> dict[str, Any]:
    if len(text) > room // JSON_SHARE:
        raise InputError(
            f"The request has {len(text):,} bytes of JSON, and the service allows "
            f"{room // JSON_SHARE:,}.",
            advice="Send the tensors as binary data, or raise [service] max request size.",
            code=channel.TOO_LARGE,
        )
    try:
        request = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The request is not JSON: {error}.") from None
    if not isinstance(request, dict):
        raise InputError("The request must be a JSON object.")
    return request


def read_inference(
    body: bytes, json_length: int, session: Session, tensors: EntryPoint, room: int
) -> Inference:
    """`json_length` says where the binary data begins. No array is made before its checks."""
    if json_length == 0 and body:
        return read_raw(body, tensors)
    if json_length > len(body):
        raise InputError(
            f"Inference-Header-Content-Length is {json_length:,}, but the body has "
            f"{len(body):,} bytes."
        )
    request, data = read_json(body[:json_length], room), memoryview(body)[json_length:]
    parameters = _parameters(request)
    signature = _field(parameters, "signature", str, None)
    if signature == tensors.name:
        signature = None
    elif signature is not None:
        tensors = find_entry(session.signatures, signature, "The model")

    arrays: dict[str, Array] = {}
    nbytes = 0
    for given in _field(request, "inputs", list):
        name = _named(given, tensors.inputs, "input")
        if name in arrays:
            raise InputError(f'Input "{name}" is given twice.')
        spec = tensors.inputs[name]
        shape = _checked(given, name, spec, room)
        if (nbytes := nbytes + math.prod(shape) * spec.dtype.itemsize) > room:
            raise channel.too_large(InputError, "inputs", nbytes, room)
        size = _field(_parameters(given), "binary_data_size", int, None)
        if size is None:
            arrays[name] = _from_json(_field(given, "data", list), name, spec.dtype, shape)
        elif 0 <= size <= len(data) and "data" not in given:
            arrays[name], data = _from_binary(data[:size], name, spec.dtype, shape), data[size:]
        else:
            raise InputError(
                f'Input "{name}" has a binary_data_size of {size:,}, so it needs that many bytes '
                f'after the JSON, and no "data". There are {len(data):,}.',
                advice="Give the JSON's length in the header Inference-Header-Content-Length.",
            )
    if data:
        raise InputError(f"The body has {len(data):,} bytes more than its inputs account for.")
    if missing := [f'"{name}"' for name in tensors.inputs if name not in arrays]:
        raise InputError(f"Input {listing(missing)} is missing.")

    binary, names = _field(parameters, "binary_data_output", bool, False), list(tensors.outputs)
    wanted = {
        _named(each, tensors.outputs, "output"): _field(
            _parameters(each), "binary_data", bool, binary
        )
        for each in _field(request, "outputs", list, [])
    } or dict.fromkeys(names, binary)
    outputs = [(name, names.index(name), flag) for name, flag in wanted.items()]
    inputs = [arrays[name] for name in tensors.inputs]
    return Inference(_field(request, "id", str, None), signature, inputs, outputs)


def write_inference(
    header: dict[str, Any], inference: Inference, results: Sequence[Array], room: int
) -> tuple[bytes, int | None]:
    """The body, and the length of its JSON if binary data follows. `header` names the model."""
    outputs, blobs, nbytes = [], [], 0
    for name, position, binary in inference.outputs:
        array = results[position]
        if array.dtype not in DATATYPES:
            raise InputError(f'Output "{name}" is {array.dtype.name}, which the protocol lacks.')
        output = {"name": name, "datatype": DATATYPES[array.dtype], "shape": array.shape}
        if (nbytes := nbytes + array.nbytes) > room:
            raise channel.too_large(InferenceError, "outputs", nbytes, room)
        if binary:
            blobs.append(_to_binary(array))
            outputs.append(_dumps({**output, "parameters": {"binary_data_size": len(blobs[-1])}}))
        else:
            outputs.append(_with_array(output, "data", _to_json(array, name, room)))
    response = header if inference.id is None else {**header, "id": inference.id}
    text = _with_array(response, "outputs", outputs)
    return (b"".join([text, *blobs]), len(text)) if blobs else (text, None)


def _dumps(data: Any) -> bytes:
    return json.dumps(data, separators=(",", ":")).encode()


def _with_array(fields: Mapping[str, Any], key: str, items: Sequence[bytes]) -> bytes:
    """A JSON object of these fields, and then of an array whose items are JSON already."""
    return b'%s,"%s":[%s]}' % (_dumps(fields)[:-1], key.encode(), b",".join(items))


def _field(holder: Mapping[str, Any], key: str, kind: type, default: Any = ...) -> Any:
    if (value := holder.get(key)) is None and default is not ...:
        return default
    if type(value) is not kind:
        noun = {str: "a string", list: "an array", int: "a whole number", dict: "an object"}
        raise InputError(f'"{key}" must be {noun.get(kind, "true or false")}, not {value!r:.60}.')
    return value


def _parameters(holder: Mapping[str, Any]) -> Mapping[str, Any]:
    parameters: Mapping[str, Any] = _field(holder, "parameters", dict, {})
    for key in _UNSUPPORTED.intersection(parameters):
        if parameters[key]:
            raise InputError(f'The parameter "{key}" is not supported.', advice="Leave it out.")
    return parameters


def _named(given: Any, tensors: Mapping[str, TensorSpec], noun: str) -> str:
    if not isinstance(given, dict):
        raise InputError(f'Each {noun} must be an object with a "name", not {given!r:.60}.')
    name: str = _field(given, "name", str)
    if name not in tensors:
        known = listing(f'"{each}" {spec}' for each, spec in tensors.items())
        hint = did_you_mean(name[:200], tensors)
        raise InputError(f'The model has no {noun} "{name:.200}".{hint} It has {known}.')
    return name


def _checked(given: Mapping[str, Any], name: str, spec: TensorSpec, room: int) -> tuple[int, ...]:
    datatype, wanted = _field(given, "datatype", str), DATATYPES.get(spec.dtype)
    if datatype != wanted:
        hint = f" It is quantised, with {spec.quantization}." if spec.quantization else ""
        needs = wanted or f"{spec.dtype.name}, which the protocol lacks"
        raise InputError(f'Input "{name}" needs the datatype {needs}, got "{datatype:.20}".{hint}')
    shape = checked_shape(given.get("shape"))
    if not spec.accepts(shape):
        raise InputError(f'Input "{name}" needs the shape {list(spec.shape)}, got {list(shape)}.')
    return checked_shape(list(shape), room)


def _from_json(data: list[Any], name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    # As objects first: NumPy would read "1" as 1, and make room for the longest string in each.
    try:
        items = np.array(data, object)
    except ValueError:
        raise InputError(f'Input "{name}" has rows of differing lengths.') from None
    if items.shape not in (shape, (math.prod(shape),)):
        raise InputError(
            f'Input "{name}" has the shape {list(shape)}, but its data has {list(items.shape)}.',
            advice="Give the values flat, or nested as the shape says.",
        )
    flat = items.ravel().tolist()
    if not _ITEMS[dtype.kind].issuperset(map(type, flat)):
        wrong = next(item for item in flat if type(item) not in _ITEMS[dtype.kind])
        raise InputError(f'Input "{name}" is {DATATYPES[dtype]}, and cannot hold {wrong!r:.60}.')
    try:
        if (
            dtype.kind in "iu"
            and flat
            and not np.iinfo(dtype).min <= min(flat) <= max(flat) <= np.iinfo(dtype).max
        ):
            raise OverflowError
        with np.errstate(over="raise"):
            return np.array(flat, dtype).reshape(shape)
    except (OverflowError, FloatingPointError):
        raise InputError(
            f'Input "{name}" has a value that {DATATYPES[dtype]} cannot hold.'
        ) from None


def _from_binary(
    data: memoryview, name: str, dtype: np.dtype[Any], shape: tuple[int, ...]
) -> Array:
    count = math.prod(shape)
    if dtype.kind != "O":
        if len(data) != count * dtype.itemsize:
            raise InputError(
                f'Input "{name}" needs {count * dtype.itemsize:,} bytes for the shape '
                f"{list(shape)}, but has {len(data):,}."
            )
        if dtype.kind == "b":
            return np.frombuffer(data, np.uint8).astype(bool).reshape(shape)
        return np.frombuffer(data, dtype).reshape(shape)
    items, end = list[bytes](), 0
    while end + 4 <= len(data) and len(items) < count:
        start = end + 4
        end = start + int.from_bytes(data[end:start], "little")
        items.append(bytes(data[start:end]))
    if end != len(data) or len(items) != count:
        raise InputError(f'Input "{name}" must be {count:,} strings, each after its 4-byte length.')
    return np.array(items, object).reshape(shape)


def _to_binary(array: Array) -> bytes:
    if array.dtype.kind != "O":
        return array.tobytes()
    items = [item.encode() if isinstance(item, str) else item for item in array.flat]
    return b"".join(len(item).to_bytes(4, "little") + item for item in items)


def _to_json(array: Array, name: str, room: int) -> list[bytes]:
    """Its values in runs, since no other client is served while one run is being written."""
    advice = 'Ask for it with the parameter "binary_data".'
    if array.size > (most := room // JSON_SHARE // 8):
        raise InputError(
            f'Output "{name}" has {array.size:,} values, and JSON is allowed {most:,}.',
            advice=advice,
        )
    flat = array.ravel()
    runs = (flat[start : start + _RUN] for start in range(0, flat.size, _RUN))
    if array.dtype.kind != "O":
        return [_dumps(plain(run))[1:-1] for run in runs]
    try:
        texts = ([item if isinstance(item, str) else item.decode() for item in run] for run in runs)
        return [_dumps(run)[1:-1] for run in texts]
    except UnicodeDecodeError:
        raise InputError(f'Output "{name}" is not UTF-8 text.', advice=advice) from None
