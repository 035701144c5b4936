"""Who serves an MLAPI route, and what the route says of it."""

import dataclasses
import tempfile

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.runner import Model, RunnerSpec, find_library, open_runner
from inference_engine.session.loader import Loader
from inference_engine.tensors import Signature, TensorSpec
from inference_engine.testing import GraphBuilder
from inference_engine_mlapi.filters import FILTERS
from inference_engine_mlapi.locate import LIBRARIES
from tests.doubles.ml_api import build_ml_api, write_network
from tests.doubles.npu_engine import build_npu_engine
from tests.doubles.stand_in import write_model
from tests.support import compile_library, python

no_platform = pytest.mark.skipif(any(map(find_library, LIBRARIES)), reason="an ML API is installed")
any_generation = pytest.mark.parametrize("generation", ["rank16"])
X = TensorSpec("x", (1, 4), np.float32)
VIVANTE = "[NPU backend]\ntype = VIVANTE\n"


def why(session):
    return " ".join(session.route.reasons)


def model_of(*inputs, outputs=(X,), **fields):
    signature = Signature(inputs=inputs, outputs=outputs, **fields)
    return Model(format="tflite", paths=("m.tflite",), signature=signature)


def shaped(*shape):
    return dataclasses.replace(X, shape=shape)


@pytest.mark.parametrize(
    ("provider", "served", "result", "reason"),
    [
        ("auto", "platform", 21, "with its tensorflow-lite filter"),
        ("Platform", "platform", 21, "with its tensorflow-lite filter"),
        ("builtin", "builtin", 12, "The provider is set to builtin"),
    ],
)
def test_the_ini_chooses_the_provider(
    libraries, generation, platform, add, ini, provider, served, result, reason
):
    text = f"[TFLITE]\nAPI framework = MLAPI\nprovider = {provider}\n"
    with ie.load(add, config=ini(f"{text}mlapi library = {libraries[generation]}")) as session:
        # The double computes 2x + 1 whatever the graph says, which shows who ran it.
        assert session.run([[10] * 4])[0].tolist() == [[result] * 4]
        assert session.route.provider == served and reason in why(session)
    assert bool(platform.calls()) == (served == "platform")


@no_platform
@pytest.mark.parametrize("name", LIBRARIES)
def test_the_library_is_found_under_either_name(add, tmp_path, monkeypatch, name):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(build_ml_api(tmp_path / "lib", name=name).parent))
    with ie.load(add, "mlapi", provider="platform") as session:
        assert f"ML API ({name}) serves it" in why(session)


@no_platform
def test_without_the_library_auto_is_builtin_and_platform_is_refused(add):
    with ie.load(add, "mlapi") as session:
        assert session.route.provider == "builtin" and "is not installed" in why(session)
    with pytest.raises(ie.BackendUnavailableError, match=r"not installed.*provider = auto"):
        ie.load(add, "mlapi", provider="platform")


@any_generation
def test_a_named_library_that_does_not_work_is_an_error(load, add, tmp_path):
    (tmp_path / "old.c").write_text("int ml_tensors_info_create;")
    cases = {
        tmp_path / "absent.so": "is missing",
        add: "cannot be loaded",
        compile_library(tmp_path / "old.so", tmp_path / "old.c"): "Tizen 6.5 or later",
    }
    for library, message in cases.items():
        with pytest.raises(ie.BackendUnavailableError, match=f"{message}.*`mlapi library`"):
            load(add, mlapi_library=library)


@any_generation
def test_the_app_itself_never_loads_the_library(libraries, generation, add):
    code = """if True:
        import sys, inference_engine as ie
        with ie.load(sys.argv[1], "mlapi", mlapi_library=sys.argv[2]) as session:
            maps = [open(f"/proc/{pid}/maps").read() for pid in ("self", *session.worker_pids)]
            print([sys.argv[2] in text for text in maps])
    """
    assert python(code, add, libraries[generation]).stdout == "[False, True]\n"


def test_auto_gives_bool_tensors_to_the_builtin_filter(load, tmp_path):
    graph = GraphBuilder()
    y = graph.op("LOGICAL_NOT", [graph.input("flags", [2], "bool")])
    with load(graph.save(tmp_path / "not.tflite", [y])) as session:
        assert session.run([True, False])[0].tolist() == [False, True]
        assert session.route.provider == "builtin"
        assert 'no bool tensors, and input "flags" is bool[2]' in why(session)


def test_auto_keeps_dynamic_shapes_working(load, affine):
    with load(affine((-1, 2))) as session:
        assert session.run([[0, 1], [2, 3]])[0].tolist() == [[1, 3], [5, 7]]
        assert "cannot follow dynamic shapes" in why(session)


def test_auto_takes_builtin_when_the_filter_is_absent_or_fails(load, platform, add):
    for settings, reason in [
        ({"filters": 0}, "libnnstreamer_filter_tensorflow-lite.so) is not installed"),
        ({"filters": -1, "output_type": 0}, "sees the outputs as int32"),
        ({"fail": "ml_single_open_full -22"}, "framework_priority_tflite"),
    ]:
        platform.set(**settings)
        with load(add) as session:
            assert session.run([[10] * 4])[0].tolist() == [[12] * 4]
            assert session.route.provider == "builtin" and reason in why(session)
        assert platform.live() == {}


@any_generation
def test_a_comma_in_the_temporary_directory_is_not_passed_on(load, add, tmp_path, monkeypatch):
    (tmp_path / "a,b").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "a,b"))
    with load(add) as session:
        assert session.route.provider == "builtin" and "splits paths at commas" in why(session)


@pytest.mark.parametrize(
    ("generation", "model", "device", "options", "reason"),
    [
        ("rank16", dataclasses.replace(model_of(X), paths=()), "cpu", {}, "a rewritten part"),
        ("rank16", model_of(X, stateful=True), "cpu", {}, "cannot reset"),
        ("rank16", model_of(), "cpu", {}, "1 to 256 inputs, not 0"),
        ("rank16", model_of(X, outputs=(X,) * 257), "cpu", {}, "1 to 256 outputs, not 257"),
        ("rank4", model_of(*[X] * 17), "cpu", {}, "1 to 16 inputs, not 17"),
        ("rank4", model_of(shaped(1, 2, 3, 4, 5)), "cpu", {}, "4 dimensions at most"),
        ("rank16", model_of(shaped(*[1] * 17)), "cpu", {}, "16 dimensions at most"),
        ("rank16", model_of(shaped(0, 4)), "cpu", {}, "no empty tensors"),
        ("rank16", model_of(X, outputs=(shaped(-1),)), "cpu", {}, "depend on the data"),
        ("rank16", model_of(X), "cpu", {"filter": "opencv"}, "no filter for opencv"),
        ("rank16", model_of(X), "npu", {"filter": "vivante"}, "does not read the tflite format"),
        ("rank16", model_of(X), "gpu", {}, "cannot prove that it computes on the GPU"),
        ("rank16", model_of(X), "gpu", {"filter": "one"}, "cannot prove"),
        ("rank16", model_of(X), "cpu", {"delegate": "libx.so"}, "cannot be given `delegate`"),
        ("rank16", model_of(X), "cpu", {"weight_cache": "yes"}, "be given `weight cache`"),
        ("rank16", model_of(X), "cpu", {"filter": "one", "threads": 2}, "be given `threads`"),
        ("rank16", model_of(X), "cpu", {"isolation": "none", "timeout": 1}, "cancels nothing"),
    ],
)
def test_what_the_ml_api_cannot_honour_is_builtin_or_refused(
    libraries, platform, generation, model, device, options, reason
):
    def open_with(**more):
        settings = {"filter": "tflite", "builtin": "inference_engine.runner:Runner"}
        settings |= {"mlapi_library": str(libraries[generation]), **options, **more}
        runner = "inference_engine_mlapi.runner:open_filter"
        return open_runner(RunnerSpec(runner=runner, model=model, device=device, options=settings))

    info = open_with(provider="auto").info
    assert info["provider"] == "builtin" and reason in info["notes"][0]
    with pytest.raises((ie.ModelError, ie.BackendUnavailableError), match=reason):
        open_with(provider="platform")
    with pytest.raises(ie.BackendUnavailableError, match=f"No runtime. .*{reason}"):
        open_with(provider="auto", builtin_unavailable="No runtime.")
    assert platform.calls("open") == []


@pytest.mark.parametrize("name", FILTERS)
def test_no_option_of_a_runtime_is_dropped_unnoticed(name):
    """A new option must be refused by the filter, or listed here as having no bearing on it."""
    only_find_the_builtin = {
        "triv2": {"library", "headers", "binding", "device_node"},
        "vivante": {
            *("delegate", "delegate_options", "device_node"),
            *("emulator", "fixed_shapes", "allow_fp16"),
        },
    }
    declared = set(Loader().registry.options(name))
    assert declared - set(FILTERS[name].refuses) == only_find_the_builtin.get(name, set())


@any_generation
def test_auto_prefers_the_triv2_driver_and_does_without_it(load, platform, tmp_path):
    write_model(tmp_path / "m.tvn")
    model = tmp_path / "m.yaml"
    tensor = "[{{shape: [1, {}], dtype: uint8}}]".format
    model.write_text(f"model: m.tvn\ninputs: {tensor('2, 3, 1')}\noutputs: {tensor('1, 1, 6')}")
    engine, x = build_npu_engine(tmp_path), np.ones((1, 2, 3, 1), np.uint8)
    for options, provider in [
        ({}, "builtin"),
        ({"provider": "platform"}, "platform"),
        ({"library": "libabsent.so"}, "platform"),
    ]:
        with load(model, "auto", "npu", engine.ini, **options) as session:
            assert session.route.provider == provider
            assert session.run(x)[0].tolist() == [[[[3] * 6]]]


def test_auto_runs_a_vivante_network_on_the_platform_or_not_at_all(load, platform, tmp_path):
    paths = write_network(tmp_path)
    with load(paths, "auto", "npu", VIVANTE, isolation="process") as session:
        assert (session.route.runtime, session.route.provider) == ("vivante", "platform")
        assert session.run(np.ones((1, 2, 3, 1), np.uint8))[0].tolist() == [[[[3] * 6]]]
    platform.set(filters=0)
    with pytest.raises(ie.BackendUnavailableError, match=r"filter_vivante\.so\) is not installed"):
        load(paths, "auto", "npu", VIVANTE)


@no_platform
@pytest.mark.parametrize("has_delegate", [False, True])
def test_a_vivante_network_without_the_ml_api_is_refused(tmp_path, ini, has_delegate):
    paths = write_network(tmp_path)
    config = ini(VIVANTE + f"delegate = {paths[1]}" * has_delegate)
    with pytest.raises(ie.BackendUnavailableError, match=r"needs the .*ML API.* is not installed"):
        ie.load(paths, device="npu", config=config)


@any_generation
def test_a_scalar_that_the_platform_cannot_hold_is_named(load, affine, monkeypatch):
    monkeypatch.setenv("DOUBLE_NO_DATA", "1")
    with pytest.raises(ie.ModelError, match='no scalar tensors, and "x" is one'):
        load(affine(()), provider="platform")


@any_generation
def test_an_int8_dense_layer_on_one_is_named(load, tmp_path, monkeypatch):
    monkeypatch.setenv("DOUBLE_UNPREPARED", "1")
    graph, unit = GraphBuilder(), ie.Quantization(1.0, 0)
    weights = graph.constant(np.ones((4, 4), np.int8), quantization=unit)
    x = graph.input("x", (1, 4), "int8", unit)
    model = graph.save(tmp_path / "m.tflite", [graph.op("FULLY_CONNECTED", [x, weights, -1])])
    with pytest.raises(ie.ModelError, match=r"operator 0 \(FULLY_CONNECTED\) in int8"):
        load(model, "one", provider="platform")


@any_generation
def test_what_is_irregular_in_a_graph_that_one_refuses_is_named(load, tmp_path):
    graph = GraphBuilder()
    x = graph.input("x", (1, 4))
    model = graph.save(tmp_path / "m.tflite", [graph.op("ADD", [x, x]), x])
    with pytest.raises(ie.ModelError, match="has an input that is passed straight out, so it"):
        load(model, "one", provider="platform")
