"""For plugin authors: a conformance suite, and a builder of small models to test with."""

from typing import TYPE_CHECKING, Any

from inference_engine.testing.builder import GraphBuilder
from inference_engine.testing.cases import Case

if TYPE_CHECKING:
    from inference_engine.testing.conformance import Conformance

__all__ = ["Case", "Conformance", "GraphBuilder"]


def __getattr__(name: str) -> Any:
    if name != "Conformance":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import pytest  # Only the suite needs it.

    pytest.register_assert_rewrite(f"{__name__}.conformance")
    from inference_engine.testing.conformance import Conformance

    globals()[name] = Conformance
    return Conformance
