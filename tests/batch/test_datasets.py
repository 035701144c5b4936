import io
import json
import os
import shutil
import threading

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

import inference_engine as ie
from inference_engine.batch.folders import Tally, run_folder
from inference_engine.pictures.preprocess import Preprocess
from inference_engine.tensors import Quantization
from inference_engine.testing import GraphBuilder
from tests import batches
from tests.batches import answers, read_rows, sums, write_samples, x
from tests.doubles.faulty_runner import trigger
from tests.models.handmade import colour_model
from tests.support import DIGITS, add_model, counter_model

gate = batches.gate


@pytest.fixture
def folder(tmp_path):
    return write_samples(tmp_path / "set", range(5))


def test_each_sample_gets_a_row_in_order_that_names_its_route(add, tmp_path, ini):
    stream, seen = io.StringIO(), []
    folder, config = write_samples(tmp_path / "set", range(200)), ini("[TFLITE]\ntimeout = 60")
    tally = run_folder(add, folder, stream, jobs=2, config=config, progress=seen.append)
    rows = list(map(json.loads, stream.getvalue().splitlines()))
    assert answers(rows) == sums(range(200))
    assert all(r["route"].startswith("tflite/cpu") and "in a worker" in r["route"] for r in rows)
    assert [each.written for each in seen] == list(range(201))
    assert tally == Tally(total=200, resumed=0, written=200, failed=0)


def test_a_descriptor_gives_the_preprocessing_and_the_labels(tmp_path, output):
    shutil.copy(DIGITS / "seven.png", tmp_path)
    run_folder(DIGITS / "digits.yaml", tmp_path, output)
    ((best, *others),) = [row["top"] for row in read_rows(output)]
    label = (DIGITS / "labels.txt").read_text().splitlines()[7]
    assert (best["index"], best["label"], len(others)) == (7, label, 4)


@pytest.fixture
def red(tmp_path):
    """A model that gives back one quantised pixel, and a folder with a picture in dark red."""
    graph = GraphBuilder()
    pixel = graph.input("pixel", [1, 1, 1, 3], "uint8", Quantization(1 / 128, 128))
    (tmp_path / "red").mkdir()
    Image.new("RGB", (4, 4), (192, 0, 0)).save(tmp_path / "red" / "red.png")
    return graph.save(tmp_path / "pixel.tflite", [pixel]), tmp_path / "red"


@pytest.mark.parametrize(
    ("options", "pixel"),
    [
        ({}, [192, 0, 0]),
        ({"float_io": True}, [0.5, -1, -1]),
        ({"preprocess": Preprocess(color="BGR", size=1)}, [0, 0, 192]),
        ({"preprocess": Preprocess(mean=64, std=256), "float_io": True}, [0.5, -0.25, -0.25]),
    ],
)
def test_a_picture_reaches_the_model_as_it_was_meant(red, output, options, pixel):
    run_folder(*red, output, **options)
    assert read_rows(output)[0]["outputs"][0]["values"] == [[[pixel]]]


@pytest.mark.parametrize(
    ("steps", "complaint"),
    [
        (Preprocess(mean=(1, 2)), "mean has 2 values"),
        (Preprocess(size=(2, 2)), "asks for the size"),
        ({"mean": 1}, "preprocess must be"),
    ],
)
def test_preprocessing_that_fits_no_picture_is_an_error_and_no_row(red, output, steps, complaint):
    output.touch()
    with pytest.raises(ie.InferenceEngineError, match=complaint):
        run_folder(*red, output, preprocess=steps)
    assert read_rows(output) == []


def test_labels_may_be_a_file(red, output, tmp_path):
    (tmp_path / "names.txt").write_text("red\ngreen\nblue\n")
    run_folder(*red, output, labels=str(tmp_path / "names.txt"))
    assert [best["label"] for best in read_rows(output)[0]["top"]] == ["red", "green", "blue"]


def test_labels_that_do_not_fit_stop_the_run(add, folder, output):
    with pytest.raises(ie.ModelError, match="3 labels for 4 scores"):
        run_folder(add, folder, output, labels=list("abc"))
    assert read_rows(output) == []


def test_a_changed_sample_is_redone_and_its_row_replaced(add, tmp_path, output):
    folder = write_samples(tmp_path / "few", range(4))
    run_folder(add, folder, output)
    output.chmod(0o600)
    changed = sorted(folder.iterdir())[1]
    before = changed.stat()
    np.save(changed, x(40))
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert run_folder(add, folder, output) == Tally(4, 3, 1, 0)
    assert [value for _, value in answers(read_rows(output))] == [2, 42, 4, 5]
    assert output.stat().st_mode & 0o777 == 0o600
    assert run_folder(add, folder, output) == Tally(4, 4, 0, 0)


def test_samples_do_not_share_a_models_state(tmp_path, folder, output):
    run_folder(counter_model(tmp_path / "sum.tflite"), folder, output)
    assert [value for _, value in answers(read_rows(output))] == [0, 1, 2, 3, 4]


def test_bad_files_and_crashes_are_rows(add, folder, output, faulty):
    (folder / "0000.npy").write_bytes(b"\x93NUMPY cut short")
    np.save(folder / "0001.npy", trigger("segfault"))
    np.save(folder / "0002.npy", trigger("abort"))
    (folder / "0003.png").symlink_to("nowhere")
    tally = run_folder(add, folder, output, "faulty", isolation="process", give_up_after=1)
    rows = read_rows(output)
    kinds = ["InputError", "BackendCrashError", "BackendCrashError", 5, "InputError", 6]
    assert [value for _, value in answers(rows)] == kinds
    assert rows[0]["error"].startswith("0000.npy is not a sound .npy file")
    assert tally.failed == 4
    assert run_folder(add, folder, output, "faulty") == Tally(6, 6, 0, 4)


def test_a_lost_device_stops_the_run_rather_than_failing_every_sample(add, folder, output, gate):
    np.save(folder / "0001.npy", trigger("segfault"))
    gate.shut(0)

    def unplug_once_loaded():
        gate.wait_until_held()
        gate.unplug()
        gate.open()

    threading.Thread(target=unplug_once_loaded).start()
    options = {"backend": "gated", "gate": gate.path, "isolation": "process"}
    with pytest.raises(ie.BackendUnavailableError, match="unplugged"):
        run_folder(add, folder, output, **options)
    gate.plug_in()
    assert run_folder(add, folder, output, **options) == Tally(5, 2, 3, 1)


def test_rows_are_strict_json_whatever_the_values(add, tmp_path, output):
    np.save(tmp_path / "a.npy", np.array([[np.nan, np.inf, -np.inf, 0]], np.float32))
    run_folder(add, tmp_path, output)
    assert read_rows(output)[0]["outputs"] == [{"name": "y", "values": [["nan", "inf", "-inf", 2]]}]


def test_odd_names_survive_a_run_and_a_resume(add, tmp_path, output):
    names = sorted([" a ", '"\\', "-x", "a\nb", "a\u2028b", "猫😀", "\udcff\udcfe", "n" * 255])
    (folder := tmp_path / "set").mkdir()
    for name in names:
        (folder / name).write_bytes(x(1).tobytes())
    run_folder(add, folder, output)
    assert run_folder(add, folder, output).written == 0
    assert answers(read_rows(output)) == [(name, 3) for name in names]


def test_a_run_resumes_from_a_cut_at_any_byte(add, tmp_path, output):
    folder = write_samples(tmp_path / "set", range(2))
    run_folder(add, folder, output)
    whole = output.read_bytes()
    for size in range(len(whole) + 1):
        output.write_bytes(whole[:size] + b"\0" * (size % 3 if size else 0))
        assert run_folder(add, folder, output).resumed == whole[:size].count(b"\n")
        assert output.read_bytes() == whole


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sets(st.integers(0, 12), min_size=1), min_size=2, max_size=4), st.randoms())
def test_files_may_come_and_go_and_rows_be_shuffled_between_runs(
    add, tmp_path, output, generations, random
):
    output.write_text("")
    seen = set()
    for numbers in generations:
        shutil.rmtree(tmp_path / "set", ignore_errors=True)
        tally = run_folder(add, write_samples(tmp_path / "set", numbers), output)
        assert tally == Tally(len(numbers), len(numbers & seen), len(numbers - seen), 0)
        seen |= numbers
        assert sorted(answers(read_rows(output))) == sums(sorted(seen))
        if random.random() < 0.5:
            lines = output.read_text().splitlines(keepends=True)
            random.shuffle(lines)
            output.write_text("".join(lines))


def test_a_long_output_is_still_read_right_once_rows_are_added_to_it(add, tmp_path, output):
    """It is longer than a read buffer, and new rows are written before most old ones are read."""
    folder = write_samples(tmp_path / "set", range(1, 600, 2))
    run_folder(add, folder, output)
    write_samples(folder, range(0, 600, 2))
    assert run_folder(add, folder, output) == Tally(600, 300, 300, 0)
    assert answers(read_rows(output)) == sums([*range(1, 600, 2), *range(0, 600, 2)])


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda root: {"model": add_model(root / "add.tflite", amount=3)}, "another model"),
        (lambda root: {"directory": write_samples(root / "other", range(9))}, "another folder"),
        (lambda root: {"top": 1}, "other settings"),
        (lambda root: {"backend": "one"}, "other settings"),
        (lambda root: {"float_io": True}, "other settings"),
        (lambda root: {"preprocess": Preprocess(std=(255.0,))}, "other settings"),
    ],
)
def test_rows_of_another_run_are_not_resumed(add, folder, output, tmp_path, change, complaint):
    arguments = {"model": add, "directory": folder, "output": output}
    run_folder(**arguments)
    output.write_bytes(before := output.read_bytes()[:-9])
    with pytest.raises(ie.InferenceEngineError, match=f"jsonl:1: .* made with {complaint}, so"):
        run_folder(**arguments | change(tmp_path))
    assert output.read_bytes() == before


def test_rows_made_under_another_signature_are_not_resumed(add, folder, output, tmp_path):
    (tmp_path / "add.tvn").write_bytes(bytes(4096))
    text = "model: [add.tvn, add.tflite]\ninputs: []\noutputs: {shape: 4, dtype: int8, scale: %s}"
    (model := tmp_path / "add.yaml").write_text(text % 0.5)
    run_folder(model, folder, output)
    model.write_text(text % 0.25)
    with pytest.raises(ie.InferenceEngineError, match="made with another model"):
        run_folder(model, folder, output)


def test_a_run_may_resume_at_another_pace_and_with_the_model_moved(add, folder, output, tmp_path):
    run_folder(add, folder, output)
    moved = shutil.move(add, tmp_path / "moved.tflite")
    write_samples(folder, [5])
    assert run_folder(moved, folder, output, jobs=2, threads=1) == Tally(6, 5, 1, 0)


@pytest.mark.parametrize(
    "content",
    [b"notes", b"notes\n", b'{"a": 1}', b'{"job": 1}\n', b'{"job": "cook"}', b"\0\0", b"\n[]\n"],
)
def test_someone_elses_file_is_left_as_it_is(add, folder, output, content):
    output.write_bytes(content)
    with pytest.raises(ie.InferenceEngineError, match="not a row of a folder run"):
        run_folder(add, folder, output)
    assert output.read_bytes() == content


def test_two_runs_cannot_share_an_output(add, folder, output):
    def start_another(tally):
        with pytest.raises(ie.InferenceEngineError, match="Another run is writing"):
            run_folder(add, folder, output)

    run_folder(add, folder, output, progress=start_another)
    assert answers(read_rows(output)) == sums(range(5))


def test_the_model_and_the_output_are_no_samples(folder):
    model = add_model(folder / "add.tflite")
    for resumed in (0, 5):
        assert run_folder(model, folder, folder / "rows") == Tally(5, resumed, 5 - resumed, 0)


@pytest.mark.parametrize("name", ["link.tflite", "package", "package.zip"])
def test_a_linked_or_packaged_model_is_no_sample(add, folder, output, tmp_path, name):
    (tmp_path / "link.tflite").symlink_to(add)
    (tmp_path / "package" / "metadata").mkdir(parents=True)
    (tmp_path / "package" / "metadata" / "MANIFEST").write_text('{"models": ["add.tflite"]}')
    shutil.copy(add, tmp_path / "package")
    shutil.make_archive(tmp_path / "package", "zip", tmp_path / "package")
    run_folder((tmp_path / name).rename(folder / name), folder, output)
    assert answers(read_rows(output)) == sums(range(5))


def test_what_would_fail_every_sample_is_an_error(add, folder, output, tmp_path):
    (empty := tmp_path / "empty").mkdir()
    os.mkfifo(tmp_path / "pipe")
    np.save(tmp_path / "a.npy", np.zeros((1, 2, 2), np.float32))
    square = add_model(tmp_path / "square.tflite", (1, 2, 2))
    for arguments, options, complaint in [
        ((add, empty, output), {}, "holds no samples"),
        ((add, folder, output), {"jobs": 0}, "jobs must be"),
        ((add, folder, output), {"device": "npu"}, "NPU"),
        ((add, folder, tmp_path / "pipe"), {}, "not a regular file"),
        ((add, folder, tmp_path / "rows.csv"), {}, "End it in .jsonl"),
        ((add, folder, add), {}, "would overwrite"),
        ((add, folder, empty / "no" / "rows"), {}, "cannot be written: No such file"),
        ((square, tmp_path, output), {"top": 1}, "not one row of scores"),
    ]:
        with pytest.raises(ie.InferenceEngineError, match=complaint):
            run_folder(*arguments, **options)
    assert read_rows(output) == []


@pytest.fixture
def colours(tmp_path):
    """A model with a normalisation and labels in its metadata, and a folder with a picture."""
    (tmp_path / "m.tflite").write_bytes(colour_model())
    (tmp_path / "set").mkdir()
    Image.new("RGB", (1, 1), (250, 100, 0)).save(tmp_path / "set" / "a.png")
    return tmp_path / "m.tflite", tmp_path / "set"


def test_metadata_normalises_and_names_unless_the_call_does(colours, output, tmp_path):
    run_folder(*colours, output, top=1)
    assert read_rows(output)[0]["top"] == [{"index": 1, "label": "green", "score": 2}]
    run_folder(*colours, tmp_path / "own", top=1, preprocess=Preprocess(std=2), labels=["r"] * 3)
    assert read_rows(tmp_path / "own")[0]["top"] == [{"index": 0, "label": "r", "score": 125}]


def test_a_signature_is_chosen_and_its_names_are_understood(tmp_path, output):
    graph = GraphBuilder()
    for name, operator in (("serving_default", "NEG"), ("other", "ABS")):
        if name == "other":
            graph.subgraph(name)
        a, b = graph.input(f"{name}:0", [1]), graph.input(f"{name}:1", [1])
        result = graph.op(operator, [graph.op("SUB", [a, b])])
        graph.signature(name, {"left": a, "right": b}, {"y": result})
    model = graph.save(tmp_path / "m.tflite")
    (tmp_path / "set").mkdir()
    np.savez(tmp_path / "set" / "a.npz", right=np.float32([1]), left=np.float32([4]))
    run_folder(model, tmp_path / "set", output, signature="other")
    assert read_rows(output)[0]["outputs"][0]["values"] == [3]
    with pytest.raises(ie.InferenceEngineError, match="another model"):
        run_folder(model, tmp_path / "set", output)
