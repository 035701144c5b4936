"""Runs a .tflite model on LiteRT's Interpreter, with an external delegate where one is named."""

from __future__ import annotations

import dataclasses
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from inference_engine.errors import InferenceError, InputError, ModelError
from inference_engine.runner import Model, Runner, deliver
from inference_engine.tensors import Array, TensorSpec
from inference_engine_tflite import runtime

#: A file states a dynamic height or length as 1, which is too small for an unpadded convolution.
_LARGER_EXTENTS = (64, 256)
#: A smaller file has too few weights for `weight cache = auto`, even if packing quadruples them.
_WORTH_A_LOOK = 4 << 20
_OWN_KERNELS = "it runs on LiteRT's own, slower kernels"

_Shapes = list[tuple[int, ...]]
#: The shapes while they change, so that the next call completes a change that was interrupted.
_UNSETTLED: _Shapes = [(-1,)]


class TFLiteRunner(Runner):
    """Beyond the usual keys, `info["delegated"]` is how many operators a delegate took.

    Another plugin may give the option `prefer_runtime`, the package to try first.
    """

    #: The calls that set, invoke and get; then the input and output of a model with one each.
    _calls: tuple[
        Callable[[int, Array], None], Callable[[], None], Callable[[int], Array], int | None, int
    ]

    def __init__(self, model: Model, device: str, options: Mapping[str, Any]) -> None:
        super().__init__(model, device, options)
        self._api, version = runtime.import_runtime(options.get("prefer_runtime"))
        self._model, self._counted, self._xnnpack = runtime.screen(self._api, model)
        self._options, self._delegate = options, options.get("delegate")
        self.info = {"version": version}
        self._resizable = any(spec.dynamic for spec in self.inputs)
        self.takes_any_layout = type(self).run is TFLiteRunner.run
        self._has_run = False
        self._weights: Any = None
        self._load()
        details = self._interpreter.get_output_details()
        fixed = not self._resizable or bool(self._counted)
        self.outputs = tuple(
            _refine(spec, tensor, fixed)
            for spec, tensor in zip(self.outputs, details, strict=False)
        )
        # reset_all_variables() leaves resource variables, and those of other graphs, as they are.
        self._resets_by_loading = self.stateful and (
            not hasattr(self._interpreter, "num_subgraphs")
            or self._interpreter.num_subgraphs() > 1
            or any(t["dtype"] is np.object_ for t in self._interpreter.get_tensor_details())
        )

    def run(self, inputs: Sequence[Array], out: Sequence[Array] | None = None) -> list[Array]:
        if self._resizable:
            if len(inputs) > 1 or inputs[0].shape != self._shapes[0]:
                self._resize([array.shape for array in inputs])
            self._has_run = True
        set_tensor, invoke, get_tensor, source, target = self._calls
        try:
            # A call takes a microsecond, in which loops show, so the usual case is spelled out.
            if source is not None and out is None:
                set_tensor(source, inputs[0])
                invoke()
                try:
                    return [get_tensor(target)]
                except ValueError:
                    return self._outputs_with_empty_ones()
            for index, array in zip(self._input_indices, inputs, strict=True):
                set_tensor(index, array)
            invoke()
        except RuntimeError as error:
            if any((known := runtime.fields(error)).values()):
                raise InferenceError(f"LiteRT failed: {runtime.words(error)}", **known) from error
            raise
        try:
            results = list(map(get_tensor, self._output_indices))
        except ValueError:
            results = self._outputs_with_empty_ones()
        for count, rows in self._counted:
            for place in rows:
                results[place][:, int(results[count][0]) :] = 0
        return results if out is None else deliver(results, out)

    def run_entry(self, name: str, inputs: Sequence[Array]) -> list[Array]:
        entries = self._model.signature.entry_points if self._model.signature else ()
        entry = next((each for each in entries if each.name == name), None)
        if entry is None:
            return super().run_entry(name, inputs)
        if entry.graph == 0:
            return self.run(inputs)
        call = self._interpreter.get_signature_runner(name)
        given = dict(zip(entry.inputs, map(_settable, inputs), strict=True))
        if self._delegate:
            self._has_run = True
            if any(
                given[k].shape != tuple(t["shape"]) for k, t in call.get_input_details().items()
            ):
                raise InputError(
                    f'With a delegate, the signature "{name}" takes only the shapes in its file.',
                    advice=f"Load the model with signature={name!r}.",
                )
        try:
            results = call(**given)
        except ValueError:
            details = call.get_output_details()
            if not any(0 in tensor["shape"] for tensor in details.values()):
                raise
            results = {key: self._read(tensor, entry.graph) for key, tensor in details.items()}
        return [np.asarray(results[key], spec.dtype) for key, spec in entry.outputs.items()]

    def reset(self) -> None:
        self._has_run = False
        if self._resets_by_loading:
            self._build()
        elif self.stateful:
            self._interpreter.reset_all_variables()

    def close(self) -> None:
        self._release()
        self._weights = None

    def _release(self) -> None:
        self._unbind()
        self._interpreter: Any = None

    def _outputs_with_empty_ones(self) -> list[Array]:
        return [self._read(tensor) for tensor in self._interpreter.get_output_details()]

    def _read(self, tensor: Mapping[str, Any], *graph: int) -> Array:
        """LiteRT will not read a tensor that has no memory, as when WHERE finds nothing."""
        if 0 in tensor["shape"]:
            return np.empty(tensor["shape"], _dtype(tensor))
        return np.asarray(self._interpreter.get_tensor(tensor["index"], *graph), _dtype(tensor))

    def _load(self) -> None:
        """With shared weights, else on XNNPACK as usual, else on LiteRT's own kernels."""
        note = None
        if not self._xnnpack and self.inputs:
            note = f"XNNPACK would leave a constant output unwritten, so {_OWN_KERNELS}."
        if self._xnnpack and not self._delegate and self._may_share_weights():
            from inference_engine_tflite import weights, xnnpack

            self._library = xnnpack.find_library(self._api, self.info["version"])
            self._weights, note = weights.packed_weights(
                self._model, self._options, self._library, self._first
            )
        if self._weights is not None:
            try:
                self._build()
            except ModelError:
                self._weights = None
                note = "Its packed weights are not shared, because XNNPACK rejects those cached."
        if self._weights is None:
            try:
                self._build()
            except ModelError as error:
                if "xnnpack" not in str(error.__context__).lower() or error.transient:
                    raise
                self._xnnpack = False
                self._build()
                note = f"XNNPACK refuses this model, so {_OWN_KERNELS}."
        if self._options.get("fast_math") and not self._xnnpack and not self._delegate:
            raise ModelError("XNNPACK does not take its signed form.")
        if note:
            self.info = {**self.info, "notes": [*self.info.get("notes", ()), note]}

    def _may_share_weights(self) -> bool:
        """Decided here, so that a small model's load imports none of the means."""
        wanted = self._options.get("weight_cache", "no")
        return wanted == "yes" or (wanted == "auto" and len(self._model.buffer) >= _WORTH_A_LOOK)

    def _build(self, shapes: _Shapes | None = None) -> None:
        self._release()
        weights = None if self._weights is None else self._weights.descriptor
        try:
            interpreter = self._first(weights) if shapes is None else self._open(weights, shapes)
        except (RuntimeError, ValueError) as error:
            if shapes is not None:
                raise
            raise runtime.refusal(self._model, error, self._resizable) from None
        details = interpreter.get_input_details()
        self._input_indices = tuple(int(tensor["index"]) for tensor in details)
        self._output_indices = tuple(int(t["index"]) for t in interpreter.get_output_details())
        self._interpreter = interpreter
        self._bind()
        self._shapes = [tuple(tensor["shape"].tolist()) for tensor in details]

    def _first(self, weights: int | None) -> Any:
        """An interpreter at the file's own sizes, or else at larger ones."""
        try:
            return self._open(weights)
        except (RuntimeError, ValueError):
            building = weights is not None and self._weights is None
            for extent in _LARGER_EXTENTS if any(-1 in s.shape[1:] for s in self.inputs) else ():
                try:
                    if building and weights is not None:
                        os.ftruncate(weights, 0)
                        os.lseek(weights, 0, os.SEEK_SET)
                    return self._open(weights, [_at(spec, extent) for spec in self.inputs])
                except (RuntimeError, ValueError):
                    continue
            raise

    def _open(self, weights: int | None, shapes: _Shapes | None = None) -> Any:
        delegate = None
        if self._delegate:
            from inference_engine_tflite.delegate import count_delegated, load_delegate

            settings = self._options.get("delegate_options")
            delegate = load_delegate(self._api, self._delegate, settings)
        threads = self._options.get("threads")
        kernels = self._api.OpResolverType
        usual = self._xnnpack and weights is None
        interpreter = self._api.Interpreter(
            **runtime.source(self._model),
            num_threads=threads,
            experimental_delegates=[delegate] if delegate else None,
            experimental_op_resolver_type=(
                kernels.AUTO if usual else kernels.BUILTIN_WITHOUT_DEFAULT_DELEGATES
            ),
        )
        if delegate:
            # Our calls refer to the native interpreter, which may thus outlive its Python one.
            weakref.finalize(interpreter._interpreter, id, delegate).atexit = False
            self._account_for(os.path.basename(str(self._delegate)), *count_delegated(interpreter))
        if shapes:
            for tensor, shape in zip(interpreter.get_input_details(), shapes, strict=True):
                interpreter.resize_tensor_input(tensor["index"], shape)
        if weights is not None and self._library:
            from inference_engine_tflite import xnnpack

            xnnpack.apply(self._library, interpreter, weights, threads)
        interpreter.allocate_tensors()
        return interpreter

    def _account_for(self, delegate: str, taken: int, total: int) -> None:
        if not taken:
            raise ModelError(
                f"The delegate {delegate} took none of the {total} operators of "
                f"{self._model.name}, so all would run on the CPU.",
                advice="Use a model that it supports, or ask for the CPU without it.",
                code="took-none",
            )
        self.info = {
            **self.info,
            "delegated": taken,
            "shares": {delegate: taken} | ({"tflite": total - taken} if taken < total else {}),
            "notes": [f"The delegate {delegate} took {taken} of {total} operators."],
        }

    def _bind(self) -> None:
        interpreter = self._interpreter
        public = interpreter.set_tensor, interpreter.invoke, interpreter.get_tensor
        set_tensor, invoke, get_tensor = _private_calls(interpreter) or public
        strings = any(spec.is_string for spec in self.inputs)
        scalars = not all(spec.shape for spec in self.outputs)  # LiteRT gives them as no array.
        dtypes = {t["index"]: _dtype(t) for t in interpreter.get_output_details() if scalars}
        single = len(self.inputs) == len(self.outputs) == 1 and not self._counted
        self._calls = (
            (lambda i, array: set_tensor(i, _settable(array))) if strings else set_tensor,
            invoke,
            (lambda i: np.asarray(get_tensor(i), dtypes[i])) if scalars else get_tensor,
            self._input_indices[0] if single else None,
            self._output_indices[0] if single else -1,
        )

    def _unbind(self) -> None:
        # The public methods refuse to work while anything else refers to the private wrapper.
        if hasattr(self, "_calls"):
            del self._calls

    def _resize(self, shapes: _Shapes) -> None:
        if shapes == self._shapes:
            return
        if self.stateful and self._has_run:
            raise InputError(
                f"LiteRT would clear the state of {self._model.name} to change its inputs' shapes "
                f"from {self._shapes} to {shapes}. Keep one size in a sequence, or call reset()."
            )
        interrupted = self._shapes == _UNSETTLED
        self._shapes = _UNSETTLED
        self._unbind()
        try:
            # Some delegates keep the graph that they compiled, and leave new rows as they are.
            if interrupted or self._delegate or not self._resized_in_place(shapes):
                self._build(shapes)
        except (RuntimeError, ValueError, ModelError) as error:
            self._build()  # A failed allocation leaves the interpreter unusable.
            raise InputError(
                f"{self._model.name} cannot take inputs of the shapes {shapes}: "
                + runtime.words(error),
                transient=runtime.fields(error)["transient"],
            ) from None
        self._bind()
        self._shapes = shapes

    def _resized_in_place(self, shapes: _Shapes) -> bool:
        """LiteRT also refuses while the traceback of an earlier call still refers to it."""
        try:
            for index, shape in zip(self._input_indices, shapes, strict=True):
                self._interpreter.resize_tensor_input(index, shape)
            self._interpreter.allocate_tensors()
        except (RuntimeError, ValueError):
            return False
        return True


def _private_calls(interpreter: Any) -> tuple[Any, Any, Any] | None:
    """The wrapper's own methods, where this release has them in a form that we know.

    The public ones only forward to them, after a check for views that we never hand out.
    """
    wrapper = getattr(interpreter, "_interpreter", None)
    calls = tuple(getattr(wrapper, name, None) for name in ("SetTensor", "Invoke", "GetTensor"))
    # pybind11 writes each signature into the docstring; the subgraph must be optional.
    ends = ((call.__doc__ or "").partition("subgraph_index: ")[2].split(")")[0] for call in calls)
    known = all(end.endswith(" = 0") and "," not in end for end in ends)
    return (calls[0], calls[1], calls[2]) if known else None


def _at(spec: TensorSpec, extent: int) -> tuple[int, ...]:
    """The shape with each dynamic size but the batch at `extent`."""
    return (*spec.smallest_shape[:1], *(extent if size == -1 else size for size in spec.shape[1:]))


def _settable(array: Array) -> Array:
    """LiteRT takes a scalar's memory as its text, and an object array's memory is an address."""
    if array.ndim or array.dtype.kind != "O":
        return array
    text = array.item().encode() if isinstance(array.item(), str) else array.item()
    return np.ndarray((), f"S{len(text)}", text)


def _dtype(tensor: Mapping[str, Any]) -> Any:
    return object if tensor["dtype"] is np.bytes_ else tensor["dtype"]


def _refine(spec: TensorSpec, tensor: Mapping[str, Any], fixed: bool) -> TensorSpec:
    """Custom operators, such as SSD's post-processing, set their shapes only at allocation."""
    if spec.shape or not len(tensor["shape"]):
        return spec
    return dataclasses.replace(spec, shape=tensor["shape"] if fixed else (), unknown_rank=not fixed)
