"""Holding on to live tensors, and noticing when they change."""

from __future__ import annotations

import copy
import pickle
import weakref
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import register_optimizer_step_post_hook

from tensorkeep._torch._devices import is_plain
from tensorkeep._trust._recipe import SCALARS


def map_tensors(
    value: Any, function: Callable[[Tensor], Tensor], other: Callable[[Any], Any] | None = None
) -> Any:
    """A copy of nested dicts, lists and tuples, with `function` applied to each tensor once, and
    `other` to any other object."""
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
        elif other and type(item) not in SCALARS:
            copies[id(item)] = other(item)
        return copies.get(id(item), item)

    return visit(value)


def freeze(value: Any, borrow: Callable[[Tensor], object]) -> Any:
    """A copy of all but the tensors, each of which is passed to `borrow` once, wherever it lies."""
    memo: dict[int, Any] = {}

    def keep(tensor: Tensor) -> Tensor:
        if id(tensor) not in memo:
            borrow(memo.setdefault(id(tensor), tensor))
        return tensor

    def copy_object(item: Any) -> Any:
        try:
            _TensorFinder(keep).dump(item)
            return copy.deepcopy(item, memo)
        except Exception:  # Nor can it be saved, and the save will say why.
            return item

    return map_tensors(value, keep, copy_object)


class _TensorFinder(pickle.Pickler):
    def __init__(self, found: Callable[[Tensor], object]) -> None:
        super().__init__(SimpleNamespace(write=len))
        self._found = found

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, Tensor):
            self._found(value)
        return 0 if isinstance(value, Tensor | type | FunctionType) else None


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


class BorrowedTensors:
    """All that a Checkpoint has borrowed."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._each = list(map(BorrowedTensor, tensors))
        self._is_stepped = False
        # A fused optimizer leaves the versions alone, and may move only rows that are not sampled.
        note = weakref.WeakMethod(self._note_step)

        def after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
            if alive := note():
                alive(optimizer)

        weakref.finalize(self, register_optimizer_step_post_hook(after_step).remove)

    def have_changed(self) -> bool:
        return self._is_stepped or any(one.has_changed() for one in self._each)

    def _note_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._is_stepped:
            return
        fused = (
            p for group in optimizer.param_groups if group.get("fused") for p in group["params"]
        )
        if moved := {p.data_ptr() for p in fused if is_plain(p) and p.grad is not None}:
            borrowed = (one.tensor for one in self._each if is_plain(one.tensor))
            self._is_stepped = any(tensor.data_ptr() in moved for tensor in borrowed)


class BorrowedTensor:
    """One tensor as it was when a Checkpoint borrowed it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._version = self._current_version()
        self._sample = self._current_sample()

    def has_changed(self) -> bool:
        if self._version != self._current_version():
            return True
        sample = self._current_sample()
        return not (sample is None or self._sample is None or torch.equal(sample, self._sample))

    def _current_version(self) -> int:
        return 0 if is_lazy(self.tensor) or self.tensor.is_inference() else self.tensor._version

    def _current_sample(self) -> Tensor | None:
        """A few of its bytes. Writes through `.data`, and some kernels, leave the version alone."""
        tensor = self.tensor
        if not is_plain(tensor) or tensor.is_meta:
            return None
        per_dimension = {0: 1, 1: 64, 2: 8}.get(tensor.dim(), 4)
        steps = tuple(slice(None, None, -(-size // per_dimension) or 1) for size in tensor.shape)
        return torch.cat([tensor.detach()[steps].flatten()]).view(torch.uint8)
