"""The GPU's providers. No build here has one, so a session on the CPU claims to be theirs."""

import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import inference_engine as ie
from tests.onnx_models import bare_runtime, over
from tests.support import ROOT

X = np.float32([[1, 2, 3, 4]])
NEGATE = over("y = Neg(a)", [X])
CUDA, TENSORRT = "CUDAExecutionProvider", "TensorrtExecutionProvider"


def on_gpu(model=NEGATE, **options):
    return ie.load(model, "onnxruntime", device="gpu", isolation="none", verify="no", **options)


@pytest.fixture
def claim(monkeypatch, cache):
    """Makes each session claim this placement. It returns the providers that each was given."""
    ort = bare_runtime()
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")

    def install(**placed):
        asked = []

        class Session(ort.InferenceSession):
            def __init__(self, source, settings, providers, **more):
                asked.append(dict(providers))
                if folder := asked[-1].get(TENSORRT, {}).get("trt_engine_cache_path"):
                    engine = Path(folder, "model.engine")
                    if engine.exists() and engine.read_text() != "sound":
                        raise RuntimeError("Version tag does not match")
                    engine.write_text("sound")
                super().__init__(source, settings, ["CPUExecutionProvider"], **more)

            def get_providers(self):
                return list(asked[-1])

            def get_provider_graph_assignment_info(self):
                return [
                    SimpleNamespace(
                        ep_name=f"{name}ExecutionProvider",
                        get_nodes=[SimpleNamespace(op_type=kind) for kind in kinds].copy,
                    )
                    for name, kinds in placed.items()
                ]

        monkeypatch.setattr(ort, "InferenceSession", Session)
        monkeypatch.setattr(ort, "get_available_providers", lambda: [TENSORRT, CUDA])
        return asked

    return install


@pytest.mark.parametrize(
    ("named", "lacking"), [(None, "a GPU execution provider"), ("TensorRT", TENSORRT)]
)
def test_a_build_without_the_provider_is_refused(named, lacking):
    with pytest.raises(ie.BackendUnavailableError, match=f"built without {lacking}"):
        on_gpu(execution_provider=named)


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.parametrize("name", [CUDA, TENSORRT])
def test_a_provider_that_does_not_start_is_refused(monkeypatch, name):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    monkeypatch.setattr(bare_runtime(), "get_available_providers", lambda: [name])
    with pytest.raises(ie.BackendUnavailableError, match=f"{name} did not start"):
        on_gpu(execution_provider=name)


@pytest.mark.parametrize(
    ("placed", "words"),
    [
        ({"CUDA": ["Conv"], "CPU": ["Shape", "MatMulInteger"]}, "run MatMulInteger of"),
        ({"CPU": ["Add"]}, "run Add of"),
    ],
)
def test_real_work_on_the_cpu_is_refused(claim, placed, words):
    claim(**placed)
    with pytest.raises(ie.ModelError, match=words):
        on_gpu()


def test_cuda_is_the_default_and_may_leave_arithmetic_on_sizes(claim):
    asked = claim(CUDA=["Conv"], CPU=["Shape", "Gather"])
    with on_gpu() as session:
        assert "Gather, Shape to the CPU" in session.route.reasons[-1]
    assert asked == [{CUDA: {"use_tf32": "0"}}]


@pytest.mark.parametrize("half", [False, True])
def test_tensorrt_computes_in_float32_unless_allowed_with_cuda_behind_it(claim, half):
    asked = claim(Tensorrt=["Conv", "Relu"], CUDA=["NonZero"])
    options = {"provider_options": "device_id:1", "allow_fp16": half}
    with on_gpu(config=ROOT / "etc/jetson.ini", timeout=None, **options) as session:
        assert session.route.shares == {TENSORRT: 2, CUDA: 1}
    (providers,) = asked
    assert list(providers) == [TENSORRT, CUDA]
    assert providers[TENSORRT].items() >= {"trt_fp16_enable": str(half), "device_id": "1"}.items()
    assert os.environ["NVIDIA_TF32_OVERRIDE"] == "0"


def test_cuda_does_not_pass_for_tensorrt(claim):
    claim(CUDA=["Conv"])
    with pytest.raises(ie.ModelError, match=f"{TENSORRT} took none"):
        on_gpu(execution_provider="tensorrt")


def test_an_engine_of_another_tensorrt_is_built_again(claim, cache, tmp_path):
    claim(Tensorrt=["Neg"])
    (model := tmp_path / "m.onnx").write_bytes(NEGATE)
    on_gpu(model, execution_provider="tensorrt").close()
    (engine,) = cache.glob("compiled/*/*/model.engine")
    engine.write_text("outdated")
    on_gpu(model, execution_provider="tensorrt").close()
    assert engine.read_text() == "sound"


def test_a_jetson_serves_the_npu_on_its_gpu_and_the_cpu_on_the_cpu():
    config = ROOT / "etc/jetson.ini"
    assert ie.route(device="npu", config=config).label == "onnxruntime/gpu"
    with ie.load(NEGATE, config=config) as session:
        assert (session.route.label, session.worker_pids) == ("onnxruntime", ())
        assert session.run(X)[0].tolist() == (-X).tolist()


@pytest.mark.parametrize("name", ["CPUExecutionProvider", "QNN", "TensorTR"])
def test_only_a_gpus_provider_can_be_named(ini, name):
    with pytest.raises(ie.ConfigError, match="is not a GPU's provider"):
        ie.read_config(ini(f"[ONNXRUNTIME]\nexecution provider = {name}"))
