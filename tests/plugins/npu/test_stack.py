"""A missing library, a missing device and a denied permission are told apart."""

import os
import tempfile
from pathlib import Path

import pytest

import inference_engine as ie
from inference_engine_npu import device, table
from tests.doubles.delegate import build_delegate
from tests.support import python


def refusal(model, config, kind=ie.BackendUnavailableError):
    with pytest.raises(kind) as caught:
        ie.load(model, device="npu", config=config)
    return str(caught.value)


@pytest.fixture
def no_usual_node():
    if os.path.exists("/dev/galcore"):
        pytest.skip("this machine has /dev/galcore")


def test_no_library_is_named_as_the_cause(board, add):
    message = refusal(add, board(None))
    assert "library is missing" in message
    assert "libvx_delegate.so or libteflon.so" in message
    assert "device" not in message


@pytest.mark.parametrize("name", ["./absent/libvx_delegate.so", "libabsent_delegate.so"])
def test_a_named_library_that_is_absent_is_not_blamed_on_the_device(board, add, name):
    message = refusal(add, board(None, f"delegate = {name}"))
    assert os.path.basename(name) in message
    assert "device is missing" not in message


def test_a_named_node_that_is_absent_stops_the_load(board, tmp_path, add):
    delegate = build_delegate(tmp_path)
    message = refusal(add, board(delegate, f"device node = {tmp_path}/galcore"))
    assert f"The NPU device is missing: there is no {tmp_path}/galcore." in message
    assert "modprobe galcore" in message
    assert delegate.calls() == []


@pytest.mark.usefixtures("no_usual_node")
@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        ("create", ie.BackendUnavailableError, "the double found no device"),
        ("silent", ie.BackendUnavailableError, "it gave no reason"),
        ("invoke", ie.BackendUnavailableError, "the double cannot run its graph"),
        ("exit", ie.BackendCrashError, "exited with status 1"),
    ],
)
def test_a_failure_without_the_usual_node_blames_the_device(
    board, tmp_path, add, fault, kind, words
):
    message = refusal(add, board(build_delegate(tmp_path, fault=fault)), kind)
    assert "The NPU device is missing: there is no /dev/galcore." in message
    assert words in message


def test_a_failure_with_a_usable_node_blames_the_model(board, tmp_path, add):
    delegate = build_delegate(tmp_path, fault="invoke")
    (tmp_path / "galcore").touch()
    message = refusal(add, board(delegate, "device node = ./galcore"), ie.ModelError)
    assert "failed at the first run of add.tflite: the double cannot run its graph" in message
    assert len(delegate.calls("create")) == len(delegate.calls("destroy")) > 0


def test_a_denied_permission_is_named_as_the_cause(ini, add):
    # Root may open anything, so the program gives that up once it has imported what it needs.
    code = """if True:
        import os, sys, inference_engine as ie
        from inference_engine.session.loader import Loader
        from inference_engine.routing.request import Request
        loader = Loader(sys.argv[1])
        source = loader.read(sys.argv[2])
        loader.load(Request("vivante", source=source)).close()
        os.chmod(sys.argv[3], 0o400)
        if os.geteuid() == 0:
            os.seteuid(65534)
        try:
            loader.load(Request("vivante", source=source))
        except ie.BackendUnavailableError as error:
            print(error)
    """
    # Not under tmp_path, which another user cannot enter.
    with tempfile.TemporaryDirectory() as public:
        os.chmod(public, 0o755)
        node = Path(public, "galcore")
        node.touch()
        config = ini(f"""
            [NPU backend]
            type = VIVANTE
            isolation = none
            verify = no
            delegate = {build_delegate(public).path}
            device node = {node}
        """)
        result = python(code, config, add, node)
    assert f"Permission to read and write {node} (-r--------) is denied" in result.stdout, result
    assert "missing" not in result.stdout


def test_a_node_that_a_group_may_use_gets_the_command_to_join_it(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_, **__: False)
    status = os.stat_result([0o020660, 0, 0, 1, 0, 54321, 0, 0, 0, 0])
    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", lambda _: status)
        fault = device.device_fault(table.VIVANTE, "galcore")
    assert "(crw-rw----) is denied. Run `sudo usermod -aG 54321 $USER`" in fault


def test_mesa_is_told_to_load_its_own_driver(board, tmp_path, add):
    config = board(build_delegate(tmp_path, "libteflon.so"), "device node = ./renderD128")
    assert "modprobe etnaviv" in refusal(add, config)


@pytest.mark.parametrize(
    ("ids", "words"),
    [
        (("18d1", "9302"), "there is no /dev/bus/usb/902/017."),
        (("046d", "c077"), "there is no /dev/apex_*, and none on USB."),
    ],
)
def test_a_coral_is_looked_for_on_usb_too(tmp_path, monkeypatch, ids, words):
    (tmp_path / "2-1:1.0").mkdir()
    (tmp_path / "2-1").mkdir()
    files = zip(("idVendor", "idProduct", "busnum", "devnum"), (*ids, 902, 17), strict=True)
    for name, value in files:
        (tmp_path / "2-1" / name).write_text(f"{value}\n")
    monkeypatch.setattr(device, "USB_DEVICES", str(tmp_path))
    assert words in device.device_fault(table.EDGETPU, None)
