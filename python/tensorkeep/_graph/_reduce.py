"""Describes, for the core's walk over a value, whatever is not a built-in container or tensor."""

from __future__ import annotations

import copyreg
import datetime
import sys
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any, NoReturn, TypeAlias

from tensorkeep import _core
from tensorkeep._errors import UnsavableError
from tensorkeep._names import MISSING, is_class, is_fake, look_up, namespace
from tensorkeep._trust._opaque import Opaque

_PROTOCOL = 2
_UNNAMED_TYPES = {type(value): value for value in (None, Ellipsis, NotImplemented)}


Form: TypeAlias = (
    _core.NameForm | _core.StorageForm | _core.ArrayForm | _core.ObjectForm | _core.CheckpointForm
)


class SavedAsCheckpoint:
    """The base of Checkpoint, which this layer knows no more of."""

    def _form(self) -> _core.CheckpointForm:
        raise NotImplementedError


def capture(
    value: object, name: Callable[[Any], tuple[str, str] | None] | None = None
) -> _core.Node:
    """The graph of a value. The core walks it, and calls the other public functions here.

    `name` is asked first for the module and the name of each class and function.
    """

    def reduce_or_name(part: Any) -> Form:
        given = name(part) if name and (is_class(part) or type(part) is FunctionType) else None
        return _core.NameForm(*given) if given else reduce(part)

    hooks = SimpleNamespace(
        torch_support=torch_support, reduce=reduce_or_name if name else reduce, refuse=refuse
    )
    return _core.capture(value, hooks)


def torch_support() -> object:
    """None unless torch is imported."""
    if sys.modules.get("torch") is None:
        return None
    from tensorkeep._torch._support import describe_torch

    return describe_torch()


def reduce(value: Any) -> Form:
    kind = type(value)
    if kind is Opaque:
        return _reduce_opaque(value)
    if isinstance(value, SavedAsCheckpoint):
        return value._form()
    if is_class(value) and value in _UNNAMED_TYPES:
        return _object_form(type, (_UNNAMED_TYPES[value],))
    if kind is getattr(sys.modules.get("numpy"), "ndarray", None):
        from tensorkeep._graph._arrays import describe_array

        if array := describe_array(value):
            return array
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.UntypedStorage):
        return _core.StorageForm(value, None)
    if torch and isinstance(value, torch.TypedStorage):
        return _core.StorageForm(value._untyped_storage, value.dtype)
    if torch and isinstance(value, torch.Tensor) and is_fake(kind):
        raise UnsavableError("it is a fake tensor, and has no data")
    if torch and kind is torch.Tensor:
        from tensorkeep._torch._tensors import require_loadable

        require_loadable(value)

    reduced: Any
    if reducer := copyreg.dispatch_table.get(kind):
        reduced = reducer(value)
    elif is_class(value) or kind is FunctionType:
        reduced = value.__qualname__
    elif kind in (datetime.datetime, datetime.time):
        reduced = value.__reduce_ex__(4)  # Earlier ones lose which of a repeated hour it is.
    else:
        reduced = value.__reduce_ex__(_PROTOCOL)
    if isinstance(reduced, str):
        # torch's memory formats give their module too, and any module that imports torch has that.
        if reduced.startswith("torch.") and look_up(reduced) is value:
            return _core.NameForm("torch", reduced.removeprefix("torch."))
        return _core.NameForm(_module_of(value, reduced), reduced)
    if isinstance(value, set | frozenset) and reduced[:2] == (kind, (list(value),)):
        # The constructor takes a set as well as a list, and sets are written in a fixed order.
        reduced = (kind, (set(value),), *reduced[2:])
    return _object_form(*reduced)


def refuse(place: str, value: object, error: Exception) -> NoReturn:
    cause = _core.printable(" ".join(str(error).split()))
    if isinstance(error, UnsavableError):
        raise UnsavableError(f"cannot save {place}: {error.cause}", remedy=error.remedy) from None
    raise UnsavableError(
        f"cannot save {place} ({type(value).__name__}): {cause.rstrip('.')}",
        remedy="If it belongs to a model, save tk.Checkpoint(module=model), which stores the "
        "weights and needs no pickling",
    ) from error


def _object_form(
    callee: Any,
    args: tuple[Any, ...],
    state: object = None,
    items: object = None,
    pairs: object = None,
    state_setter: object = None,
) -> _core.ObjectForm:
    if not callable(callee) or not isinstance(args, tuple):
        raise TypeError("its __reduce__ does not return a callable and a tuple")
    helper, kwargs = getattr(callee, "__name__", None), None
    if helper == "__newobj__":
        callee, args = args[0], args[1:]
    elif helper == "__newobj_ex__":
        callee, args, kwargs = args
    return _core.ObjectForm(
        is_new=helper in ("__newobj__", "__newobj_ex__"),
        callee=callee,
        args=args,
        kwargs=kwargs,
        items=items or (),
        pairs=pairs or (),
        state=state,
        state_setter=state_setter,
    )


def _reduce_opaque(value: Opaque) -> Form:
    if value._kind == "name":
        return _core.NameForm(value._module, value.name[len(value._module) + 1 :])
    if value._kind == "tensor":
        function, args = value.args
        rebuild = look_up("torch._tensor._rebuild_from_type_v2")
        return _object_form(rebuild, (function, value._callee, args, value.state or {}))
    return _core.ObjectForm(
        is_new=value._kind == "new",
        callee=value._callee,
        args=value.args,
        kwargs=value.kwargs,
        items=value.items,
        pairs=value.pairs,
        state=value.state,
        state_setter=value._state_setter,
    )


def _module_of(value: object, qualname: str) -> str:
    """The module in which `qualname` is `value`. Unlike pickle, this never imports one."""
    declared = getattr(value, "__module__", None)
    outermost, *inner = qualname.split(".")
    for name in [declared] if declared else ["builtins", *sys.modules]:
        module = sys.modules.get(name)
        found = namespace(module).get(outermost, MISSING)
        if declared and found is MISSING:
            found = getattr(module, outermost, MISSING)
        for part in inner:
            found = getattr(found, part, MISSING)
        if found is value:
            return name
    if "<" in qualname:
        raise ValueError(
            f"{qualname} is a lambda or is defined inside a function, so it has no name"
        )
    raise ValueError(f"{declared}.{qualname} is missing, or has been defined again since")
