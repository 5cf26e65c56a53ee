"""What the core needs to know of the tensors that are about to be filled."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from tensorkeep import _core
from tensorkeep._names import owners
from tensorkeep._torch._buffers import dtype_name
from tensorkeep._torch._devices import is_fillable, is_plain


def shape_of(value: object, name: str = "") -> tuple[int, ...] | None:
    """None if any saved shape will do."""
    if not isinstance(value, Tensor) or is_lazy(value) or value.is_nested:
        return None
    return None if name.endswith("_extra_state") else tuple(value.shape)


class Ties:
    """Numbers tensors. Those over one memory get one number."""

    def __init__(self) -> None:
        self._numbers: dict[object, int] = {}

    def number(self, tensor: Tensor) -> int:
        place: object = id(tensor)
        if is_plain(tensor) and (address := tensor.data_ptr()):
            place = address, tensor.device, tensor.dtype, tensor.shape, tensor.stride()
        return self._numbers.setdefault(place, len(self._numbers) + 1)


def describe_targets(
    module: nn.Module, targets: Mapping[str, Any], can_read_into: bool
) -> list[_core.ModuleWeight]:
    # A hook may put something in a state dict that the module does not compute with.
    own = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    ties, described = Ties(), []
    for name, value in targets.items():
        if not isinstance(value, Tensor):
            described.append(_core.ModuleWeight(name))
            continue
        can_fill = can_read_into and id(value) in own and is_fillable(value)
        dtype = None if name.endswith("_extra_state") else dtype_name(value.dtype)
        described.append(
            _core.ModuleWeight(name, shape_of(value, name), ties.number(value), dtype, can_fill)
        )
    return described


class Loaders(NamedTuple):
    """The prefixes of the submodules that load in their own way, as in `_core.FillRules`."""

    matching: list[str]
    converting: list[str]
    # Of those, all that run no code but torch's own, which keeps to its own keys. Else None.
    stock: set[str] | None

    def may_look_for(self, name: str) -> bool:
        if self.stock is None:
            return True
        starts = itertools.accumulate((f"{part}." for part in name.split(".")), initial="")
        return bool(self.stock) and not self.stock.isdisjoint(starts)


def find_loaders(module: nn.Module) -> Loaders:
    matching, converting, is_stock = [], [], True
    overriders_of = functools.cache(lambda cls: owners(cls, "_load_from_state_dict")[:-1])
    for path, child in module.named_modules(remove_duplicate=False):
        kind: Any = type(child)
        overriders = overriders_of(kind)
        is_hooked = bool(child._load_state_dict_pre_hooks) or (
            child is module and owners(type(child), "load_state_dict")[0] is not nn.Module
        )
        prefix = f"{path}." if path else ""
        # A post-hook may strike keys from the lists of those that are missing or unexpected.
        if overriders or is_hooked or child._load_state_dict_post_hooks:
            matching.append(prefix)
        # torch's own overrides only add or drop the keys of old files.
        if is_hooked or any(
            not cls.__module__.startswith("torch.nn.modules.") for cls in overriders
        ):
            converting.append(prefix)
        is_patched = "_load_from_state_dict" in vars(child) or "load_state_dict" in vars(child)
        is_stock = is_stock and not is_patched and not child._load_state_dict_post_hooks
    return Loaders(matching, converting, set(matching) if is_stock and not converting else None)
