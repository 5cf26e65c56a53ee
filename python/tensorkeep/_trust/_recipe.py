"""How one approved object is made."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

SCALARS = (type(None), bool, int, float, str, bytes)


class Recipe(NamedTuple):
    """The steps for an object. A file that needs a step which its recipe lacks is malformed."""

    # Takes the file's arguments. If the callee is itself an object, that comes first.
    create: Callable[..., Any]
    set_state: Callable[[Any, Any], object] | None = None
    # Takes the object, the items to append and the pairs to assign.
    add: Callable[[Any, list[Any], list[Any]], object] | None = None
    # `create` takes the state too, as its first argument, because the object is immutable.
    takes_state: bool = False


def expect(value: Any, *types: type[Any]) -> Any:
    """`value`, if it is exactly of one of `types`. Any other could bring code of its own."""
    if type(value) not in types:
        wanted = " or ".join(kind.__name__ for kind in types)
        raise TypeError(f"expected {wanted}, but the file has {type(value).__name__}")
    return value


def taking(create: Callable[..., Any], *types: type[Any]) -> Callable[..., Any]:
    """`create`, for positional arguments of these types alone."""
    return lambda *args: create(*(expect(arg, *types) for arg in args))


def leaves(value: Any) -> Iterator[Any]:
    """What is in nested lists, tuples and dicts, keys included."""
    pending, seen = [value], set()
    while pending:
        item = pending.pop()
        if type(item) not in (list, tuple, dict):
            yield item
        elif id(item) not in seen:
            seen.add(id(item))
            pending += [*item, *item.values()] if type(item) is dict else item


def expect_plain(value: Any, *others: type[Any]) -> Any:
    """`value`, if it is made of built-in containers, scalars and `others` alone."""
    for item in leaves(value):
        expect(item, *SCALARS, *others)
    return value


def python2_bytes(value: Any) -> Any:
    """Python 2 had one type for text and bytes, and whatever is valid UTF-8 arrives as text."""
    return value.encode("utf-8", "surrogatepass") if type(value) is str else value
