"""The tensor names by which a rewritten .tflite tells the runner each position and layout."""


def input_name(position: int) -> str:
    return f"input:{position}"


def output_name(position: int, nchw: bool) -> str:
    return f"output:{position}" + ":nchw" * nchw
