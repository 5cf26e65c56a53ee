"""The copy that an asynchronous save writes from, in the memory that background saves share."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.staging import BlockingAsyncStager

from tensorkeep import _core
from tensorkeep._graph._reduce import capture
from tensorkeep._torch._borrow import map_tensors
from tensorkeep._torch._devices import is_plain


def stage(state_dict: dict[str, Any]) -> dict[str, Any]:
    tensors: list[Any] = []
    map_tensors(state_dict, lambda tensor: tensors.append(tensor) or tensor)  # type: ignore[func-returns-value]
    shards = [(t.to_local() if _is_dtensor(t) else t) for t in tensors]
    # DCP alone knows how to copy its other kinds of tensor.
    if not all(is_plain(shard) and not shard.is_meta for shard in shards):
        return BlockingAsyncStager().stage(state_dict)
    copies = _core.snapshot_values(capture([shard.detach() for shard in shards]))
    memo = {}
    for tensor, shard, data in zip(tensors, shards, copies, strict=True):
        staged = _over(data, shard)
        if _is_dtensor(tensor):
            staged = type(tensor)(staged, tensor._spec, requires_grad=False)
        memo[id(tensor)] = staged
    return copy.deepcopy(state_dict, memo)


def _is_dtensor(tensor: Tensor) -> bool:
    """By its name, since its module has moved between releases of torch."""
    cls = type(tensor)
    return cls.__name__ == "DTensor" and cls.__module__.startswith("torch.distributed.")


def _over(data: _core.CopiedBytes, like: Tensor) -> Tensor:
    if like.numel() == 0:
        return torch.empty_like(like, device="cpu", requires_grad=False)
    return torch.frombuffer(data, dtype=torch.uint8).view(like.dtype).view(like.shape)
