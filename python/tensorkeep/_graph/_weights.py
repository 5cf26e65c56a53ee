"""Saved weights, in a file or in memory, as a module is filled from them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from tensorkeep import _core
from tensorkeep._graph._reduce import capture
from tensorkeep._torch import _borrow, _devices
from tensorkeep._torch._buffers import dtype_name, dtype_named
from tensorkeep._torch._targets import shape_of
from tensorkeep._trust._policy import Policy, require_data

# The core has vector kernels to cast among these as it reads. torch is faster at the rest.
_CAST_BY_CORE = (torch.float32, torch.bfloat16, torch.float16)


class LoadedWeights:
    """A state dict that is in memory already."""

    can_read_into = verify = False

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state, self.names = state, list(state)
        dense = {
            name: value.detach() for name, value in state.items() if _devices.is_fillable(value)
        }
        self._nodes = {key.scalar: node for key, node in capture(dense).pairs}

    def describe(self) -> list[_core.SavedWeight]:
        return [
            _core.SavedWeight(name, shape_of(value), self._nodes.get(name))
            for name, value in self._state.items()
        ]

    def device_of(self, name: str) -> torch.device | None:
        value = self._state[name]
        return value.device if isinstance(value, Tensor) else None

    def read_into(self, targets: Mapping[str, Tensor]) -> None:
        assert not targets

    def fetch(self, names: Iterable[str], own_state: object) -> Mapping[str, Any]:
        state: Any = OrderedDict((name, self._state[name]) for name in names)
        state._metadata = getattr(self._state, "_metadata", None)
        return _with_own_extra_states(state)


class FileWeights:
    """A state dict in a file, whose tensors can be read straight into others."""

    can_read_into = True

    def __init__(
        self,
        root: _core.Node,
        policy: Policy,
        verify: bool,
        build: Callable[..., Any],
        map_location: _devices.MapLocation,
    ) -> None:
        """`map_location` places the tensors of a module that is on the meta device."""
        self._map_location = map_location
        self._root, self._policy, self.verify, self._build = root, policy, bool(verify), build
        self._nodes = {key.scalar: node for key, node in root.pairs}
        self._tensors = {name: info for name, node in self._nodes.items() if (info := node.tensor)}
        self.names = list(self._nodes)

    def describe(self) -> list[_core.SavedWeight]:
        shapes = {name: info.shape for name, info in self._tensors.items()}
        return [
            _core.SavedWeight(name, shapes.get(name), node) for name, node in self._nodes.items()
        ]

    def device_of(self, name: str) -> torch.device | None:
        info = self._tensors.get(name)
        if info is None:
            return None
        return _devices.choose(info.device, None if info.device == "meta" else self._map_location)

    def read_into(self, targets: Mapping[str, Tensor]) -> None:
        _core.read_into([dense_read(self._nodes[name], target) for name, target in targets.items()])

    def fetch(self, names: Iterable[str], own_state: object) -> Mapping[str, Any]:
        values = _core.plain_values(self._root, {name: self._nodes[name] for name in names})
        require_data_or_own(self._policy.beyond_data(values), own_state)
        # A load hook may want all of the weights at once. Mapped, they take no memory of their own.
        state: Any = self._build(values, self._policy, "cpu", mmap=True, verify=self.verify)
        return _with_own_extra_states(state)


def _with_own_extra_states(state: Any) -> Mapping[str, Any]:
    """A module may keep its extra state, where it only copies from a tensor."""
    for name in [name for name in state if name.endswith("_extra_state")]:
        state[name] = _borrow.clone_all(state[name])
    return state  # type: ignore[no-any-return]


def dense_read(saved: _core.Node, target: Tensor) -> _core.DenseRead:
    """The request that fills a fillable tensor from a plain one of the same shape."""
    assert saved.tensor is not None
    dtype = dtype_named(saved.tensor.dtype)
    if target.is_cpu and dtype in _CAST_BY_CORE and target.dtype in _CAST_BY_CORE:
        address = _devices.destination(target)
        return _core.DenseRead(saved, target.stride(), address, dtype_name(target.dtype))
    return _core.DenseRead(saved, target.stride(), _devices.destination(target, dtype))


def require_data_or_own(names: Collection[str], own_state: object) -> None:
    """An object uses the state that it is given, so that may have no class which its own lacks."""
    if not names:
        return
    if isinstance(own_state, Mapping):
        own_state = [value for value in own_state.values() if not _devices.is_plain(value)]
    require_data(set(names).difference(_core.names_under(capture(own_state))))
