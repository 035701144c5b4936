"""nnpackages whose edges convert, and whose models need different backends."""

import json

import numpy as np
import pytest

import inference_engine as ie
from tests.doubles.npu_engine import build_npu_engine
from tests.doubles.stand_in import Controls, write_model
from tests.support import add_model, quantized_model, require, shared


@pytest.fixture
def chained(tmp_path):
    """Writes the manifest of a package in which each of these models feeds the next."""

    def write(*names):
        edges = [{"from": f"{n}:0:0", "to": [f"{n + 1}:0:0"]} for n in range(len(names) - 1)]
        ports = {"pkg-inputs": ["0:0:0"], "pkg-outputs": [f"{len(names) - 1}:0:0"]}
        manifest = {"models": names, "model-connect": edges, **ports}
        (tmp_path / "metadata").mkdir(exist_ok=True)
        (tmp_path / "metadata" / "MANIFEST").write_text(json.dumps(manifest))
        return tmp_path

    return write


@pytest.mark.parametrize("name", ["quantised-edge", "rank-edge"])
@pytest.mark.parametrize("backend", ["tflite", pytest.param("one", marks=pytest.mark.slow)])
def test_the_packages_that_onert_runs_give_its_answer(name, backend):
    require(backend)
    with ie.load(shared(f"cases/field/nnpackage-edges/{name}"), backend) as session:
        assert session.run([[1, 2, 3, 4]])[0].ravel().tolist() == [8, 16, 24, 32]


def test_an_edge_quantises_rounds_and_saturates(chained, tmp_path):
    add_model(tmp_path / "add.tflite")
    quantized_model(tmp_path / "twice.tflite")
    with ie.load(chained("add.tflite", "twice.tflite", "add.tflite"), "tflite") as session:
        # 3.2 is stored as 3, and -1000 as (-128 - 10) * 0.5.
        assert session.run([[1.2, -4, 0, -1002]])[0].tolist() == [[8, -2, 6, -136]]
        assert session.route.shares == {"tflite": 3}


@pytest.mark.parametrize(
    ("first", "second", "given", "result"),
    [
        ((1, 4), (1, 2, 2), (1, 4), (1, 2, 2)),
        ((-1, 4), (1, -1, -1), (3, 4), (1, 3, 4)),
        ((-1, 2, 2), (-1, 4), (3, 2, 2), (3, 4)),
        ((-1, 4), (1, 1, 1, 4), (3, 4), None),
    ],
)
def test_an_edge_changes_the_rank_and_keeps_the_order(
    chained, tmp_path, first, second, given, result
):
    add_model(tmp_path / "a.tflite", first)
    add_model(tmp_path / "b.tflite", second)
    x = np.arange(np.prod(given), dtype=np.float32).reshape(given)
    with ie.load(chained("a.tflite", "b.tflite"), "tflite") as session:
        if result is None:
            with pytest.raises(ie.InputError, match=r"takes only float32\[1,1,1,4\]"):
                session.run(x)
        else:
            assert session.run(x)[0].tolist() == (x + 4).reshape(result).tolist()


def test_an_edge_between_different_counts_is_refused(chained, tmp_path):
    add_model(tmp_path / "a.tflite")
    add_model(tmp_path / "b.tflite", (1, 1, 5))
    with pytest.raises(ie.ModelError, match="faulty metadata/MANIFEST"):
        ie.load(chained("a.tflite", "b.tflite"))


@pytest.mark.parametrize("asked", [{}, {"device": "npu"}, {"backend": "triv2", "verify": "yes"}])
def test_each_model_of_a_mixed_package_runs_on_a_backend_that_reads_it(
    chained, tmp_path, monkeypatch, ini, asked
):
    config, controls = ini(build_npu_engine(tmp_path).ini), Controls(tmp_path, monkeypatch)
    write_model(tmp_path / "npu.tvn")  # y = 2x + 1, from uint8[1,2,3,1] to uint8[1,1,1,6].
    add_model(tmp_path / "in.tflite", (6,))
    package = chained("in.tflite", "npu.tvn")
    with ie.load(package, config=config, **asked) as session:
        # The edge stores 2 as 2 / 0.5 + 3.
        assert session.run([0, 1, 2, 3, 4, 5])[0].ravel().tolist() == [15, 19, 23, 27, 31, 35]
        assert any("does not read the" in reason for reason in session.route.reasons)
    assert controls.calls("runNPU_model")
    with pytest.raises(ie.BackendUnavailableError, match=r"npu\.tvn.*This platform has no NPU"):
        ie.load(package, "tflite")
