"""What many tests share: public models, real runtimes, C doubles and small graphs."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from inference_engine.models.info import ModelInfo
from inference_engine.models.source import Source
from inference_engine.runner import Model
from inference_engine.session.loader import Loader
from inference_engine.tensors import Quantization, TensorSpec
from inference_engine.testing import GraphBuilder

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"
DOUBLES = ROOT / "tests" / "doubles"
DIGITS = ROOT / "examples" / "digits"


def shared(relative):
    """A public model, input or case from beside the checkout. Skips the test without them."""
    if not SHARED.is_dir():
        pytest.skip("needs the public models and cases in ../shared")
    return SHARED / relative


def shared_names(pattern):
    """Paths for `shared`, to parametrise a test with. Without the folder, one case that skips."""
    found = sorted(str(path.relative_to(SHARED)) for path in SHARED.glob(pattern))
    return found or [pattern]


def missing(what):
    """Skip for want of a runtime or tool, except where all of them are meant to be installed."""
    if os.environ.get("REQUIRE_RUNTIMES"):
        pytest.fail(f"REQUIRE_RUNTIMES is set, but {what}")
    pytest.skip(what)


def require(*backends):
    """Go on only where the real runtimes of these backends are installed."""
    registry = Loader().registry
    for name in backends:
        if reason := registry.probe(name, {}).unavailable:
            missing(f"{name} is unavailable: {reason}")


def compile_library(output, *arguments):
    """Build a test-only shared library from the sources and flags in `arguments`."""
    if shutil.which("cc") is None:
        missing("there is no C compiler")
    command = ["cc", "-shared", "-fPIC", "-O1", "-Wall", "-Werror", "-o", output, *arguments]
    subprocess.run(list(map(str, command)), check=True)
    return output


def add_model(path, shape=(1, 4), amount=2.0):
    """Write y = x + amount as a .tflite, and return its path."""
    graph = GraphBuilder()
    x = graph.input("x", shape)
    constant = graph.constant(np.full([1] * len(shape), amount, np.float32))
    return graph.save(path, [graph.op("ADD", [x, constant], name="y")])


def python(code, *arguments, **options):
    """Run a program in a fresh interpreter."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def cli(*arguments, **options):
    """Run the command as a user would."""
    return python("from inference_engine.cli.main import main; main()", *arguments, **options)


def counter_model(path):
    """Write a stateful .tflite whose output is the sum of all its float32[1,4] inputs so far."""
    graph = GraphBuilder()
    x = graph.input("x", [1, 4])
    identity = graph.constant(np.eye(4, dtype=np.float32))
    state = graph.tensor("state", [1, 4])
    graph.graph.tensors[state].isVariable = True
    bias = graph.constant(np.zeros(4, np.float32))
    return graph.save(path, [graph.op("RNN", [x, identity, identity, bias, state], name="sum")])


def quantized_model(path, dtype="int8", size=4):
    """Write y = x + x. A step of x is 0.5 about zero point 10; one of y is 1 about 20."""
    graph = GraphBuilder()
    x = graph.input("x", [1, size], dtype, Quantization(0.5, 10))
    return graph.save(path, [graph.op("ADD", [x, x], name="y", quantization=Quantization(1, 20))])


def eventually(condition, seconds=20):
    """Wait for something that another process or thread is to do."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def described(*inputs):
    """What is known of a classifier with these inputs, whose file says nothing more."""
    source = Source("model", (Model(format="none"),))
    return ModelInfo(source, inputs, [TensorSpec("scores", (1, 10), "float32")])


def fitted(steps, picture, spec, color="rgb"):
    """The tensor that these steps make of a picture for this input, and their description."""
    fitter = described(spec).fitter(0, steps)
    array, origin = fitter(picture, color)
    return array, fitter.explain(origin)
