"""What crosses to a worker arrives as it was, and a model crosses without a copy."""

import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import inference_engine as ie
from inference_engine.isolation.supervisor import Worker
from inference_engine.runner import Model, Runner, RunnerSpec
from inference_engine.testing import GraphBuilder
from tests.isolation.helpers import holdings
from tests.support import shared


class Echo(Runner):
    def __init__(self, model, device, options):
        self.info = {"files": {name: each[-3:].decode() for name, each in model.external.items()}}

    def run(self, inputs, out=None):
        return [array.copy() for array in inputs]

    def run_entry(self, name, inputs):
        return [np.array([name], object), *(array * 2 for array in inputs)]


def echo(**fields):
    spec = RunnerSpec(
        runner="tests.isolation.test_crossing:Echo", model=Model(format="x", **fields)
    )
    return Worker("echo").open(spec, owner=True)


def test_strings_cross_as_the_kind_that_they_were():
    items = st.binary() | st.text(st.characters(exclude_categories=()))

    @given(st.lists(items, max_size=6), st.sampled_from([(-1,), (1, -1)]), st.booleans())
    def check(words, shape, alone):
        strings = np.array(words, object).reshape(shape if words else (0, 2))
        inputs = [strings] if alone else [np.arange(len(words)), strings, np.array("é\0", object)]
        for _ in range(2):
            outputs = runner.run(inputs)
            assert [(a.dtype, a.shape, a.tolist()) for a in outputs] == [
                (a.dtype, a.shape, a.tolist()) for a in inputs
            ]

    with echo() as runner:
        check()


def test_another_entry_point_never_answers_for_the_main_one():
    x = np.arange(3.0)
    with echo() as runner:
        for _ in range(2):
            assert [[a.tolist() for a in runner.run([x])] for _ in range(2)] == [[[0, 1, 2]]] * 2
            for name in ("double", "twice"):
                assert [a.tolist() for a in runner.run_entry(name, [x])] == [[name], [0, 2, 4]]


def test_published_strings_and_shared_variables_work_in_a_worker():
    with ie.load(shared("cases/field/strings/lookup.tflite"), "mlapi") as session:
        assert session.run(np.array(["a", "z", "b"]))[0].tolist() == [1, -1, 2]
    with ie.load(shared("cases/field/strings/label.tflite"), "mlapi") as session:
        assert session.run([[0, 9, 1]])[0].tolist() == [b"dog"]
    model = shared("cases/field/converter-signatures/shared-state.tflite")
    with ie.load(model, "mlapi", signature="step") as session:
        x = np.ones(session.inputs[0].smallest_shape, np.float32)
        session.infer({"x": 40 * x}, signature="restore")
        assert [session.run(x)[0].flat[0] for _ in range(2)] == [41, 42]


def test_more_files_than_one_message_holds_keep_their_names(monkeypatch):
    monkeypatch.setattr("inference_engine._util.contents.SHARED_FROM", 1)
    before, files = holdings(), {f"w{n}": f"{n:03}" for n in range(300)}
    with echo(data=b"x", external={name: text.encode() for name, text in files.items()}) as runner:
        assert runner.info["files"] == files
    del runner
    assert holdings() == before


@pytest.mark.parametrize("form", ["path", pytest.param("bytes", marks=pytest.mark.slow)])
def test_a_worker_reads_the_apps_copy_of_a_model(tmp_path, cache, form):
    graph = GraphBuilder()
    table = np.arange(8 << 20, dtype=np.float32).reshape(-1, 64)
    rows = graph.op("GATHER", [graph.constant(table), graph.input("row", [1], "int32")])
    path = graph.save(tmp_path / "table.tflite", [rows])

    def private_mib(pid):
        status = Path(f"/proc/{pid}/status").read_text()
        return int(status.partition("RssAnon:")[2].split()[0]) / 1024

    with ie.load(path if form == "path" else Path(path).read_bytes(), "mlapi") as session:
        os.truncate(path, 0)
        for _ in range(2):
            np.testing.assert_array_equal(session.run(np.int32([9000]))[0], table[9000:9001])
            with echo() as empty:
                assert private_mib(session.worker_pids[0]) - private_mib(empty.pids[0]) < 16
            os.kill(session.worker_pids[0], 9)
