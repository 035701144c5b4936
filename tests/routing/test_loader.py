import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.isolation.binding import Binding
from inference_engine.testing import GraphBuilder
from tests.support import add_model, require

pytestmark = pytest.mark.usefixtures("faulty")


def test_nothing_falls_back_unless_someone_asked(add):
    with pytest.raises(ie.ModelError, match=r"cannot load add\.tflite: RuntimeError: status 1"):
        ie.load(add, "faulty", at_load="raise")


def test_a_declared_fallback_serves_and_is_explained(ini, add, caplog):
    config = ini("""
        [FAULTY]
        at load = raise
        threads = 7
        fallback = TRIV2, TFLITE
        [TFLITE]
        threads = 2
    """)
    with ie.load(add, "faulty", config=config, timeout=30) as session:
        assert session.run([[1, 2, 3, 4]])[0].tolist() == [[3, 4, 5, 6]]
    route = session.route
    assert (route.backend, route.options["threads"], route.options["timeout"]) == ("tflite", 2, 30)
    assert route.reasons[0].startswith("faulty/cpu cannot serve: ")
    assert route.reasons[1].startswith("triv2/npu cannot serve: This platform has no NPU")
    assert route.reasons[2].startswith(
        f"{config}:4: [FAULTY] fallback = TRIV2, TFLITE, so it falls"
    )
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert "falls back to tflite/cpu" in caplog.text


def test_a_fallbacks_own_fallbacks_are_not_followed_and_every_cause_is_given(ini, add):
    config = ini("""
        [FAULTY]
        at load = raise
        fallback = PUNCTUAL
        [PUNCTUAL]
        at load = segfault
        isolation = process
        fallback = TFLITE
    """)
    with pytest.raises(ie.ModelError, match=r"(?s)faulty/cpu: .*status 1.*punctual/cpu: .*SIGSEGV"):
        ie.load(add, "faulty", config=config)


def test_a_device_list_is_tried_in_order(add):
    with ie.load(add, "faulty", "npu, gpu, cpu") as session:
        assert session.route.device == "cpu"
        assert "gpu cannot serve: faulty does not run on the GPU" in session.route.reasons[1]


def test_a_format_that_the_backend_does_not_read_names_those_that_do(tmp_path):
    (tmp_path / "m.tvn").write_bytes(bytes(64))
    with pytest.raises(
        ie.ModelError, match=r"tvn format, which tflite does not read\. Ask for triv2"
    ):
        ie.load(tmp_path / "m.tvn", "tflite")


def test_two_configs_live_side_by_side(ini, add):
    safe, fast = ini("[TFLITE]\nAPI framework = MLAPI"), ini("")
    with ie.load(add, config=safe) as first, ie.load(add, config=fast) as second:
        assert (first.route.provider, len(first.worker_pids)) == ("builtin", 1)
        assert (second.route.provider, second.worker_pids) == (None, ())
        assert first.route.version == second.route.version
        assert first.route.shares == second.route.shares == {"tflite": 1}


@pytest.mark.parametrize("backend", ["tflite", "mlapi"])
def test_the_model_file_may_change_after_loading(tmp_path, backend):
    path = add_model(tmp_path / "m.tflite", (1, 4), 2)
    with ie.load(path, backend) as session:
        shutil.copyfile(add_model(tmp_path / "other.tflite", (1, 4), 100), path)
        assert session.run(np.ones((1, 4)))[0].tolist() == [[3] * 4]
        os.truncate(path, 0)
        assert session.run(np.ones((1, 4)))[0].tolist() == [[3] * 4]


def test_the_fallback_of_the_mlapi_section_is_followed(ini, add):
    config = ini("[MLAPI]\nfallback = TFLITE\n[FAULTY]\nAPI framework = MLAPI\nat load = raise")
    with ie.load(add, "faulty", config=config) as session:
        assert (session.route.runtime, session.route.framework) == ("tflite", "internal")


def test_a_fallbacks_faulty_settings_show_at_load(ini, add):
    config = ini("[TFLITE]\nisolation = none\ntimeout = 1")
    with pytest.raises(ie.ConfigError, match="needs a worker"):
        ie.load(add, "faulty", config=config, fallback="tflite")


def about_to_give_up(model, backend="faulty", device=None, **options):
    limits = {"isolation": "process", "give_up_after": 1, "timeout": 1}
    session = ie.load(model, backend, device, **limits, **options)
    os.kill(session.worker_pids[0], signal.SIGSTOP)
    with pytest.raises(ie.InferenceTimeoutError):
        session.run(np.zeros((1, 4), session.inputs[0].dtype))
    return session


def test_giving_up_is_a_crash_error_whatever_failed_before(add):
    with about_to_give_up(add, device="npu,cpu") as session, pytest.raises(ie.RouteGivenUpError):
        session.run([[1, 2, 3, 4]])


def test_ctrl_c_while_a_fallback_loads_does_not_lose_it(add, monkeypatch):
    with about_to_give_up(add, fallback="tflite") as session:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Binding, "open", lambda *_: signal.default_int_handler(2, None))
            session.run([[1, 2, 3, 4]])
        assert session.run([[1, 2, 3, 4]])[0].tolist() == [[3, 4, 5, 6]]


def test_close_does_not_wait_for_a_fallback_to_load(add, monkeypatch):
    session = about_to_give_up(add, fallback="tflite")
    loading, closed, opened, real = threading.Event(), threading.Event(), [], Binding.open

    def slow_open(*arguments):
        loading.set()
        assert closed.wait(30)
        opened.append(real(*arguments))
        return opened[0]

    monkeypatch.setattr(Binding, "open", slow_open)
    with ThreadPoolExecutor(1) as thread:
        run = thread.submit(session.run, [[1, 2, 3, 4]])
        assert loading.wait(30)
        session.close()
        closed.set()
        assert "is closed" in str(run.exception())
    assert opened[0].pids == ()


@pytest.mark.parametrize("float_io", [False, True])
def test_another_file_takes_over_only_if_the_tensors_mean_the_same(tmp_path, float_io):
    require("one")
    for format, scale in (("circle", 1.0), ("tflite", 0.5)):
        graph, quantization = GraphBuilder(format), ie.Quantization(scale)
        x = graph.input("x", [1, 4], "uint8", quantization)
        graph.save(tmp_path / f"m.{format}", [graph.op("ADD", [x, x], quantization=quantization)])
    (tmp_path / "m.yaml").write_text("model: [m.circle, m.tflite]")
    options = {"fallback": "tflite", "float_io": float_io, "verify": "no"}
    with about_to_give_up(tmp_path / "m.yaml", "one", **options) as session:
        if float_io:
            assert session.run([[1, 2, 3, 4]])[0].tolist() == [[2, 4, 6, 8]]
        else:
            with pytest.raises(ie.RouteGivenUpError, match=r'"x" has scale 0\.5.* not scale 1'):
                session.run([[1, 2, 3, 4]])
