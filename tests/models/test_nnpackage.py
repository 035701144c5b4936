import json
import os
import shutil
import stat
import zipfile

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import inference_engine as ie
from inference_engine.models.reader import read_source
from inference_engine.runner import Model
from inference_engine.testing import GraphBuilder
from tests.plans.graphs import X, chain
from tests.support import add_model, counter_model, quantized_model, require, shared


def edge(source, *targets):
    return {"from": source, "to": list(targets)}


# Listed against the order in which they must run: y = (x + 2) - ((x + 2) + 2), and x + 2.
DIAMOND = {
    "models": ["sub.tflite", "add.tflite", "add.tflite"],
    "model-types": ["tflite"] * 3,
    "pkg-inputs": ["2:0:0"],
    "pkg-outputs": ["0:0:0", "2:0:0"],
    "model-connect": [edge("2:0:0", "1:0:0", "0:0:0"), edge("1:0:0", "0:0:1")],
}
PAIR = {"models": ["add.tflite", "add.tflite"], "model-connect": [edge("0:0:0", "1:0:0")]}


@pytest.fixture
def package(tmp_path):
    """Writes a package directory with this manifest, and a few models for it to list."""
    root = tmp_path / "pkg"
    (root / "metadata").mkdir(parents=True)
    add_model(root / "add.tflite")
    add_model(root / "wide.tflite", shape=(1, 5))
    quantized_model(root / "int8.tflite")
    builder = GraphBuilder()
    builder.save(root / "plain.tflite", [builder.input("x", [1, 4], "int8")])
    builder = GraphBuilder()
    inputs = [builder.input(name, [1, 4]) for name in "ab"]
    builder.save(root / "sub.tflite", [builder.op("SUB", inputs, name="difference")])

    def write(manifest):
        text = manifest if isinstance(manifest, str) else json.dumps(manifest)
        (root / "metadata" / "MANIFEST").write_text(text)
        return root

    return write


def zipped(root, folder=False):
    return shutil.make_archive(root, "zip", *((root.parent, root.name) if folder else (root,)))


def results(path, *inputs, backend="tflite", **options):
    with ie.load(path, backend, **options) as session:
        return [array.tolist() for array in session.run(*inputs)]


def test_the_public_package_adds_two():
    assert results(shared("models/nnpkg_add"), [1.0]) == [[3.0]]


@pytest.mark.parametrize("ports", [{}, {"pkg-inputs": ["0:0:0"], "pkg-outputs": ["0:0:0"]}])
def test_one_model_with_its_own_tensors_needs_no_plan(package, ports):
    assert isinstance(read_source(package({"models": ["add.tflite"], **ports})).forms[0], Model)


def test_one_model_can_have_its_inputs_reordered(package):
    root = package({"models": ["sub.tflite"], "pkg-inputs": ["0:0:1", "0:0:0"]})
    assert results(root, X, X * 0) == [[[1, 0, -1, -2]]]


@pytest.mark.parametrize("backend", ["tflite", "one", "opencv", "armnn"])
def test_connected_models_run_on_any_backend(package, backend):
    require(backend)
    with ie.load(package(DIAMOND), backend) as session:
        assert [spec.name for spec in session.inputs + session.outputs] == ["x", "difference", "y"]
        assert [array.tolist() for array in session.run(X)] == [[[-2] * 4], [[1, 2, 3, 4]]]
        assert session.route.shares == {backend: 3}
        assert len(session.worker_pids) == (backend != "tflite")


@pytest.mark.parametrize("folder", [False, True])
def test_a_zip_runs_like_its_directory(package, folder):
    assert results(zipped(package(PAIR), folder), X) == [[[3, 4, 5, 6]]]


def test_tensors_of_one_name_are_told_apart_by_their_model(package):
    root = package({"models": ["add.tflite"] * 2, "pkg-outputs": ["1:0:0", "0:0:0"]})
    with ie.load(root, "tflite") as session:
        assert [spec.name for spec in session.outputs] == ["1:y", "0:y"]
        assert [y[0, 0] for y in session.run({"0:x": X, "1:x": -X})] == [3, 1]


def test_an_output_that_a_member_passes_through_keeps_its_name(package, install_plugin):
    install_plugin("doubles", module="tests.plans.doubles")
    root = package(PAIR | {"models": ["add.tflite", "pass.tflite"]})
    builder = GraphBuilder()
    builder.save(root / "pass.tflite", [builder.input("through", [1, 4])])
    for backend in ("tflite", "alpha"):
        with ie.load(root, backend) as session:
            assert [spec.name for spec in session.outputs] == ["through"]


def test_a_member_keeps_its_state(package):
    root = package(PAIR | {"models": ["add.tflite", "sum.tflite"]})
    counter_model(root / "sum.tflite")
    with ie.load(root, "tflite") as session:
        assert [session.run(X)[0][0, 0] for _ in range(2)] == [1, 2]
        session.reset()
        assert session.run(X)[0][0, 0] == 1


def test_members_are_split_like_any_model(package, install_plugin, ini):
    install_plugin("doubles", module="tests.plans.doubles")
    root = package(PAIR | {"models": ["add.tflite", "more.tflite"]})
    chain(root / "more.tflite", "MUL", "NEG")
    config = ini("[ALPHA]\nmiscomputes = NEG\nop fallback = TFLITE")
    with ie.load(root, "alpha", config=config) as session:
        assert session.route.shares == {"alpha": 2, "tflite": 1}
        assert session.run(X)[0].tolist() == [[-2, -4, -6, -8]]
    with pytest.raises(ie.ConfigError, match="holds several models"):
        ie.load(root, "alpha", op_backends="0:tflite")


def test_a_package_counts_as_one_model_for_the_refusal(package, install_plugin, ini):
    install_plugin("doubles", module="tests.plans.doubles")
    root = package(DIAMOND)
    with ie.load(root, "alpha", config=ini("[ALPHA]\nrefuses = SUB"), op_fallback="tflite") as s:
        assert s.route.shares == {"alpha": 2, "tflite": 1}
    with pytest.raises(ie.ModelError, match="alpha can take no operator"):
        ie.load(root, "alpha", config=ini("[ALPHA]\nrefuses = SUB ADD"), op_fallback="tflite")


def test_pins_may_take_a_whole_member_from_a_gpu_but_not_all(package, install_plugin):
    install_plugin("doubles", module="tests.plans.doubles")
    root = package(DIAMOND)
    with ie.load(root, "alpha", "gpu", op_backends="SUB:tflite") as session:
        assert session.route.shares == {"alpha/gpu": 2, "tflite": 1}
        assert session.run(X)[0].tolist() == [[-2] * 4]
    with pytest.raises(ie.ModelError, match="leaves alpha/gpu no operator"):
        ie.load(root, "alpha", "gpu", op_backends="SUB:tflite, ADD:tflite")


def test_models_whose_tensors_only_the_runtime_knows_are_joined(package, install_plugin):
    install_plugin("opaque", module="tests.plans.opaque")
    manifest = PAIR | {"models": ["a.times", "b.times"]}
    root = package(manifest)
    (root / "a.times").write_text("2")
    (root / "b.times").write_text("5")
    with pytest.raises(ie.ModelError, match="it needs pkg-inputs"):
        ie.load(root, "opaque")
    manifest |= {"pkg-inputs": ["0:0:0"], "pkg-outputs": ["1:0:0"]}
    assert results(package(manifest), X, backend="opaque", verify="yes") == [[[-10, 0, 10, 20]]]
    with pytest.raises(ie.ConfigError, match="one timeout over them all needs workers"):
        ie.load(root, "opaque", isolation="none", timeout=1)
    with pytest.raises(ie.ModelError, match=r"names output 1 of b.times"):
        ie.load(package(manifest | {"pkg-outputs": ["1:0:1"]}), "opaque")


def test_configs_and_custom_operators_are_never_read(package):
    root = package(PAIR | {"configs": ["../../absent.cfg"]})
    (root / "custom_op").mkdir()
    os.mkfifo(root / "custom_op" / "libop.so")  # Opening it would block.
    assert results(root, X) == [[[3, 4, 5, 6]]]


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"model-connect": [edge("0:0:0", "1:0:0"), edge("1:0:0", "0:0:0")]}, "has the cycle"),
        ({"model-connect": [edge("0:0:0", "0:0:0")]}, r"cycle 0 \(add.tflite\) -> 0"),
        ({"model-connect": [edge("0:0:0", "2:0:0")]}, "names model 2, but it lists 2"),
        ({"model-connect": [edge("0:0:1", "1:0:0")]}, "names output 1 of add.tflite, which has 1"),
        ({"model-connect": [edge("0:0:0", "1:0:3")]}, "names input 3"),
        ({"model-connect": [edge("0:1:0", "1:0:0")]}, "names subgraph 1"),
        ({"model-connect": [edge("0:0:0", "1:0:0", "1:0:0")]}, "1:0:0 is fed twice"),
        ({"model-connect": [edge("0:0:0")]}, 'needs a "from" and a "to"'),
        ({"model-connect": [edge("0:0:0", "-1:0:0")]}, "is not of the form"),
        ({"model-connect": "0:0:0"}, '"model-connect" must be a list'),
        ({"pkg-inputs": ["0:0:0", "1:0:0"]}, "1:0:0 is fed twice"),
        ({"pkg-inputs": []}, "0:0:0 of add.tflite is in neither"),
        ({"pkg-outputs": ["1:0:9"]}, "names output 9"),
        ({"pkg-outputs": []}, "no output"),
        ({"models": ["add.tflite", "wide.tflite"]}, r"is float32\[1,4\], .* is float32\[1,5\]"),
        ({"models": ["add.tflite", "plain.tflite"]}, r"is float32\[1,4\], .* is int8\[1,4\]"),
        ({"models": ["int8.tflite"] * 2}, "zero point 20.* zero point 10"),
        ({"models": ["add.tflite", "absent.tflite"]}, "absent.tflite"),
        ({"models": ["add.tflite", "metadata/MANIFEST"]}, "not a model in a known format"),
        ({"models": ["add.tflite", "../pkg/add.tflite"]}, "leads outside the package"),
        ({"models": ["add.tflite", "/add.tflite"]}, "leads outside the package"),
        ({"models": ["add.tflite", "a\0b"]}, "not a file name"),
        ({"models": []}, "must list from 1 to 256"),
        ({"models": ["add.tflite"] * 257}, "must list from 1 to 256"),
        ({"model-types": ["tflite"]}, "1 model-types for 2 models"),
    ],
)
@pytest.mark.parametrize("form", [str, zipped])
def test_a_faulty_manifest_is_a_model_error(package, change, complaint, form):
    with pytest.raises(ie.ModelError, match=complaint):
        read_source(form(package(PAIR | change)))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [("{", "not JSON"), ("[" * 100_000, "not JSON"), ("[]", "not a JSON object")],
    ids=["cut short", "nested", "list"],
)
def test_a_manifest_that_is_no_json_object_is_a_model_error(package, text, complaint):
    with pytest.raises(ie.ModelError, match=complaint):
        read_source(package(text))


@pytest.mark.parametrize("name", ["add.tflite", "metadata", "metadata/MANIFEST"])
def test_a_link_out_of_the_directory_is_refused(package, tmp_path, name):
    root = package(PAIR)
    (root / name).symlink_to((root / name).rename(tmp_path / "outside"))
    with pytest.raises(ie.ModelError, match="leads outside the package"):
        read_source(root)


def test_links_to_the_package_and_inside_it_are_followed(package, tmp_path):
    root = package({"models": ["alias.tflite"]})
    (root / "alias.tflite").symlink_to("add.tflite")
    (tmp_path / "current").symlink_to(root)
    assert results(tmp_path / "current", X) == [[[1, 2, 3, 4]]]


def link(name):
    entry = zipfile.ZipInfo(name)
    entry.external_attr = (stat.S_IFLNK | 0o777) << 16
    return entry


@pytest.mark.parametrize(
    ("entry", "size", "method", "complaint"),
    [
        ("../beside", 1, zipfile.ZIP_STORED, "leads outside the package"),
        (link("m.tflite"), 1, zipfile.ZIP_STORED, "symbolic link"),
        ("m.tflite", 65 << 20, zipfile.ZIP_DEFLATED, "would unpack from"),
        ("m.tflite", 1, zipfile.ZIP_BZIP2, "other than deflate"),
    ],
)
def test_an_unsafe_zip_is_refused(package, entry, size, method, complaint):
    path = zipped(package({"models": ["m.tflite"]}))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(entry, bytes(size), method)
    with pytest.raises(ie.ModelError, match=complaint):
        read_source(path)


def test_an_entry_larger_than_it_declares_is_refused(package):
    path = zipped(package({"models": ["m.tflite"]}))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("m.tflite", bytes(1 << 20), zipfile.ZIP_DEFLATED)
        archive.getinfo("m.tflite").file_size = 100
    with pytest.raises(ie.ModelError, match="damaged zip"):
        read_source(path)


def test_what_is_no_package_is_called_what_it_is(tmp_path):
    np.savez(tmp_path / "arrays.npz", x=X)
    with zipfile.ZipFile(tmp_path / "download.zip", "w") as archive:
        archive.writestr("detect.tflite", b"")
    for name, complaint in [
        ("arrays.npz", r"not an nnpackage. It holds \w+.npy"),
        ("download.zip", "It holds detect.tflite"),
        (".", "directory without metadata/MANIFEST"),
    ]:
        with pytest.raises(ie.ModelError, match=complaint):
            read_source(tmp_path / name)


@settings(max_examples=150, suppress_health_check=list(HealthCheck))
@given(position=st.floats(0, 1, exclude_max=True), byte=st.integers(0, 255), cut=st.booleans())
def test_a_damaged_zip_loads_intact_or_is_a_model_error(package, tmp_path, position, byte, cut):
    root = package(PAIR)
    with open(zipped(root), "rb") as file:
        data = bytearray(file.read())
    at = int(position * len(data))
    data[at : None if cut else at + 1] = [byte]
    (tmp_path / "damaged.zip").write_bytes(data)
    try:
        (form,) = read_source(tmp_path / "damaged.zip").forms
    except ie.ModelError:
        return
    assert [model.data for model in form.models] == [(root / "add.tflite").read_bytes()] * 2
