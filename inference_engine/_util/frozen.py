"""A dictionary that cannot change, and that can still be hashed, pickled and written as JSON."""

from typing import Any, NoReturn, TypeVar

_Value = TypeVar("_Value")


class FrozenDict(dict[str, _Value]):
    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("this mapping is read-only")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)
