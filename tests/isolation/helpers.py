import gc
import os
from pathlib import Path

import numpy as np

import inference_engine as ie
from inference_engine.routing.request import Request
from inference_engine.session.loader import Loader

X = np.array([[1, 2, 3, 4]], np.float32)
Y = [[3, 4, 5, 6]]
APP = """
import os, signal, sys, time, inference_engine as ie
from tests.doubles.faulty_runner import trigger
session = ie.load(sys.argv[1], "faulty", isolation="process")
"""


def load(model, backend="faulty", **options):
    return ie.load(model, backend, api_framework="mlapi", **options)


def watched(model, shared=None, **options):
    """A faulty runner in a worker, and the list that takes the name of each event it reports."""
    loader, reported = Loader(), []
    binding = loader.bind(Request("faulty", options={"isolation": "process", **options}))
    binding.shared = shared
    runner = binding.open(loader.read(model).forms[0])
    runner.reporter = lambda event, cause: reported.append(event)
    return runner, reported


def holdings():
    """This process's descriptors, shared memory and children."""
    gc.collect()
    children = (path.read_text().split() for path in Path("/proc/self/task").glob("*/children"))
    return (
        len(os.listdir("/proc/self/fd")),
        Path("/proc/self/maps").read_text().count("memfd:inference-engine"),
        sorted(pid for pids in children for pid in pids),
    )


def events(log):
    return [line.split()[0] for line in log.read_text().splitlines()] if log.exists() else []
