"""Holding on to live tensors, and noticing when they change."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tensorkeep._torch._devices import is_plain


def map_tensors(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """A copy of nested dicts, lists and tuples, with `function` applied to each tensor once."""
    copies: dict[int, Any] = {}

    def visit(item: Any) -> Any:
        if id(item) in copies:
            return copies[id(item)]
        if isinstance(item, Tensor):
            copies[id(item)] = function(item)
        elif isinstance(item, dict | list):
            # copy.copy keeps the type, and a state dict's _metadata.
            copies[id(item)] = result = copy.copy(item)
            for key in item if isinstance(item, dict) else range(len(item)):
                result[key] = visit(item[key])
        elif type(item) is tuple:
            copies[id(item)] = tuple(map(visit, item))
        return copies.get(id(item), item)

    return visit(value)


def clone_all(value: Any) -> Any:
    """A deep copy that shares no memory with `value`, and in which ties and views are kept."""
    memo: dict[Any, Any] = {}

    def clone(tensor: Tensor) -> Tensor:
        # deepcopy refuses the result of a computation, such as a loss.
        leaf = tensor if tensor.is_leaf else tensor.detach()
        memo[id(tensor)] = copy.deepcopy(leaf, memo)
        return tensor

    map_tensors(value, clone)
    return copy.deepcopy(value, memo)


class BorrowedTensor:
    """One tensor as it was when a Checkpoint borrowed it."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._version = self._current_version()
        self._sample = self._current_sample()

    def has_changed(self) -> bool:
        if self._version != self._current_version():
            return True
        sample = self._current_sample()
        return not (sample is None or self._sample is None or torch.equal(sample, self._sample))

    def _current_version(self) -> int:
        return 0 if self._tensor.is_inference() else self._tensor._version

    def _current_sample(self) -> Tensor | None:
        """A few of its bytes. Writes through `.data`, and some kernels, leave the version alone."""
        tensor = self._tensor
        if not is_plain(tensor) or tensor.is_meta:
            return None
        per_dimension = {0: 1, 1: 64, 2: 8}.get(tensor.dim(), 4)
        steps = tuple(slice(None, None, -(-size // per_dimension) or 1) for size in tensor.shape)
        return torch.cat([tensor.detach()[steps].flatten()]).view(torch.uint8)
