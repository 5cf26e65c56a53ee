"""Holding on to live tensors, and noticing when they change."""

from __future__ import annotations

import collections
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

from tensorkeep import _core
from tensorkeep._torch._devices import is_plain
from tensorkeep._torch._support import describe_torch
from tensorkeep._trust._recipe import SCALARS


def map_tensors(
    value: Any, function: Callable[[Tensor], Tensor], other: Callable[[Any], Any] | None = None
) -> Any:
    """A copy of nested dicts, lists and tuples, with `function` applied to each tensor once, and
    `other` to any other object."""
    copies: dict[int, Any] = {}

    def visit(item: Any) -> Any:
        if (key := id(item)) in copies:
            return copies[key]
        if isinstance(item, Tensor):
            result: Any = function(item)
        elif isinstance(item, (dict, list)):
            # copy.copy keeps the type, and a state dict's _metadata.
            copies[key] = result = copy.copy(item)
            for place in item if isinstance(item, dict) else range(len(item)):
                if (visited := visit(member := item[place])) is not member:
                    result[place] = visited
        elif type(item) is tuple:
            result = tuple(map(visit, item))
        elif other and type(item) not in SCALARS:
            result = other(item)
        else:
            return item
        copies[key] = result
        return result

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
        self._watch = TensorWatch(tensors)
        self._is_stepped = False
        # A fused optimizer leaves the versions alone, and may move only rows that are not sampled.
        note = weakref.WeakMethod(self._note_step)

        def after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
            if alive := note():
                alive(optimizer)

        weakref.finalize(self, register_optimizer_step_post_hook(after_step).remove)

    def have_changed(self) -> bool:
        return self._is_stepped or self._watch.have_changed()

    def _note_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._is_stepped:
            return
        fused = (
            p for group in optimizer.param_groups if group.get("fused") for p in group["params"]
        )
        if moved := {p.data_ptr() for p in fused if is_plain(p) and p.grad is not None}:
            borrowed = filter(is_plain, self._watch.tensors)
            self._is_stepped = any(tensor.data_ptr() in moved for tensor in borrowed)


class TensorWatch:
    """Tensors as they were when it was made: their versions, and a few of their elements. Writes
    through `.data`, and some kernels, leave the version alone."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors
        self._numbers, self._samples = self._look()

    def have_changed(self) -> bool:
        numbers, samples = self._look()
        if numbers != self._numbers or samples.keys() != self._samples.keys():
            return True
        return not all(torch.equal(now, self._samples[device]) for device, now in samples.items())

    def _look(self) -> tuple[list[int | None], dict[torch.device, Tensor]]:
        """A number for each tensor, and one sample for each device that the core cannot read."""
        numbers = _core.fingerprints(self.tensors, describe_torch())
        samples = collections.defaultdict(list)
        for index in [index for index, number in enumerate(numbers) if number is None]:
            tensor = self.tensors[index]
            numbers[index] = 0 if is_lazy(tensor) or tensor.is_inference() else tensor._version
            if is_plain(tensor) and not tensor.is_meta:
                samples[tensor.device].append(_sample_of(tensor))
        return numbers, {device: torch.cat(parts) for device, parts in samples.items()}


def _sample_of(tensor: Tensor) -> Tensor:
    """As in bindings/fingerprints.cpp, which reads only the host's memory."""
    per_dimension = {0: 1, 1: 64, 2: 8}.get(sum(size > 1 for size in tensor.shape), 4)
    steps = tuple(slice(None, None, -(-size // per_dimension) or 1) for size in tensor.shape)
    return torch.cat([tensor.detach()[steps].flatten()]).view(torch.uint8)
