"""`run` and `inspect` on what published models carry: signatures, metadata and strings."""

import json

import numpy as np
import pytest
from PIL import Image

from inference_engine.testing import GraphBuilder
from tests.models.handmade import colour_model, two_signatures
from tests.support import cli, quantized_model, shared


@pytest.fixture
def here(tmp_path):
    (tmp_path / "colours.tflite").write_bytes(colour_model())
    two_signatures().save(tmp_path / "two.tflite")
    Image.new("RGB", (1, 1), (250, 100, 0)).save(tmp_path / "pixel.png")
    (tmp_path / "left.csv").write_text("5,7")
    (tmp_path / "right.csv").write_text("1,2")
    return lambda line: cli(*line.split(" "), cwd=tmp_path)


def test_run_normalises_by_metadata_unless_told_otherwise(here):
    result = here("run colours.tflite pixel.png --top 1")
    assert result.stdout == "2.000  green (class 1)\n"
    assert "(pixel - [200, 0, 0]) / [100, 50, 100], as the model's metadata says" in result.stderr
    result = here("run colours.tflite pixel.png --std 100")
    assert result.stdout == 'output "scores" float32[1,3]\n[[2.5 1.  0. ]]\n'
    assert "metadata" not in result.stderr


def test_files_go_by_name(here):
    result = here("run two.tflite left=left.csv right=right.csv --signature subtract")
    assert result.stdout.endswith('"gap" in the signature\n[[14. 15.]]\n')
    assert "warning" not in result.stderr
    result = here("run two.tflite left.csv right.csv --signature subtract")
    assert result.stdout.endswith("[[14. 15.]]\n")


def test_inspect_lists_signatures_and_metadata(here):
    text = " ".join(here("inspect two.tflite --signature subtract").stdout.split())
    assert "negate input 0 x float32[1,2] output 0 minus" in text
    assert "subtract (shown above) input 0 right float32[1,2] input 1 left" in text
    text = " ".join(here("inspect colours.tflite").stdout.split())
    assert "image, mean 200 0 0, std 100 50 100 output 0 scores labels 3: red; green; blue" in text


def test_float_io_takes_and_gives_real_values(here, tmp_path):
    quantized_model(tmp_path / "q.tflite", size=2)
    (tmp_path / "x.csv").write_text("1.5,-2")
    assert "--float-io" in here("run q.tflite x.csv").stderr
    assert here("run q.tflite x.csv --float-io").stdout.endswith("[[ 3. -4.]]\n")


def test_strings_are_printed_and_saved_without_pickles(here, tmp_path):
    graph = GraphBuilder()
    text = graph.input("text", [2], "string")
    backwards = graph.op("GATHER", [text, graph.constant(np.int32([1, 0]))], name="y")
    graph.save(tmp_path / "s.tflite", [backwards])
    (tmp_path / "words.txt").write_text("é\nb\n", "utf-8")
    (output,) = json.loads(here("run s.tflite words.txt --json -o out.npz").stdout)["outputs"]
    assert (output["dtype"], output["values"]) == ("string", ["b", "é"])
    assert np.load(tmp_path / "out.npz")["y"].tolist() == [b"b", "é".encode()]


@pytest.mark.parametrize(
    "line", ["run {0} {0}.csv", "run {0} --labels {0}.json", "run {0} {0}.gone", "inspect {0}"]
)
def test_control_characters_do_not_reach_the_terminal(here, tmp_path, line):
    name, graph = "a\x1b[2J\x9b\x07", GraphBuilder()
    graph.save(tmp_path / name, [graph.op("NEG", [graph.input(name, [1, 2])], name=name)])
    (tmp_path / f"{name}.csv").write_text("1,2")
    (tmp_path / f"{name}.json").write_text(json.dumps([name, name]))
    result = here(line.format(name))
    assert r"a\x1b[2J\x9b\x07" in result.stdout + result.stderr
    assert (result.stdout + result.stderr).replace("\n", "").isprintable()


def test_field_cases():
    model = shared("vision/mobilenet_float_metadata.tflite")
    score, label = cli("run", model, shared("vision/burger.jpg"), "--top", 1).stdout.split("  ")
    assert (float(score), label) == (pytest.approx(0.988, abs=0.01), "cheeseburger (class 934)\n")
    case = shared("cases/field/text-as-raw")
    assert "[[10.2  7.   2.8  0.4]]" in cli("run", case / "model.tflite", case / "row.csv").stdout
    text = cli("inspect", shared("vision/coco_ssd_metadata.tflite")).stdout
    assert text.count("unknown until loaded") == 4
    case = shared("cases/field/labels-off-by-one")
    assert cli("run", case / "model.yaml", case / "picture.png").stderr.count("4 labels for 3") == 1
