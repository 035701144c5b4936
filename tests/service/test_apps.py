"""`isolation = service` as an app sees it."""

import contextlib
import hashlib
import os
import re
import signal
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import inference_engine as ie
from tests.service.helpers import Service, X, signatures_model, strings_model
from tests.support import (
    DIGITS,
    add_model,
    alive,
    cli,
    counter_model,
    eventually,
    python,
    quantized_model,
    require,
    shared,
)


@pytest.fixture(scope="module")
def daemon():
    with contextlib.closing(Service(max_request_size="1 MiB", unload_after="0.5 s")) as service:
        yield service.start()


def test_apps_share_one_copy_of_a_stateless_model_until_it_is_unused(daemon, tmp_path):
    paths = [add_model(tmp_path / name, amount=7) for name in ("first.tflite", "second.tflite")]
    with ThreadPoolExecutor() as threads:
        first, second = threads.map(daemon.load, paths)
    with first, second:
        kept = first.run(X)[0]
        assert second.run(2 * X)[0].tolist() == [[9, 11, 13, 15]]
        assert kept.tolist() == [[8, 9, 10, 11]]
        (worker,) = first.worker_pids
        assert second.worker_pids == (worker,)
        assert (first.route.isolation, first.route.runtime) == ("service", "tflite")
        assert first.digest == hashlib.sha256(Path(paths[0]).read_bytes()).hexdigest()
        assert (first.stats.runs, first.stats.errors) == (1, 0)
        (model,) = [each for each in daemon.status()["models"] if each["digest"] == first.digest]
        assert [(c["pid"], c["sessions"]) for c in model["clients"]] == [(os.getpid(), 2)]
        assert model["stats"]["runs"] == 2
        table = cli("status", "--config", daemon.ini).stdout
        assert re.search(f"{first.digest[:12]} +- +tflite +{worker} +yes", table)
        assert f"(pid {os.getpid()}) ×2" in table
    eventually(lambda: not alive(worker))


def test_a_stateful_model_is_each_sessions_own(daemon, tmp_path):
    path = counter_model(tmp_path / "sum.tflite")
    with daemon.load(path) as first, daemon.load(path) as second:
        assert first.stateful
        first.run(X)
        assert first.run(X)[0].tolist() == (2 * X).tolist()
        assert second.run(X)[0].tolist() == X.tolist()
        first.reset()
        assert first.run(X)[0].tolist() == X.tolist()
        assert second.run(X)[0].tolist() == (2 * X).tolist()


def test_dynamic_shapes_out_and_the_limit_on_a_call(daemon, tmp_path):
    with daemon.load(add_model(tmp_path / "rows.tflite", (-1, 4))) as session:
        for rows in (1, 3, 3, 0, 50_000, 1):
            x = np.arange(4 * rows, dtype=np.float32).reshape(rows, 4)
            np.testing.assert_array_equal(session.run(x)[0], x + 2)
        out = [np.empty((1, 4), np.float32)]
        assert session.run(X, out=out)[0] is out[0]
        assert out[0].tolist() == [[3, 4, 5, 6]]
        with pytest.raises(ie.InputError, match=r"1,600,000 bytes.*max request size"):
            session.run(np.zeros((100_000, 4), np.float32))
        assert session.run(X)[0].tolist() == [[3, 4, 5, 6]]


def test_float_io_is_each_apps_own_view_of_one_copy(daemon, tmp_path):
    path = quantized_model(tmp_path / "double.tflite")
    with daemon.load(path, float_io=True) as real, daemon.load(path) as stored:
        assert real.run(X)[0].tolist() == [[2, 4, 6, 8]]
        assert stored.run(np.int8([[10, 11, 12, 13]]))[0].tolist() == [[20, 21, 22, 23]]
        assert real.worker_pids == stored.worker_pids


def test_signatures(daemon, tmp_path):
    path = signatures_model(tmp_path / "two.tflite")
    with daemon.load(path) as session:
        for _ in range(2):
            assert session.infer({"b": X, "a": 3 * X})["difference"].tolist() == [[2, 4, 6, 8]]
            assert session.infer({"c": [1, 2]}, signature="other")["twice"].tolist() == [2, 4]
    with daemon.load(path, signature="other") as session:
        assert session.infer({"c": [3, 4]})["twice"].tolist() == [6, 8]


def test_strings(daemon, tmp_path):
    with daemon.load(Path(strings_model(tmp_path / "swap.tflite")).read_bytes()) as session:
        assert session.run(["é", b"\0\xff"])[0].tolist() == [b"\0\xff", "é".encode()]
        assert session.run(["", "longer"])[0].tolist() == [b"longer", b""]


def test_a_descriptor(daemon):
    with daemon.load(DIGITS / "digits.yaml") as session:
        (scores,) = session.run(session.preprocess(DIGITS / "seven.png"))
        assert scores.argmax() == 7
        assert len(session.labels) == 10


def test_a_large_model_is_not_changed_by_its_file(daemon, tmp_path):
    from inference_engine.testing import GraphBuilder

    graph = GraphBuilder()
    x, weights = graph.input("x", [1, 1]), np.arange(200_000, dtype=np.float32)[None]
    both = graph.op("ADD", [graph.constant(weights), graph.constant(weights + 1)])
    path = graph.save(tmp_path / "large.tflite", [graph.op("ADD", [both, x])])
    with daemon.load(path) as session:
        os.truncate(path, 0)
        os.kill(session.worker_pids[0], signal.SIGKILL)
        eventually(lambda: not alive(session.worker_pids[0]))
        np.testing.assert_array_equal(session.run([[1]])[0], 2 * weights + 2)
        assert session.stats.restarts == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("models/nnpkg_add", "one"),
        ("models/mnist.onnx", "onnxruntime"),
        ("models/ssd_traffic_postprocess.tflite", "tflite"),
        ("models/trained_lstm.tflite", "tflite"),
        ("cases/field/onnx-external-data/model.onnx", "onnxruntime"),
        ("cases/field/nnpackage-edges/rank-edge", "tflite"),
    ],
)
def test_published_models_answer_as_they_do_without_the_service(daemon, name, backend):
    from inference_engine.inputs.patterns import seeded_inputs

    require(backend)
    path = shared(name)
    with daemon.load(path, backend) as served, ie.load(path, backend) as own:
        assert (served.inputs, served.outputs, served.digest) == (
            own.inputs,
            own.outputs,
            own.digest,
        )
        for seed in range(2):
            inputs = seeded_inputs(own.inputs, seed)
            for got, wanted in zip(served.run(*inputs), own.run(*inputs), strict=True):
                np.testing.assert_array_equal(got, wanted)


def test_a_pool(daemon, add):
    with ie.Pool(add, config=daemon.ini, size=3) as pool:
        results = [y[0][0, 0] for y in pool.map(X + n for n in range(50))]
    assert results == [n + 3 for n in range(50)]


@pytest.mark.parametrize(
    "option",
    [
        {"python": "/nowhere/python"},
        {"delegate": "/nowhere/libdelegate.so"},
        {"delegate_options": "cache:/nowhere"},
        {"environment": "LD_LIBRARY_PATH=/nowhere"},
        {"nice": -5},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_app_names_no_library_interpreter_or_environment(daemon, add, option):
    with pytest.raises(ie.ConfigError, match="An app cannot set"):
        daemon.load(add, "tflite", **option)


def test_native_code_is_refused(daemon, tmp_path, ini):
    paths = [tmp_path / "net.nb", tmp_path / "net.bin"]
    paths[0].write_bytes(b"VPMN compiled network")
    paths[1].write_bytes(b"\x7fELF and so on")
    config = ini(daemon.ini.read_text() + "[NPU backend]\ntype = VIVANTE\n")
    with pytest.raises(ie.ModelError, match="native code"):
        ie.load(paths, device="npu", config=config)


def test_an_app_learns_whether_the_daemon_verified_its_route(daemon, add):
    require("one")
    with daemon.load(add, "one", verify="yes") as checked, daemon.load(add, "tflite") as plain:
        assert (checked.route.verified, plain.route.verified) == (True, False)


def test_an_apps_threads_are_capped_at_the_cores(daemon, add):
    with daemon.load(add, "tflite", threads=1000) as session:
        assert session.route.options["threads"] == len(os.sched_getaffinity(0))
        assert session.run(X)[0].tolist() == [[3, 4, 5, 6]]


def test_the_daemon_routes_by_its_own_ini(daemon, add, ini):
    config = ini(daemon.ini.read_text() + "[TFLITE]\nthreads = 3\npython = /nowhere/python\n")
    with ie.load(add, "tflite", config=config) as session:
        assert session.route.options["threads"] is session.route.options["python"] is None
        assert session.run(X)[0].tolist() == [[3, 4, 5, 6]]


def test_an_app_imports_no_server_and_no_runtime_and_a_fork_leaves_its_session_alone(daemon, add):
    result = python(
        """
import os, sys, inference_engine as ie
session = ie.load(sys.argv[1], config=sys.argv[2])
if not (child := os.fork()):
    session.close()
    os._exit(0)
os.waitpid(child, 0)
print(session.run([[1, 2, 3, 4]])[0].tolist(), session.stats.restarts)
print({"starlette", "uvicorn", "prometheus_client", "ai_edge_litert"} & set(sys.modules))
""",
        add,
        daemon.ini,
    )
    assert result.stdout == "[[3.0, 4.0, 5.0, 6.0]] 0\nset()\n", result.stderr


def test_only_the_owner_and_its_group_may_connect(daemon):
    assert stat.S_IMODE(daemon.socket.stat().st_mode) == 0o660
    if os.getuid():
        pytest.skip("only root can try it as another user")
    daemon.home.chmod(0o755)
    result = python(
        """
import os, sys, inference_engine as ie
from inference_engine.isolation.service import unreachable
config = ie.read_config(sys.argv[1])
os.setgroups([]), os.setgid(65534), os.setuid(65534)
print(unreachable(config))
""",
        daemon.ini,
    )
    assert result.stdout.startswith("This user may not connect"), result.stderr


def test_a_second_daemon_leaves_the_first_alone(daemon):
    result = cli("serve", "--config", daemon.ini, timeout=60)
    assert (result.returncode, "Another service is listening" in result.stderr) == (1, True)
    assert daemon.status()["pid"] == daemon.process.pid


def test_without_a_daemon_a_declared_fallback_applies(add, ini, tmp_path):
    text = f"[service]\nsocket = {tmp_path}/none\n[ONE]\nisolation = service\n"
    with pytest.raises(ie.BackendUnavailableError, match="inference-engine serve"):
        ie.load(add, "one", config=ini(text))
    with ie.load(add, "one", config=ini(text + "fallback = TFLITE\n")) as session:
        assert (session.route.runtime, session.route.isolation) == ("tflite", "none")
    result = cli("status", "--config", ini(text))
    assert (result.returncode, "No service is listening" in result.stderr) == (1, True)


def test_the_route_says_where_a_descriptors_samples_were_not_used(service, add, tmp_path):
    np.savez(tmp_path / "known.npz", x=X, y=X + 2)
    (described := tmp_path / "add.yaml").write_text(f"model: {add}\nsamples: known.npz\n")
    with service().start().load(described) as session:
        assert "`samples` do not reach the service" in session.route.reasons[-1]
        name = session.route.reasons[-1].rpartition("under ")[2].rstrip(".")
    text = f"{name}\nsamples = {tmp_path / 'known.npz'}\nverify = yes"
    with service(text).start().load(described) as session:
        reasons = " ".join(session.route.reasons)
        assert "1 known answer" in reasons and "do not reach" not in reasons
