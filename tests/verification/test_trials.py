"""Which inputs a route is tried on."""

import itertools
import time

import numpy as np
import onnx
import pytest

import inference_engine as ie
from inference_engine.runner import Model
from inference_engine.tensors import Signature, TensorSpec
from inference_engine.testing import GraphBuilder
from inference_engine.verification.judge import Judge
from inference_engine.verification.parts import parts_of
from inference_engine.verification.reference import time_limited
from inference_engine.verification.search import generate
from inference_engine.verification.tolerance import QUANTIZED, Tolerance, tolerance_for
from inference_engine.verification.trials import REAL, Oracle, Series, Trial
from inference_engine.verification.verify import finding_of
from tests.support import python, require, shared
from tests.verification.helpers import Function, disagreement


def judged(right, route=None, tolerance=Tolerance(), **arguments):  # noqa: B008
    every = generate(right, tolerance, **arguments)
    return Judge(route or right, tolerance, Oracle.of(right)).run_all(every)


def trials_of(model):
    return [trial for series in generate(model, Tolerance()) for trial in series.trials]


def fault(right, wrong, *inputs, **output):
    assert judged(Function(right, *inputs, **output)).fault is None
    return judged(Function(right, *inputs, **output), Function(wrong, *inputs, **output)).fault


def only(condition):
    if not condition:
        raise ValueError("not this input")


IMAGE = [-1, -1, -1, 3]


@pytest.mark.parametrize(
    ("right", "wrong", "inputs"),
    [
        (lambda x: x, lambda x: x[:, ::-1], [IMAGE]),
        (lambda x: x, lambda x: x[::-1], [[-1, 4]]),
        (lambda x: x, lambda x: x if x.shape[1] % 2 == 0 else x * 2, [IMAGE]),
        (lambda x: x, lambda x: x if x.shape[1] == x.shape[2] else x * 2, [IMAGE]),
        (lambda x: x[:, 100:] + 1, lambda x: x[:, 100:], [IMAGE]),
        (lambda x: np.logaddexp(x, 0), lambda x: np.log1p(np.exp(x)), [[1, 8]]),
        (lambda x: x, lambda x: np.maximum(x, -200), [[1, 8]]),
        (np.sqrt, lambda x: np.sqrt(np.minimum(x, 300)), [[1, 8]]),
        (lambda x, i: x[i], lambda x, i: x[np.maximum(i, 0)], [[5, 4], ([20], "int64")]),
        (lambda x: x + 1, lambda x: x.astype("int8") + np.int32(1), [([20], "int32")]),
    ],
    ids=[
        "beyond one pixel", "in a batch", "at an odd size", "at an oblong size",
        "where small pictures give nothing", "overflow", "far below zero", "large and positive",
        "negative indices", "wide integers",
    ],
)  # fmt: skip
def test_a_kernel_that_is_wrong_only_for_some_inputs_is_caught(right, wrong, inputs):
    assert fault(right, wrong, *inputs)


def test_two_sizes_are_found_for_a_model_that_takes_multiples_of_32():
    model = Function(lambda x: only(x.shape[1] % 32 == 0) or x, [1, -1, -1, 3])
    assert finding_of(judged(model), "it").text.endswith("[1,64,64,3] and [1,96,96,3].")


def test_a_size_at_which_the_outputs_ignore_the_inputs_is_not_counted():
    model = Function(lambda x: x - x.mean(1, keepdims=True), [1, -1])
    assert not judged(model).uncompared
    fixed = Function(model.function, [1, 1])
    assert (judged(model, fixed).shapes, judged(model, fixed).uncompared) == ([(1, 1)], '"y"')


@pytest.mark.parametrize("level", [0, 1000])
def test_outputs_that_move_by_less_than_the_tolerance_are_not_counted(level):
    model = Function(lambda x: level + (level * 1e-6 + 1e-8) * np.tanh(x), [1, 8])
    assert judged(model).uncompared


def test_trials_are_not_spent_on_outputs_too_small_to_compare():
    model = Function(lambda x: np.where(x.max() < 2, 1e-9 * x, x**8), [1, 64])
    assert all(trial.expected[0].max() > 1 for trial in trials_of(model)[:2])


@pytest.mark.parametrize(
    ("function", "steering", "output"),
    [
        (lambda x, axes: x.sum(tuple(axes), keepdims=True), [2], (1, 1, 4)),
        (lambda x, shape: x.reshape(shape), [2], (4, 6)),
        (lambda x, times: np.tile(x, times), [3], (4, 6, 8)),
    ],
    ids=["axes", "shape", "repeats"],
)
def test_inputs_that_steer_get_values_that_give_the_declared_shape(function, steering, output):
    model = Function(function, [2, 3, 4], (steering, "int64"), output=output)
    assert {trial.expected[0].shape for trial in trials_of(model)} == {output}
    assert not judged(model).uncompared


def test_a_model_whose_axes_a_few_tries_do_not_find_has_no_trial():
    model = Function(lambda x, axes: only(list(axes) == [7, 5]) or x, [2, 3], ([2], "int64"))
    with pytest.raises(ie.ModelError, match="refuses every trial input"):
        generate(model, Tolerance())
    assert model.runs < 50


@pytest.mark.parametrize(
    ("shape", "dtype", "rounds"), [([1, 32, 32, 3], "B", True), ([1, 3072], "i", False)]
)
def test_plain_uint8_pixels_have_rounding_noise_and_token_ids_have_none(shape, dtype, rounds):
    def off_by_one(x):
        return x.astype("f") + np.resize(np.float32([1, -1, 0, 0]), x.shape)

    judge = judged(
        Function(lambda x: x.astype("f"), (shape, dtype)), Function(off_by_one, (shape, dtype))
    )
    assert (judge.fault is None) == rounds


def test_a_picture_input_gets_pictures_whose_neighbouring_pixels_are_alike():
    pictures, *_ = generate(Function(lambda x: x.astype("f"), ([1, 3, 64, 96], "B")), Tolerance())
    pixels = np.float32([trial.inputs[0][0] for trial in pictures.trials])
    assert pixels.shape == (12, 3, 64, 96) and pixels.std() > 50
    assert np.corrcoef(pixels[..., 1:].ravel(), pixels[..., :-1].ravel())[0, 1] > 0.8
    assert 0.5 < np.corrcoef(pixels[:, 0].ravel(), pixels[:, 2].ravel())[0, 1] < 0.95


def test_token_ids_are_not_held_to_the_range_of_their_mask():
    table, ids = np.random.default_rng(0).random(2000), ([1, 20], "int64")

    def lookup(rows):
        return lambda ids, mask: table[np.minimum(ids, rows)] * np.float32([0, 1])[abs(mask)]

    assert fault(lookup(1999), lookup(50), ids, ids)
    trials = trials_of(Function(lookup(1999), *[([-1, -1], "int64")] * 2))
    assert {(1, 64), (3, 37)} <= {trial.inputs[0].shape for trial in trials}


def test_float16_inputs_stay_small_enough_for_sums_of_products():
    trials = trials_of(Function(lambda x: x.astype("f"), ([4, 64], "float16")))
    assert max(abs(trial.inputs[0]).max() for trial in trials) == 16


@pytest.mark.parametrize(
    ("types", "dtype", "one_value", "all_values", "garbage"),
    [
        (["Relu"], "int64", False, False, False),
        (["QuantizeLinear", "DequantizeLinear"], "float32", False, True, False),
        (["DynamicQuantizeLinear"], "float32", False, True, False),
        (["DynamicQuantizeLinear"], "int64", False, True, False),
    ],
)
def test_an_onnx_model_that_rounds_inside_is_allowed_for_it(
    types, dtype, one_value, all_values, garbage
):
    graph = onnx.helper.make_graph([onnx.helper.make_node(t, [], []) for t in types], "g", [], [])
    spec, y = TensorSpec("x", (100,), dtype), np.linspace(-1, 1, 100, dtype="f")
    data = onnx.helper.make_model(graph).SerializeToString()
    tolerance = tolerance_for(
        [Model(format="onnx", data=data, signature=Signature(inputs=(spec,)))]
    )
    given = (y + np.eye(100, dtype="f")[0] / 2, y + np.float32(0.005), y[::-1])
    passes = [disagreement([spec], [y], [each], tolerance) is None for each in given]
    assert passes == [one_value, all_values, garbage]


@pytest.mark.parametrize("seconds", [0, 60])
def test_a_random_model_is_neither_wrong_nor_compared_though_one_size_is_exact(seconds):
    random = np.random.default_rng(0)
    model = Function(lambda x: x + 1e4 * random.random(x.shape) * (x.size > 1), [1, -1])
    judge = judged(model, seconds=seconds)
    assert (judge.fault, judge.uncompared) == (None, '"y"')


def test_a_vector_beside_a_batch_has_one_value_a_sample():
    model = Function(lambda x, lengths: x, [-1, -1], [-1])
    shapes = {tuple(map(np.shape, trial.inputs)) for trial in trials_of(model)}
    assert shapes == {((1, 64), (1,)), ((3, 37), (3,)), ((1, 1), (1,))}


def test_a_perturbed_input_that_is_not_valid_does_not_end_the_comparison():
    assert fault(lambda x: only(x.min() >= 1) or x, lambda x: x * 2, [1, 8])


def test_a_route_may_refuse_a_further_size_but_not_the_first():
    model = Function(lambda x: x, [-1, 4])
    judge = judged(model, Function(lambda x: only(len(x) == 1) or x, [-1, 4]))
    assert (len(trials_of(model)), sum(judge.counts.values()), judge.fault) == (5, 4, None)
    with pytest.raises(ie.InputError):
        judged(model, Function(lambda x: only(len(x) > 1) or x, [-1, 4]))


def test_strings_are_compared_whichever_kind_a_runtime_gives():
    def outputs(*items):
        return [np.array(items, object)]

    specs = [TensorSpec("y", (2,), "string")]
    assert disagreement(specs, outputs("é", "b"), outputs("é".encode(), b"b")) is None
    assert "c for b at [1]" in disagreement(specs, outputs("é", "b"), outputs("é", "c"))


def test_a_difference_is_found_anywhere_in_a_large_tensor():
    wanted = np.zeros((3, 500_000), np.float32)
    given = wanted.copy()
    given[2, 7] = 1
    assert disagreement([TensorSpec("y", (), "f")], [wanted], [given]).endswith("at [2, 7]")


CAPPED = """
import resource, sys, tracemalloc
import numpy, inference_engine as ie

size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + 8 * (244 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
tracemalloc.start()
ie.load(sys.argv[1], "faulty", verify="strict", threads=1, log=sys.argv[2]).close()
print(tracemalloc.get_traced_memory()[1])
"""


@pytest.fixture
def large(tmp_path):
    """Its input and its output take 244 MiB each."""
    graph = GraphBuilder()
    x = graph.input("x", [1, 4000, 4000, 4])
    return graph.save(tmp_path / "m.tflite", [graph.op("NEG", [x])])


@pytest.mark.slow
def test_a_244_mib_input_is_verified_in_proportion(faulty, cache, large, tmp_path):
    result = python(CAPPED, large, tmp_path / "log")
    assert result.returncode == 0, result.stderr
    # The input, the reference's output and the route's.
    assert int(result.stdout) < 3.4 * (244 << 20)
    assert (tmp_path / "log").read_text().count("run") == 1
    with pytest.raises(ie.ModelError, match="disagrees with tflite"):
        ie.load(large, "faulty", verify="yes", plant="off by a thousandth")


@pytest.mark.parametrize("how", [{"verify": "yes"}, {"op_fallback": "tflite"}], ids=repr)
def test_a_trial_that_cannot_fit_is_not_begun(faulty, cache, large, tmp_path, monkeypatch, how):
    (limit := tmp_path / "memory.max").write_text(str(1 << 30))
    monkeypatch.setattr("inference_engine._util.memory_file._CGROUP_LIMITS", [limit])
    with pytest.raises(ie.ModelError, match="a trial would take about 1,953 MiB"):
        ie.load(large, "faulty", **how)
    ie.load(large, "faulty", verify="no").close()


def test_a_model_that_onert_gets_right_only_at_one_pixel_is_right_or_refused(cache):
    require("one")
    case = shared("cases/field/verified-at-one-pixel")
    data = np.load(case / "data.npz")
    with ie.load(case / "model.tflite", "one", fallback="tflite") as session:
        np.testing.assert_allclose(session.run(data["in_x"])[0], data["out_y"], atol=1e-4)


def near_a_rare_tie():
    """A model, trials, and answers of which the first fell on the other side of a tie.

    Rounding noise gets there only where it raises three values at once.
    """
    right = Function(lambda x: x + 50 * np.all((x[1:] > 1) & (x[1:] < 1.5)), [4])
    trials = [Trial(str(n), [np.full(4, n, np.float32)]) for n in range(1, 13)]
    series = Series(trials, REAL).answered(right)
    answers = [trial.expected for trial in series.trials]
    return right, series, [[answers[0][0] + 50], *answers[1:]]


def test_a_slow_machine_does_not_make_a_rare_tie_a_fault(monkeypatch):
    right, series, answers = near_a_rare_tie()
    judge = Judge(right, Tolerance(), Oracle.of(right))
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", itertools.count(step=100).__next__)
        judge.grade(series, answers)
    assert judge.fault is None
    assert right.runs > 6 * len(answers)  # Four rounds did not show the tie.


def test_running_out_of_time_for_the_noise_is_no_verdict():
    right, series, answers = near_a_rare_tie()
    judge = Judge(right, Tolerance(), time_limited(Oracle.of(right), time.monotonic() - 1))
    with pytest.raises(ie.InferenceTimeoutError):
        judge.grade(series, answers)
    assert judge.fault is None


def detector_head(box_scale, score_scale, change=lambda scores: scores):
    """Four rows of box numbers above three of scores, for 64 cells."""

    def run(picture):
        cells = 1 / (1 + np.exp(-picture.reshape(3, 8, 4, 8, 4).mean((2, 4)).reshape(3, 64)))
        boxes = box_scale * (0.1 + 0.8 * cells[[0, 1, 2, 0]])
        return np.vstack([boxes, change(score_scale * cells**4)])[None].astype(np.float32)

    return Function(run, [1, 3, 32, 32], output=[1, 7, 64])


@pytest.mark.parametrize("change", [np.zeros_like, lambda scores: np.roll(scores, 1, 0)])
@pytest.mark.parametrize(
    ("tolerance", "box_scale", "score_scale"), [(Tolerance(), 640, 0.05), (QUANTIZED, 640, 1)]
)
def test_wrong_scores_do_not_hide_beside_a_heads_boxes(tolerance, box_scale, score_scale, change):
    right = detector_head(box_scale, score_scale)
    sound = judged(right, tolerance=tolerance)
    assert (sound.fault, sound.uncompared) == (None, "")
    assert judged(right, detector_head(box_scale, score_scale, change), tolerance).fault


@pytest.mark.parametrize("box_scale", [1, 640])
def test_a_head_that_finds_nothing_is_not_compared(box_scale):
    assert judged(detector_head(box_scale, 1e-3), tolerance=QUANTIZED).uncompared == '"y"'


def head_of(*columns):
    """A box in pixels, and then these functions of three chances for each of 64 cells."""

    def run(picture):
        cells = 1 / (1 + np.exp(-picture.reshape(3, 8, 4, 8, 4).mean((2, 4)).reshape(3, 64)))
        rows = [640 * cells[[0, 1, 2, 0]], *(column(cells) for column in columns)]
        return np.vstack(rows).T[None].astype(np.float32)

    return Function(run, [1, 3, 32, 32])


def test_an_objectness_that_never_fires_is_not_vouched_for_by_the_classes():
    model = head_of(lambda cells: 1e-3 * cells[0], lambda cells: cells)
    assert judged(model, tolerance=QUANTIZED).uncompared == '"y"'


@pytest.mark.parametrize(
    ("before", "right", "wrong"),
    [
        ([], lambda cells: 16 * cells - 8, lambda cells: np.roll(16 * cells - 8, 1, 0)),
        ([lambda cells: cells], lambda cells: 4 * cells - 2, np.zeros_like),
        ([lambda cells: cells[0]], lambda _: np.arange(64), lambda _: np.arange(64) + 1),
    ],
    ids=["logits", "the weights of masks", "class ids"],
)
def test_no_other_column_hides_beside_a_heads_boxes(before, right, wrong):
    model = head_of(*before, right)
    assert judged(model, tolerance=QUANTIZED).fault is None
    assert judged(model, head_of(*before, wrong), QUANTIZED).fault


def test_scaled_scores_do_not_hide_among_rows_of_none():
    rows = np.random.default_rng(0).random((1, 50, 5)).astype(np.float32)
    rows[0, :, 4] = np.r_[0.8, np.linspace(0.01, 0.001, 49)]
    specs, picture = [TensorSpec("y", rows.shape, "float32")], np.zeros((1, 8, 8, 3))
    _, best = parts_of(specs, QUANTIZED, [Trial("", [picture], [rows])])
    assert best.gap([rows], [rows * [1, 1, 1, 1, 0.5]]).largest == pytest.approx(0.4 * 32)
