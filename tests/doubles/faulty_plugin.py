"""Declares test backends that run .tflite models on LiteRT and misbehave on demand."""

from inference_engine.plugin import Backend, Option, hookimpl


@hookimpl
def inference_engine_backends():
    options = [Option(name="at_load"), Option(name="plant"), Option(name="log", path=True)]
    return [
        Backend(
            name=name,
            runner="tests.doubles.faulty_runner:FaultyRunner",
            formats={"tflite"},
            options=options,
            takes_irregular_graphs=True,
            enforces_timeout=name == "punctual",
        )
        for name in ("faulty", "punctual")
    ]
