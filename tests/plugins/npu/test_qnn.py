"""device="npu" on Qualcomm's real provider and emulator, set to a chip with half precision."""

import importlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256

import numpy as np
import pytest

import inference_engine as ie
from tests.onnx_models import over, parse
from tests.plugins.npu.qnn import HALF_PRECISION_CHIP, compile_ahead, require_emulator
from tests.service.helpers import Service
from tests.support import cli, python, shared

pytestmark = pytest.mark.slow
QNN = "QNNExecutionProvider"
X = np.float32([[1, 2, 3, 4]])
GAIN = np.float32([[0.1, 0.2, 0.3, 0.7]])


@pytest.fixture(autouse=True)
def _emulator():
    require_emulator()


@pytest.fixture
def config(ini):
    return ini(HALF_PRECISION_CHIP)


@pytest.fixture
def model(tmp_path):
    (tmp_path / "gain.onnx").write_bytes(over("y = Mul(a, k)", [X], k=GAIN))
    return tmp_path / "gain.onnx"


def assert_half_precision(result, x):
    np.testing.assert_allclose(result, x * GAIN, rtol=2e-3)
    assert not np.allclose(result, x * GAIN, rtol=1e-5), "only the CPU is so exact"


def test_a_published_model_gives_its_published_outputs(config):
    with ie.load(shared("models/mnist.onnx"), device="npu", config=config) as session:
        for number in range(3):
            known = np.load(shared(f"inputs/mnist_test_data_{number}.npz"))
            (scores,), right = session.run(known["inputs"][None]), known["outputs"]
            np.testing.assert_allclose(scores, right, atol=3e-3 * np.abs(right).max())
        route = session.route
    assert (route.label, route.framework, route.isolation) == ("qnn/npu", "mlapi", "process")
    assert list(route.shares) == [QNN]
    assert route.verified
    assert "emulator" in str(route)


def test_half_precision_is_expected_unless_the_ini_says_otherwise(model, config):
    with ie.load(model, device="npu", config=config) as session:
        assert_half_precision(session.run(X)[0], X)
    with pytest.raises(ie.ModelError, match="disagrees with onnxruntime"):
        ie.load(model, device="npu", config=config, allow_fp16=False)


@pytest.mark.parametrize("row", ["QNN", "PROVIDER\nexecution provider = QNNExecutionProvider"])
def test_the_emulator_is_refused_unless_it_is_allowed(model, ini, row):
    config = ini(f"[NPU backend]\ntype = {row}")
    with pytest.raises(ie.BackendUnavailableError, match=r"is an emulator.*emulator = yes"):
        ie.load(model, device="npu", config=config)
    with ie.load(model, device="npu,cpu", config=config) as session:
        assert session.route.label == "onnxruntime"


def test_a_plugin_that_only_the_ini_describes_is_known_for_an_emulator_by_its_device(model, ini):
    library = importlib.import_module("onnxruntime_qnn").get_library_path()
    config = ini(f"""
        [NPU backend]
        type = PROVIDER
        execution provider = AcmeExecutionProvider
        provider library = {library}
        provider options = backend_type:htp, soc_model:57, htp_arch:75
    """)
    with pytest.raises(ie.BackendUnavailableError, match=r"computes on the CPU.*emulator = yes"):
        ie.load(model, device="npu", config=config)
    with ie.load(model, device="npu", config=config, emulator=True) as session:
        assert session.route.shares == {"AcmeExecutionProvider": 1}
        assert_half_precision(session.run(X)[0], X)


@pytest.mark.parametrize(
    ("options", "words"),
    [("backend_path:/absent/libQnnHtp.so", "cannot open shared"), ("backend_type:gpu", "failed")],
)
def test_a_backend_that_does_not_start_is_not_replaced_by_the_cpu(model, config, options, words):
    with pytest.raises(ie.BackendUnavailableError, match=f"{QNN} did not start.*{words}"):
        ie.load(model, device="npu", config=config, provider_options=options)


def test_a_model_that_it_takes_none_of_is_refused(config):
    with pytest.raises(ie.ModelError, match="took none of the 1 operators"):
        ie.load(over("y = Sinh(a)", [X]), device="npu", config=config)


@pytest.mark.parametrize("lists_placement", [True, False])
def test_the_shares_count_what_stays_on_the_cpu(config, monkeypatch, lists_placement):
    from inference_engine_ort import providers

    monkeypatch.setattr(providers, "LISTS_PLACEMENT", lists_placement)
    model = over("b = Mul(a, k)\nc = Add(b, a)\ny = Sinh(c)", [X], k=GAIN)
    with ie.load(model, device="npu", config=config, isolation="none", verify="no") as session:
        assert session.route.shares == {QNN: 2, "onnxruntime": 1}
        np.testing.assert_allclose(session.run(X)[0], np.sinh(X * GAIN + X), rtol=2e-2)


def test_a_dynamic_batch_runs_on_the_npu_as_1_and_other_open_sizes_are_refused(config):
    def doubling(shape):
        text = f"g (float[{shape}] a) => (float[{shape}] y) {{ y = Add(a, a) }}"
        return parse(text).SerializeToString()

    with ie.load(doubling("n,4"), device="npu", config=config) as session:
        assert (session.route.shares, session.inputs[0].shape) == ({QNN: 1}, (1, 4))
        np.testing.assert_allclose(session.run(X)[0], 2 * X, rtol=1e-3)
    with pytest.raises(ie.ModelError, match=r"only fixed shapes.*make_dynamic_shape_fixed"):
        ie.load(doubling("1,n"), device="npu", config=config)


def test_a_chip_without_half_precision_asks_for_a_quantised_model(config):
    image, weights = np.ones([1, 2, 4, 4], np.float32), np.ones([2, 2, 1, 1], np.float32)
    model = over("y = Conv(a, k)", [image], k=weights)
    with pytest.raises(ie.ModelError, match="use a quantised model"):
        ie.load(model, device="npu", config=config, provider_options="soc_model:35, htp_arch:68")


def test_a_model_compiled_ahead_runs_on_its_npu_alone(model, config, ini, tmp_path):
    compiled = compile_ahead(model, tmp_path / "gain_ctx.onnx")
    with ie.load(compiled, config=config) as session:
        assert session.route.label == "qnn/npu"
        assert_half_precision(session.run(X)[0], X)
    with pytest.raises(ie.ModelError, match=r'compiled for the QNN NPU.*Ask for device="npu"'):
        ie.load(compiled, device="cpu", config=config)
    with pytest.raises(ie.ModelError, match=r"compiled for the QNN NPU.*so vitisai cannot"):
        ie.load(compiled, device="npu", config=ini("[NPU backend]\ntype = VITISAI"))


def test_a_model_compiled_to_two_files_is_held_whole(model, config, tmp_path):
    compiled = compile_ahead(model, tmp_path / "gain_ctx.onnx", one_file=False)
    (second,) = tmp_path.glob("*.bin")
    with ie.load(compiled, config=config) as session:
        second.write_bytes(b"")
        os.kill(session.worker_pids[0], signal.SIGKILL)
        os.waitid(os.P_PID, session.worker_pids[0], os.WEXITED | os.WNOWAIT)
        assert_half_precision(session.run(X)[0], X)
    second.unlink()
    with pytest.raises(ie.ModelError, match=f"{second.name}', which is not beside it"):
        ie.load(compiled, config=config)


def test_a_compiled_models_second_file_is_not_taken_from_the_working_directory(
    model, config, tmp_path, monkeypatch
):
    compiled = compile_ahead(model, tmp_path / "gain_ctx.onnx", one_file=False).read_bytes()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ie.ModelError, match="did not come with it"):
        ie.load(compiled, device="npu", config=config)


def test_the_model_is_loaded_again_after_the_npu_has_restarted(model, config, monkeypatch):
    from onnxruntime.capi.onnxruntime_pybind11_state import EngineError

    from inference_engine_ort.npu import NpuRunner

    def restarted(*_):
        raise EngineError("NPU crashed. SSR detected during QNN graph execute.")

    loads, load = [], NpuRunner._load
    monkeypatch.setattr(NpuRunner, "_load", lambda self: loads.append(self) or load(self))
    with ie.load(model, device="npu", config=config, isolation="none", verify="no") as session:
        loads[0]._run = restarted
        with pytest.raises(ie.InferenceError, match="NPU crashed"):
            session.run(X)
        assert_half_precision(session.run(X)[0], X)
        session.run(X)
    assert len(loads) == 2


def test_a_pool_keeps_the_order(model, config):
    samples = [X * n for n in range(1, 9)]
    with ie.Pool(model, device="npu", config=config, size=2) as pool:
        for x, (y,) in zip(samples, pool.map(samples), strict=True):
            assert_half_precision(y, x)


def test_doctor_checks_it_with_a_model(model, config):
    done = cli("doctor", "--device", "npu", "--backend", "qnn", "--config", config, model)
    assert done.returncode == 0, done.stdout + done.stderr


def test_two_apps_share_one_worker_through_the_service(model):
    app = """if True:
        import sys, inference_engine as ie
        with ie.load(sys.argv[1], device="npu", config=sys.argv[2]) as session:
            print(round(session.run([[10, 10, 10, 10]])[0].sum()), *session.worker_pids)
    """
    daemon = Service(HALF_PRECISION_CHIP)
    try:
        with daemon.start().load(model, device="npu") as session, ThreadPoolExecutor() as threads:
            other = threads.submit(python, app, model, daemon.ini)
            while not other.done():
                assert_half_precision(session.run(X)[0], X)
            assert other.result().stdout == f"13 {session.worker_pids[0]}\n", other.result().stderr
            assert (session.route.isolation, session.route.shares) == ("service", {QNN: 1})
        for option in {"provider_options": "backend_path:/lib.so"}, {"emulator": False}:
            with pytest.raises(ie.ConfigError, match="An app cannot set"):
                daemon.load(model, device="npu", **option)
    finally:
        daemon.close()


def test_doctor_checks_it_without_a_model(config):
    done = cli("doctor", "--device", "npu", "--config", config)
    assert done.returncode == 0, done.stdout
    assert "a float convolution: right answer" in done.stdout


def test_the_boards_build_serves_a_session_a_pool_and_the_service(ini, tmp_path):
    app, known = shared("models/mnist.onnx"), np.load(shared("inputs/mnist_test_data_0.npz"))
    x, right = known["inputs"][None], known["outputs"]
    compiled = compile_ahead(app, tmp_path / "mnist_ctx.onnx")
    text = f"{HALF_PRECISION_CHIP}\n[model mnist.onnx]\ncompiled = {compiled}\n"
    daemon = Service(text)
    try:
        with (
            ie.load(app, device="npu", config=ini(text)) as session,
            ie.Pool(app, device="npu", config=ini(text), size=2) as pool,
            daemon.start().load(app, device="npu") as served,
        ):
            for (scores,) in session.run(x), *pool.map([x, x]), served.run(x):
                np.testing.assert_allclose(scores, right, atol=3e-3 * np.abs(right).max())
            for route in session.route, *pool.routes, served.route:
                assert (route.file, route.verified) == ("mnist_ctx.onnx", True)
            assert served.digest == session.digest == sha256(app.read_bytes()).hexdigest()
        with pytest.raises(ie.ConfigError, match="An app cannot set"):
            daemon.load(app, device="npu", compiled=tmp_path / "other.onnx")
    finally:
        daemon.close()


def test_a_build_of_another_version_is_refused(model, config, tmp_path):
    compiled = compile_ahead(model, tmp_path / "gain_ctx.onnx")
    model.write_bytes(over("y = Mul(a, k)", [X], k=1.15 * GAIN))
    with pytest.raises(ie.ModelError, match=r"gain_ctx.onnx on qnn/npu does not compute gain.onnx"):
        ie.load(model, device="npu", config=config, compiled=compiled)


def test_a_descriptors_next_file_serves_where_the_delegate_is_missing(model, config, add):
    described = model.with_suffix(".yaml")
    described.write_text(f"model: [{add}, {model}]")
    with ie.load(described, device="npu", config=config) as session:
        assert session.route.file == "gain.onnx"
        assert_half_precision(session.infer({"a": X})["y"], X)
