"""compare --truth and --min-accuracy."""

import json
import shutil

import numpy as np
import pytest

from inference_engine.errors import InputError
from inference_engine.session.loader import Loader
from inference_engine.tools.compare import compare
from inference_engine.tools.truth import read_truth
from tests.support import DIGITS, add_model, cli

LABELS = ("ant", "Bee", "tabby, tabby cat", "0")
FILES = ["ant/1.npy", "bee/2.npy", "tabby_cat/deep/3.npy"]
RIGHT = dict(zip(FILES, [{0}, {1}, {2}], strict=True))


@pytest.fixture
def truth(tmp_path):
    def read(text=None, files=FILES, labels=LABELS, encoding="utf-8"):
        if text is not None:
            (tmp_path / "t.csv").write_bytes(text.encode(encoding))
        source = "folders" if text is None else str(tmp_path / "t.csv")
        paths = [str(tmp_path / "set" / name) for name in files]
        return read_truth(source, str(tmp_path / "set"), paths, labels, 4)

    return read


def test_a_folder_names_a_label_and_else_a_number(truth):
    assert truth() == RIGHT
    assert truth(files=["0/a.npy", "02/b.npy", "loose.npy"]) == {"0/a.npy": {3}, "02/b.npy": {2}}
    assert truth(files=["crane/a.npy"], labels=["crane", "x", "crane", "y"]) == {
        "crane/a.npy": {0, 2}
    }


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("ant/1.npy,ant\nbee/2.npy,BEE\ntabby_cat/deep/3.npy,\"tabby, tabby cat\"\n", "utf-8"),
        ("My set\r\n\r\nFile;Label;\r\nant\\1.npy;ant;\r\nbee\\2.npy;1;\r\n"
         "tabby_cat\\deep\\3.npy;tabby;\r\n;;\r\n", "utf-8-sig"),
        ("Class\tid\tpath\nant\t7\tset/ant/1.npy\nbee\t8\t./bee/2.npy\n"
         "2\t9\ttabby_cat/deep/3.npy", "utf-16"),
        ("ant/1.npy ant\nbee/2.npy 1\ntabby_cat/deep/3.npy 2\n", "utf-8"),
    ],
)  # fmt: skip
def test_a_table_reads_the_same_however_it_was_saved(truth, text, encoding):
    assert truth(text, encoding=encoding) == RIGHT


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("ant/1.npy,bees", "no class of the model. Did you mean Bee"),
        ("ant/1.npy,4", "no class"),
        ("ant/9.npy,ant", "t.csv:1 names no sample"),
        ("ant/1.npy,ant,bee", "needs one label"),
        ("ant/1.npy,ant\nant/1.npy,bee", "t.csv:2 gives ant/1.npy a second label"),
        ("file,label", "gives no file"),
    ],
)
def test_a_table_that_is_wrong_names_the_cause(truth, text, words):
    with pytest.raises(InputError, match=words):
        truth(text)


@pytest.mark.slow
def test_accuracy_is_each_routes_own_and_gates_the_exit_status(add, tmp_path, install_plugin):
    """The model's best class is that of the largest value, and the route reverses large inputs."""
    install_plugin("mimic", module="tests.doubles.mimic_plugin")
    for name, values in {
        "a/1": [9, 1, 2, 3],
        "a/2": [1, 2, 3, 9],
        "b/3": [1, 9, 2, 3],
        "b/4": [1, 999, 2, 3],
    }.items():
        (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / "set" / name, np.float32(values))
    (tmp_path / "labels.txt").write_text("a\nb\nc\nd\n")
    call = (
        "compare",
        add,
        tmp_path / "set",
        "--truth",
        "folders",
        "--labels",
        tmp_path / "labels.txt",
    )
    report = json.loads(cli(*call, "-b", "mimic", "-s", "fault=reversed", "--json").stdout)
    assert [report["routes"][0][key] for key in ("correct", "accuracy", "same_top1")] == [2, 0.5, 3]
    passing, failing = (cli(*call, "-b", "mimic", "--min-accuracy", m) for m in (0.75, 0.76))
    assert (passing.returncode, failing.returncode) == (0, 1)
    assert "top-1 agreement" in passing.stdout and "75.0% (3/4)" in passing.stdout
    assert "mimic/cpu is below the accuracy of 76.0%" in failing.stderr


def test_accuracy_uses_the_descriptors_preprocessing_and_labels(tmp_path):
    for label in ("seven", "one"):
        (tmp_path / "set" / label).mkdir(parents=True)
        shutil.copy(DIGITS / "seven.png", tmp_path / "set" / label)
    loader = Loader()
    source, folder = loader.read(DIGITS / "digits.yaml"), [str(tmp_path / "set")]
    report = compare(
        loader, source, folder, backend="tflite", device="cpu", truth="folders", min_accuracy=0.9
    )
    assert (report.accuracy(report.rows[0]), report.passed) == (0.5, False)


@pytest.mark.parametrize(
    ("labels", "decode", "samples"),
    [
        ("[background, a, b]", "{background: 0}", {"a": [0.5, 0.3, 0.2], "b": [0.5, 0.2, 0.3]}),
        ("[other, a, b]", "{classes: [a, b]}", {"a": [0.5, 0.3, 0.2], "b": [0.5, 0.2, 0.3]}),
        ("[a, b]", "{}", {"a": [0.2], "b": [0.8]}),
        ("[a, b]", "{activation: sigmoid}", {"a": [-3], "b": [0.2]}),
    ],
)
def test_accuracy_takes_the_class_that_an_app_would_get(tmp_path, labels, decode, samples):
    add_model(tmp_path / "m.tflite", (1, len(samples["a"])), amount=0)
    (tmp_path / "m.yaml").write_text(f"model: m.tflite\nlabels: {labels}\ndecode: {decode}")
    for name, scores in {"a/1": samples["a"], "b/1": samples["b"], "b/2": samples["a"]}.items():
        (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / "set" / name, np.float32(scores))
    loader = Loader()
    source, folder = loader.read(tmp_path / "m.yaml"), [str(tmp_path / "set")]
    report = compare(loader, source, folder, backend="tflite", device="cpu", truth="folders")
    assert (report.rows[0].correct, report.inputs) == (2, 3)


def test_labels_that_differ_by_a_sign_stay_apart(truth):
    assert truth(files=["a-/1.npy"], labels=["A+", "A-", "B", "C"]) == {"a-/1.npy": {1}}


def test_the_best_title_counts_and_a_row_may_have_no_label(truth):
    text = "file,target,label\na.npy,9,y\nb.npy,9,\n"
    assert truth(text, files=["a.npy", "b.npy"], labels=list("xyzw")) == {"a.npy": {1}}
