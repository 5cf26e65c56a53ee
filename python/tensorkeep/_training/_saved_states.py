"""Deciding how the states of a Checkpoint that is still in its file will be read."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import nn

from tensorkeep import _core
from tensorkeep._training import _holders
from tensorkeep._training._holders import STATE, Path


def take_weights(
    root: _core.Node, targets: Mapping[str, Any]
) -> Iterator[tuple[Path, nn.Module, _core.Node]]:
    """Move the modules' state dicts out of a file's Checkpoint, and drop what is not asked for."""
    named = _children(root.get(STATE))
    _drop(_children(root), targets, _core.CHECKPOINT_STATES)
    _drop(named, targets.get(STATE, ()), named)
    for field, value in targets.items():
        for path, holder in _holders.walk(value, (field,)):
            node: _core.Node | None = root
            for key in path:
                node = _children(node).get(key)
            if isinstance(holder, nn.Module) and node is not None and node.kind == "dict":
                state = _core.take_out(node)
                yield (
                    path,
                    holder,
                    _core.plain_values(state, _holders.as_state_dict(_children(state))),
                )


def _drop(nodes: Mapping[Any, _core.Node], wanted: Collection[str], among: Collection[str]) -> None:
    for name in among:
        if name in nodes and name not in wanted:
            _core.take_out(nodes[name])


def _children(node: _core.Node | None) -> dict[Any, _core.Node]:
    if node is None:
        return {}
    return dict(enumerate(node.items)) | {key.scalar: value for key, value in node.pairs}
