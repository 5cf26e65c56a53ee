"""The kinds of class whose instances can be made without running any code of theirs."""

from __future__ import annotations

import dataclasses
import enum
import inspect
from typing import Any

from tensorkeep._names import MISSING, class_attribute, inherits, owners
from tensorkeep._trust import _instances, _libraries
from tensorkeep._trust._allowed import HELPERS, HOOKS

RECIPE_MAKERS = {
    "module": _instances.module_recipe,
    "enum": _instances.enum_recipe,
    "namedtuple": _instances.named_tuple_recipe,
    "dataclass": _instances.plain_recipe,
    "helper": _instances.plain_recipe,
    "hook": _instances.hook_recipe,
    "optimizer": _libraries.optimizer_recipe,
    "settings": _instances.plain_recipe,
    "config": _libraries.config_recipe,
}


def kind_of(cls: type[Any], name: str) -> str | None:
    kinds = {
        "hook": name in HOOKS,
        "helper": name in HELPERS,
        "module": inherits(cls, "torch.nn.Module"),
        "tensor": inherits(cls, "torch.Tensor"),
        "enum": enum.Enum in cls.__mro__,
        "namedtuple": tuple in cls.__mro__ and bool(owners(cls, "_fields")),
        # A callable one would be a function with the file's arguments.
        "dataclass": bool(owners(cls, "__dataclass_fields__")) and not owners(cls, "__call__"),
    }
    return _libraries.kind_of(cls) or next((kind for kind, fits in kinds.items() if fits), None)


def objection_to(cls: type[Any]) -> str | None:
    """Why an instance cannot be made, and later dropped, without running code of its class."""
    if owners(cls, "__del__"):
        return "has a __del__"
    # torch asks each new tensor for its __torch_dispatch__.
    if inherits(cls, "torch.Tensor") and owners(cls, "__getattribute__")[0] is not object:
        return "is a tensor with a __getattribute__ of its own"
    for owner in owners(cls, "__setstate__"):
        is_torch = owner.__module__.startswith("torch.nn.modules.") or owner.__module__ == "torch"
        if (
            not is_torch
            and vars(owner)["__setstate__"] is not vars(dataclasses)["_dataclass_setstate"]
        ):
            return "has a __setstate__ of its own"
    return None


def method_names(cls: type[Any]) -> set[str]:
    # A dataclass field may have a function as its default.
    fields = class_attribute(cls, "__dataclass_fields__")
    attributes = {name: value for base in cls.__mro__[::-1] for name, value in vars(base).items()}
    methods = {name for name, value in attributes.items() if inspect.isroutine(value)}
    return methods if fields is MISSING else methods - fields.keys()
