import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import inference_engine as ie
from inference_engine_triv2 import binding
from tests.doubles.npu_engine import write_headers


@pytest.fixture
def engine(engines):
    return engines[2]


@pytest.fixture(scope="module")
def prebuilt(engines, tmp_path_factory):
    path = tmp_path_factory.mktemp("image") / "lib" / "triv2.so"
    result = build_ahead(path, "--headers", engines[2].headers)
    assert (result.returncode, result.stdout.splitlines()[1:]) == (0, [f"binding = {path}"])
    return path


def build_ahead(*arguments):
    command = [sys.executable, "-m", "inference_engine_triv2.build", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def works(session):
    with session:
        return session.run(np.full((1, 2, 3, 1), 4, np.uint8))[0].ravel().tolist() == [9] * 6


def test_the_second_use_needs_no_compiler(load, cache, monkeypatch, capfd):
    assert works(load())
    assert capfd.readouterr() == ("", "")
    monkeypatch.setenv("CC", "no-such-compiler")
    assert works(load(isolation="process"))
    shutil.rmtree(cache)
    with pytest.raises(ie.BackendUnavailableError, match=r"needs a C compiler.*triv2\.build"):
        load(isolation="process")


def test_a_change_in_an_included_header_rebuilds(load, engines, cache, tmp_path):
    for variant, engine in engines.items():  # They differ only in variant.h.
        headers = write_headers(tmp_path / "include", variant)
        assert works(load(library=engine.library, headers=headers))
    assert len(list((cache / "triv2").iterdir())) == 2


def test_workers_may_build_at_the_same_time(load, cache):
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(lambda _: works(load(isolation="process")), range(3)))
    assert len(list((cache / "triv2").iterdir())) == 1


def test_a_cache_that_cannot_be_written_costs_only_time(load, cache):
    cache.write_text("a file, where even root cannot make a directory")
    assert works(load())


@pytest.mark.parametrize("kept", [0, 5000])
def test_a_damaged_cache_is_built_again(load, cache, kept):
    assert works(load(isolation="process"))
    (entry,) = (cache / "triv2").iterdir()
    entry.write_bytes(entry.read_bytes()[:kept])
    assert works(load(isolation="process")) and entry.stat().st_size > kept


@pytest.mark.parametrize(
    ("header", "old", "new", "named"),
    [
        ("libnpuhost.h", "const tensors_data_info *in,", "const float *in,", "setNPU_dataInfo"),
        ("typedef.h", "BUFFER_MAPPED", "BUFFER_USER", "BUFFER_MAPPED"),
    ],
)
def test_headers_that_disagree_stop_the_build(load, driver, tmp_path, header, old, new, named):
    path = write_headers(tmp_path / "include", 2) / header
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ie.BackendUnavailableError, match=f"(?s)does not compile.*{named}"):
        load(headers=path.parent)
    assert driver.calls() == []


def test_a_prebuilt_binding_needs_no_compiler_or_headers(load, prebuilt, cache, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert works(load(binding=prebuilt, headers=cache / "absent", isolation="process"))
    assert works(load(binding=prebuilt))


def test_a_prebuilt_binding_must_fit(load, prebuilt, engines, tvn, monkeypatch):
    with pytest.raises(ie.BackendUnavailableError, match="built for other headers"):
        load(binding=prebuilt, **engines[1].options)
    with pytest.raises(ie.BackendUnavailableError, match=r"binding .* cannot be loaded"):
        load(binding=tvn)
    monkeypatch.setattr(binding, "_shim", lambda: b"a later shim")
    with pytest.raises(ie.BackendUnavailableError, match="another release"):
        load(binding=prebuilt)


def test_the_command_fails_in_plain_words(tmp_path):
    result = build_ahead(tmp_path / "triv2.so", "--headers", tmp_path)
    assert result.returncode == 1 and result.stderr.startswith("The TRIV2 driver's header")
