"""What many tests share: public models, real runtimes, C doubles and small graphs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from inference_engine.dispatcher import Dispatcher
from inference_engine.target import probe
from inference_engine.testing import GraphBuilder

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"
DOUBLES = ROOT / "tests" / "doubles"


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
    registry = Dispatcher().registry
    for name in backends:
        defaults = {key: option.default for key, option in registry.options(name).items()}
        if reason := probe(registry.get(name), defaults).unavailable:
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
