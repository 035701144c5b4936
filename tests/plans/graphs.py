"""Small graphs whose results can be worked out by hand."""

import numpy as np

from inference_engine.models.formats import make_model
from inference_engine.models.tflite.graph import Graph
from inference_engine.testing import GraphBuilder

X = np.array([[-1, 0, 1, 2]], np.float32)
#: What the `four` fixture makes of X.
FOUR = [[-4, -6, -8, -10]]
UNARY = {"NEG": np.negative, "ABS": np.abs, "RELU": lambda x: np.maximum(x, 0)}
_RESOURCE = 13


def full(value, shape=(1, 4), dtype=np.float32):
    return np.full(shape, value, dtype)


def chain(path, *types, shape=(1, 4), format="tflite"):
    """These operators in a row. Each binary one takes the same constant, 2."""
    builder = GraphBuilder(format)
    tensor, two = builder.input("x", shape), builder.constant(full(2, (1, 1)))
    for type in types:
        tensor = builder.op(type, [tensor] if type in UNARY else [tensor, two])
    return builder.save(path, [tensor])


def graph_of(data):
    return Graph(make_model(["model"], [data], ()))


def accumulator(path):
    """NEG, VAR_HANDLE, READ_VARIABLE, ADD, ASSIGN_VARIABLE, ABS after a CALL_ONCE.

    y = |total|, where total starts at 0 and each run adds -x to it.
    """

    def handle(builder):
        index = builder.tensor("total", [])
        builder.graph.tensors[index].type = _RESOURCE
        builder.operator("VAR_HANDLE", [], [index], container="", sharedName="total")
        return index

    builder = GraphBuilder()
    negated = builder.op("NEG", [builder.input("x", [1, 4])])
    builder.operator("CALL_ONCE", [], [], initSubgraphIndex=1)
    variable = handle(builder)
    old = builder.op("READ_VARIABLE", [variable], [1, 4], "float32")
    total = builder.op("ADD", [old, negated])
    builder.operator("ASSIGN_VARIABLE", [variable, total], [])
    output = builder.op("ABS", [total])

    def start(builder):
        builder.operator("ASSIGN_VARIABLE", [handle(builder), builder.constant(full(0))], [])
        return []

    subgraph(builder, start)
    return builder.save(path, [output])


def loop(path):
    """NEG, WHILE, ABS: doubles -x three times. Its first subgraph is one that nothing calls."""
    builder = GraphBuilder()
    negated = builder.op("NEG", [builder.input("x", [1, 4])])
    count, doubled = builder.tensor("count", [], "int32"), builder.tensor("doubled", [1, 4])
    inputs = [builder.constant(np.int32(0)), negated]
    builder.operator("WHILE", inputs, [count, doubled], condSubgraphIndex=2, bodySubgraphIndex=3)
    output = builder.op("ABS", [doubled])

    def condition(builder):
        count, _ = builder.input("i", [], "int32"), builder.input("v", [1, 4])
        return [builder.op("LESS", [count, builder.constant(np.int32(3))], [], "bool")]

    def body(builder):
        count, value = builder.input("i", [], "int32"), builder.input("v", [1, 4])
        count = builder.op("ADD", [count, builder.constant(np.int32(1))], [])
        return [count, builder.op("ADD", [value, value])]

    subgraph(builder, lambda builder: [builder.op("RELU", [builder.input("idle", [1])])])
    subgraph(builder, condition)
    subgraph(builder, body)
    return builder.save(path, [output])


def subgraph(builder, fill):
    main, builder.graph = builder.graph, builder.schema.SubGraphT()
    builder.graph.tensors, builder.graph.operators, builder.graph.inputs = [], [], []
    builder.graph.outputs = fill(builder)
    builder.model.subgraphs.append(builder.graph)
    builder.graph = main


def half_weights(path):
    """DEQUANTIZE of a float16 3, then ADD and NEG: y = -(x + 3)."""
    builder = GraphBuilder()
    x = builder.input("x", [1, 4])
    weights = builder.op("DEQUANTIZE", [builder.constant(full(3, dtype=np.float16))], None, "f4")
    return builder.save(path, [builder.op("NEG", [builder.op("ADD", [x, weights])])])
