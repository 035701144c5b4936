import os
import random
from pathlib import Path
from unittest import mock

import pytest

import inference_engine as ie
from inference_engine.models.reader import read_source
from inference_engine.models.schema import pack, schema, unpack
from inference_engine.models.tflite import slots
from inference_engine.models.tflite.read import read_outline, read_signature
from inference_engine.testing import GraphBuilder
from tests.support import DIGITS, add_model, shared, shared_names

MODEL = (DIGITS / "digits.tflite").read_bytes()
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "is empty"),
        (MODEL[:5], "is truncated"),
        (MODEL[:100], "is truncated"),
        (MODEL[: len(MODEL) // 2], "is truncated"),
        (MODEL[:-8], "is truncated"),
        (LFS, "Git LFS pointer.*git lfs pull"),
        ((DIGITS / "seven.png").read_bytes(), "not a model.*looks like a PNG picture"),
        (b"\n<!DOCTYPE html><html>", "a web page"),
        (b"just some words here", r"not a model in a known format \(tflite, circle, onnx"),
        (b"\x08\x07\x12\x7fcut", "is truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_a_model_error_that_says_which(tmp_path, data, words):
    (tmp_path / "m.tflite").write_bytes(data)
    with pytest.raises(ie.ModelError, match=f"m.tflite .*{words}"):
        ie.load(tmp_path / "m.tflite")


def test_a_bad_path_is_a_model_error_that_says_which(tmp_path, add):
    os.mkfifo(tmp_path / "pipe")
    cases = {
        "does not exist. Did you mean add.tflite": tmp_path / "ad.tflite",
        "does not exist.$": tmp_path / "no" / "folder",
        "not a regular file": tmp_path / "pipe",
        "takes 1 file, but 2 given": [add, add],
        "A model is a path": 7,
        "a list of paths or bytes": [],
    }
    for words, path in cases.items():
        with pytest.raises(ie.ModelError, match=words):
            ie.load(path)


@pytest.mark.parametrize("name", ["m", "m.onnx", "m.tvn", "m.TFLITE", "m.yaml"])
def test_the_format_is_told_by_content(tmp_path, name):
    with ie.load(add_model(tmp_path / name)) as session:
        assert session.route.runtime == "tflite"


def test_tensors_larger_than_memory_are_refused(tmp_path):
    with pytest.raises(ie.ModelError, match='larger than memory: its tensor "x" would take'):
        ie.load(add_model(tmp_path / "m.tflite", (2**20, 2**20)))
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    graph = GraphBuilder()
    x = graph.input("x", [memory >> 18, 1024])  # A sixty-fourth of it.
    with pytest.raises(ie.ModelError, match="larger than memory"):
        ie.load(graph.save(tmp_path / "m.tflite", [graph.op("RELU", [x]) for _ in range(70)]))


def test_an_input_that_numpy_cannot_hold_is_refused(tmp_path):
    graph = GraphBuilder()
    text = graph.input("text", [1])
    graph.graph.tensors[text].type = graph.schema.TensorType.VARIANT
    with pytest.raises(ie.ModelError, match='"text", of type variant'):
        ie.load(graph.save(tmp_path / "m.tflite", [text]))


def test_no_corruption_escapes_as_another_error(tmp_path, add):
    data, chance, refused = Path(add).read_bytes(), random.Random(0), 0
    for _ in range(1500):
        damaged = bytearray(data)
        damaged[chance.randrange(len(data))] = chance.randrange(256)
        (tmp_path / "bad.tflite").write_bytes(damaged)
        try:
            read_source(tmp_path / "bad.tflite")
        except ie.ModelError:
            refused += 1
    assert refused > 300


@pytest.mark.parametrize(
    "name", [None, *shared_names("models/*.tflite"), *shared_names("models/*.circle")]
)
def test_the_outline_agrees_with_the_published_schema(name):
    data, format = (
        (shared(name).read_bytes(), name.rpartition(".")[2]) if name else (MODEL, "tflite")
    )
    tree = unpack(data, format)
    for ours, theirs in zip(read_outline(data), tree.subgraphs, strict=True):
        assert [(t.name, t.type, t.variable) for t in ours.tensors] == [
            ((t.name or b"").decode(), t.type, t.isVariable) for t in theirs.tensors
        ]
        codes = [max(c.builtinCode, c.deprecatedBuiltinCode) for c in tree.operatorCodes]
        assert [(op.code, op.inputs) for op in ours.operators] == [
            (codes[op.opcodeIndex], tuple(op.inputs)) for op in theirs.operators
        ]
    assert read_signature(pack(tree, format)) == read_signature(data)


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
def test_a_model_may_be_bytes(add, kind):
    with ie.load(kind(Path(add).read_bytes())) as session:
        assert session.run([[1, 2, 3, 4]])[0].tolist() == [[3, 4, 5, 6]]


def test_bytes_that_are_no_model_are_named():
    with pytest.raises(ie.ModelError, match=r"The model is not .* a PNG picture"):
        ie.load(b"\x89PNG\r\n\x1a\n")


def test_weights_in_an_external_buffer_are_refused():
    graph = GraphBuilder()
    x, weights = graph.input("x", [4]), graph.tensor("weights", [4])
    graph.graph.tensors[weights].externalBuffer = 1
    with pytest.raises(ie.ModelError, match=r'"weights" in another file \(external_buffer\)'):
        ie.load(graph.build([graph.op("ADD", [x, weights])]))


def test_a_custom_operators_empty_shape_is_unknown_and_a_builtin_ones_is_a_scalar():
    graph = GraphBuilder()
    x = graph.input("x", [])
    outputs = read_signature(graph.build([graph.op("Mine", [x]), graph.op("NEG", [x])])).outputs
    assert list(map(str, outputs)) == ["float32[...]", "float32[]"]
    assert [ie.TensorSpec.from_dict(spec.to_dict()) for spec in outputs] == list(outputs)


COMPILED = {
    "m.rknn": (b"RKNN" + bytes(60), "Rockchip's RKNN"),
    "m.hef": (b"\x01HEF" + bytes(60), "Hailo"),
    "m.pte": (b"<\0\0\0ET12" + bytes(60), "ExecuTorch"),
}


@pytest.mark.parametrize("name", COMPILED)
def test_another_runtimes_model_is_refused_with_a_pointer_to_the_plugin_api(tmp_path, name):
    data, runtime = COMPILED[name]
    files = {name: data, "renamed.tflite": data, name.upper(): b"a newer version's magic"}
    for file, content in files.items():
        (tmp_path / file).write_bytes(content)
    for model in (data, *(tmp_path / file for file in files)):
        with pytest.raises(ie.ModelError, match=f"a model for {runtime}.*plugin API"):
            ie.load(model)


@pytest.mark.parametrize("name", COMPILED)
@pytest.mark.parametrize("by_content", [True, False])
def test_a_plugin_for_such_a_model_wins(tmp_path, install_plugin, name, by_content):
    data = COMPILED[name][0]
    sniff = f"lambda data: data == {data}" if by_content else None
    source = f"""
        from inference_engine.plugin import Backend, Format, hookimpl

        @hookimpl
        def inference_engine_backends():
            format = Format(name="theirs", extensions=["{name[1:]}"], sniff={sniff})
            return [Backend(name="theirs", runner="theirs:Runner", formats=[format])]
    """
    install_plugin("theirs", source=source)
    (tmp_path / name).write_bytes(data)
    assert ie.route(model=tmp_path / name).runtime == "theirs"


def test_a_failed_download_of_such_a_model_is_called_that(tmp_path):
    (tmp_path / "m.rknn").write_text("<!DOCTYPE html>")
    with pytest.raises(ie.ModelError, match="a web page"):
        ie.load(tmp_path / "m.rknn")


@pytest.mark.parametrize(
    "table", [each for each in vars(slots).values() if isinstance(each, type)], ids=str
)
def test_the_slots_are_those_of_the_published_schema(table):
    generated = {name.lower(): each for name, each in vars(schema("tflite")).items()}
    for name, slot in vars(table).items():
        if name.isupper() and name not in ("CIRCLE_DATA_FORMAT", "DEPRECATED_TAG"):
            builder = mock.Mock()
            generated[f"{table.__name__}Add{name}".replace("_", "").lower()](builder, 0)
            assert builder.method_calls[0].args[0] == slot, name
