"""The copy that an asynchronous save writes from, in the memory that background saves share."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.staging import AsyncStager, BlockingAsyncStager
from torch.distributed.tensor import DTensor

from tensorkeep import _core
from tensorkeep._graph._reduce import capture
from tensorkeep._torch._borrow import map_tensors
from tensorkeep._torch._devices import is_plain


class Stager(AsyncStager):
    _synchronize_after_execute = False

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        tensors: list[Tensor] = []
        map_tensors(state_dict, lambda tensor: tensors.append(tensor) or tensor)  # type: ignore[func-returns-value]
        shards = [(t.to_local() if type(t) is DTensor else t) for t in tensors]
        # DCP alone knows how to copy its other kinds of tensor.
        if not all(is_plain(shard) and not shard.is_meta for shard in shards):
            return BlockingAsyncStager().stage(state_dict)
        copies = _core.snapshot_values(capture([shard.detach() for shard in shards]))
        memo = {}
        for tensor, shard, data in zip(tensors, shards, copies, strict=True):
            staged = _over(data, shard)
            if type(tensor) is DTensor:
                staged = DTensor(staged, tensor._spec, requires_grad=False)
            memo[id(tensor)] = staged
        return copy.deepcopy(state_dict, memo)

    def synchronize_staging(self) -> None:
        """`stage` has finished when it returns."""
        return None

    def close(self) -> None:
        """The copies give their memory back as they go."""
        return None


def _over(data: _core.CopiedBytes, like: Tensor) -> Tensor:
    if like.numel() == 0:
        return torch.empty_like(like, device="cpu", requires_grad=False)
    return torch.frombuffer(data, dtype=torch.uint8).view(like.dtype).view(like.shape)
