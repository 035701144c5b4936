"""Without a working driver, the error says which part is at fault."""

import errno
import os

import pytest

import inference_engine as ie
from inference_engine.runner import Model, RunnerSpec, open_runner
from tests.support import compile_library


@pytest.fixture
def engine(engines):
    return engines[1]


@pytest.fixture
def node(tmp_path):
    (tmp_path / "triv2-0").touch()
    return tmp_path / "triv2-0"


def refusal(load, **options):
    with pytest.raises(ie.BackendUnavailableError) as caught:
        load(**options)
    return str(caught.value)


def test_a_missing_library_is_named(load, tmp_path):
    assert "library libabsent.so is missing" in refusal(load, library="libabsent.so")
    assert f"library {tmp_path}/x.so is missing" in refusal(load, library=tmp_path / "x.so")


def test_a_library_that_is_not_the_driver_is_refused(load, tvn, tmp_path):
    assert "library cannot be loaded" in refusal(load, library=tvn)
    (tmp_path / "other.c").write_text("int other;")
    other = compile_library(tmp_path / "other.so", tmp_path / "other.c")
    assert "undefined symbol: getnumNPUdeviceByType" in refusal(load, library=other)


def test_missing_headers_are_named(load, tmp_path):
    assert f"libnpuhost.h is not in {tmp_path}" in refusal(load, headers=tmp_path)


def test_a_library_with_only_a_numbered_name_is_found(engine, tvn, ini, tmp_path, monkeypatch):
    (tmp_path / "libnpu-engine.so.2").symlink_to(engine.library)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    with ie.load(tvn, config=ini(f"[NPU backend]\ntype = TRIV2\nheaders = {engine.headers}")) as s:
        assert s.route.runtime == "triv2"


@pytest.mark.parametrize("isolation", ["none", "process"])
def test_a_missing_device_is_named(load, driver, tmp_path, isolation):
    driver.set(devices=0)
    message = refusal(load, device_node=tmp_path / "triv2-*", isolation=isolation)
    assert "device is missing" in message and f"there is no {tmp_path}/triv2-*" in message


@pytest.mark.parametrize("function", ["getNPUdeviceByType", "registerNPUmodel"])
@pytest.mark.parametrize("code", [errno.EACCES, errno.EPERM])
def test_a_driver_that_is_denied_says_so(load, driver, node, function, code):
    driver.fail(function, -code, 1)
    assert "Permission to use the TRIV2 device is denied" in refusal(load, device_node=node)
    assert driver.live() == {}


def test_a_closed_node_explains_a_driver_that_sees_no_device(load, driver, node, monkeypatch):
    driver.set(devices=0)
    assert f"though {node} is there and open" in refusal(load, device_node=node)
    access = os.access  # File modes do not stop root.
    monkeypatch.setattr(os, "access", lambda path, mode: path != str(node) and access(path, mode))
    message = refusal(load, device_node=node)
    assert "Permission" in message and f"access to {node}" in message


def test_an_empty_model_is_blamed_only_when_the_hardware_is_in_order(engine, driver):
    runner = "inference_engine_triv2.runner:Triv2Runner"
    spec = RunnerSpec(
        runner=runner, model=Model(format="tvn"), device="npu", options=engine.options
    )
    with pytest.raises(ie.ModelError, match="is empty"):
        open_runner(spec)
    assert len(driver.calls("getNPUdeviceByType")) == 2 and driver.live() == {}
    driver.set(devices=0)
    with pytest.raises(ie.BackendUnavailableError, match="counts no device"):
        open_runner(spec)


def test_a_device_that_another_process_holds_is_busy_until_it_lets_go(load, driver, tmp_path):
    driver.set(exclusive=tmp_path / "npu.lock")
    with load(), load(), pytest.raises(ie.BackendUnavailableError, match="in use") as caught:
        load(isolation="process")
    assert caught.value.transient
    load(isolation="process").close()
