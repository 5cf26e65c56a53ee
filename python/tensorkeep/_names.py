"""Looking up names and class attributes without importing anything or running any class's code."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any, TypeGuard

MISSING: Any = object()


def is_class(value: object) -> TypeGuard[type[Any]]:
    # isinstance() would ask the value for its __class__, which a lazy proxy answers by importing.
    return issubclass(type(value), type)


def is_instance(value: object, cls: type[Any]) -> bool:
    """isinstance(), without asking the value for its `__class__`."""
    return issubclass(type(value), cls)


def dotted_name(value: Any) -> str:
    return f"{value.__module__}.{value.__qualname__}"


def namespace(value: object) -> Mapping[str, Any]:
    """The `__dict__` of a module or class. Nothing else has names that a file may reach."""
    if is_class(value):
        members: Mapping[str, Any] = vars(value)
        return members
    if issubclass(type(value), ModuleType):
        own: dict[str, Any] = object.__getattribute__(value, "__dict__")
        return own
    return {}


def look_up(dotted: str) -> Any:
    """What `dotted` names in the modules that are already imported, or MISSING."""
    parts = dotted.split(".")
    for count in range(len(parts) - 1, 0, -1):
        found = sys.modules.get(".".join(parts[:count]), MISSING)
        for part in parts[count:]:
            found = namespace(found).get(part, MISSING)
        if found is not MISSING:
            return found
    return MISSING


def owners(cls: type[Any], attribute: str) -> list[type[Any]]:
    """The classes that define `attribute`, in the order in which `cls` inherits from them."""
    return [base for base in cls.__mro__ if attribute in vars(base)]


def class_attribute(cls: type[Any], attribute: str) -> Any:
    """The attribute as its class defines it, with no descriptor applied, or MISSING."""
    return next((vars(base)[attribute] for base in owners(cls, attribute)), MISSING)


def inherits(cls: type[Any], *dotted_bases: str) -> bool:
    """Whether `cls` is one of the named classes or a subclass of one."""
    wanted = [look_up(name) for name in dotted_bases]
    return any(base is other for base in cls.__mro__ for other in wanted)


def is_fake(cls: type[Any]) -> bool:
    """Whether its instances are torch's fake tensors, which have a shape and no data."""
    return inherits(cls, "torch._subclasses.fake_tensor.FakeTensor")
