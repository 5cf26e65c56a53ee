"""What the core needs to know of torch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tensorkeep._torch._devices import describe_storage, storage_field_offsets
from tensorkeep._torch._staging import Downloader


class TorchSupport(NamedTuple):
    """What the core needs to describe ordinary tensors by itself."""

    tensor: type[Any]
    parameter: type[Any]
    strided: object
    describe_storage: Callable[[Any], str]
    downloader: Callable[[str], object]
    # Where a StorageImpl keeps the address and the size of its bytes.
    address_offset: int
    size_offset: int


def describe_torch() -> TorchSupport:
    classes = torch.Tensor, torch.nn.Parameter
    return TorchSupport(
        *classes, torch.strided, describe_storage, Downloader, *storage_field_offsets()
    )
