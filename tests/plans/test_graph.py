from pathlib import Path

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.models.schema import unpack
from inference_engine.models.tflite.cut import write_part
from inference_engine.models.tflite.read import read_outline
from inference_engine.tensors import Quantization
from inference_engine.testing import GraphBuilder
from tests.plans.graphs import FOUR, X, accumulator, chain, full, graph_of, loop
from tests.support import shared


def read(path):
    return graph_of(Path(path).read_bytes())


def run(model, tmp_path, *inputs):
    (tmp_path / "part.tflite").write_bytes(model.data)
    with ie.load(tmp_path / "part.tflite", "tflite") as session:
        return [array.tolist() for array in session.run(*inputs)]


@pytest.mark.parametrize("format", ["tflite", "circle"])
def test_operands_know_their_definitions_and_uses(tmp_path, format):
    graph = read(chain(tmp_path / "m", "ADD", "NEG", "MUL", format=format))
    assert [operation.type for operation in graph.operations] == ["ADD", "NEG", "MUL"]
    assert [(operand.constant, operand.definition, operand.uses) for operand in graph.operands] == [
        (False, None, [0]),
        (True, None, [0, 2]),
        (False, 0, [1]),
        (False, 1, [2]),
        (False, 2, []),
    ]


def test_a_part_is_a_model_of_only_what_it_uses(four, tmp_path):
    part = write_part(read(four), [2], [3], [4])
    tree = unpack(part.data, "tflite")
    assert (len(tree.operatorCodes), len(tree.buffers), len(tree.subgraphs[0].tensors)) == (1, 1, 2)
    assert part.paths == ()
    assert run(part, tmp_path, X) == [[[1, 0, -1, -2]]]


def test_writing_a_part_leaves_the_graph_as_it_was(four, tmp_path):
    graph = read(four)
    write_part(graph, [1, 2], [2], [4])
    assert run(write_part(graph, range(4), graph.inputs, graph.outputs), tmp_path, X) == [FOUR]


def test_a_part_gives_its_tensors_distinct_names():
    builder = GraphBuilder()
    y = builder.op("NEG", [builder.op("ABS", [builder.input("same", [1])], name="same")], name="")
    part = write_part(graph_of(builder.build([y])), [0, 1], [0], [y])
    names = [tensor.name for tensor in read_outline(part.data)[0].tensors]
    assert names == ["same", "same_1", "tensor2"]


def test_control_flow_takes_just_its_own_subgraphs_along(tmp_path):
    graph = read(loop(tmp_path / "m"))
    negated, doubled = graph.operations[1].inputs[1], graph.operations[1].outputs[1]
    part = write_part(graph, [1], [negated], [doubled])
    assert len(read_outline(part.data)) == 3
    assert run(part, tmp_path, X) == [[[-8, 0, 8, 16]]]
    assert len(read_outline(write_part(graph, [0], [0], [negated]).data)) == 1


def test_operators_that_share_state_are_one_unit(tmp_path):
    graph = read(accumulator(tmp_path / "m"))
    assert graph.units == [range(1), range(1, 6), range(6, 7)]


def test_a_tensor_that_numpy_cannot_hold_is_never_cut():
    builder = GraphBuilder()
    text = builder.op("ToText", [builder.op("NEG", [builder.input("x", [1])])])
    y = builder.op("FromText", [text])
    builder.graph.tensors[text].type = builder.schema.TensorType.STRING
    assert graph_of(builder.build([y])).units == [range(1), range(1, 3)]


def test_operators_out_of_order_are_refused():
    builder = GraphBuilder()
    y = builder.op("NEG", [builder.op("ABS", [builder.input("x", [1])], name="between")])
    builder.graph.operators.reverse()
    with pytest.raises(ie.ModelError, match=r'operator 1 \(ABS\) writes "between"'):
        graph_of(builder.build([y]))


def test_a_call_to_a_missing_subgraph_is_a_model_error():
    builder = GraphBuilder()
    y = builder.op("WHILE", [builder.input("x", [1])], condSubgraphIndex=7, bodySubgraphIndex=8)
    with pytest.raises(ie.ModelError, match=r"damaged at operator 0 \(WHILE\)"):
        write_part(graph_of(builder.build([y])), [0], [0], [y])


def test_a_shape_outside_the_file_is_a_model_error():
    builder = GraphBuilder()
    inner = builder.op("NEG", [builder.input("x", [1])], [-1, 77])
    data = builder.build([builder.op("NEG", [inner], [1])])
    vector = np.int32([2, -1, 77]).tobytes()
    with pytest.raises(ie.ModelError, match="is damaged"):
        graph_of(data.replace(vector, np.int32([1 << 20, -1, 77]).tobytes()))


def test_a_circle_part_without_extensions_converts_to_tflite(tmp_path):
    graph = read(chain(tmp_path / "m", "ADD", "MUL", "NEG", "SUB", format="circle"))
    part = write_part(graph, range(4), graph.inputs, graph.outputs, format="tflite")
    assert run(part, tmp_path, X) == [FOUR]


def test_a_real_circle_loop_converts_to_tflite(tmp_path):
    graph = read(shared("models/while_000.circle"))
    part = write_part(graph, [0], graph.inputs, graph.outputs, format="tflite")
    assert [len(each.operators) for each in read_outline(part.data)] == [
        len(each.operators) for each in read_outline(graph.model.data)
    ]


@pytest.mark.parametrize(
    ("type", "scale", "complaint"),
    [("INSTANCE_NORM", 1.0, "uses INSTANCE_NORM"), ("ADD", (1.0,) * 4, "scale for each channel")],
)
def test_what_only_circle_can_say_is_not_converted(type, scale, complaint):
    builder = GraphBuilder("circle")
    weights = builder.constant(full(1, dtype=np.uint8), quantization=Quantization(scale, 0, 1))
    x = builder.input("x", [1, 4], "uint8")
    y = builder.op("ADD", [x, weights])
    code = builder.model.operatorCodes[0]
    code.builtinCode = code.deprecatedBuiltinCode = getattr(builder.schema.BuiltinOperator, type)
    with pytest.raises(ie.ModelError, match=f"no tflite form.*{complaint}"):
        write_part(graph_of(builder.build([y])), [0], [x], [y], format="tflite")
