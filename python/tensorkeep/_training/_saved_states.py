"""Deciding how the states of a Checkpoint that is still in its file will be read."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tensorkeep import _core
from tensorkeep._torch._buffers import dtype_name
from tensorkeep._torch._devices import is_plain
from tensorkeep._training import _holders
from tensorkeep._training._holders import STATE, Path

_STOCK_LOAD = torch.optim.Optimizer.load_state_dict


def take_weights(
    root: _core.Node, targets: Mapping[str, Any]
) -> Iterator[tuple[Path, nn.Module, _core.Node]]:
    """Move the modules' state dicts out of a file's Checkpoint, and drop what is not asked for."""
    named = _children(root.get(STATE))
    _drop(_children(root), targets, _core.CHECKPOINT_STATES)
    _drop(named, targets.get(STATE, ()), named)
    for path, holder, node in _saved_dicts(root, targets):
        if isinstance(holder, nn.Module):
            state = _core.take_out(node)
            yield path, holder, _core.plain_values(state, _holders.as_state_dict(_children(state)))


def place_optimizer_states(root: _core.Node, targets: Mapping[str, Any]) -> dict[int, torch.device]:
    """The tensors that an optimizer would move to a device just as they are, by node id.

    Read straight onto it, they take none of the host's memory, and are spared a slow copy.
    """
    places = {}
    for _, holder, node in _saved_dicts(root, targets):
        optimizer = _holders.optimizer_in(holder)
        # One that loads in its own way may keep its state on the CPU.
        if getattr(type(optimizer), "load_state_dict", None) is not _STOCK_LOAD:
            continue
        for parameter, state in _states_on_devices(optimizer, _children(node)):
            like = dtype_name(parameter.dtype), parameter.shape
            for name, value in _children(state).items():
                saved = value.tensor
                if (
                    name != "step"
                    and saved
                    and saved.is_plain
                    and (saved.dtype, saved.shape) == like
                ):
                    places[value.id] = parameter.device
    return places


def _states_on_devices(
    optimizer: torch.optim.Optimizer, saved: Mapping[Any, _core.Node]
) -> Iterator[tuple[Tensor, _core.Node]]:
    """Nothing of `saved` has been checked yet, so whatever does not pair up is passed over."""
    states = _children(saved.get("state"))
    groups = _children(saved.get("param_groups")).values()
    for own, group in zip(optimizer.param_groups, groups, strict=False):
        numbers = _children(_children(group).get("params")).values()
        for parameter, number in zip(own["params"], numbers, strict=False):
            is_on_device = is_plain(parameter) and not (parameter.is_cpu or parameter.is_meta)
            if is_on_device and isinstance(number.scalar, int) and number.scalar in states:
                yield parameter, states[number.scalar]


def _saved_dicts(
    root: _core.Node, targets: Mapping[str, Any]
) -> Iterator[tuple[Path, Any, _core.Node]]:
    """Each holder for which a dict was saved, with that dict."""
    for field, value in targets.items():
        for path, holder in _holders.walk(value, (field,)):
            node: _core.Node | None = root
            for key in path:
                node = _children(node).get(key)
            if node is not None and node.kind == "dict":
                yield path, holder, node


def _drop(nodes: Mapping[Any, _core.Node], wanted: Collection[str], among: Collection[str]) -> None:
    for name in among:
        if name in nodes and name not in wanted:
            _core.take_out(nodes[name])


def _children(node: _core.Node | None) -> dict[Any, _core.Node]:
    if node is None:
        return {}
    return dict(enumerate(node.items)) | {key.scalar: value for key, value in node.pairs}
