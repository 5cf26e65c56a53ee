"""Recipes for instances of the user's classes. Only `trusted_recipe` runs any of their code."""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import types
from collections.abc import Callable
from typing import Any

from tensorkeep import _core
from tensorkeep._names import class_attribute, inherits, look_up, owners
from tensorkeep._trust._opaque import Opaque, opaque_name, opaque_object
from tensorkeep._trust._recipe import SCALARS, Recipe, expect, expect_plain

_DICTS = (dict, collections.OrderedDict)
_NATIVE_BASES = (collections.OrderedDict, dict, list, collections.deque, object)


def _native_base(cls: type[Any]) -> Any:
    return next(base for base in cls.__mro__ if base in _NATIVE_BASES)


def _own_dict(instance: object) -> dict[str, Any]:
    own: dict[str, Any] = object.__getattribute__(instance, "__dict__")
    return own


def blank(cls: type[Any]) -> Any:
    """An instance on which neither `__new__` nor `__init__` has run."""
    return _native_base(cls).__new__(cls)


def _attribute_dict(state: Any) -> dict[str, Any]:
    attributes = {} if state is None else expect(state, *_DICTS)
    if set(map(type, attributes)) - {str}:
        for name in attributes:
            expect(name, str)
    return dict(attributes)


def set_attributes(instance: object, state: Any) -> None:
    """Pickle's default way to apply state, past any `__setattr__` or property."""
    attributes, slots = state if type(state) is tuple else (state, None)
    for name, value in _attribute_dict(attributes).items():
        _own_dict(instance)[name] = value
    for name, value in _attribute_dict(slots).items():
        set_field(instance, name, value)


def set_field(instance: object, name: str, value: object) -> None:
    slot = class_attribute(type(instance), name)
    if type(slot) is types.MemberDescriptorType:
        slot.__set__(instance, value)
    else:
        _own_dict(instance)[name] = value


def set_dataclass_state(instance: Any, state: Any) -> None:
    # A frozen dataclass with slots pickles the list of its fields' values.
    if type(state) is not list:
        return set_attributes(instance, state)
    for field, value in zip(dataclasses.fields(type(instance)), state, strict=True):
        set_field(instance, field.name, value)


def add_natively(container: Any, items: list[Any], pairs: list[Any]) -> None:
    base = _native_base(type(container))
    if items:
        base.extend(container, items)
    for key, value in pairs:
        base.__setitem__(container, key, value)


def plain_recipe(cls: type[Any]) -> Recipe:
    """For dataclasses, and listed helpers without a `__setstate__`."""
    set_state = set_dataclass_state if dataclasses.is_dataclass(cls) else set_attributes
    return Recipe(lambda: blank(cls), set_state, add_natively)


def module_recipe(cls: type[Any]) -> Recipe:
    is_rnn, torch_class = inherits(cls, "torch.nn.RNNBase"), owners(cls, "__setstate__")[0]

    def set_state(module: Any, state: Any) -> None:
        attributes, slots = state if type(state) is tuple else (state, None)
        attributes = _attribute_dict(attributes)
        for table in ("_parameters", "_buffers", "_modules"):
            expect(attributes.get(table, {}), *_DICTS)
        if is_rnn:
            _check_rnn_state(attributes)
        # torch's __setstate__ brings old modules up to date. It runs on an instance of torch's own
        # class that shares the module's attributes, so it cannot reach code of a subclass.
        stand_in = object.__new__(torch_class)
        object.__setattr__(stand_in, "__dict__", _own_dict(module))
        torch_class.__setstate__(stand_in, attributes)
        if slots is not None:
            set_attributes(module, (None, slots))

    return Recipe(functools.partial(_native_base(cls).__new__, cls), set_state, add_natively)


def _check_rnn_state(attributes: dict[str, Any]) -> None:
    """An RNN's `__setstate__` indexes, loops over and tests these."""
    tensors = look_up("torch.Tensor"), look_up("torch.nn.Parameter")
    rows = expect(attributes.get("all_weights", attributes.get("_all_weights")), list)
    expect_plain(rows, *tensors)
    expect_plain(attributes.get("_flat_weights_names"))
    if "_flat_weights" in attributes or type(rows[0][0]) is str:
        expect(attributes["_flat_weights"], list)
    if expect(attributes.get("num_layers"), int) > len(rows):
        raise ValueError("an RNN has more layers than weights")
    expect(attributes.get("proj_size", 0), int)
    # One that is missing would be looked for among the submodules.
    for name in ("bias", "bidirectional"):
        expect(attributes[name], *SCALARS)


def hook_recipe(cls: type[Any]) -> Recipe:
    """For torch's `_WrappedHook` and `RemovableHandle`, whose state becomes weak references."""

    def set_state(instance: Any, state: Any) -> None:
        if type(state) is tuple:
            expect(state[1], int)
            expect(state[2] if len(state) > 2 else None, tuple, type(None))
        else:
            expect(expect(state, dict)["with_module"], bool)
        cls.__setstate__(instance, state)

    return Recipe(lambda: blank(cls), set_state)


def tensor_recipe(cls: Any, trusted: bool) -> Recipe:
    """`create` gives the tensor's subclass, or None."""

    def set_state(tensor: Any, state: Any) -> None:
        if trusted and owners(type(tensor), "__setstate__")[0].__module__ != "torch":
            tensor.__setstate__(state)
        else:
            set_attributes(tensor, state)

    return Recipe(lambda: cls, set_state)


def _set_jagged_state(tensor: Any, state: Any) -> None:
    # Its state repeats its parts, which have been checked and set already.
    extra = {
        name: value for name, value in _attribute_dict(state).items() if not hasattr(tensor, name)
    }
    set_attributes(tensor, extra)


JAGGED = Recipe(lambda: None, _set_jagged_state)


def named_tuple_recipe(cls: type[Any]) -> Recipe:
    def create(*values: object) -> Any:
        if len(values) != len(cls._fields):
            raise ValueError(f"it has {len(values)} fields in the file, and {len(cls._fields)} now")
        return tuple.__new__(cls, values)

    return Recipe(create, set_attributes)


def _equals(known: Any, saved: Any) -> bool:
    """`known == saved`, if `saved` is plain data. It looks at no more of that than `known` has."""
    if type(saved) in (tuple, list):
        is_alike = isinstance(known, type(saved)) and len(known) == len(saved)
        return is_alike and all(map(_equals, known, saved))
    if type(saved) is dict:
        is_alike = isinstance(known, dict) and len(known) == len(saved)
        return is_alike and all(key in saved and _equals(known[key], saved[key]) for key in known)
    return bool(known == expect(saved, *SCALARS))


def enum_recipe(cls: type[Any]) -> Recipe:
    def create(value: object) -> Any:
        for member in cls._member_map_.values():
            if _equals(member._value_, value):
                return member
        if issubclass(cls, enum.Flag) and owners(cls, "_missing_")[0] is enum.Flag:
            return cls._missing_(expect(value, int))
        raise ValueError(f"{cls.__name__} no longer has a member with the saved value")

    # Python 3.11 and older may repeat a member's own attributes as its state.
    return Recipe(create, lambda member, state: None)


def method_recipe(function: Callable[..., Any]) -> Recipe:
    return Recipe(lambda module, name: types.MethodType(function, module))


def _partial(state: Any, first_function: Any) -> Any:
    function, args, kwargs, attributes = state
    partial = functools.partial(function, *args, **(kwargs or {}))
    set_attributes(partial, attributes)
    return partial


PARTIAL = Recipe(_partial, takes_state=True)


def _kernel_layer(module: Any, name: Any) -> Any:
    """transformers wraps some functions in modules that the kernels package makes on the fly."""
    cls = type(look_up(f"{expect(module, str)}.{expect(name, str)}"))
    if cls.__qualname__ != "_create_func_module.<locals>.Func":
        raise ValueError(f"{module}.{name} is not imported, or is no longer a kernel layer")
    return blank(cls)


def _set_kernel_state(layer: Any, state: Any) -> None:
    attributes, compiled_forward = expect(state, tuple)
    expect(compiled_forward, type(None))
    if any(callable(class_attribute(type(layer), name)) for name in _attribute_dict(attributes)):
        raise ValueError("it has an attribute that hides one of its methods")
    set_attributes(layer, attributes)


KERNEL_LAYER = Recipe(_kernel_layer, _set_kernel_state)


def trusted_recipe(node: _core.Node, callee: Any = None) -> Recipe:
    """What pickle would do. Without `callee`, it is the first argument of `create`."""

    def create(made_by: Any, /, *args: object, **kwargs: object) -> Any:
        return made_by.__new__(made_by, *args, **kwargs) if node.kind == "new" else made_by(*args)

    def set_state(instance: Any, state: Any, setter: Any = None) -> None:
        if setter is not None:
            setter(instance, state)
        elif hasattr(type(instance), "__setstate__"):
            instance.__setstate__(state)
        elif state is instance:  # A dict whose items are its attributes.
            object.__setattr__(instance, "__dict__", instance)
        else:
            set_attributes(instance, state)

    def add(instance: Any, items: list[Any], pairs: list[Any]) -> None:
        for item in items:
            instance.append(item)
        for key, value in pairs:
            instance[key] = value

    return Recipe(create if callee is None else functools.partial(create, callee), set_state, add)


def opaque_recipe(node: _core.Node) -> Recipe:
    def set_state(opaque: Opaque, state: Any, setter: Any = None) -> None:
        opaque.state, opaque._state_setter = state, setter

    def add(opaque: Opaque, items: list[Any], pairs: list[Any]) -> None:
        opaque.items, opaque.pairs = items, [(key, value) for key, value in pairs]

    def create(callee: Any, /, *args: object, **kwargs: object) -> Opaque:
        return opaque_object("new" if node.kind == "new" else "call", callee, args, kwargs or None)

    if node.kind == "tensor":
        cls = opaque_name(node.module or "torch", node.name or "torch.Tensor")
        return Recipe(lambda: cls, set_state)
    if node.module is None or node.name is None:
        return Recipe(create, set_state, add)
    return Recipe(functools.partial(create, opaque_name(node.module, node.name)), set_state, add)
