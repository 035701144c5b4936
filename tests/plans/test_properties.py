"""Random graphs under random assignments, and random lifetimes."""

import itertools

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from inference_engine.plans.memory import ALIGNMENT, Lifetime, plan_arena
from inference_engine.plans.partition import partition
from inference_engine.testing import GraphBuilder
from tests.plans.graphs import UNARY, graph_of

BACKENDS = ("alpha", "beta", "gamma", "tflite")
BINARY = {"ADD": np.add, "SUB": np.subtract, "MAXIMUM": np.maximum}


@st.composite
def programs(draw, most=14):
    """A builder, its inputs, and its outputs with their values as NumPy computes them.

    The values are small whole numbers, so every order of evaluation gives the same bits. Any tensor
    may be an output, any number of times, and any may be left unused.
    """
    builder, values, inputs = GraphBuilder(), {}, []
    random = np.random.default_rng(draw(st.integers(0, 999)))
    for number in range(draw(st.integers(0, 3))):
        inputs.append(random.integers(-9, 9, (1, 8)).astype(np.float32))
        values[builder.input(f"x{number}", (1, 8))] = inputs[-1]
    for _ in range(draw(st.integers(not inputs, 2))):
        value = random.integers(-9, 9, (1, 8)).astype(np.float32)
        values[builder.constant(value)] = value
    for _ in range(draw(st.integers(0, most))):
        type = draw(st.sampled_from([*UNARY, *BINARY, "CONCATENATION", "SPLIT"]))
        a = draw(st.sampled_from(list(values)[::-1]))
        b = draw(st.sampled_from([t for t in values if values[t].shape == values[a].shape]))
        width = values[a].shape[1]
        if type in UNARY:
            values[builder.op(type, [a])] = UNARY[type](values[a])
        elif type in BINARY:
            values[builder.op(type, [a, b])] = BINARY[type](values[a], values[b])
        elif type == "CONCATENATION" or width == 1:
            joined = builder.op("CONCATENATION", [a, b], (1, 2 * width), axis=1)
            values[joined] = np.hstack([values[a], values[b]])
        else:
            halves = [builder.tensor(None, (1, width // 2)) for _ in range(2)]
            builder.operator("SPLIT", [builder.constant(np.int32(1)), a], halves, numSplits=2)
            values |= zip(halves, np.hsplit(values[a], 2), strict=True)
    outputs = draw(st.lists(st.sampled_from(list(values)[::-1]), min_size=1, max_size=4))
    if draw(st.booleans()):  # Keep every operator alive, for plans with many tensors in flight.
        read = {index for operator in builder.graph.operators for index in operator.inputs}
        outputs += [tensor for tensor in values if tensor not in read]
    return builder, inputs, outputs, [values[tensor] for tensor in outputs]


def assignments(builder, backends):
    count = len(builder.graph.operators)
    return st.lists(st.sampled_from(backends), min_size=count, max_size=count)


@settings(max_examples=200, suppress_health_check=list(HealthCheck))
@given(program=programs(), data=st.data())
def test_split_equals_unsplit_and_no_live_tensors_overlap(load, tmp_path, program, data):
    builder, inputs, outputs, expected = program
    path = builder.save(tmp_path / "random.tflite", outputs)
    pins = dict(enumerate(data.draw(assignments(builder, BACKENDS))))
    with load(path, op_backends=pins) as split, load(path, backend="tflite") as whole:
        earlier = split.run(*inputs)
        other = [array[:, ::-1] + 1 for array in inputs]
        for results, wanted in [(split.run(*other), whole.run(*other)), (earlier, expected)]:
            assert [array.tolist() for array in results] == [array.tolist() for array in wanted]
        if plan := getattr(split._runner.serving.runner, "plan", None):
            assert_no_overlap(plan, split._runner.serving.runner._values)
            for step in plan.steps:
                assert {pins[index] for index in step.operations} == {step.backend}


def assert_no_overlap(plan, views):
    results = [slot for step in plan.steps for slot in step.outputs]
    assert list(plan.lifetimes()) == [slot for slot in results if slot not in plan.outputs]
    for now in range(len(plan.steps)):
        written = {slot for step in plan.steps[: now + 1] for slot in step.outputs}
        needed = {slot for step in plan.steps[now:] for slot in step.inputs}
        live = [views[slot] for slot in (written & needed) - set(plan.outputs)]
        assert all(view.ctypes.data % ALIGNMENT == 0 for view in live)
        for a, b in itertools.combinations([*live, *plan.constants.values()], 2):
            assert not np.shares_memory(a, b)
    assert all(views[slot] is None or slot in plan.constants for slot in plan.outputs)


@settings(max_examples=150)
@given(program=programs(most=7), data=st.data())
def test_no_order_of_operators_gives_fewer_segments(program, data):
    builder, _, outputs, _ = program
    graph = graph_of(builder.build(outputs))
    backends = dict(enumerate(data.draw(assignments(builder, BACKENDS[:3]))))
    operators = builder.graph.operators

    def in_order(order):
        return not any(
            set(operators[early].inputs) & set(operators[late].outputs)
            for early, late in itertools.combinations(order, 2)
        )

    fewest = min(
        len(list(itertools.groupby(order, backends.get)))
        for order in itertools.permutations(backends)
        if in_order(order)
    )
    segments = partition(graph, graph.units, backends)
    order = [index for segment in segments for index in segment.operations]
    assert sorted(order) == list(backends)
    assert in_order(order)
    assert all(backends[i] == segment.backend for segment in segments for i in segment.operations)
    assert len(segments) == fewest


LIFETIMES = st.builds(
    lambda size, first, length: Lifetime(size, first, first + length),
    st.integers(0, 1000),
    st.integers(0, 12),
    st.integers(0, 6),
)


@settings(max_examples=200)
@given(tensors=st.lists(LIFETIMES, max_size=30), copies=st.sampled_from([1, 1, 1, 20]))
def test_the_arena_keeps_live_tensors_apart(tensors, copies):
    tensors *= copies  # So many at once that they are placed in order of time alone.
    arena = plan_arena(tensors)
    totals = []
    for now in range(19):
        live = sorted(
            (offset, offset + tensor.size)
            for offset, tensor in zip(arena.offsets, tensors, strict=True)
            if tensor.first <= now <= tensor.last and tensor.size
        )
        assert all(end <= start for (_, end), (start, _) in itertools.pairwise(live))
        assert all(start % ALIGNMENT == 0 and end <= arena.size for start, end in live)
        totals.append(sum(end - start for start, end in live))
    assert arena.peak == max(totals)


def test_a_chain_reuses_the_room_of_released_tensors():
    arena = plan_arena([Lifetime(640, step, step + 1) for step in range(100)])
    assert (arena.size, arena.peak) == (1280, 1280)


def test_a_large_late_tensor_is_not_pushed_behind_small_early_ones():
    arena = plan_arena([Lifetime(64, 0, 0), Lifetime(64, 0, 1), Lifetime(640, 1, 1)])
    assert arena.size == 704
