"""Reading an ONNX file, held to what the onnx package makes of it."""

import random

import numpy as np
import onnx
import pytest

import inference_engine as ie
from inference_engine.models import onnx as reader
from inference_engine.models.reader import read_source
from tests.onnx_files.test_running import BRANCHES, dense, save_apart
from tests.onnx_models import parse
from tests.support import python

TEXT = """g (float[n,3] x, uint8 flag, string[2] words, float16[] any, float[2] w)
    => (int64[n] y, bool[] z) <float[2] w = {1, 2}> { y = ArgMax(x); z = Not(flag) }"""


def test_the_signature_and_properties_are_the_files():
    model = parse(TEXT)
    onnx.helper.set_model_props(model, {"names": "{0: 'café'}", "task": ""})
    data = model.SerializeToString()
    signature = reader.read_signature(data)
    assert [f"{spec.name} {spec}" for spec in signature.inputs + signature.outputs] == [
        *("x float32[-1,3]", "flag uint8[]", "words string[2]", "any float16[...]"),
        *("y int64[-1]", "z bool[...]"),
    ]
    assert reader.operator_types(data) == ["ArgMax", "Not"]
    assert reader.properties(data) == {"names": "{0: 'café'}", "task": ""}


def test_a_run_on_onnx_runtime_does_not_import_onnx(tmp_path):
    code = """import sys, inference_engine as ie
ie.load(sys.argv[1]).run([[1, 2, 3, 4]]); print("onnx" in sys.modules)"""
    assert python(code, dense(tmp_path)[0]).stdout == "False\n"


@pytest.mark.parametrize("kind", ["bfloat16[2]", "seq(float[2])", "map(int64, float)"])
def test_what_is_no_numpy_tensor_is_named(kind):
    model = parse(f"g ({kind} odd) => (float[2] y) {{ y = Identity(odd) }}")
    with pytest.raises(ie.ModelError, match='"odd", that is not a tensor'):
        read_source(model.SerializeToString())


def test_damage_is_a_model_error_or_goes_unseen():
    data, numbers, refused = parse(TEXT).SerializeToString(), random.Random(0), 0
    for _ in range(500):
        spoiled = bytearray(data)
        spoiled[numbers.randrange(len(data))] = numbers.randrange(256)
        try:
            reader.read_signature(bytes(spoiled[: numbers.choice([None, len(data) // 2])]))
        except ie.ModelError:
            refused += 1
    assert 200 < refused < 500


def test_a_file_of_countless_fields_is_refused():
    with pytest.raises(ie.ModelError, match="over 500,000 parts"):
        read_source(b"\x08\x07" + b"\x12\x00" * 10_000_000)


def test_inlining_gives_the_model_that_onnx_loads(tmp_path):
    path = save_apart(parse(BRANCHES), tmp_path)
    whole = reader.inlined(read_source(path).forms[0])
    right = onnx.load(path)
    for attribute in right.graph.node[0].attribute:
        attribute.g.initializer[0].ClearField("data_location")
    assert (onnx.load_from_string(whole.data), whole.external) == (right, {})


def relocate(path, **keys):
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = keys.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"location": "../other.bin"}, "leads out of its folder"),
        ({"location": "{parent}/other.bin"}, "leads out of its folder"),
        ({"location": "link.bin"}, "leads out of its folder"),
        ({"location": "up/other.bin"}, "leads out of its folder"),
        ({"location": "other.bin"}, "'other.bin', which is not beside it"),
        ({"offset": "4"}, "needs 52 bytes of 'weights.bin', which has 48"),
        ({"offset": "-4"}, "does not say where the tensor 'w' is kept"),
    ],
)
def test_external_data_comes_from_the_models_folder_only(tmp_path, monkeypatch, keys, words):
    path, _ = dense(tmp_path / "model")
    (tmp_path / "other.bin").write_bytes(np.ones(12, "f4").tobytes())
    (path.parent / "link.bin").symlink_to("../other.bin")
    (path.parent / "up").symlink_to("..")
    monkeypatch.chdir(tmp_path)
    relocate(path, **{key: value.format(parent=tmp_path) for key, value in keys.items()})
    with pytest.raises(ie.ModelError, match=f"model.onnx .*{words}"):
        ie.load(path)


@pytest.mark.parametrize(
    ("name", "words"),
    [("../graph.bin", "leads out"), ("link.bin", "leads out"), ("absent.bin", "not beside it")],
)
def test_a_compiled_graph_comes_from_the_models_folder_only(tmp_path, name, words):
    def read(file, embedded=0):
        node = f'local.EPContext<embed_mode = {embedded}, ep_cache_context = "{file}">(a)'
        onnx.save(parse(f"g (float[1] a) => (float[1] y) {{ y = {node} }}"), folder / "m.onnx")
        return read_source(folder / "m.onnx").forms[0].external

    (folder := tmp_path / "model").mkdir()
    (folder / "graph.bin").write_bytes(b"own")
    (tmp_path / "graph.bin").write_bytes(b"other")
    (folder / "link.bin").symlink_to(tmp_path / "graph.bin")
    assert (read("graph.bin"), read(name, embedded=1)) == ({"graph.bin": b"own"}, {})
    with pytest.raises(ie.ModelError, match=words):
        read(name)


def test_bytes_bring_no_external_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ie.ModelError, match="Load it by its path"):
        ie.load(dense(tmp_path)[0].read_bytes())
