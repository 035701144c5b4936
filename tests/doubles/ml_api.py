"""Builds the double of the platform's ML API. See stand_in.py for its NPU models and controls.

It reads the tensors of a real .tflite, but computes its own formula: 2x + 1 for one input.
"""

from pathlib import Path

from tests.doubles.stand_in import write_model
from tests.support import DOUBLES, compile_library

#: The ABI up to Tizen 7.0, and that from 8.0.
GENERATIONS = ("rank4", "rank16")


def build_ml_api(directory, generation="rank16", name="libcapi-ml-inference-single.so.1"):
    """Returns the path for `mlapi library`."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    flag = f"-DEXTENDED={GENERATIONS.index(generation)}"
    return compile_library(Path(directory) / name, flag, DOUBLES / "ml_api.c", "-ldl")


def write_network(directory, **tensors):
    """A Vivante model for the double: the paths of its .nb and its .so."""
    source = Path(directory) / "network.c"
    source.write_text("void vnn_CreateNeuralNetwork(void) {}\n")
    code = compile_library(source.with_name("libnetwork.so"), source)
    return [write_model(source.with_suffix(".nb"), **tensors), code]
