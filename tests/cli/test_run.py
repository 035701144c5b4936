import json
import platform

import numpy as np
import pytest

from inference_engine.testing import GraphBuilder
from tests.support import DIGITS, cli, shared

X = np.array([[1, 2, 3, 4]], np.float32)


def test_the_parrot_is_a_macaw():
    model, labels = (
        shared("models/mobilenet_v1_0.25_128_quant.tflite"),
        "models/imagenet_labels.txt",
    )
    flags = ["--backend", "tflite", "--top", 3, "--labels", shared(labels)]
    result = cli("run", model, shared("inputs/parrot.jpg"), *flags)
    score, label = result.stdout.splitlines()[0].split(maxsplit=1)
    assert label == "macaw (class 89)"
    # Arm's kernels round otherwise.
    assert float(score) == pytest.approx(0.762, abs=0 if platform.machine() == "x86_64" else 0.05)
    assert len(result.stdout.splitlines()) == 3


@pytest.mark.parametrize(
    "arguments",
    [
        ["digits.yaml", "seven.png"],
        ["digits.tflite", "seven.png", "--mean", 0, "--std", 255, "--labels", "labels.txt"],
    ],
)
def test_the_route_and_the_preprocessing_are_stated(arguments):
    result = cli("run", *arguments, cwd=DIGITS)
    assert result.stdout.splitlines()[0].endswith("seven (class 7)")
    assert "route: tflite/cpu -> Internal -> tflite" in result.stderr
    assert "resized from 64x64 to 8x8 (antialias), grey, NHWC, (pixel - 0) / 255" in result.stderr


@pytest.mark.parametrize(
    "write",
    [
        lambda file: np.save(file, X),
        lambda file: np.save(file, X[0].astype(">f8")),
        lambda file: np.savez(file, other=0, x=X),
        lambda file: np.savez(file, x0=X, y0=0),
        lambda file: np.savez_compressed(file, anything=X),
        lambda file: file.write(X.tobytes()),
    ],
)
def test_input_files_are_told_by_content(add, tmp_path, write):
    with open(tmp_path / "input", "wb") as file:
        write(file)
    report = json.loads(cli("run", add, tmp_path / "input", "--json", "-s", "threads=2").stdout)
    assert report["outputs"][0]["values"] == [[3, 4, 5, 6]]
    assert report["route"]["options"]["threads"] == 2


def test_several_inputs_and_saved_outputs(tmp_path):
    graph = GraphBuilder()
    a, b = graph.input("a", [1]), graph.input("b", [1])
    outputs = [graph.op("SUB", [a, b], name="file"), graph.op("DIV", [a, b], name="x/y:0")]
    model = graph.save(tmp_path / "m.tflite", outputs)
    np.save(tmp_path / "a.npy", [5.0])
    np.save(tmp_path / "b.npy", [0.0])
    np.savez(tmp_path / "both.npz", b=[0.0], a=[5.0])
    plain = cli("run", model, "a.npy", "b.npy", "--output", "out", cwd=tmp_path)
    assert plain.stdout == 'output "file" float32[1]\n[5.]\noutput "x/y:0" float32[1]\n[inf]\n'
    with np.load(tmp_path / "out") as saved:
        assert {name: saved[name].item() for name in saved} == {"file": 5, "x/y:0": np.inf}
    report = json.loads(cli("run", model, "both.npz", "--json", cwd=tmp_path).stdout)
    assert [output["values"] for output in report["outputs"]] == [[5], ["inf"]]


def test_labels_that_do_not_match_the_scores_are_pointed_out(add, tmp_path):
    (tmp_path / "labels").write_text("a\nb\nc\n")
    result = cli("run", add, "--labels", tmp_path / "labels")
    assert "3 labels for 4 scores" in result.stderr
    assert "seeded random values" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["absent.tflite"], 1, "absent.tflite does not exist"),
        (["add.tflite", "absent.npy"], 1, "absent.npy cannot be read"),
        (["add.tflite", "short.raw"], 1, 'has 3 bytes where input "x" float32[1,4] needs 16'),
        (["add.tflite", "objects.npy"], 1, "not a sound .npy"),
        (["add.tflite", "other.npz"], 1, "holds p and q, but the model's inputs are x"),
        (["add.tflite", "short.raw", "short.raw"], 1, "takes 1 input"),
        ([DIGITS / "digits.yaml", "cut.png"], 1, "cut.png cannot be read"),
        (["add.tflite", "--device", "npu"], 1, "no NPU"),
        (["add.tflite", "--config", "short.raw"], 1, "short.raw:1:"),
        (["add.tflite", "--output", "no/folder.npz"], 1, "cannot be written"),
        (["add.tflite", "--backend", "tflit"], 2, "Did you mean tflite"),
        (["add.tflite", "--device", "tpu"], 2, "not a device"),
        (["add.tflite", "--set", "threads=x"], 2, "not a whole number"),
        (["add.tflite", "--set", "float io=yes"], 2, "not an INI key"),
        (["add.tflite", "--output", "./add.tflite"], 2, "would overwrite"),
        (["add.tflite", "--std", "0"], 2, "other than 0"),
        (["add.tflite", "--top", "0"], 2, "--top"),
        ([], 2, "MODEL"),
    ],
)
def test_an_expected_error_is_a_few_plain_lines(add, tmp_path, arguments, status, words):
    (tmp_path / "short.raw").write_bytes(b"abc")
    (tmp_path / "cut.png").write_bytes((DIGITS / "seven.png").read_bytes()[:80])
    np.save(tmp_path / "objects.npy", np.array([{}]))
    np.savez(tmp_path / "other.npz", p=X, q=X)
    result = cli("run", *arguments, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (status, "")
    assert words in result.stderr
    assert "Traceback" not in result.stderr
