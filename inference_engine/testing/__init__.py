"""For plugin authors: a conformance suite, and a builder of small models to test with."""

from inference_engine.testing.builder import GraphBuilder

__all__ = ["GraphBuilder"]
