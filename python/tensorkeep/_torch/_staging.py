"""The copies between a device and the core's staging buffers, which src/io/device.hpp describes.

The buffers come from torch, which keeps pinned memory for reuse, and knows when a copy has let go
of it. All the copies of one buffer are queued together, and waited for once.
"""

from __future__ import annotations

import contextlib
import math
import mmap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorkeep import _core
from tensorkeep._errors import UnsavableError

# They have streams and pinned memory, and take calls from any thread. MPS, for one, does not.
_STREAMING = ("cuda", "xpu")
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Target(NamedTuple):
    """A flat tensor to fill, and the dtype in which its elements arrive."""

    flat: Tensor
    dtype: torch.dtype


class Uploader:
    """The core calls it on the thread of the load, so the copies are on that thread's stream."""

    def __init__(self, targets: Sequence[Target]) -> None:
        self._targets = targets
        self._devices = {target.flat.device for target in targets}
        self._is_pinned = any(device.type in _STREAMING for device in self._devices)
        self._staged = _host_bytes(0, False)

    def reserve(self, size: int) -> int:
        # A pinned buffer is still being copied from while the next is filled.
        if self._is_pinned or len(self._staged) < size:
            self._staged = _host_bytes(size, self._is_pinned)
        return self._staged.data_ptr()

    def send(self, pieces: Sequence[_core.StagedPiece]) -> None:
        self.wait()
        with torch.inference_mode():  # Only this mode can write to every kind of tensor.
            for piece in pieces:
                flat, dtype = self._targets[piece.storage]
                values = self._staged[piece.at : piece.at + piece.size].view(dtype)
                place = flat.narrow(0, piece.offset // dtype.itemsize, len(values))
                place.copy_(values, non_blocking=self._is_pinned)

    def wait(self) -> None:
        for device in self._devices:
            _finish_queued_work(device)


class Downloader:
    """The storages of one device, for one save."""

    def __init__(self, device: str) -> None:
        self._device = torch.device(device)
        self._storages: list[tuple[torch.UntypedStorage, int]] = []
        self.takes_threads = self._device.type in _STREAMING

    def add(self, storage: torch.UntypedStorage) -> int:
        # The core's threads have other streams than the caller's.
        _finish_queued_work(self._device)
        self._storages.append((storage, storage.nbytes()))
        return len(self._storages) - 1

    def fetch(self, pieces: Sequence[_core.StagedPiece], size: int) -> Tensor:
        with _selected(self._device), torch.inference_mode():
            staged, read_from = _host_bytes(size, self.takes_threads), None
            # Again if another thread has moved the bytes meanwhile.
            while read_from != (addresses := [self._address(piece) for piece in pieces]):
                for piece in pieces:
                    self._copy(piece, staged[piece.at : piece.at + piece.size])
                _finish_queued_work(self._device)
                read_from = addresses
        return staged

    def _address(self, piece: _core.StagedPiece) -> int:
        storage, size = self._storages[piece.storage]
        if storage.nbytes() < size:
            raise UnsavableError("a tensor's memory was freed or cut short while it was being read")
        return storage.data_ptr()

    def _copy(self, piece: _core.StagedPiece, out: Tensor) -> None:
        source = _empty(self._device, torch.uint8).set_(self._storages[piece.storage][0])
        for view in piece.views:
            source = _strided(source.contiguous().untyped_storage(), view)
        words, done = out.view(source.dtype), 0
        for block in _blocks(source, piece.offset // source.itemsize, len(words)):
            place = words[done : done + block.numel()].view(block.shape)
            place.copy_(block.contiguous(), non_blocking=self.takes_threads)
            done += block.numel()


def _strided(storage: torch.UntypedStorage, view: _core.ByteView) -> Tensor:
    """The view in the widest words that fit it. Its last dimension is a run of bytes."""
    (*shape, run), strides = view.shape, view.strides[:-1]
    width = math.gcd(8, view.offset, run, *strides)
    sizes, steps = [*shape, run // width], [*(stride // width for stride in strides), 1]
    return _empty(storage.device, _WORDS[width]).set_(storage, view.offset // width, sizes, steps)


def _blocks(tensor: Tensor, first: int, count: int) -> Iterator[Tensor]:
    """Views that together are `tensor.flatten()[first : first + count]`, which would be a copy."""
    row = math.prod(tensor.shape[1:])
    while count:
        index, skip = divmod(first, row)
        if skip or count < row:
            taken = min(count, row - skip)
            yield from _blocks(tensor[index], skip, taken)
        else:
            taken = count - count % row
            yield tensor[index : index + taken // row]
        first, count = first + taken, count - taken


def _empty(device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device=device)


def _host_bytes(size: int, is_pinned: bool) -> Tensor:
    if is_pinned or size < 1 << 20:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=is_pinned)
    # malloc would leave a hole in its heap for each.
    return torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=torch.uint8)


def _finish_queued_work(device: torch.device) -> None:
    if device.type in _STREAMING:
        getattr(torch, device.type).current_stream(device).synchronize()


def _selected(device: torch.device) -> Any:
    """Else a new thread would start a context on the first GPU too."""
    if device.type in _STREAMING:
        return getattr(torch, device.type).device(device)
    return contextlib.nullcontext()
