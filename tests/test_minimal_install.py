"""With only four libraries it runs models, and names each other one that a feature needs."""

import contextlib
import re
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.service.helpers import Service
from tests.support import DIGITS, ROOT, add_model

FOUR = ("numpy", "pluggy", "iniconfig", "webencodings")
RUNTIME = "ai_edge_litert"
PRELUDE = f"""
import sys, numpy as np, inference_engine as ie
model, picture, inputs = "{DIGITS}/digits.tflite", "{DIGITS}/seven.png", "{DIGITS}"
"""


def python_with(home, *packages):
    """Runs programs in an environment that has the product, and links to these packages alone."""
    venv.create(home, symlinks=True)
    (site,) = home.glob("lib/python*/site-packages")
    (site / "product.pth").write_text(f"{ROOT}\n{ROOT / 'plugins'}\n")
    installed = Path(sysconfig.get_path("purelib"))
    for package in (*FOUR, "inference_engine-", *packages):
        for path in installed.glob(f"{package}*"):
            (site / path.name).symlink_to(path)

    def run(code, *arguments):
        command = [home / "bin/python", "-c", PRELUDE + code, *arguments]
        return subprocess.run(command, capture_output=True, text=True, cwd=home)

    return run


@pytest.fixture(scope="module")
def minimal(tmp_path_factory):
    return python_with(tmp_path_factory.mktemp("minimal"), RUNTIME)


ADD = """
with ie.load(sys.argv[1], **eval(sys.argv[2])) as session:
    print(session.run(np.float32([[1, 2, 3, 4]]))[0].tolist(), session.route.isolation)
"""


@pytest.mark.parametrize("isolation", ["none", "process"])
def test_it_runs_a_model(minimal, tmp_path, isolation):
    done = minimal(ADD, add_model(tmp_path / "add.tflite"), repr({"isolation": isolation}))
    assert done.stdout == f"[[3.0, 4.0, 5.0, 6.0]] {isolation}\n", done.stderr


def test_a_client_of_the_service_needs_no_runtime(tmp_path):
    run = python_with(tmp_path / "client")
    with contextlib.closing(Service()) as service:
        service.start()
        done = run(ADD, add_model(tmp_path / "add.tflite"), repr({"config": str(service.ini)}))
    assert done.stdout == "[[3.0, 4.0, 5.0, 6.0]] service\n", done.stderr


@pytest.mark.parametrize(
    ("feature", "package"),
    [
        (f"ie.load('{DIGITS}/digits.yaml')", "pyyaml"),
        ("ie.load(model).preprocess(picture, std=1)", "pillow"),
        ("ie.load(model, op_backends='FULLY_CONNECTED:tflite', verify='yes')", "flatbuffers"),
        ("ie.run_folder(model, inputs, 'rows.jsonl', scheduler='tcp://127.0.0.1:1')", "dask"),
    ],
)
def test_a_feature_names_the_library_that_it_lacks(minimal, feature, package):
    last = minimal(feature).stderr.splitlines()[-1]
    assert re.match(rf"inference_engine\.errors\.\w+: .*pip install \"?{package}", last), last


def test_the_command_names_the_library_that_it_lacks(minimal):
    done = minimal("from inference_engine.cli.main import main; main()", "doctor")
    expected = "error: The command needs typer, which is not installed. To install it: pip install"
    assert (done.returncode, done.stderr) == (1, f"{expected} typer\n")


def test_a_missing_schema_is_no_damaged_model(tmp_path):
    run = python_with(tmp_path, "flatbuffers")
    done = run("from inference_engine.models.schema import unpack; unpack(b'', 'tflite')")
    assert done.stderr.endswith("not installed. To install it: pip install circle-schema\n")
