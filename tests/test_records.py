"""`record` stands in for a frozen dataclass, so the two must not be told apart."""

import dataclasses

import pytest

from inference_engine._util.records import record


@pytest.mark.parametrize("define", [dataclasses.dataclass, record])
def test_it_compares_hashes_and_prints_as_a_dataclass_does(define):
    @define(frozen=True, kw_only=True)
    class Point:
        x: int
        tags: list = dataclasses.field(hash=False)
        note: str = dataclasses.field(default="", compare=False, repr=False)

    point = Point(x=1, tags=["a"])
    assert point == dataclasses.replace(point, note="other") != Point(x=1, tags=[])
    assert point != type("Other", (Point,), {})(x=1, tags=["a"])
    assert hash(point) == hash((1,))
    assert repr(point) == f"{Point.__qualname__}(x=1, tags=['a'])"
    with pytest.raises(dataclasses.FrozenInstanceError):
        point.x = 2


def test_a_method_that_the_class_defines_is_kept():
    named = record(frozen=True)(type("Named", (), {"__repr__": lambda self: "mine"}))
    assert repr(named()) == "mine"
