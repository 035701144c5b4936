"""No command writes over what it reads, misnames what it writes, or lets a name forge a line."""

import os
import shutil

import numpy as np
import pytest

from inference_engine import InputError, TensorSpec
from inference_engine.models.scores import best_of
from inference_engine.testing import GraphBuilder
from tests.support import DIGITS, cli, require, shared


@pytest.mark.parametrize(
    "call",
    [
        "bench digits.tflite --trace link.json",
        "run digits.yaml seven.png --output link.npz",
        "run digits.yaml . --output labels.txt",
        "predict digits.yaml seven.png --output labels.txt",
        "predict digits.yaml seven.png --output digits.tflite",
        "predict digits.yaml seven.png --draw ./seven.png",
        "tune digits.yaml --write --config digits.yaml",
    ],
)
def test_nothing_that_is_read_is_overwritten(tmp_path, call):
    home = shutil.copytree(DIGITS, tmp_path / "digits", ignore=shutil.ignore_patterns("_*"))
    os.link(home / "digits.tflite", home / "link.json")
    (home / "link.npz").symlink_to("digits.tflite")
    before = {path: path.read_bytes() for path in home.iterdir()}
    result = cli(*call.split(), cwd=home)
    assert (result.returncode, "overwrite" in result.stderr) == (2, True), result.stderr
    assert {path: path.read_bytes() for path in home.iterdir()} == before


def test_an_extension_is_honoured_or_refused(add, tmp_path):
    np.save(given := tmp_path / "x.npy", np.float32([[1, 2, 3, 4]]))
    assert cli("run", add, given, "-o", tmp_path / "y.npy").returncode == 0
    assert np.load(tmp_path / "y.npy").tolist() == [[3, 4, 5, 6]]
    for command, flag in (("run", "--output"), ("bench", "--trace")):
        assert cli(command, add, given, flag, tmp_path / "y.csv").returncode == 2
    assert not (tmp_path / "y.csv").exists()


@pytest.mark.parametrize("call", ["explain", "plan", "bench -r 1", "inspect", "run absent\nFORGED"])
def test_a_line_break_in_a_name_forges_no_line(tmp_path, call):
    graph = GraphBuilder()
    x = graph.input("x\nFORGED", [1, 4])
    path = graph.save(tmp_path / "m\nFORGED.tflite", [graph.op("NEG", [x], name="y\nFORGED")])
    command, *rest = call.split(" ")
    result = cli(command, path, *rest)
    lines = (result.stdout + result.stderr).splitlines()
    assert any("\\nFORGED" in line for line in lines)
    assert not any(line.lstrip().startswith("FORGED") for line in lines)


def test_bench_times_a_dynamic_model_at_a_size_that_it_states(tmp_path):
    graph = GraphBuilder()
    path = graph.save(tmp_path / "m.tflite", [graph.op("NEG", [graph.input("x", [1, -1, -1, 3])])])
    assert "as float32[1,64,64,3]" in cli("bench", path, "-r", 1).stderr


def test_scores_are_ranked_and_never_the_predicted_classes(tmp_path):
    graph = GraphBuilder()
    x = graph.input("x", [2, 3])
    best = graph.tensor("label", [2], "int64")
    graph.operator("ARG_MAX", [x, graph.constant(np.int32(1))], [best], outputType=4)
    path = graph.save(tmp_path / "m.tflite", [best, graph.op("ABS", [x])])
    (tmp_path / "x.csv").write_text("0,0,0.9\n0.2,0.7,0\n")
    lines = cli("run", path, tmp_path / "x.csv", "--top", 1).stdout.splitlines()
    assert lines == ["row 0: 0.900  class 2", "row 1: 0.700  class 1"]


def ranked(*outputs, labels=()):
    arrays = [each if isinstance(each, np.ndarray) else np.float32(each) for each in outputs]
    specs = [TensorSpec(f"y{n}", each.shape, each.dtype) for n, each in enumerate(arrays)]
    return best_of(specs, arrays, 1, labels)[0]["index"]


@pytest.mark.parametrize(
    "outputs",
    [
        ([[0.7, 0.2, 0.1]], np.int64([[2, 1, 0]])),
        (np.int64([[0]]), [[0.7]]),
        ([[9, 1, 1, 1]], [[0.1, 0.2, 0.7]]),
        ([[2.0]],),
    ],
    ids=["a TopK", "a class and its chance", "an embedding and scores", "classes as floats"],
)
def test_numbers_that_may_not_be_scores_by_class_are_not_ranked(outputs):
    with pytest.raises(InputError, match="no top classes"):
        ranked(*outputs)


def test_labels_choose_among_rows():
    assert ranked([[9, 1, 1, 1]], [[0.1, 0.2, 0.7]], labels=("a", "b", "c")) == 2


def test_the_published_tabular_models():
    require("onnxruntime")
    home = shared("cases/sklearn")
    call = ["--labels", "iris.txt", "--top", 1]
    assert (
        cli("run", "iris_lr_nozip.onnx", "virginica3.csv", *call, cwd=home).stdout.count(
            "virginica"
        )
        == 3
    )
    lines = cli("run", "iris_df.onnx", "iris_df.csv", *call, cwd=home).stdout.splitlines()
    assert [line.split()[3] for line in lines] == ["setosa", "versicolor", "virginica"]


@pytest.mark.parametrize(
    ("text", "status"),
    [
        ("[TFLITE]\ntimout = 1", 1),
        ("[TFLIT]\ntimeout = 1", 1),
        ("[TFLITE]\nverification = strict", 1),
        ("[NPU]\ntype = TRIV2", 1),
        ("[DEFAULT]\nbackend = ONE", 1),
        ("[model models/a.tflite]\nthreads = 1", 1),
        ("[camera]\nwhite balance = 5", 0),
    ],
)
def test_lint_fails_on_a_near_miss(ini, text, status):
    assert cli("doctor", "--lint", "-c", ini(text)).returncode == status


def test_one_run_does_not_replace_a_folders_rows(add, tmp_path):
    (folder := tmp_path / "samples").mkdir()
    np.save(folder / "x.npy", np.float32([[1, 2, 3, 4]]))
    rows = tmp_path / "rows"
    assert cli("run", add, folder, "-o", rows).returncode == 0
    before = rows.read_bytes()
    assert cli("run", add, folder / "x.npy", "-o", rows).returncode == 2
    assert rows.read_bytes() == before


def test_no_folder_is_made_under_a_pictures_name(tmp_path):
    result = cli("predict", DIGITS / "digits.yaml", DIGITS, "--draw", tmp_path / "out.png")
    assert (result.returncode, "names a folder" in result.stderr) == (2, True)


def test_a_models_weights_among_the_samples_are_no_sample(tmp_path):
    require("onnxruntime")
    import onnx

    from tests.onnx_models import over

    x, model = np.ones((1, 512), np.float32), tmp_path / "m.onnx"
    proto = onnx.load_from_string(over("y = Add(a, w)", [x], w=x))
    onnx.save(proto, model, save_as_external_data=True, location="m.onnx_data")
    np.save(tmp_path / "x.npy", x)
    assert "1 of 1 samples, 0 failed" in cli("run", model, tmp_path).stderr
