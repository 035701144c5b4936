import itertools
import os
import textwrap

import pytest
from hypothesis import settings

from tests.support import ROOT, add_model

# Tests import these runtimes bare, and both would otherwise report home.
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _apart_from_the_machine(tmp_path_factory):
    """No test sees the machine's own INI or cache."""
    home = tmp_path_factory.mktemp("home")
    (home / "empty.ini").touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("INFERENCE_ENGINE_CONFIG", str(home / "empty.ini"))
        patch.setenv("INFERENCE_ENGINE_CACHE", str(home / "cache"))
        patch.setenv("COLUMNS", "200")
        yield


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """A cache directory that only this test has used."""
    monkeypatch.setenv("INFERENCE_ENGINE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def ini(tmp_path):
    """Writes an INI file from text, and returns its path."""
    numbers = itertools.count()

    def write(text):
        path = tmp_path / f"board{next(numbers) or ''}.ini"
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    return write


@pytest.fixture
def add(tmp_path):
    """A .tflite that computes y = x + 2 on float32[1,4]."""
    return add_model(tmp_path / "add.tflite")


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    """Installs a plugin as pip would, for this process, its workers and its subprocesses.

    Give it an entry point's name, and the module's source or the name of a module in `tests`.
    """
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", f"{site}:{ROOT}")
    unique = f"plugin_{abs(hash(tmp_path))}"

    def install(name, *, source=None, module=None):
        if source is not None:
            module = f"{unique}_{name}"
            (site / f"{module}.py").write_text(textwrap.dedent(source))
        record = site / f"test_{name}-1.0.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: test-{name}\nVersion: 1.0\n"
        )
        (record / "entry_points.txt").write_text(f"[inference_engine]\n{name} = {module}\n")
        monkeypatch.syspath_prepend(site)  # Also clears the import system's caches.

    return install


@pytest.fixture
def faulty(install_plugin):
    """Installs the backends `faulty` and `punctual`; see doubles/faulty_runner.py."""
    install_plugin("faulty", module="tests.doubles.faulty_plugin")
