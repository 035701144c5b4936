"""ONNX's own test of each operator, from the installed package. `-s` shows the counts."""

import collections
import os
import random
import warnings

import numpy as np
import onnx
import pytest

import inference_engine as ie
from tests.onnx_models import bare
from tests.support import require

pytestmark = pytest.mark.slow
#: Each case on OpenCV starts two workers. "all" takes about a quarter of an hour.
SAMPLE = os.environ.get("ONNX_NODE_CASES", "150")

Case = collections.namedtuple("Case", "name model inputs outputs rtol atol")


def as_array(value):
    """None for a sequence, an optional, or a tensor of a type that NumPy lacks."""
    if isinstance(value, onnx.TensorProto):
        value = onnx.numpy_helper.to_array(value)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.type.__module__ == "numpy":
        return np.asarray(value, object if value.dtype.kind in "SU" else None)
    return None


@pytest.fixture(scope="module")
def cases():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(action="ignore"):
        everything = load_model_tests(kind="node")
    plain = []
    for each in everything:
        ends = (*each.model.graph.input, *each.model.graph.output)
        inputs, outputs = ([as_array(value) for value in side] for side in each.data_sets[0])
        tensors = all(value.type.HasField("tensor_type") for value in ends)
        if tensors and all(array is not None for array in inputs + outputs):
            model = each.model.SerializeToString()
            plain.append(Case(each.name, model, inputs, outputs, each.rtol, each.atol))
    print(f"\nonnx {onnx.__version__}: {len(plain)} of {len(everything)} cases have plain tensors")
    assert len(plain) > 1000
    return plain


def on_bare_runtime(case):
    try:
        return bare(case.model, case.inputs)
    except Exception:
        return None


def on_backend(case, backend, **options):
    try:
        with ie.load(case.model, backend, **options) as session:
            return session.run(*case.inputs)
    except ie.InferenceEngineError as error:
        return error


def agree(results, expected, rtol=0, atol=0):
    return expected is not None and all(
        (a.dtype, a.shape) == (b.dtype, b.shape)
        and (np.allclose(a, b, rtol, atol, True) if b.dtype.kind in "fc" else np.array_equal(a, b))
        for a, b in zip(results, expected, strict=True)
    )


def report(outcomes, *faults):
    print({outcome: len(names) for outcome, names in outcomes.items()})
    assert not {fault: outcomes[fault] for fault in faults if fault in outcomes}


def test_onnxruntime_equals_the_bare_runtime(cases):
    outcomes = collections.defaultdict(list)
    for case in cases:
        results, expected = on_backend(case, "onnxruntime", threads=1), on_bare_runtime(case)
        if isinstance(results, Exception):
            outcome = "both refuse" if expected is None else "only we refuse"
        else:
            outcome = "equal" if agree(results, expected) else "differs"
        outcomes[outcome].append(case.name)
    report(outcomes, "differs", "only we refuse")
    assert len(outcomes["equal"]) > len(cases) / 2


def sweep_opencv(cases, **options):
    require("opencv")
    outcomes = collections.defaultdict(list)
    for case in cases:
        results = on_backend(case, "opencv", **options)
        if isinstance(results, Exception):
            outcome = "refused"
            print(case.name, repr(results.reason[:200]), flush=True)
        elif agree(results, case.outputs, case.rtol, case.atol):
            outcome = "agrees with the suite"
        elif agree(results, on_bare_runtime(case), case.rtol, case.atol):
            outcome = "agrees with ONNX Runtime"
        else:
            outcome = "wrong"
        outcomes[outcome].append(case.name)
    return outcomes


@pytest.mark.timeout(3 * 3600)
def test_opencv_is_right_or_refuses(cases):
    chosen = cases if SAMPLE == "all" else random.Random(0).sample(cases, int(SAMPLE))
    outcomes = sweep_opencv(chosen)
    report(outcomes, "wrong")
    assert len(outcomes["refused"]) < len(chosen) / 3
