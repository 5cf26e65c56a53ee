"""Values that are kept without being understood."""

from __future__ import annotations

from typing import Any, Literal

from tensorkeep import _core


class Opaque:
    """An object, class or function that `load(unknown="keep")` did not trust.

    It is inert: it holds what the file said, and `save` writes that back unchanged.

    Attributes:
        name: The dotted name of its class or function.
        args: What it would have been made from.
        items: What would have been appended to it.
        pairs: The keys and values that would have been assigned to it.
        state: Its pickled state, usually a dict of its attributes, or None.
    """

    __module__ = "tensorkeep"

    def __init__(self, kind: Literal["name", "call", "new", "tensor"], name: str) -> None:
        self.name = name
        self.args: tuple[Any, ...] = ()
        self.kwargs: dict[str, Any] | None = None
        self.items: list[Any] = []
        self.pairs: list[tuple[Any, Any]] = []
        self.state: Any = None
        self._kind = kind
        self._module = ""  # Of a name.
        self._callee: Any = None  # Of an object, or the class of a tensor.
        self._state_setter: Any = None

    def __repr__(self) -> str:
        return f"<tensorkeep.Opaque {_core.printable(self.name)}>"


def opaque_name(module: str, dotted: str) -> Opaque:
    name = Opaque("name", dotted)
    name._module = module
    return name


def opaque_object(
    kind: Literal["call", "new", "tensor"],
    callee: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any] | None = None,
) -> Opaque:
    """For a tensor, `callee` is its class and `args` is the function and arguments of its data."""
    result = Opaque(kind, callee.name if isinstance(callee, Opaque) else type(callee).__name__)
    result._callee, result.args, result.kwargs = callee, args, kwargs
    return result
