import numpy as np
import pytest
from PIL import Image

import inference_engine as ie
from inference_engine.models.decode import Decode
from inference_engine.models.labels import fit_labels, read_labels
from inference_engine.pictures.preprocess import Preprocess
from inference_engine.session.loader import Loader
from inference_engine.tensors import Quantization
from inference_engine.testing import GraphBuilder
from tests.doubles.stand_in import write_model
from tests.support import DIGITS, add_model

PLAIN = """\
model: add.tflite
labels: [a, b]
preprocess:
  size: 8
  color: BGR
  mean: [1, 2, 3]
  std: 0.5
"""
BOMB = "model: add.tflite\ndescription:\n- &a0 [x, x]\n" + "".join(
    f"- &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9)
)


@pytest.fixture
def read(tmp_path):
    add_model(tmp_path / "add.tflite", (1, 8, 8, 3))

    def read(data):
        (tmp_path / "d.yaml").write_bytes(data if isinstance(data, bytes) else data.encode())
        return Loader().read(tmp_path / "d.yaml")

    return read


def test_an_app_gets_the_labels_and_the_preprocessing(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with ie.load(DIGITS / "digits.yaml") as session:
        picture = session.preprocess(DIGITS / "seven.png")
        assert (picture.shape, picture.max()) == ((1, 8, 8, 1), pytest.approx(1, abs=0.1))
        assert session.labels[session.run(picture)[0].argmax()] == "seven"


def test_preprocessing_gives_the_same_result_with_and_without_float_io(tmp_path):
    graph = GraphBuilder()
    image = graph.input("image", [1, 2, 2, 3], "uint8", Quantization(1 / 128, 128))
    model, picture = graph.save(tmp_path / "m.tflite", [image]), Image.new("RGB", (4, 4), "red")
    raw, real = ie.load(model), ie.load(model, float_io=True)
    assert raw.run(raw.preprocess(picture))[0][0, 0, 0].tolist() == [255, 0, 0]
    assert real.run(real.preprocess(picture))[0][0, 0, 0].tolist() == [127 / 128, -1, -1]


@pytest.mark.parametrize(
    "data",
    [
        PLAIN,
        PLAIN.replace("\n", "\r\n").encode("utf-16"),
        PLAIN.encode("utf-8-sig"),
        ("# caf\xe9\n---\n" + PLAIN).encode("latin-1"),
        PLAIN.replace("  ", "\t"),
        PLAIN.replace("model:", "Models:\n  -").replace("preprocess", "Preprocessing"),
        PLAIN.replace("add.tflite", ".\\add.tflite"),
        PLAIN.replace("color: BGR", "Colour order: bgr"),
        PLAIN.replace("size: 8", "size: 8x8"),
        PLAIN.replace("size: 8", "size: 8 × 8"),
        PLAIN.replace("size: 8", "size: [8, 8]"),
        PLAIN.replace("size: 8", "size: {width: 8, height: 8}"),
        PLAIN.replace("[1, 2, 3]", "1, 2, 3"),
        PLAIN.replace("[1, 2, 3]", "(1.0, 2.0, 3.0)"),
        PLAIN.replace("0.5", "5e-1"),
        PLAIN.replace("0.5", "'0.5'"),
        PLAIN.replace("0.5", "1/2"),
        PLAIN.replace("[a, b]", "{1: b, 0: a}"),
        "description: &common {size: 8, std: 9}\n" + PLAIN.replace("size: 8", "<<: *common"),
    ],
)
def test_descriptors_are_read_as_people_type_them(read, data):
    descriptor = read(data).descriptor
    assert descriptor.labels == ("a", "b")
    assert descriptor.preprocess == Preprocess(size=(8, 8), color="bgr", mean=(1, 2, 3), std=(0.5,))


def test_labels_stay_the_words_that_were_typed(read):
    labels = read("model: add.tflite\nlabels: [no, on, 010, 1.10, null, 12:30]").descriptor.labels
    assert labels == ("no", "on", "010", "1.10", "null", "12:30")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            PLAIN.replace("mean", "maen"),
            "d.yaml:6: preprocess.maen is not a known key. Did you mean mean",
        ),
        (PLAIN.replace("0.5", "half"), 'd.yaml:7: preprocess.std = "half" is not a number'),
        (PLAIN.replace("0.5", "0,5"), "d.yaml:7: preprocess.std .* is ambiguous"),
        (PLAIN.replace("0.5", "0"), "d.yaml:7: preprocess.std cannot be 0"),
        (PLAIN.replace("0.5", ""), "d.yaml:7: preprocess.std has no value"),
        (PLAIN.replace("size: 8", "size: [8, 6]"), "d.yaml:4: preprocess.size could be width or"),
        (PLAIN.replace("size: 8", "size: {width: 8}"), "d.yaml:4: preprocess.size must be"),
        (PLAIN.replace("BGR", "YUV"), "d.yaml:5: preprocess.color .* not a colour order"),
        (PLAIN + "Labels: [c]", "d.yaml:8: Labels is given twice"),
        (PLAIN.replace("[a, b]", "absent.txt"), "d.yaml:2: labels .*absent.txt does not exist"),
        (
            PLAIN.replace("add", "sub"),
            "d.yaml:1: model cannot be used: .*sub.tflite does not exist",
        ),
        (PLAIN.replace("[a, b]", "[a, b"), "d.yaml:3: bad YAML"),
        (PLAIN + "inputs: {shape: 1, dtype: float}", "must give both inputs and outputs"),
        (PLAIN + "outputs: []\ninputs: {shape: 1, dtype: unit8}", "9: inputs.dtype .*mean u?int8"),
        (PLAIN.replace("[a, b]", "{0: a, 1: b, 1: c}"), "d.yaml:2: labels.1 is given twice"),
        (
            PLAIN + "outputs: []\ninputs: {shape: 1, dtype: int8, scale: 1, zero_point: 128}",
            "d.yaml:9: inputs.zero_point must be one number that int8 can hold: -128 to 127",
        ),
        (PLAIN + "delegate: evil.so", "d.yaml:8: delegate is not a known key"),
        ("model: [[m.nb, libm.so]]", "not trusted to name a library"),
        ("model: [m.so.1]", "not trusted to name a library"),
        ("model: d.yaml", "not a model in a known format"),
        ('model: "\\U00110000"', "not YAML text"),
        (PLAIN.replace("size: 8", "size: 9"), "d.yaml:4: preprocess has a size that add.tflite"),
        (PLAIN + "outputs: []\ninputs: {shape: 1, dtype: bool}", "9: inputs would be ignored"),
        ("labels: [a]", "names no model"),
        ("model:add.tflite", "a space after each colon"),
        ("# nothing", "is empty"),
        ("model: !!python/object/apply:os.getpid []", "Only plain values"),
        ("model: &loop [*loop]", "too large or too deep"),
        (BOMB, "too large or too deep"),
        ("model: " + "[" * 2000, "too deeply|bad YAML"),
        ("#" * 2**20 + "\n", "over 1 MiB"),
        ("model: \0", "not YAML text"),
    ],
    ids=lambda value: value[-25:],
)
def test_an_error_gives_the_file_the_line_and_the_key(read, text, words):
    with pytest.raises(ie.ModelError, match=words):
        read(text)


def test_each_route_takes_the_file_that_it_reads(read, tmp_path, ini):
    add_model(tmp_path / "add.tflite")
    (tmp_path / "add.tvn").write_bytes(bytes(4096))
    source = read("""
        model: [add.tvn, add.tflite]
        inputs: [{name: in, shape: [N, 4], dtype: uint8, scale: 0.5, zero point: 3}]
        outputs: [{shape: 1x4, type: float}]
    """)
    tvn, tflite = (form.signature for form in source.forms)
    assert tvn.inputs == (ie.TensorSpec("in", (-1, 4), "uint8", Quantization(0.5, 3)),)
    assert tvn.outputs == (ie.TensorSpec("output0", (1, 4), "float32"),)
    assert tflite.inputs[0].name == "x"
    config = ini("[NPU backend]\ntype = TRIV2\nlibrary = ./absent.so\nfallback = TFLITE")
    assert ie.route(model=tmp_path / "d.yaml", device="npu", config=config).runtime == "triv2"
    with ie.load(tmp_path / "d.yaml", device="npu", config=config) as session:
        assert session.run(np.zeros((1, 4)))[0].tolist() == [[2] * 4]


@pytest.mark.parametrize(
    ("data", "labels"),
    [
        (b"cat\n\ndog \n\n", ("cat", "", "dog")),
        ("caf\xe9\r\ndog".encode("utf-16"), ("caf\xe9", "dog")),
        (b"\xef\xbb\xbfcat\rdog", ("cat", "dog")),
        (b"0  cat\n2  hot dog\n", ("cat", "", "hot dog")),
        (b"0\n1\n", ("0", "1")),
        (b"20 km/h\n30 km/h\n", ("20 km/h", "30 km/h")),
    ],
)
def test_label_files(tmp_path, data, labels):
    (tmp_path / "labels.txt").write_bytes(data)
    assert fit_labels(read_labels(str(tmp_path / "labels.txt")), len(labels)) == labels


def test_a_bare_question_mark_is_a_dynamic_size(read, tmp_path):
    write_model(tmp_path / "m.tvn")
    tensor = "{shape: [?, 3], dtype: uint8}"
    (form,) = read(f"model: m.tvn\ninputs: {tensor}\noutputs: {tensor}").forms
    assert form.signature.inputs[0].shape == (-1, 3)


@pytest.mark.parametrize(
    "text",
    [
        "task: detect\npreprocess: {fit: letterbox, fill: 0, resample: linear}\n"
        "decode: {kind: yolov8, threshold: 0.25, overlap: 0.5, box order: xyxy, top: 3}",
        "Task: Detection\npreprocess: {resize: Letterbox, fill: [0, 0, 0], resample: LINEAR}\n"
        "postprocess: {type: YOLO11, conf: .25, iou: 1/2, box_order: XYXY, top: 3.0}",
    ],
)
def test_a_descriptor_says_how_to_fit_a_picture_and_read_the_outputs(read, text):
    descriptor = read(f"model: add.tflite\n{text}").descriptor
    assert descriptor.task == "detect"
    assert descriptor.preprocess == Preprocess(fit="letterbox", fill=0, resample="linear")
    decode = Decode(kind="yolov8", threshold=0.25, overlap=0.5, box_order="xyxy", top=3)
    assert descriptor.decode == decode


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("task: detekt", "task .*Did you mean detect"),
        ("preprocess: {fit: pad}", "preprocess.fit .*Use stretch, letterbox or crop"),
        ("preprocess: {fill: 256}", "preprocess.fill .*from 0 to 255"),
        ("preprocess: {fill: [1, 2, 3]}", "preprocess.fill must be one number"),
        ("preprocess: {resample: cubic}", "preprocess.resample .*Use linear or antialias"),
        ("decode: {threshold: 25}", "decode.threshold .*from 0 to 1"),
        ("decode: {top: 0.5}", "decode.top .*whole number from 1"),
        ("decode: {treshold: 0.5}", "decode.treshold is not a known key. Did you mean threshold"),
    ],
)
def test_a_wrong_vision_setting_gives_its_line(read, line, words):
    with pytest.raises(ie.ModelError, match=f"d.yaml:2: {words}"):
        read(f"model: add.tflite\n{line}")


def test_resize_may_still_be_a_size(read):
    assert read("model: add.tflite\npreprocess: {resize: 8x8}").descriptor.preprocess.size == (8, 8)


def test_a_descriptor_lists_the_files_that_it_read():
    files = Loader().read(DIGITS / "digits.yaml").descriptor.files
    assert files == (str(DIGITS / "digits.yaml"), str(DIGITS / "labels.txt"))
