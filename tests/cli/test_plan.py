import json

import pytest

from inference_engine.testing import GraphBuilder
from tests.support import cli


@pytest.fixture
def split(install_plugin, ini, tmp_path):
    """The arguments for a model whose first result is read by two segments of another backend."""
    install_plugin("doubles", module="tests.plans.doubles")
    builder = GraphBuilder()
    first = builder.op("NEG", [builder.input('say "x"', [1, 100])], name="first")
    second = builder.op("NEG", [builder.op("ABS", [first], name="abs")], name="second")
    model = builder.save(tmp_path / "m.tflite", [builder.op("ADD", [first, second], name="y")])
    config = ini("[ALPHA]\nrefuses = ABS\nop fallback = TFLITE\nop backends = ADD:TFLITE")
    return ["plan", model, "--backend", "alpha", "--config", config]


def test_plan_shows_segments_moves_transfers_and_the_arena(split):
    result = cli(*split)
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert result.returncode == 0
    for line in [
        "0 alpha m.tflite 0",
        "3 tflite m.tflite 3",
        "1 ABS tflite alpha refuses it: no such kernel",
        "3 ADD tflite op backends pins ADD:TFLITE",
        "alpha -> tflite float32[1,100] 400 first",
        "Arena: 1,344 bytes; at most 1,200 are live.",
    ]:
        assert line in lines


def test_a_tensor_is_transferred_once_to_each_other_backend(split):
    report = json.loads(cli(*split, "--json").stdout)
    assert [(each["tensor"], each["source"], each["target"]) for each in report["transfers"]] == [
        ("first", "alpha", "tflite"),
        ("abs", "tflite", "alpha"),
        ("second", "alpha", "tflite"),
    ]
    assert [segment["operators"] for segment in report["segments"]] == [[0], [1], [2], [3]]
    assert report["route"]["shares"] == {"alpha": 2, "tflite": 2}


def test_no_transfer_joins_segments_of_one_backend(split):
    report = json.loads(cli(*split, "--json", "--set", "op_backends=none").stdout)
    assert [segment["operators"] for segment in report["segments"]] == [[0], [1], [2, 3]]
    assert [each["source"] for each in report["transfers"]] == ["alpha", "tflite"]


def test_dot_draws_the_plan_and_quotes_names(split):
    lines = [line.strip() for line in cli(*split, "--dot").stdout.splitlines()]
    assert (lines[0], lines[-1]) == ("digraph plan {", "}")
    assert r'input0 [label="say \"x\"", shape=ellipse];' in lines
    assert 'segment0 -> segment3 [label="float32[1,100]", color=red, style=bold];' in lines
    assert 'segment3 -> output0 [label="float32[1,100]"];' in lines


def test_a_model_that_needs_no_plan_is_said_to(add):
    assert "add.tflite needs no plan: tflite takes it whole." in cli("plan", add).stdout
    report = json.loads(cli("plan", add, "--json").stdout)
    assert (report["planned"], report["arena_bytes"], report["transfers"]) == (False, 0, [])


def test_a_refusal_exits_1_and_a_wrong_call_2(split):
    refused = cli(*split, "--set", "refuses=NEG ABS")
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "error: alpha can take no operator of m.tflite" in refused.stderr
    assert cli(*split, "--dot", "--json").returncode == 2
