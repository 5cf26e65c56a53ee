"""A module's trained weights, apart from the frozen rest, of which a digest is kept."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from tensorkeep import _core
from tensorkeep._graph._reduce import capture
from tensorkeep._torch._borrow import TensorWatch

# Hashing a large base at every save would take longer than the save.
_known: weakref.WeakKeyDictionary[nn.Module, tuple[TensorWatch, str]]
_known = weakref.WeakKeyDictionary()


def split(module: nn.Module, optimizers: Iterable[Any]) -> tuple[Any, str]:
    """The state dict without the frozen parameters, and their digest."""
    # One that is frozen just now may have been trained before.
    stepped = {id(p) for optimizer in optimizers for p, state in optimizer.state.items() if state}
    frozen = {
        name: value
        for name, value in module.state_dict(keep_vars=True).items()
        if isinstance(value, nn.Parameter) and not value.requires_grad and id(value) not in stepped
    }
    state = module.state_dict()
    for name in frozen:
        del state[name]
    tensors: list[Tensor] = list(frozen.values())
    watch, known = _known.get(module, (None, ""))
    if not watch or list(map(id, watch.tensors)) != list(map(id, tensors)) or watch.have_changed():
        known = digest(tensors)
        _known[module] = TensorWatch(tensors), known
    return state, known


def digest(values: Iterable[Any]) -> str:
    """Without their names, which a wrapper such as DataParallel changes."""
    return _core.digest(capture([v.detach() if isinstance(v, Tensor) else v for v in values]))
