import json
import random

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.models.metadata import BoxFormat, read_metadata
from inference_engine.models.preprocessing import completed
from inference_engine.models.reader import read_source
from inference_engine.tensors import Quantization, Signature
from inference_engine.testing import GraphBuilder
from tests.models import handmade
from tests.models.handmade import COLOURS, colour_model, image, labelled, metadata
from tests.support import require, shared

PIXEL = np.uint8([[[250, 100, 0]]])


def read(model):
    return read_metadata(read_source(model).forms[0])


def test_a_session_has_the_labels_and_the_normalisation(caplog):
    with ie.load(colour_model()) as session:
        assert session.labels == ("red", "green", "blue")
        assert session.preprocess(PIXEL).ravel().tolist() == [0.5, 2, 0]
        assert session.preprocess(PIXEL, metadata=True).ravel().tolist() == [0.5, 2, 0]
        assert session.preprocess(PIXEL, std=1).ravel().tolist() == [250, 100, 0]
    assert not caplog.records


def test_packed_labels_are_one_a_line_whatever_they_look_like():
    names = ("1 healthy", "10 smut", "# 2")
    assert ie.load(colour_model(COLOURS, {"labels.txt": "\r\n".join(names) + "\n"})).labels == names


def test_packed_labels_that_do_not_fit_leave_the_tensors_usable():
    with ie.load(colour_model(COLOURS, {"labels.txt": "green\nblue"})) as session:
        assert session.run(session.preprocess(PIXEL))[0].tolist() == [[0.5, 2, 0]]
        with pytest.raises(ie.ModelError, match="2 labels for 3 scores"):
            _ = session.labels


def test_a_detectors_outputs_have_roles_in_any_order():
    graph = GraphBuilder()
    x = graph.input("x", [1])
    box = {0: "anything", 3: {0: 3, 1: {0: np.uint32([1, 0, 3, 2]), 1: 1}}}
    tensors = [{0: "score"}, box, {0: "number of detections"}, labelled("category")]
    outputs = [graph.op("NEG", [x]) for _ in tensors]
    found = read(handmade.with_metadata(graph, outputs, metadata([], tensors), {"labels.txt": "a"}))
    assert [output.role for output in found.outputs] == ["scores", "boxes", "count", "classes"]
    assert found.outputs[1].boxes == BoxFormat(order=(1, 0, 3, 2), kind="corners", pixels=False)
    assert found.labels == ("a",)


@pytest.mark.parametrize(
    ("dtype", "quantization", "applies"),
    [("float32", None, True), ("int8", Quantization(0.1), True), ("int8", None, False),
     ("uint8", Quantization(0.1), False)],
)  # fmt: skip
def test_only_an_input_of_real_values_is_normalised(dtype, quantization, applies):
    found, spec = read(colour_model()), ie.TensorSpec("x", (1, 1, 1, 3), dtype, quantization)
    tensors = Signature(inputs=(spec,))
    assert completed(ie.Preprocess(), 0, tensors, found).mean == ((200, 0, 0) if applies else None)
    assert completed(ie.Preprocess(std=2), 0, tensors, found).mean is None


def test_an_exporters_packed_settings_give_labels():
    settings = json.dumps({"task": "classify", "names": {"0": "a", "1": "b", "2": "c"}})
    found = read(colour_model(None, {"metadata.json": settings}))
    assert (found.labels, found.properties["task"]) == (("a", "b", "c"), "classify")


@pytest.mark.parametrize(
    ("key", "text"),
    [("names", "{0: 'cat', 1: \"Jo's dog\"}"), ("labels", '["cat", "Jo\'s dog"]'),
     ("classes", "cat,Jo's dog"), ("class_names", "cat\nJo's dog")],
)  # fmt: skip
def test_onnx_properties_give_labels(tmp_path, key, text):
    require("onnxruntime")
    import onnx

    from inference_engine.testing.onnx_builder import OnnxBuilder

    graph = OnnxBuilder()
    path = graph.save(
        tmp_path / "m.onnx", [graph.op("RELU", [graph.input("x", [1, 2], "f", None)])]
    )
    onnx.helper.set_model_props(model := onnx.load(path), {"author": "us", key: text})
    assert read(model.SerializeToString()).labels == ("cat", "Jo's dog")


@pytest.mark.parametrize(
    ("data", "files", "words"),
    [
        (b"not metadata", None, "identifier"),
        (COLOURS[:60], None, "do not hold together"),
        (metadata([image([0], [0])], []), None, "std"),
        (metadata([image([0, 0], [1, 1])], []), None, "2 values"),
        (metadata([], [labelled(), labelled()]), None, "describes 2 outputs"),
        (COLOURS, {}, "labels.txt, which is not packed"),
        (COLOURS, {"labels.txt": "a\n" * 5_000_000}, "over 8 MiB"),
    ],
    ids=range(7),
)
def test_damaged_metadata_never_means_raw_pixels(caplog, data, files, words):
    with ie.load(colour_model(data, files)) as session:
        if files is None:
            with pytest.raises(ie.ModelError, match="is damaged"):
                session.preprocess(PIXEL)
        else:  # Only the labels are lost.
            assert session.preprocess(PIXEL).ravel().tolist() == [0.5, 2, 0]
        assert session.run(session.preprocess(PIXEL, std=1))[0].tolist() == [[250, 100, 0]]
    assert "metadata of the model is damaged" in caplog.text
    assert words in caplog.text


def test_lost_labels_do_not_cost_the_normalisation():
    assert read(colour_model(files={})).inputs[0].std == (100, 50, 100)


def test_no_damage_to_metadata_or_its_files_raises(caplog):
    whole, chance = colour_model(), random.Random(0)
    start, packed = whole.index(COLOURS), whole.index(b"PK\3\4")
    for _ in range(500):
        data = bytearray(whole)
        places = chance.choice([range(start, start + len(COLOURS)), range(packed, len(whole))])
        data[chance.choice(places)] = chance.randrange(256)
        read(data)
    assert len(caplog.records) > 100


def test_published_models():
    classifier = read(shared("vision/mobilenet_float_metadata.tflite"))
    assert (classifier.inputs[0].mean, classifier.labels[934]) == ((127.5,), "cheeseburger")
    detector = read(shared("vision/coco_ssd_metadata.tflite"))
    assert [each.role for each in detector.outputs] == ["boxes", "classes", "scores", "count"]
    assert detector.labels[16:18] == ("cat", "dog")
    case = shared("cases/field/metadata-ignored")
    with ie.load(case / "model.tflite") as session:
        (scores,) = session.run(session.preprocess(case / "picture.png", metadata=True))
        assert scores[0] == pytest.approx([0.06, 0.07, 0.45], abs=0.01)
