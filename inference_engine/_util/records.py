"""Frozen dataclasses that take half as long to define, for the modules that every load imports.

`dataclass` compiles each method from text, at about 0.1 ms a method. A load seldom
compares, hashes or prints these classes, so those three methods are written once for all.
"""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

__all__ = ["record"]


def _record(**options: bool) -> Callable[[Any], Any]:
    def define(cls: Any) -> Any:
        fields = dataclasses.fields(dataclasses.dataclass(eq=False, repr=False, **options)(cls))
        compared = [each.name for each in fields if each.compare]
        hashed = [f.name for f in fields if (f.compare if f.hash is None else f.hash)]

        def equal(self: Any, other: Any) -> Any:
            if other.__class__ is not self.__class__:
                return NotImplemented
            return _values(self, compared) == _values(other, compared)

        def show(self: Any) -> str:
            shown = (f"{each.name}={getattr(self, each.name)!r}" for each in fields if each.repr)
            return f"{type(self).__qualname__}({', '.join(shown)})"

        methods: dict[str, Any] = {"__eq__": equal, "__repr__": show}
        methods["__hash__"] = lambda self: hash(_values(self, hashed))
        for name in methods.keys() - vars(cls).keys():
            setattr(cls, name, methods[name])
        return cls

    return define


def _values(instance: Any, names: list[str]) -> tuple[Any, ...]:
    return tuple(getattr(instance, name) for name in names)


if TYPE_CHECKING:
    from dataclasses import dataclass as record
else:
    record = _record
