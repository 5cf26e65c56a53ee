"""Objects that training scripts save whole: torch's optimizers, schedulers and GradScaler, and
OmegaConf's configurations. Their `__setstate__` is run only on state that has been checked."""

from __future__ import annotations

import collections
import importlib
import importlib.util
import os
import pathlib
import re
import types
import typing
from typing import Any

from tensorkeep._core import Node
from tensorkeep._names import MISSING, dotted_name, inherits, is_class, is_instance, look_up
from tensorkeep._trust._instances import blank
from tensorkeep._trust._recipe import SCALARS, Recipe, expect

_DICTS = (dict, collections.OrderedDict, collections.defaultdict)
_CONFIG_MODULES = {
    f"omegaconf.{name}" for name in ("base", "dictconfig", "listconfig", "nodes", "tupleconfig")
}
_SCALERS = [f"torch{device}.amp.grad_scaler.GradScaler" for device in ("", ".cpu", ".cuda")]
# What an optimizer's __setstate__ turns from numbers into tensors, for files from before 1.12.
_COUNTERS = ("step", "mu_product", "eta", "mu")

_GENERICS = {
    f"typing.{name}": getattr(typing, name)
    for name in ("Dict", "List", "Optional", "Tuple", "Union")
}
_ANNOTATIONS = {**_GENERICS, "typing.Any": Any, "pathlib.Path": pathlib.Path}

# `${name:arguments}` calls a resolver whenever it is read, and many programs register eval as one.
_INTERPOLATION = re.compile(r"\$\{(?=([^}:$]*)([:$]))")
_LOOK_UPS = re.compile(r"oc\.(env|select|deprecated|dict\.\w+)|env|hydra|now|python_version")
_VARIABLE = re.compile(r"\$\{\s*(?:oc\.)?env\s*:([^,}]*)")
_ABOUT_THE_JOB = re.compile(
    r"(\w*_)?(DIR|HOME|PATH|ROOT|RANK|SIZE)|PWD|USER|HOSTNAME|SLURM_(JOB_ID|NNODES|NTASKS|PROCID)"
)


def listed_class(name: str) -> Any:
    """One of OmegaConf's classes, which is imported for it if it is installed, or MISSING."""
    if name.rpartition(".")[0] not in _CONFIG_MODULES or not importlib.util.find_spec("omegaconf"):
        return MISSING
    importlib.import_module("omegaconf")
    cls = look_up(name)
    return cls if is_class(cls) and kind_of(cls) else MISSING


def kind_of(cls: type[Any]) -> str | None:
    """A subclass from elsewhere is of no kind here."""
    if f"{cls.__module__}.".startswith("torch.optim."):
        if inherits(cls, "torch.optim.Optimizer"):
            return "optimizer"
        return "settings" if inherits(cls, "torch.optim.lr_scheduler.LRScheduler") else None
    if cls.__module__ in _CONFIG_MODULES:
        if inherits(cls, "omegaconf.base.Node"):
            return "config"
        return "settings" if inherits(cls, "omegaconf.base.Metadata") else None
    return "settings" if dotted_name(cls) in _SCALERS else None


def optimizer_recipe(cls: type[Any]) -> Recipe:
    def set_state(optimizer: Any, state: Any) -> None:
        if expect(state, dict).keys() != {"defaults", "state", "param_groups"}:
            raise ValueError("it does not have the three attributes of an optimizer")
        expect(state["defaults"], *_DICTS)
        _check_optimizer(expect(state["param_groups"], list), expect(state["state"], *_DICTS))
        cls.__setstate__(optimizer, state)

    return Recipe(lambda: blank(cls), set_state)


def _check_optimizer(groups: list[Any], states: dict[Any, Any]) -> None:
    """`__setstate__` tests these flags, looks these parameters up and converts these counters."""
    tensor, parameter = look_up("torch.Tensor"), look_up("torch.nn.Parameter")
    for group in groups:
        for flag in ("capturable", "fused"):
            expect(expect(group, dict, collections.OrderedDict).get(flag), *SCALARS)
        for weight in expect(group["params"], list):
            if not is_instance(weight, tensor) or type(weight).__hash__ is not tensor.__hash__:
                raise TypeError("one of an optimizer's parameters is not a tensor")
    for weight, state in states.items():
        for name in _COUNTERS:
            counter = expect(state, dict, collections.OrderedDict).get(name)
            if (
                expect(counter, type(None), int, float, tensor) is not None
                and type(counter) is not tensor
            ):
                expect(weight, tensor, parameter)


def config_recipe(cls: type[Any]) -> Recipe:
    def set_state(node: Any, state: Any) -> None:
        kinds = look_up("omegaconf.base.Metadata"), look_up("omegaconf.base.ContainerMetadata")
        fields = vars(expect(expect(state, dict)["_metadata"], *kinds))
        for name in ("ref_type", "key_type", "element_type"):
            _expect_annotation(fields.get(name))
        cls.__setstate__(node, state)

    return Recipe(lambda: blank(cls), set_state)


def foreign_resolver(node: Node) -> str | None:
    """A resolver in a configuration's node that does more than look up a harmless value."""
    texts = [value.scalar for _, value in (node.state.pairs if node.state else ())]
    for text in (text for text in texts if type(text) is str):
        for name, end in _INTERPOLATION.findall(text):
            if end == "$" and ":" in text:
                return "${...}"
            if end == ":" and not _LOOK_UPS.fullmatch(name.strip()):
                return str(name.strip())
        for variable in map(str.strip, _VARIABLE.findall(text)):
            if _may_be_secret(variable):
                return f"oc.env:{variable}"
    return None


def _may_be_secret(variable: str) -> bool:
    """Trainers log their hyperparameters, so a file must not choose what goes into them."""
    is_spelled_out = variable.isidentifier()
    return not is_spelled_out or (variable in os.environ and not _ABOUT_THE_JOB.fullmatch(variable))


def annotation(name: str) -> Any:
    """One of the types that a configuration gives its values, or MISSING."""
    return _ANNOTATIONS.get(name, MISSING)


def annotation_recipe(node: Node) -> Recipe | None:
    """For `List[int]`, `list[int]` and the type of None."""
    arguments = node.items
    if node.name == "builtins.type" and len(arguments) == 1 and arguments[0].kind == "scalar":
        return Recipe(type)
    if len(arguments) != 2 or arguments[0].kind != "name":
        return None
    is_alias = node.name == "types.GenericAlias" and arguments[0].module == "builtins"
    if is_alias or (node.name == "_operator.getitem" and arguments[0].name in _GENERICS):
        return Recipe(_subscript)
    return None


def _subscript(generic: Any, parameters: Any) -> Any:
    for parameter in parameters if type(parameters) is tuple else [parameters]:
        _expect_annotation(parameter)
    return generic[parameters]


def _expect_annotation(value: Any) -> None:
    """Not a string, which typing would compile, nor a class with a metaclass of the user's."""
    is_of_typing = type(value).__module__ in ("typing", "enum", "abc")
    if not is_of_typing:
        expect(value, type, type(None), type(...), types.GenericAlias, types.UnionType)
