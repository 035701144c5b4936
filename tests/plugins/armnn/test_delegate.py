"""ARMNN through its TFLite delegate, on a C double of that library."""

import numpy as np
import pytest

import inference_engine as ie
from tests.doubles.delegate import build_delegate, chain_model
from tests.support import require

X = np.array([[1, 2, 3, 4]], np.float32)
NAME = "libarmnnDelegate.so"


@pytest.fixture
def double(tmp_path):
    return lambda backends, name=NAME: build_delegate(tmp_path / "lib", name, backends=backends)


def load(model, delegate, **options):
    """In this process and unverified, so that the double's calls are those of one load."""
    return ie.load(
        model, "armnn", delegate=delegate.path, isolation="none", verify=False, **options
    )


def test_a_delegate_that_is_found_is_preferred_to_pyarmnn(double, monkeypatch, tmp_path):
    delegate = double("CpuAcc CpuRef", f"{NAME}.29")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(delegate.path.parent))
    with ie.load(chain_model(tmp_path / "m.tflite", "MUL", "SUB"), "armnn") as session:
        assert session.run(X)[0].tolist() == [[0, 3, 6, 9]]
        assert session.route.isolation == "process"
        assert session.route.shares == {f"{NAME}.29": 1, "tflite": 1}
        assert session.route.version.startswith(f"Arm NN {NAME}.29 on LiteRT")
        assert "Arm NN computes on CpuAcc." in session.route.reasons


def test_none_keeps_pyarmnn_though_a_delegate_is_found(double, monkeypatch, ini, add):
    require("armnn")
    delegate = double("CpuAcc")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(delegate.path.parent))
    with ie.load(add, "armnn", config=ini("[ARMNN]\ndelegate = none")) as session:
        assert session.run(X)[0].tolist() == [[3, 4, 5, 6]]
    assert delegate.calls() == []


def test_a_named_delegate_that_is_missing_does_not_become_pyarmnn(ini, add):
    with pytest.raises(ie.BackendUnavailableError, match=r"absent\.so, which is missing"):
        ie.load(add, "armnn", config=ini("[ARMNN]\ndelegate = ./absent.so"))


@pytest.mark.parametrize(
    ("present", "options", "sent", "note"),
    [
        ("CpuAcc CpuRef", {"threads": 3}, "backends=CpuAcc number-of-threads=3", "on CpuAcc."),
        ("CpuAcc", {"allow_fp16": True}, "backends=CpuAcc", "on CpuAcc."),
        ("CpuRef GpuAcc", {}, "backends=CpuAcc backends=CpuRef", "on CpuRef, its slow reference"),
        ("CpuAcc GpuAcc", {"device": "gpu"}, "backends=GpuAcc", "on GpuAcc, in fp32."),
        (
            "GpuAcc",
            {"device": "gpu", "allow_fp16": True},
            "backends=GpuAcc reduce-fp32-to-fp16=true",
            "on GpuAcc, in fp16.",
        ),
    ],
)
def test_one_backend_serves_and_the_route_names_it(double, add, present, options, sent, note):
    delegate = double(present)
    with load(add, delegate, **options) as session:
        assert session.run(X)[0].tolist() == [[3, 4, 5, 6]]
        assert f"Arm NN computes {note}" in " ".join(session.route.reasons)
    assert delegate.calls("option") == [f"option {pair}" for pair in sent.split()]


@pytest.mark.parametrize(
    ("present", "operators", "kind", "message"),
    [
        ("CpuAcc CpuRef", ["ADD"], ie.BackendUnavailableError, "cannot start GpuAcc"),
        ("GpuAcc", ["SUB"], ie.ModelError, "took none of the 1 operators"),
        ("GpuAcc", ["ADD", "SUB"], ie.ModelError, "GpuAcc leaves 1 of the operators of m.tflite"),
    ],
)
def test_gpu_work_never_lands_on_the_cpu(double, tmp_path, present, operators, kind, message):
    delegate = double(present)
    with pytest.raises(kind, match=message):
        load(chain_model(tmp_path / "m.tflite", *operators), delegate, device="gpu")
    assert not delegate.calls("invoke")


def test_op_fallback_takes_what_gpuacc_lacks_but_never_all(double, tmp_path):
    options = {"delegate": double("GpuAcc").path, "op_fallback": "TFLITE"}
    mixed = chain_model(tmp_path / "mixed.tflite", "ADD", "SUB", "MUL")
    with ie.load(mixed, "armnn", "gpu", **options) as session:
        assert session.run(X)[0].tolist() == [[3, 6, 9, 12]]
        assert session.route.shares == {"armnn/gpu": 2, "tflite": 1}
    with pytest.raises(ie.ModelError):
        ie.load(chain_model(tmp_path / "none.tflite", "SUB"), "armnn", "gpu", **options)


def test_a_model_that_arm_nn_takes_none_of_is_refused(double, tmp_path):
    with pytest.raises(ie.ModelError, match="took none"):
        load(chain_model(tmp_path / "m.tflite", "SUB"), double("CpuAcc"))


def test_a_dynamic_dimension_loads_as_1(double, tmp_path):
    with load(
        chain_model(tmp_path / "m.tflite", "ADD", shape=[-1, 4]), double("CpuAcc")
    ) as session:
        assert session.inputs[0].shape == (1, 4)
        with pytest.raises(ie.InputError, match=r"got float32\[2,4\]"):
            session.run(np.ones([2, 4], np.float32))
