import os
import tempfile

import pytest

from inference_engine.runner import find_library, scratch_directory
from tests.support import python


def test_libraries_are_found_without_loading_them(tmp_path, monkeypatch):
    for name in ("libacme.so.2", "libacme.so.2.1", "libacme.so.bak", "libother.so"):
        (tmp_path / name).touch()
    assert find_library("libacme.so") is None
    assert find_library("libacme.so", [str(tmp_path)]) == str(tmp_path / "libacme.so.2")
    monkeypatch.setenv("LD_LIBRARY_PATH", f"/absent::{tmp_path}")
    assert find_library("libother.so") == str(tmp_path / "libother.so")
    assert find_library(str(tmp_path / "libacme.so")) is None


@pytest.mark.skipif(not os.path.exists("/etc/ld.so.cache"), reason="the loader has no cache")
def test_the_loaders_cache_is_searched(monkeypatch):
    monkeypatch.setattr("inference_engine._util.files._PREFIXES", ())
    assert os.path.isfile(find_library("libc.so.6"))


@pytest.mark.parametrize("killed", [True, False])
def test_a_killed_process_leaves_its_files_only_until_the_next_use(tmp_path, monkeypatch, killed):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    code = "import os, inference_engine.runner as r\nwith r.scratch_directory(): "
    with scratch_directory() as held:
        python(code + ("os.kill(os.getpid(), 9)" if killed else "pass"))
        assert len(os.listdir(tmp_path)) == 1 + killed
        with scratch_directory() as second:
            assert set(map(str, tmp_path.iterdir())) == {held, second}
    assert os.listdir(tmp_path) == []
