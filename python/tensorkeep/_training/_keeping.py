"""What a new Checkpoint takes from its objects."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from tensorkeep._torch._buffers import dtype_name
from tensorkeep._training import _frozen, _holders
from tensorkeep._training._holders import MODULE, STATE


def states_and_notes(
    given: Mapping[str, Any], trainable_only: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields of a Checkpoint, and its `notes`, which docs/formats/checkpoint.md describes."""
    live = {k: v for k, v in given.items() if k == STATE or not isinstance(v, Mapping)}
    holders = [pair for field, value in live.items() for pair in _holders.walk(value, (field,))]
    fields = dict(given) | {k: _holders.state_of(value, (k,)) for k, value in live.items()}
    kinds = {_holders.label(path): _holders.kind_of(holder) for path, holder in holders}
    notes: dict[str, Any] = {"kinds": {place: kind for place, kind in kinds.items() if kind}}

    module = given.get(MODULE)
    if isinstance(module, nn.Module):
        notes["dtypes"] = {
            name: dtype_name(buffer.dtype)
            for name, buffer in module.named_buffers()
            if name not in fields[MODULE] and buffer.is_floating_point()
            if buffer.dtype != torch.float32
        }
    if trainable_only:
        if not isinstance(module, nn.Module):
            raise TypeError("trainable_only needs the module itself, which knows what is frozen")
        optimizers = filter(None, (_holders.optimizer_in(holder) for _, holder in holders))
        fields[MODULE], notes["frozen"] = _frozen.split(module, optimizers)
    return fields, {name: note for name, note in notes.items() if note}
