"""Operators that bare OpenCV gets wrong for some values only. No trial run hides a fault here."""

import itertools

import numpy as np
import pytest

import inference_engine as ie
from tests.onnx_models import bare, over, parse
from tests.plugins.opencv.reference import alone

RANDOM = np.random.default_rng(0)


def normal(*shape, mean=0, spread=1):
    return RANDOM.normal(mean, spread, shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int64)


def case(body, *inputs, **more):
    return pytest.param(over(body, inputs, **more), inputs, id=body[:60])


WIDE, FAR = normal(2, 3, 4, spread=300), normal(2, 4, 6, mean=3000)
ONES, INT = np.ones(6, np.float32), {"outputs": "int64[] y"}
SPELT_OUT_NORM = """m = ReduceMean<axes=[-1]>(a); d = Sub(a, m); p = Pow(d, two)
    v = ReduceMean<axes=[-1]>(p); e = Add(v, tiny); s = Sqrt(e); q = Div(d, s); r = Mul(q, k)
    y = Add(r, k)"""
SPELT_OUT_LOG_SOFTMAX = """m = ReduceMax<axes=[-1]>(a); d = Sub(a, m); e = Exp(d)
    s = ReduceSum(e, k); l = Log(s); y = Sub(d, l)"""
IN_A_BRANCH = """y = If(b) <then_branch = t () => (float[] p) { p = Softplus(a) },
    else_branch = e () => (float[] q) { q = Neg(a) }>"""
BOXES = np.float32([[[0, 0, 0, 0], [0, 0, 1, 1], [5, 5, 5, 5], [0, 0, 1, 0.9], [2, 2, 0, 2]]])
SCORES = np.float32([[[0.9, 0.8, 0.7, 0.6, 0.5]]])
LOGITS = np.float32([[[-3, -0.25, 0, -0.25, -0.5], [2, -1e-30, -9, 1e-30, 7]]])
HALF, DOUBLING = np.float32([0.5]), np.float32([1, 1, 2, 2])

MENDED = [
    case("y = Softplus(a)", WIDE),
    case("y = Softplus(a)", WIDE.astype("f2"), outputs="float16[] y"),
    case(IN_A_BRANCH, WIDE, np.array(True)),
    case("y = LogSoftmax(a)", WIDE),
    case("y = LogSoftmax<axis=1>(a)", WIDE, opset=18, dynamic=True),
    case("y = LogSoftmax(a)", WIDE, opset=11),
    case(SPELT_OUT_LOG_SOFTMAX, WIDE, k=ints(-1)),
    case("y = ReduceLogSumExp<axes=[1], keepdims=0>(a)", FAR),
    case("y = LayerNormalization(a, k, k)", FAR, k=ONES),
    case("y = LayerNormalization<axis=1>(a, k)", FAR, k=normal(4, 6)),
    case("y, m = LayerNormalization(a, k)", FAR, k=ONES, outputs="float[] y, float[] m"),
    case(SPELT_OUT_NORM, FAR, two=np.float32(2), tiny=np.float32(1e-5), k=ONES),
    case("y = InstanceNormalization(a, k, k)", FAR, k=ONES[:4], dynamic=True),
    case("y = LpNormalization(a)", normal(2, 4, spread=1e-6) * np.float32([[1], [0]])),
    case("n = ReduceL2<axes=[1]>(a); y = Div(a, n)", normal(2, 4, spread=1e-6)),
    case("y = GlobalAveragePool(a)", normal(1, 1, 1500, 1500, mean=100)),
    case("y = Sin(a)", normal(64, spread=1e9)),
    case("y = GatherND(a, b)", WIDE, ints([-1, 0], [1, -3])),
    case("y = GatherND<batch_dims=1>(a, b)", WIDE, ints([-1], [-3]), dynamic=True),
    case("y = GatherND(a, k)", WIDE, k=ints([-1])),
    case("y = GatherElements<axis=-1>(a, b)", normal(1, 3), np.int32([[-1, 0, -3]])),
    case("y = ScatterND(a, b, c)", normal(3, 2), ints([-1]), normal(1, 2)),
    case("y = OneHot(a, j, k)", np.float32([0.6, 2.7]), j=np.float32(4), k=np.float32([0, 1])),
    case("y = Pow(a, b)", ints(2999, -37), np.array(5), **INT),
    case("y = ReduceMean<axes=[1]>(a)", ints([1, 2, 2], [-1, -2, -2]), **INT),
    case("y = Clip(a, k)", ints(2**55 + 1, 0), k=np.int64(2**54 + 1), **INT),
    case("y = Cast<to=3>(a)", ints(200, -200, 5, 2**40 + 3), outputs="int8[] y"),
    case("y = Cast<to=6>(a)", ints(2**31, -5, 2**63 - 1), outputs="int32[] y"),
    case('y = Pad<mode="wrap">(a, b)', normal(2, 4), ints(0, -1, 0, 2), opset=19),
    case(
        'y = Resize(a, "", k)', normal(1, 2, 3, 3).astype("f2"), k=DOUBLING, outputs="float16[] y"
    ),
    case("y = NonMaxSuppression(a, b, c, k)", BOXES, SCORES, ints(9), k=HALF, **INT),
    case("y = NonMaxSuppression(a, b, c)", BOXES, SCORES, ints(0), **INT),
    case("y = NonMaxSuppression(a, b, k, j)", BOXES, LOGITS, k=ints(9), j=HALF, **INT),
    case("y = NonMaxSuppression(a, b, c, k, d)", BOXES, LOGITS, ints(9), -HALF, k=HALF, **INT),
    case("y = NonMaxSuppression(a, b, c, k, k)", BOXES, SCORES, ints(9), k=HALF, **INT),
    case("y = RoiAlign(a, b, c)", normal(1, 2, 6, 6), BOXES[0], ints(0, 0, 0, 0, 0)),
    case(
        "y = NonMaxSuppression<center_point_box=1>(a, b, c, k)",
        *(BOXES, SCORES, ints(9)),
        k=HALF,
        **INT,
    ),
    case(
        '"", y = GRU<hidden_size=2>(a, w, r)', normal(5, 2, 3), w=normal(1, 6, 3), r=normal(1, 6, 2)
    ),
    case("y = Concat<axis=1>(a, b)", normal(1, 0, 4), normal(1, 3, 4), dynamic=True),
]


def check(model, *runs):
    with alone(model, "opencv") as session:
        for inputs in runs:
            for result, right in zip(session.run(*inputs), bare(model, inputs), strict=True):
                assert (result.dtype, result.shape) == (right.dtype, right.shape)
                if right.dtype.kind == "f":
                    np.testing.assert_allclose(result, right, rtol=2e-3, atol=1e-3)
                else:
                    assert result.tolist() == right.tolist()


@pytest.mark.parametrize(("model", "inputs"), MENDED)
def test_hard_values_give_what_onnx_runtime_gives(model, inputs):
    check(model, inputs, inputs)


@pytest.mark.parametrize(
    ("kind", "direction", "with_state"),
    list(
        itertools.product(["LSTM", "GRU", "RNN"], ["forward", "reverse", "bidirectional"], [0, 1])
    ),
)
def test_each_sequence_of_a_batch_ends_at_its_own_length(kind, direction, with_state):
    ways, gates = 1 + (direction == "bidirectional"), {"LSTM": 4, "GRU": 3, "RNN": 1}[kind]
    results = ["y", "h", "cell"][: 2 + (kind == "LSTM")]
    states = ["c", "d"][: (len(results) - 1) * with_state]
    runs = [
        [
            normal(steps, len(sizes), 3),
            np.int32(sizes),
            *(normal(ways, len(sizes), 4) for _ in states),
        ]
        for steps, sizes in [(5, [5, 2, 1]), (3, [2, 3]), (3, [0, 3])]
    ]
    operator = f'{kind}<hidden_size=4, direction="{direction}">'
    model = over(
        f"{', '.join(results)} = {operator}({', '.join(['a, w, r, k, b', *states])})",
        runs[0],
        outputs=", ".join(f"float[] {name}" for name in results),
        dynamic=True,
        w=normal(ways, 4 * gates, 3),
        r=normal(ways, 4 * gates, 4),
        k=normal(ways, 8 * gates),
    )
    check(model, *runs)


@pytest.mark.parametrize(
    "body",
    [
        "d = Div(a, root); e = Erf(d); u = Add(one, e); v = Mul(a, u); y = Mul(half, v)",
        """s = Mul(a, a); c = Mul(a, s); d = Mul(p, c); e = Add(a, d); g = Mul(q, e); t = Tanh(g)
        u = Add(one, t); v = Mul(half, u); y = Mul(a, v)""",
        "d = Div(a, root); e = Elu<alpha=1.0>(d); y = Mul(root, e)",
    ],
    ids=["gelu", "gelu by tanh", "celu"],
)
def test_a_spelt_out_activation_does_not_crash_the_importer(body):
    numbers = {"root": 2**0.5, "one": 1, "half": 0.5, "p": 0.044715, "q": 0.7978846}
    x = normal(2, 8, spread=3)
    model = over(body, [x], **{name: np.float32(value) for name, value in numbers.items()})
    with alone(model, "opencv", isolation="process") as session:
        np.testing.assert_allclose(session.run(x)[0], bare(model, [x])[0], atol=1e-5)


def test_group_normalization_takes_a_large_mean():
    model = over("y = GroupNormalization<num_groups=2>(a, k, k)", [FAR], k=ONES[:4], opset=21)
    groups = FAR.reshape(2, 2, -1).astype(float)  # ONNX Runtime is wrong here too.
    right = (groups - groups.mean(2, keepdims=True)) / groups.std(2, keepdims=True) + 1
    with alone(model, "opencv") as session:
        np.testing.assert_allclose(session.run(FAR)[0], right.reshape(FAR.shape), atol=1e-3)


def test_a_hamming_window_takes_its_coefficients():
    model = over("y = HammingWindow<alpha=0.6, beta=0.4>(a)", [np.array(4)], opset=29)
    with alone(model, "opencv") as session:
        np.testing.assert_allclose(session.run(4)[0], [0.2, 0.6, 1, 0.6], atol=1e-6)


def test_an_operator_inside_a_function_is_mended():
    model = parse("""g (float[2,3,4] a) => (float[2,3,4] y) { y = local.Soft(a) }
        <domain: "local", opset_import: ["" : 17]> Soft (x) => (z) { z = Softplus(x) }""")
    check(model.SerializeToString(), [WIDE])


def test_functions_that_expand_without_measure_are_refused():
    text = "g (float[2] x) => (float[2] y) { y = local.F0(x) }"
    for i in range(40):
        body = f"a = local.F{i + 1}(x); z = local.F{i + 1}(a)"
        text += f'<domain: "local", opset_import: ["local" : 1]> F{i} (x) => (z) {{ {body} }}'
    with pytest.raises(ie.ModelError, match="expand to over 50,000 operators"):
        alone(parse(text).SerializeToString(), "opencv")


SLICED_TABLE = "s = Shape(a); n = Slice(s, one, two); p = Slice(k, zero, n, one); y = {}(a, p)"
TABLE = {"zero": ints(0), "one": ints(1), "two": ints(2), "k": normal(1, 4), "dynamic": True}
WEIGHTS = {"w": normal(1, 8, 3), "r": normal(1, 8, 2)}
IMAGE = normal(1, 2, 3, 3)


@pytest.mark.parametrize(
    ("body", "more", "good", "bad", "words"),
    [
        (SLICED_TABLE.format("Add"), TABLE, [normal(1, 3)], [normal(1, 6)], "do not fit"),
        (SLICED_TABLE.format("Max"), TABLE, [normal(1, 4)], [normal(1, 5)], "do not fit"),
        (
            "p = Tile(a, b); y = Mul(p, k)",
            {"k": ONES},
            [ONES[:2], ints(3)],
            [ONES[:2], ints(2)],
            "do not fit",
        ),
        (
            "y = PRelu(a, k)",
            {"k": ONES, "dynamic": True},
            [normal(2, 6)],
            [normal(2, 8)],
            "cannot take",
        ),
        (
            "y = Conv(a, k)",
            {"k": IMAGE, "dynamic": True},
            [IMAGE],
            [normal(1, 4, 3, 3)],
            "2 channels, not 4",
        ),
        ("y = GatherND(a, b)", {}, [WIDE, ints([1, 2])], [WIDE, ints([1, 3])], "GatherND .* range"),
        ("y = Gather(a, b)", {}, [WIDE, ints(-1)], [WIDE, ints(2**32 + 1)], "Gather .* range"),
        ("y = GatherElements(a, b)", {}, [ONES, ints(-6)], [ONES, ints(-7)], "out of range"),
        ("y = ScatterND(a, b, k)", {"k": HALF}, [ONES, ints([5])], [ONES, ints([6])], "range"),
        ("y = Div(a, b)", INT, [ints(7), ints(2)], [ints(7), ints(0)], "Div .* by zero"),
        ('y = Resize(a, "", b)', {}, [IMAGE, DOUBLING], [IMAGE, 2 * DOUBLING], "channel axis"),
        (
            'y = LSTM<hidden_size=2>(a, w, r, "", b)',
            WEIGHTS,
            [normal(4, 1, 3), np.int32([4])],
            [normal(4, 1, 3), np.int32([5])],
            "LSTM .* length",
        ),
    ],
    ids=lambda value: value[-24:] if isinstance(value, str) else "",
)
def test_invalid_values_are_an_input_error_that_the_session_outlives(body, more, good, bad, words):
    model = over(body, good, **more)
    with alone(model, "opencv") as session:
        with pytest.raises(ie.InputError, match=words):
            session.run(*bad)
        np.testing.assert_allclose(session.run(*good)[0], bare(model, good)[0], atol=1e-5)


@pytest.mark.parametrize("target", [ints(1, 6), ints(1, 0)])
@pytest.mark.parametrize("computed", [False, True])
def test_a_batch_is_not_flattened_by_a_reshape_to_one_row(target, computed):
    row, batch = [normal(1, 6), target], [normal(3, 6), target]
    model = over(f"y = Reshape(a, {'b' if computed else 'k'})", row, dynamic=True, k=target)
    with alone(model, "opencv") as session:
        with pytest.raises(ie.InferenceError, match="number of elements"):
            session.run(*batch)
        assert session.run(*row)[0].tolist() == row[0].tolist()


@pytest.mark.parametrize(
    ("body", "inputs", "more", "words"),
    [
        ("y = LSTM<hidden_size=2, clip=1.0>(a, w, r)", [normal(4, 1, 3)], WEIGHTS, "LSTM .* clip"),
        ('y = Resize(a, "", k)', [IMAGE], {"k": 2 * DOUBLING}, "Resize .* channel axis"),
        ('y = Resize<axes=[0,1]>(a, "", k)', [IMAGE], {"k": DOUBLING[2:], "opset": 19}, "channel"),
        ("y = Dropout(a, k, b)", [ONES, np.array(True)], {"k": HALF[0]}, "Dropout .* training"),
        ("y = ReverseSequence(a, b)", [WIDE, ints(1, 2, 1)], {}, "operations: ReverseSequence"),
        ("y = Identity(a)", [np.array(["x"], object)], {"outputs": "string[1] y"}, "no string"),
    ],
)
def test_what_cannot_be_mended_is_refused_by_name(body, inputs, more, words):
    with pytest.raises(ie.ModelError, match=words):
        alone(over(body, inputs, **more), "opencv")
