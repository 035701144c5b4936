"""Models with what GraphBuilder does not write: TFLite Metadata, and tables listed many times."""

import io
import zipfile

import flatbuffers
import numpy as np

from inference_engine.testing import GraphBuilder


def flatbuffer(root, identifier):
    """A dict is a table by slot, an int a byte, and an object that is used twice is stored once."""
    builder, stored = flatbuffers.Builder(0), {}

    def offset(value):
        if id(value) not in stored:
            stored[id(value)] = write(value)
        return stored[id(value)]

    def is_number(value):
        return isinstance(value, int | float)

    def write(value):
        if isinstance(value, str):
            return builder.CreateString(value)
        if isinstance(value, np.ndarray):
            return builder.CreateNumpyVector(value)
        if isinstance(value, list):
            items = [offset(item) for item in value]
            builder.StartVector(4, len(items), 4)
            for item in reversed(items):
                builder.PrependUOffsetTRelative(item)
            return builder.EndVector()
        parts = {slot: offset(item) for slot, item in value.items() if not is_number(item)}
        builder.StartObject(max(value, default=0) + 1)
        for slot, item in value.items():
            if slot in parts:
                builder.PrependUOffsetTRelativeSlot(slot, parts[slot], 0)
            elif isinstance(item, float):
                builder.PrependFloat32Slot(slot, item, 0)
            else:
                builder.PrependUint8Slot(slot, item, 0)
        return builder.EndObject()

    builder.Finish(offset(root), file_identifier=identifier)
    return bytes(builder.Output())


def image(mean, std):
    return {0: "image", 3: {0: 2, 1: {}}, 4: [{0: 1, 1: {0: np.float32(mean), 1: np.float32(std)}}]}


def labelled(name="probability", file="labels.txt"):
    return {0: name, 6: [{0: "readme.txt", 2: 1}, {0: file, 2: 2}]}


def metadata(inputs, outputs):
    return flatbuffer({0: "Colours", 3: [{2: inputs, 3: outputs}]}, b"M001")


def with_metadata(graph, outputs, data, files):
    if data is not None:
        entry = graph.schema.MetadataT()
        constant = graph.constant(np.frombuffer(data, np.uint8))
        entry.name, entry.buffer = "TFLITE_METADATA", graph.graph.tensors.pop(constant).buffer
        graph.model.metadata = [entry]
    file = io.BytesIO(graph.build(outputs))
    with zipfile.ZipFile(file, "a", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


COLOURS = metadata([image([200, 0, 0], [100, 50, 100])], [labelled()])


def colour_model(data=COLOURS, files=None):
    """Its three scores are its one pixel, so they show the normalisation."""
    graph = GraphBuilder()
    pixel = graph.input("pixel", [1, 1, 1, 3])
    scores = graph.op("RESHAPE", [pixel, graph.constant(np.int32([1, 3]))], [1, 3], name="scores")
    files = {"labels.txt": "red\ngreen\nblue\n"} if files is None else files
    return with_metadata(graph, [scores], data, files)


def two_signatures(first="negate", second="subtract", format="tflite"):
    """`first` gives minus = -x. `second` gives gap = left - right + 10, and takes right first."""
    graph = GraphBuilder(format)
    x = graph.input("first_x:0", [1, 2])
    graph.signature(first, {"x": x}, {"minus": graph.op("NEG", [x], name="call:0")})
    graph.subgraph(second)
    right, left = graph.input("second_right:0", [1, 2]), graph.input("second_left:0", [1, 2])
    ten = graph.constant(np.float32([[10, 10]]))
    gap = graph.op("ADD", [graph.op("SUB", [left, right]), ten], name="call_1:0")
    graph.signature(second, {"left": left, "right": right}, {"gap": gap})
    return graph
