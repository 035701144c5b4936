import importlib.metadata
import subprocess
import sys
import venv
from pathlib import Path

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.config.registry import discover
from inference_engine.config.table import STANDARD_NAMES
from inference_engine.plugin import probe_module
from tests.support import ROOT

DECLARE = """
from inference_engine.plugin import *
@hookimpl
def inference_engine_backends():
    return [{}]
"""


def test_our_own_plugins_are_found_by_entry_point():
    assert set(discover().backends) >= set(STANDARD_NAMES)
    assert discover().problems == ()


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import no_such_runtime", "No module named 'no_such_runtime'"),
        ("raise SystemExit(3)", "SystemExit"),
        ("def broken(:", "SyntaxError"),
        ("", "must return a list of Backend"),
        (DECLARE.format("1 / 0"), "ZeroDivisionError"),
        (DECLARE.format("'a name'"), "must return a list of Backend"),
        (DECLARE.format("Backend(name='auto', runner='a:b')"), "cannot be the name"),
        (DECLARE.format("Backend(name='x', runner='a:b', formats='onnx')"), "not strings"),
        (DECLARE.format("Backend(name='TFLite', runner='a:b')"), "inference-engine already has"),
        *(
            (
                DECLARE.format(f"Backend(name='x', runner='a:b', options=[Option(name={key!r})])"),
                f'"{key}" is reserved',
            )
            for key in ("cache", "timeout", "enabled", "provider")
        ),
    ],
)
def test_a_bad_plugin_is_reported_and_breaks_no_other(install_plugin, add, caplog, source, reason):
    install_plugin("acme", source=source)
    with ie.load(add, "tflite") as session:
        assert session.run([[1, 2, 3, 4]])[0].tolist() == [[3, 4, 5, 6]]
    assert reason in caplog.text
    with pytest.raises(ie.BackendUnavailableError, match=reason):
        ie.load(add, "acme")


def test_a_plugin_brings_its_own_format_options_and_probe(install_plugin, ini, tmp_path):
    source = DECLARE.format("""Backend(
        name="scaler", runner=__name__ + ":Scaler",
        formats=[Format(name="scale", sniff=lambda data: data.startswith(b"SCALE"))],
        options=[Option(name="extra_gain", type=float, default=1.0), Option(name="off", type=bool)],
        install="apt install scaler",
        probe=lambda options: Probe(version="9", unavailable=options["off"] and "it is off"),
        prepare=lambda model, device, options: replace(model, data=model.data[5:]))""")
    install_plugin("scaler", source=source + (
        "from dataclasses import replace\n"
        "from inference_engine.runner import Runner\n"
        "from inference_engine.tensors import TensorSpec\n"
        "class Scaler(Runner):\n"
        "    inputs = outputs = (TensorSpec('x', (2,), 'float32'),)\n"
        "    def __init__(self, model, device, options):\n"
        "        self.gain = float(model.data) * options['extra_gain']\n"
        "    def run(self, inputs, out=None): return [inputs[0] * self.gain]\n"
    ))  # fmt: skip
    model = tmp_path / "model.bin"
    model.write_bytes(b"SCALE3")
    for framework in ("Internal", "MLAPI"):
        config = ini(f"[Scaler]\nextra gain = 2\nAPI framework = {framework}")
        with ie.load(model, config=config) as session:
            assert session.run([1, 2])[0].tolist() == [6, 12]
            assert (session.route.runtime, session.route.version) == ("scaler", "9")
    with pytest.raises(ie.BackendUnavailableError, match=r"it is off.* apt install scaler"):
        ie.load(model, "scaler", off=True)
    with pytest.raises(ie.ConfigError, match=r':2: .*"lots" is not a number'):
        ie.read_config(ini("[scaler]\nextra gain = lots"))


def test_probing_finds_a_version_without_importing():
    assert probe_module("yaml", "PyYAML").version == importlib.metadata.version("PyYAML")
    assert "no module no_such_runtime" in probe_module("no_such_runtime").unavailable


@pytest.fixture(scope="module")
def numpy_only(tmp_path_factory):
    """An interpreter that has NumPy and nothing else."""
    home = tmp_path_factory.mktemp("numpy-only")
    venv.create(home, symlinks=True)
    (site,) = home.glob("lib/python*/site-packages")
    for path in Path(np.__file__).parent.parent.glob("numpy*"):
        (site / path.name).symlink_to(path)
    return home / "bin" / "python"


def test_the_runner_side_needs_only_numpy(numpy_only):
    runners = [discover().backends[name].runner.partition(":")[0] for name in STANDARD_NAMES]
    code = (
        "import importlib.util, sys; sys.path += sys.argv[1:]\n"
        "assert importlib.util.find_spec('pluggy') is None\n"
        f"import inference_engine.runner, inference_engine.isolation.child, {', '.join(runners)}"
    )
    command = [numpy_only, "-I", "-c", code, ROOT, ROOT / "plugins"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_another_python_keeps_its_own_packages(numpy_only, add, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(np.__file__).parent.parent))
    with pytest.raises(ie.BackendUnavailableError, match="No module named 'ai_edge_litert'"):
        ie.load(add, "tflite", python=numpy_only)
    with ie.load(add, "tflite", python=sys.executable) as session:
        assert session.run([[1, 2, 3, 4]])[0].tolist() == [[3, 4, 5, 6]]
