import os
import shutil

import numpy as np
import pytest

import inference_engine as ie
from tests.support import add_model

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
