"""LiteRT as the yardstick for another runtime."""

import collections

import numpy as np
import pytest

import inference_engine as ie
from tests.plugins.opencv.random_graphs import RandomGraph
from tests.support import shared


def alone(path, backend, **options):
    """The backend's runner in this process, with no trial run to catch its mistakes."""
    return ie.load(path, backend, **{"isolation": "none", "verify": "no"} | options)


def noise(session, seed=0, batch=1):
    numbers = np.random.default_rng(seed)
    shapes = [[batch if size == -1 else size for size in spec.shape] for spec in session.inputs]
    return [np.asarray(numbers.normal(size=shape), np.float32) for shape in shapes]


def assert_agrees(session, path, inputs, tolerance=1e-5):
    with ie.load(path, "tflite") as reference:
        assert (session.inputs, session.outputs) == (reference.inputs, reference.outputs)
        expected = reference.run(*inputs)
    for given, wanted in zip(session.run(*inputs), expected, strict=True):
        np.testing.assert_allclose(given, wanted, rtol=0, atol=tolerance, strict=True)


def check_shared_case(name, backend, refused):
    path = shared(name)
    if path.stem in refused:
        with pytest.raises(ie.ModelError, match=r"(onert|OpenCV) cannot"):
            alone(path, backend)
        return
    with np.load(path.with_suffix(".npz")) as case, alone(path, backend) as session:
        assert [spec.name for spec in session.inputs] == list(case["inn"])
        assert [spec.name for spec in session.outputs] == list(case["outn"])
        outputs = session.run(*(case[f"x{i}"] for i in range(len(session.inputs))))
        for i, output in enumerate(outputs):
            np.testing.assert_allclose(output, case[f"y{i}"], rtol=0, atol=1e-5, strict=True)


def check_resnet8(backend):
    """By the default route, which is returned."""
    path = shared("models/resnet8_float.tflite")
    with ie.load(path, backend) as session:
        assert session.route.isolation == "process"
        for batch in (1, 3):
            assert_agrees(session, path, [128 + 30 * noise(session, batch=batch)[0]])
        return session.route


def compare_random_graphs(backend, directory, seeds, length):
    """Fail on a wrong answer. Returns how many graphs with each operator ran, and agreed."""
    agreed, path = collections.Counter(), directory / "random.tflite"
    for seed in seeds:
        graph = RandomGraph(seed, length)
        kinds = {step.split()[0] for step in graph.steps}
        if length > 1 and kinds & {"DIV", "SQRT", "RSQRT"}:
            continue  # What a later operator makes of NaN or infinity is not specified.
        path.write_bytes(graph.data)
        try:
            with ie.load(path, "tflite") as reference, alone(path, backend) as session:
                expected, given = reference.run(*graph.inputs), session.run(*graph.inputs)
        except (ie.ModelError, ie.InferenceError):
            continue
        for a, b in zip(given, expected, strict=True):
            slack = 1e-4 * np.abs(b[np.isfinite(b)]).max(initial=1)
            story = "\n".join([f"seed {seed}", *graph.steps])
            np.testing.assert_allclose(a, b, rtol=2e-3, atol=slack, strict=True, err_msg=story)
        agreed.update(kinds)
    return agreed
