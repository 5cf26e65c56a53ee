"""Saved weights, in a file or in memory, as a module is filled from them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from tensorkeep import _core
from tensorkeep._graph import _reduce
from tensorkeep._graph._build import materialize
from tensorkeep._torch import _borrow, _devices
from tensorkeep._torch._buffers import dtype_named
from tensorkeep._trust._policy import Policy, require_data

PLAIN_TENSORS = (Tensor, nn.Parameter)


class LoadedWeights:
    """A state dict that is in memory already."""

    verify = False

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state = state
        self.shapes = {name: shape_of(value) for name, value in state.items()}
        self.devices = {n: v.device for n, v in state.items() if isinstance(v, Tensor)}

    def tensors(self) -> dict[str, _core.Node]:
        dense = {name: v.detach() for name, v in self._state.items() if _devices.is_fillable(v)}
        return {key.scalar: node for key, node in _core.capture(dense, _reduce).pairs}

    def can_stream(self, name: str, target: Tensor) -> bool:
        return False

    def stream(self, targets: dict[str, Tensor]) -> None:
        assert not targets

    def fetch(self, names: Iterable[str], own_state: object) -> OrderedDict[str, Any]:
        # A module may keep its extra state, where it only copies from a tensor.
        state: Any = OrderedDict((name, self._state[name]) for name in names)
        for name in [name for name in state if name.endswith("_extra_state")]:
            state[name] = _borrow.clone_all(state[name])
        state._metadata = getattr(self._state, "_metadata", None)
        return state  # type: ignore[no-any-return]


class FileWeights:
    """A state dict in a file, whose tensors can be read straight into others."""

    def __init__(self, root: _core.Node, policy: Policy, verify: bool) -> None:
        self._root, self._policy, self.verify = root, policy, verify
        self._nodes = {key.scalar: node for key, node in root.pairs}
        self._tensors = {name: info for name, node in self._nodes.items() if (info := node.tensor)}
        self.shapes = dict.fromkeys(self._nodes) | {n: t.shape for n, t in self._tensors.items()}
        self.devices = {n: _devices.choose(t.device, None) for n, t in self._tensors.items()}

    def tensors(self) -> dict[str, _core.Node]:
        return {name: self._nodes[name] for name in self._tensors}

    def can_stream(self, name: str, target: Tensor) -> bool:
        info = self._tensors.get(name)
        if info is None or not info.has_storage or info.dtype.startswith("q"):
            return False
        return info.layout == "strided" and info.shape == target.shape

    def stream(self, targets: dict[str, Tensor]) -> None:
        requests = []
        for name, target in targets.items():
            destination = _devices.destination(target, dtype_named(self._tensors[name].dtype))
            requests.append((self._nodes[name], target.stride(), destination))
        _core.read_into(requests)

    def fetch(self, names: Iterable[str], own_state: object) -> OrderedDict[str, Any]:
        values = _core.plain_values(self._root, {name: self._nodes[name] for name in names})
        require_data_or_own(self._policy.beyond_data(values), own_state)
        state: OrderedDict[str, Any] = materialize(values, self._policy, None)
        return state


def require_data_or_own(names: Collection[str], own_state: object) -> None:
    """An object uses the state that it is given, so that may have no class which its own lacks."""
    if not names:
        return
    if isinstance(own_state, Mapping):
        own_state = [value for value in own_state.values() if type(value) not in PLAIN_TENSORS]
    require_data(set(names).difference(_core.names_under(_core.capture(own_state, _reduce))))


def shape_of(value: object, name: str = "") -> tuple[int, ...] | None:
    if not isinstance(value, Tensor) or is_lazy(value) or value.is_nested:
        return None
    return None if name.endswith("_extra_state") else tuple(value.shape)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Ties:
    """Numbers the tensors that are about to be filled. Those over one memory get one number."""

    def __init__(self) -> None:
        self._numbers: dict[object, int] = {}

    def number(self, tensor: Tensor) -> int:
        place: object = id(tensor)
        is_dense = (
            type(tensor) in PLAIN_TENSORS
            and tensor.layout is torch.strided
            and not tensor.is_nested
        )
        if is_dense and (address := tensor.data_ptr()):
            place = address, tensor.device, tensor.dtype, tensor.shape, tensor.stride()
        return self._numbers.setdefault(place, len(self._numbers) + 1)
