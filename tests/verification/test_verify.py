import os
import time

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import inference_engine as ie
from inference_engine.inputs.patterns import seeded_inputs
from inference_engine.models.schema import pack, unpack
from inference_engine.runner import Model, Runner
from inference_engine.session.loader import Loader
from inference_engine.tensors import Quantization, TensorSpec
from inference_engine.testing import GraphBuilder
from inference_engine.verification import reference
from inference_engine.verification.judge import Judge
from inference_engine.verification.reference import Reference
from inference_engine.verification.samples import Samples
from inference_engine.verification.search import generate
from inference_engine.verification.tolerance import largest_difference, tolerance_for
from tests.support import DIGITS, add_model, counter_model, quantized_model, require, shared
from tests.verification.helpers import disagreement

pytestmark = pytest.mark.usefixtures("faulty", "cache")

CLASSIFIERS = ["mobilenet_v1_0.25_128_quant", "resnet8_int8", "kws_ref_model", "resnet8_float"]


def load(model, **options):
    return ie.load(model, "faulty", verify="yes", **options)


def runs(log):
    return [line.split()[1] for line in log.read_text().splitlines() if line.startswith("run")]


class ByHand(Runner):
    def __init__(self, model, data, resolver=OpResolverType.AUTO):
        super().__init__(model, "cpu", {})
        self.litert = Interpreter(model_content=data, experimental_op_resolver_type=resolver)
        self.litert.allocate_tensors()

    def run(self, inputs, out=None):
        litert = self.litert
        for tensor, array in zip(litert.get_input_details(), inputs, strict=True):
            if array.shape != tuple(tensor["shape"]):
                litert.resize_tensor_input(tensor["index"], array.shape)
                litert.allocate_tensors()
        for tensor, array in zip(litert.get_input_details(), inputs, strict=True):
            litert.set_tensor(tensor["index"], array)
        litert.invoke()
        return [litert.get_tensor(tensor["index"]) for tensor in litert.get_output_details()]

    def reset(self):
        self.litert.reset_all_variables()


def judge_for(path):
    """The model, and what verification makes of LiteRT by hand on the bytes of such a model."""
    loader = Loader()
    source = loader.read(path)
    (model,), tolerance = source.forms, tolerance_for(source.forms)
    reference = Reference(loader.config, loader.registry)
    exam = reference.exam(model, Samples(source), tolerance, model.signature)

    def judge(*arguments):
        return Judge(ByHand(model, *arguments), tolerance, exam.oracle).run_all(exam.series)

    return model, judge


@pytest.mark.parametrize("isolation", ["none", "process"])
def test_the_trial_is_in_a_worker_and_state_is_reset_afterwards(tmp_path, isolation):
    model = counter_model(tmp_path / "m.tflite")
    with load(model, isolation=isolation, log=tmp_path / "log") as session:
        assert session.route.reasons[-1] == "Verified: it agrees with tflite on 4 trial inputs."
        assert len(runs(tmp_path / "log")) == 4
        assert str(os.getpid()) not in runs(tmp_path / "log")
        assert session.run([[1, 2, 3, 4]])[0].tolist() == [[1, 2, 3, 4]]


@pytest.mark.parametrize(
    ("plant", "words"),
    [
        (
            "off by a thousandth",
            'disagrees with tflite on trial input .*output "scores" differs by',
        ),
        ("shifted", "differs by"),
        ("nan", "differs by inf"),
        ("flattened", r"is float32\[10\], not float32\[1,10\]"),
        ("widened", "is float64"),
        ("crash", "trial run failed.* SIGSEGV"),
        ("error", "trial run failed.* status 1"),
    ],
)
def test_a_planted_error_counts_as_cannot_load(plant, words):
    with pytest.raises(ie.ModelError, match=words):
        load(DIGITS / "digits.tflite", plant=plant)


def test_a_small_offset_in_a_quantised_output_is_caught(tmp_path):
    with pytest.raises(ie.ModelError, match=r"off by \+[34]\.\d steps on average"):
        load(quantized_model(tmp_path / "m.tflite", size=256), plant="off by four steps")


def test_every_output_is_compared_and_fallbacks_apply(tmp_path):
    graph = GraphBuilder()
    x = graph.input("x", [4])
    model = graph.save(
        tmp_path / "m.tflite", [graph.op("RELU", [x]), graph.op("NEG", [x], name="z")]
    )
    with load(model, plant="constant", fallback="tflite") as session:
        assert session.route.runtime == "tflite"
        assert 'output "z" differs' in session.route.reasons[0]


def test_a_trial_comes_under_the_load_timeout_and_a_timeout_is_not_remembered(add, cache):
    with pytest.raises(ie.ModelError, match="load timeout"):
        load(add, plant="hang", timeout=None, load_timeout=4)
    assert not cache.exists()


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_one_wrong_kernel_inside_a_classifier_is_caught(name):
    """Each convolution in turn is given mirrored weights, as a kernel with a wrong layout would."""
    model, judge = judge_for(shared(f"models/{name}.tflite"))
    tree = unpack(model.data, "tflite")
    graph, missed, planted = tree.subgraphs[0], [], 0
    for index, operator in enumerate(graph.operators):
        if tree.operatorCodes[operator.opcodeIndex].deprecatedBuiltinCode not in (3, 4):
            continue
        weights = graph.tensors[operator.inputs[1]]
        buffer = tree.buffers[weights.buffer]
        sound = buffer.data
        buffer.data = sound.reshape(*weights.shape, -1)[:, ::-1, ::-1, ::-1].ravel()
        planted += 1
        if not judge(pack(tree, "tflite")).fault:
            missed.append(index)
        buffer.data = sound
    assert planted >= 9
    assert missed == []


@pytest.mark.parametrize("name", [*CLASSIFIERS, "ssd_traffic_postprocess", "trained_lstm"])
def test_litert_s_other_kernels_raise_no_false_alarm(name):
    model, judge = judge_for(shared(f"models/{name}.tflite"))
    verdict = judge(model.data, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES)
    # LiteRT gives that detector's state as zeros, whatever the input.
    state = '"raw_outputs/lstm_c" and "raw_outputs/lstm_h"'
    assert (verdict.fault, verdict.uncompared) == (None, state if "ssd" in name else "")


def test_without_a_reference_the_route_says_not_compared(install_plugin, tmp_path):
    install_plugin("opaque", module="tests.plans.opaque")
    (tmp_path / "m.times").write_text("3")
    with ie.load(tmp_path / "m.times", "opaque", verify=True) as session:
        assert "not compared: no backend is the reference for" in session.route.reasons[-1]


def test_a_circle_model_is_compared_without_a_plan(tmp_path):
    require("one")
    graph = GraphBuilder("circle")
    model = graph.save(tmp_path / "m.circle", [graph.op("RELU", [graph.input("x", [1, 4])])])
    with ie.load(model) as session:
        assert "Verified: it agrees with tflite" in session.route.reasons[-1]


def test_verdicts_are_remembered_by_content_and_options(tmp_path):
    log, path = tmp_path / "log", tmp_path / "m.tflite"

    def tried(amount, **options):
        log.write_text("")
        with load(add_model(path, amount=amount), log=log, **options) as session:
            assert ("from the cache" in session.route.reasons[-1]) == (not runs(log))
        return bool(runs(log))

    assert [tried(1), tried(1), tried(1, timeout=9, isolation="auto")] == [True, False, False]
    assert [tried(2), tried(2, threads=2), tried(1)] == [True, True, False]


def test_a_failed_run_is_remembered_only_for_a_while(add, monkeypatch):
    def from_the_cache():
        with pytest.raises(ie.ModelError, match="trial run failed") as caught:
            load(add, plant="error")
        return "from the cache" in str(caught.value)

    assert [from_the_cache(), from_the_cache()] == [False, True]
    later = time.time() + 601
    monkeypatch.setattr(time, "time", lambda: later)
    assert not from_the_cache()


def test_a_slow_reference_is_not_blamed_on_the_route(add, monkeypatch, cache):
    def dawdle(*arguments):
        time.sleep(4)
        return generate(*arguments)

    monkeypatch.setattr(reference, "generate", dawdle)
    with pytest.raises(ie.ModelError, match=r"the reference \(tflite\) failed.*`load timeout`"):
        load(add, load_timeout=4)
    assert not cache.exists()


def test_an_output_that_cannot_be_checked_is_named(tmp_path):
    graph = GraphBuilder()
    x = graph.input("x", [1, 4])
    dead = graph.op("MUL", [x, graph.constant(np.float32([0]))], name="dead")
    model = graph.save(tmp_path / "m.tflite", [graph.op("NEG", [x], name="live"), dead])
    with load(model) as session:
        assert not session.route.verified
        assert "not compared" in session.route.reasons[-1]
        assert 'To compare "dead", name real inputs in `samples`' in session.route.reasons[-1]


@pytest.mark.parametrize(
    ("backend", "device", "relative"),
    [("tflite", "cpu", 2e-4), ("tflite", "gpu", 1 / 32), ("openvino", "cpu", 1 / 32)],
)
def test_allow_fp16_loosens_the_check_only_where_it_has_an_effect(backend, device, relative):
    route = ie.route(backend, device, allow_fp16=True)
    assert tolerance_for([Model(format="onnx")], route).relative == relative


def test_a_failure_is_remembered_too(add):
    for words in ("differs by", "differs by.*from the cache in /"):
        with pytest.raises(ie.ModelError, match=words):
            load(add, plant="shifted")


@pytest.mark.parametrize("damage", ["cut", "edited", "unwritable"])
def test_a_bad_cache_costs_only_time(add, cache, damage):
    if damage == "unwritable":
        cache.write_text("a file where the directory should be")
    for _ in range(2):
        with pytest.raises(ie.ModelError, match="differs by") as caught:
            load(add, plant="shifted")
        assert "from the cache" not in str(caught.value)
        for entry in cache.glob("verdicts/*") if cache.is_dir() else ():
            text = entry.read_text()
            entry.write_text(text[:40] if damage == "cut" else text.replace("false", "true"))


@pytest.mark.parametrize(
    ("dtype", "quantized", "wanted", "given", "agrees"),
    [
        ("float32", False, [100, 0], [100.01, 0.01], True),
        ("float32", False, [100, 0], [100, 0.03], False),
        ("float32", False, [np.nan, np.inf], [np.nan, np.inf], True),
        ("float32", False, [np.inf, 1], [-np.inf, 1], False),
        ("float16", False, [1], [1.002], True),
        ("uint8", True, [200, 0], [193, 7], True),
        ("uint8", True, [255, 0], [0, 255], False),
        ("int16", True, [0], [2000], True),
        ("int64", False, [2**60], [2**60 + 1], False),
        ("bool", False, [True], [False], False),
        ("float32", False, [], [], True),
    ],
)
def test_tolerances_suit_the_dtype(dtype, quantized, wanted, given, agrees):
    spec = TensorSpec("y", (-1,), dtype, Quantization(1.0) if quantized else None)
    verdict = disagreement([spec], [np.array(wanted, dtype)], [np.array(given, dtype)])
    assert (verdict is None) == agrees


def test_the_largest_difference_does_not_wrap_around():
    assert largest_difference([np.array([0], "B")], [np.array([255], "B")]) == 255


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "complex64"])
@pytest.mark.parametrize("shape", [(), (0, 2), (-1, 5, -1)])
def test_seeded_inputs_fit_and_repeat(dtype, shape):
    spec, usual = TensorSpec("x", shape, dtype), (1, 5, 64) if -1 in shape else shape
    for seed in range(8):
        (first,), (second,) = seeded_inputs([spec], seed), seeded_inputs([spec], seed)
        assert (type(first), first.dtype, first.shape) == (np.ndarray, dtype, usual)
        np.testing.assert_array_equal(first, second)
