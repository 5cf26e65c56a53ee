"""The files from which a logged module is rebuilt. docs/formats/mlflow.md describes them."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from tensorkeep import _api, _core
from tensorkeep._errors import CorruptError, MismatchError, UnsavableError, UntrustedError
from tensorkeep._graph._reduce import capture
from tensorkeep._io import _files
from tensorkeep._loading import materialize, whole_value
from tensorkeep._mlflow._code import LoggedCode
from tensorkeep._mlflow._layout import STRUCTURE, WEIGHTS
from tensorkeep._names import MISSING, dotted_name, inherits, is_class, is_instance
from tensorkeep._torch import _devices
from tensorkeep._trust._policy import Policy
from tensorkeep._trust._resolver import Refusal, Resolver, is_importable


def unwrapped(module: nn.Module) -> nn.Module:
    """The model inside the wrappers that only training needs."""
    while True:
        if inherits(type(module), "torch._dynamo.eval_frame.OptimizedModule"):
            module = module.get_submodule("_orig_mod")
        elif isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            module = module.module
        else:
            return module


def class_of(module: nn.Module) -> type[Any]:
    return type_before_parametrizations(module)


def structure_of(
    module: nn.Module,
    weights: Mapping[str, Any],
    init_kwargs: Mapping[str, Any] | None,
    name: Callable[[Any], tuple[str, str] | None],
) -> _core.Node:
    """All that is needed besides `weights`. Raises UnsavableError if it cannot be saved.

    `name` is as in `capture`.
    """
    if init_kwargs is not None:
        inspect.signature(class_of(module)).bind(**init_kwargs)
        # The constructor knows nothing of a later .half() or .cuda().
        places = {key: (str(t.device), t.dtype) for key, t in _named_tensors(module)}
        return capture({"init_kwargs": dict(init_kwargs), "places": places}, name)
    try:
        return _core.hollow_out(capture({"module": module, "holes": weights}, name))
    except UnsavableError as error:
        remedy = "Pass init_kwargs=, and the model is rebuilt by its constructor instead"
        raise UnsavableError(error.cause, remedy=remedy) from error


def names_needing_trust(structure: _core.Node) -> list[str]:
    try:
        Policy(heeds_torch=False).audit(structure)
    except UntrustedError as error:
        return error.names
    return []


@dataclasses.dataclass
class Choices:
    """The arguments of `load_model` that say what is built, and where."""

    cls: type[nn.Module] | None
    trusted: list[object]
    imports: list[str]
    rename: dict[str, object]
    map_location: _devices.MapLocation


class Rebuilder:
    """Rebuilds one logged module, as far as the caller's arguments allow."""

    def __init__(self, choices: Choices, importable: LoggedCode | None) -> None:
        """`importable` is the logged code if the caller trusts it."""
        self._cls, self._map_location = choices.cls, choices.map_location
        self._trusted, self._imports = choices.trusted, choices.imports
        self._rename, self._importable = choices.rename, importable

    def from_pickle(self, file: Path) -> nn.Module:
        """From what mlflow.pytorch saved."""
        with _files.parsed(file, True) as parsed:
            root = _core.with_classes_by_name(whole_value(parsed))
            return self._checked(self._materialize(root, root.name, root.module))

    def from_structure(self, folder: Path, class_module: str, class_name: str) -> nn.Module:
        with _files.parsed(folder / WEIGHTS, True) as weights:
            pass
        with _files.parsed(folder / STRUCTURE, True) as structure:
            root = structure.root
            if root.get("holes") is not None:
                _core.fill_holes(root, weights.root)
            parts = self._materialize(root, class_name, class_module)
            if type(parts) is not dict or not ("module" in parts or "init_kwargs" in parts):
                raise CorruptError("it holds neither a module nor its constructor's arguments")
            if "module" in parts:
                return self._checked(parts["module"])
            if type(parts["init_kwargs"]) is not dict or not _is_table_of_places(
                parts.get("places")
            ):
                raise CorruptError("its constructor's arguments are malformed")
            module = self._constructor(class_name)(**parts["init_kwargs"])
        self._place(module, parts["places"])
        _api.load_into(module, folder / WEIGHTS, trusted=self._trusted)
        return module

    def _materialize(
        self, root: _core.Node, class_name: str | None, class_module: str | None
    ) -> Any:
        if self._cls is not None and class_name is not None:
            self._rename[class_name] = self._cls
        if code := self._importable:
            names = Resolver((), self._rename)
            found = _core.Audit(root)
            named = {
                n.name: n.module
                for n in found.instances() + found.references()
                if n.name and n.module
            }
            if class_name and class_module:
                named[class_name] = class_module
            modules = {
                name: names.current_name(module)
                for name, module in named.items()
                if name not in self._rename
            }
            code.import_modules(sorted(set(filter(is_importable, modules.values()))))
            self._trusted += [name for name, module in modules.items() if code.defines(module)]
        policy = Policy(self._trusted, self._rename, imports=self._imports)
        return materialize(root, policy, self._map_location)

    def _constructor(self, name: str) -> type[nn.Module]:
        names = Resolver(self._trusted, self._rename)
        try:
            cls = self._cls or (names.find(name) if self._importable else MISSING)
            cls = names.trusted(name) if cls is MISSING else cls
        except Refusal as refusal:
            raise UntrustedError(_core.printable(f"{name} {refusal.advice}"), [name]) from refusal
        if cls is MISSING:
            raise UntrustedError(
                f"the model is rebuilt by calling the constructor of {_core.printable(name)}. Pass "
                "that class as cls=, or pass trust_code=True to import it from the logged code",
                [name],
            )
        if not (is_class(cls) and issubclass(cls, nn.Module)):
            raise MismatchError(f"{_core.printable(name)} is not a subclass of nn.Module")
        return cls

    def _checked(self, module: Any) -> nn.Module:
        cls = self._cls or nn.Module
        if not is_instance(module, cls):
            raise MismatchError(f"it holds a {dotted_name(type(module))}, not a {dotted_name(cls)}")
        return cast("nn.Module", module)

    def _place(self, module: nn.Module, saved: dict[str, tuple[str, Any]]) -> None:
        places = {
            id(tensor): (_devices.choose(saved[name][0], self._map_location), saved[name][1])
            for name, tensor in _named_tensors(module)
            if name in saved
        }
        module._apply(lambda tensor: tensor.to(*places.get(id(tensor), (tensor.device,))))


def _named_tensors(module: nn.Module) -> Iterable[tuple[str, Tensor]]:
    return itertools.chain(module.named_parameters(), module.named_buffers())


def _is_table_of_places(value: Any) -> bool:
    return type(value) is dict and all(
        type(place) is tuple and tuple(map(type, place)) == (str, torch.dtype)
        for place in value.values()
    )
