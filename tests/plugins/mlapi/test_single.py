"""The binding to the platform's ML API, against a double of each ABI generation."""

import gc
import json
import math
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.tensors import Quantization, TensorSpec
from inference_engine.testing import GraphBuilder
from inference_engine_mlapi import capi
from tests.doubles.ml_api import write_network
from tests.doubles.stand_in import write_model

newer_only = pytest.mark.parametrize("generation", ["rank16"])
VIVANTE, TRIV2 = "[NPU backend]\ntype = VIVANTE", "[NPU backend]\ntype = TRIV2"


@pytest.fixture
def load(load):
    return lambda *arguments, **options: load(*arguments, provider="platform", **options)


@pytest.fixture
def described(tmp_path):
    write_model(tmp_path / "model.tvn")
    (tmp_path / "model.yaml").write_text("""
        model: model.tvn
        inputs: [{name: image, shape: [1, 2, 3, 1], dtype: uint8, scale: 0.5, zero_point: 3}]
        outputs: [{name: scores, shape: [1, 6], dtype: uint8}]
    """)
    return tmp_path / "model.yaml"


def ramp(shape, dtype="float32"):
    return np.arange(math.prod(shape), dtype=dtype).reshape(shape)


def opened(platform):
    return platform.calls("open")[-1].arguments


@pytest.mark.parametrize("shape", [(), (5,), (1, 4), (4, 1), (1, 1, 3), (1, 2, 3, 4), (2, 1, 1, 1)])
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_tensors_are_those_of_the_internal_path(load, platform, affine, shape, dtype):
    model, x = affine(shape, dtype), ramp(shape, dtype)
    with load(model) as session, ie.load(model, "tflite") as internal:
        assert (session.inputs, session.outputs) == (internal.inputs, internal.outputs)
        np.testing.assert_array_equal(session.run(x)[0], internal.run(x)[0], strict=True)
    assert len(platform.calls("ml_single_invoke_fast")) == 1


@newer_only
def test_the_newer_abi_keeps_five_dimensions(load, affine):
    x = ramp((2, 1, 3, 1, 2))
    with load(affine(x.shape)) as session:
        assert np.array_equal(session.run(x)[0], 2 * x + 1)


def test_names_and_quantisation_come_from_the_model_file(load, tmp_path):
    graph = GraphBuilder()
    a = graph.input("a", [1, 3], "int8", Quantization(0.5, -2))
    b = graph.input("b", [1, 3], "int8", Quantization(0.25, 0))
    outputs = [
        graph.op("ADD", [a, b], name="sum", quantization=Quantization(2.0, 1)),
        graph.op("SUB", [a, b], name="rest", quantization=Quantization(4.0, 0)),
    ]
    with load(graph.save(tmp_path / "two.tflite", outputs), float_io=True) as session:
        assert [spec.name for spec in session.inputs + session.outputs] == ["a", "b", "sum", "rest"]
        # Stored as 0 and 4, from which the double makes 9 and 13.
        results = session.run({"b": np.ones((1, 3)), "a": np.ones((1, 3))})
        assert [result.tolist() for result in results] == [[[16.0] * 3], [[52.0] * 3]]


def test_results_outlive_later_runs_and_the_handle(load, affine):
    x, out = ramp((1, 4)), np.zeros((1, 4), np.float32)
    with load(affine()) as session:
        (first,) = session.run(x)
        assert session.run(x + 1, out=[out])[0] is out
        session.run(x + 2)
    assert (first.tolist(), out.tolist()) == ([[1, 3, 5, 7]], [[3, 5, 7, 9]])


def test_a_run_is_one_invoke_fast_and_the_platforms_timeout_is_not_used(load, platform, affine):
    with load(affine(), isolation="process", timeout=30) as session:
        before = len(platform.calls())
        assert session.run(ramp((1, 4)))[0].tolist() == [[1, 3, 5, 7]]
        assert [call.function for call in platform.calls()[before:]] == ["ml_single_invoke_fast"]
        assert platform.live() == {"handle": 1, "data": 2}
    assert platform.live() == {} and platform.calls("ml_single_set_timeout") == []


@newer_only
def test_a_filter_that_hangs_is_ended_by_the_worker(load, platform, affine):
    platform.set(sleep_us=10**9)
    session = load(affine(), isolation="process", timeout="50 ms")
    with session, pytest.raises(ie.InferenceTimeoutError, match="worker was killed"):
        session.run(ramp((1, 4)))


def test_callers_of_one_handle_take_turns(load, platform, affine):
    platform.set(sleep_us=500)
    inputs = [ramp((1, 4)) + k for k in range(40)]
    with load(affine()) as session, ThreadPoolExecutor(4) as pool:
        runner = session._runner  # Below the session's own lock.
        results = list(pool.map(lambda x: runner.run([x])[0], inputs))
    assert np.array_equal(results, 2 * np.array(inputs) + 1) and platform.calls("overlap") == []
    with pytest.raises(ie.InferenceError, match="closed"):
        runner.run(inputs[:1])


def test_the_filter_gets_a_private_copy_and_the_threads(load, platform, affine, tmp_path):
    model = tmp_path / "odd, name.bin"
    os.rename(affine(), model)
    with load(model, threads=3):
        path, *rest = opened(platform)
        assert rest == ["2", "0x1000", "Delegate:XNNPACK,NumThreads:3"]
        assert path.endswith("/model.tflite")
    assert not os.path.exists(path)


@pytest.mark.parametrize("format", ["tflite", "circle"])
def test_nnfw_gets_a_package_made_on_the_fly(load, platform, affine, format):
    with load(affine(format=format), "one") as session:
        assert session.run(ramp((1, 4)))[0].tolist() == [[1, 3, 5, 7]]
    manifest = json.loads(platform.calls("manifest")[0].arguments[0])
    assert manifest["models"] == [f"model.{manifest['model-types'][0]}"]
    assert opened(platform)[1] == "4" and not os.path.exists(opened(platform)[0])


@newer_only
def test_nnfw_follows_dynamic_shapes_and_survives_a_refused_one(load, platform, affine):
    with load(affine((-1, 4)), "one") as session:
        assert session.inputs[0].shape == session.outputs[0].shape == (-1, 4)
        for count in (3, 3, 1):
            assert np.array_equal(session.run(ramp((count, 4)))[0], 2 * ramp((count, 4)) + 1)
        sent = [call.arguments[0] for call in platform.calls("dimension")]
        assert sent == ["4 1 0 0 0", "4 3 0 0 0", "4 1 0 0 0"]
        for count, cause in ((13, "unlucky"), (0, "no empty tensors")):
            with pytest.raises(ie.InputError, match=cause):
                session.run(ramp((count, 4)))
        assert session.run(ramp((1, 4)))[0].tolist() == [[1, 3, 5, 7]]
        assert platform.live() == {"handle": 1, "data": 2}


def test_a_filter_that_cannot_resize_takes_one_and_refuses_more(load, affine):
    with load(affine((-1, 4))) as session:
        assert session.run(ramp((1, 4)))[0].tolist() == [[1, 3, 5, 7]]
        assert "each dynamic dimension is fixed at 1" in " ".join(session.route.reasons)
        with pytest.raises(ie.InputError, match="batch size is fixed at 1"):
            session.run(ramp((2, 4)))


@newer_only
def test_a_shape_that_the_file_leaves_open_comes_from_the_filter(load, platform, affine):
    platform.set(output_size=3)
    with load(affine(())) as session:
        assert session.outputs[0].shape == (3,) and session.run(2.0)[0].tolist() == [5, 5, 5]


@pytest.mark.parametrize(("neon", "hardware"), [(0, "0x1000"), (1, "0x1000"), (2, "0x1100")])
def test_armnn_uses_neon_where_that_works(load, platform, affine, neon, hardware):
    platform.set(neon=neon)
    with load(affine(), "armnn", isolation="process") as session:
        assert opened(platform)[1:3] == ["9", hardware]
        assert ("slow reference backend" in " ".join(session.route.reasons)) == (neon < 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"output_type": 0}, r"sees the outputs as int32\[.*model has float32\[1,4\]"),
        ({"output_type": 11}, "no type for output 0"),
        ({"output_size": 5}, r"sees the outputs as float32\[[1,]*5\]"),
        ({"output_size": 2**32 - 1}, "impossible shape"),
    ],
)
def test_a_filter_that_disagrees_with_the_file_is_refused(
    load, platform, affine, settings, message
):
    platform.set(**settings)
    with pytest.raises(ie.ModelError, match=message):
        load(affine())
    assert len(platform.calls("ml_tensors_data_create")) == 1 and platform.live() == {}


def test_nothing_leaks_after_a_fault_at_any_call(load, platform, described):
    def use():
        with load(described, device="npu", backend="auto", more=TRIV2) as session:
            session.run(ramp((1, 2, 3, 1), "uint8"))

    use()
    functions = {call.function for call in platform.calls() if call.function.startswith("ml_")}
    assert len(functions) == 15
    for function in functions:
        platform.fail(function, -12)
        message = rf"{function} gave OUT_OF_MEMORY \(an injected fault\)"
        with pytest.raises(ie.InferenceEngineError, match=message):
            use()
        assert platform.live() == {}, function


def test_a_failed_run_leaves_the_session_usable(load, platform, affine):
    with load(affine()) as session:
        platform.fail("ml_single_invoke_fast", -86)
        with pytest.raises(ie.InferenceError, match="STREAMS_PIPE"):
            session.run(ramp((1, 4)))
        platform.mend()
        assert session.run(ramp((1, 4)))[0].tolist() == [[1, 3, 5, 7]]


def test_a_forgotten_session_closes_its_handle(load, platform, affine):
    load(affine())
    gc.collect()
    assert platform.calls("open") and platform.live() == {}


def test_a_failed_open_does_not_quote_the_unrelated_message(load, affine):
    with pytest.raises(ie.ModelError, match="system log") as caught:
        load(affine(), "armnn", "gpu", isolation="process")
    assert "unrelated" not in str(caught.value)


@pytest.mark.parametrize("code", ["PERMISSION_DENIED", "NOT_SUPPORTED"])
def test_a_refusal_by_the_platform_is_not_blamed_on_the_model(load, platform, affine, code):
    platform.fail("ml_single_open_full", next(n for n, name in capi.ERRORS.items() if name == code))
    with pytest.raises(ie.BackendUnavailableError, match=code):
        load(affine())


@pytest.mark.parametrize("filled", [0, 1])
def test_a_vivante_network_takes_its_signature_from_the_filter(
    load, platform, generation, tmp_path, filled
):
    platform.set(one_filled=filled)
    scores = TensorSpec("scores", (1, 6), np.int16)
    paths = write_network(tmp_path, outputs=[scores])
    with load(paths, "vivante", more=VIVANTE) as session:
        shape = (1, 6) if generation == "rank16" and not filled else (1, 1, 1, 6)
        assert session.inputs == (TensorSpec("pixels", (1, 2, 3, 1), np.uint8),)
        assert session.outputs == (TensorSpec("scores", shape, np.int16),)
        assert session.run(ramp((1, 2, 3, 1), "uint8"))[0].ravel().tolist() == [1, 3, 5, 7, 9, 11]
    files, nnfw, hardware, _ = opened(platform)
    assert [os.path.basename(path) for path in files.split(",")] == ["model.nb", "model1.so"]
    assert (nnfw, hardware, platform.live()) == ("7", "0", {})


def test_triv2_goes_through_the_trix_filter(load, platform, generation, described):
    with load(described, "triv2", more=TRIV2, isolation="process") as session:
        assert session.inputs[0] == TensorSpec(
            "image", (1, 2, 3, 1), np.uint8, Quantization(0.5, 3)
        )
        assert session.run(ramp((1, 2, 3, 1), "uint8"))[0].tolist() == [[1, 3, 5, 7, 9, 11]]
    assert opened(platform)[1:] == ["14", "0x13000", ""]
    padding = "0 0" if generation == "rank16" else "1 1"
    sent = [call.arguments[0] for call in platform.calls("dimension")]
    assert sent == ["1 3 2 1 0", f"6 1 {padding} 0"]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("model.tvn", {}, "must be told the tensors, which a YAML descriptor"),
        ("model.yaml", {"priority": "high"}, "cannot be given `priority`"),
        ("model.yaml", {"timeout": 1}, "its timeout cancels nothing"),
    ],
)
def test_what_the_trix_filter_cannot_do_is_refused(
    load, platform, described, name, options, message
):
    with pytest.raises(ie.InferenceEngineError, match=message):
        load(described.with_name(name), "triv2", more=TRIV2, **options)
    assert platform.calls("open") == []
