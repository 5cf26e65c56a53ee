"""Carries bytes between the core's buffers and a device, through a few pinned buffers.

Each of the core's threads takes a slot, waits for its own transfer and gives the slot back. So
transfers overlap one another and the other threads' I/O, and the host never holds a whole tensor.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import queue
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import torch
from torch import Tensor

SLOTS = 4
SLOT_BYTES = 4 << 20

# Makes a block in which copies are queued, and at whose end they are done.
CopyStream = Callable[[], AbstractContextManager[object]]


class Ring:
    """Any number of threads may use one at once."""

    def __init__(self, make_stream: Callable[[], CopyStream], pinned: bool) -> None:
        self._pinned = pinned
        self._free: queue.SimpleQueue[tuple[Tensor, CopyStream]] = queue.SimpleQueue()
        for _ in range(SLOTS):
            memory = torch.empty(SLOT_BYTES, dtype=torch.uint8, device="cpu", pin_memory=pinned)
            self._free.put((memory, make_stream()))

    def download(self, source: Tensor, out: memoryview) -> None:
        """Fill `out` from as many bytes on the device."""
        for start in range(0, len(out), SLOT_BYTES):
            part = out[start : start + SLOT_BYTES]
            with self._slot(len(part)) as (staged, copy_stream):
                with copy_stream():
                    staged.copy_(source[start : start + len(part)], non_blocking=self._pinned)
                ctypes.memmove(_address(part), staged.data_ptr(), len(part))

    def upload(self, data: memoryview, dtype: torch.dtype, target: Tensor) -> None:
        """Fill the start of the flat `target` from `data`, whose elements are of `dtype`."""
        for start in range(0, len(data), SLOT_BYTES):
            part = data[start : start + SLOT_BYTES]
            with self._slot(len(part)) as (staged, copy_stream):
                ctypes.memmove(staged.data_ptr(), _address(part), len(part))
                values, first = staged.view(dtype), start // dtype.itemsize
                with copy_stream():
                    target[first : first + len(values)].copy_(values, non_blocking=self._pinned)

    @contextlib.contextmanager
    def _slot(self, size: int) -> Iterator[tuple[Tensor, CopyStream]]:
        memory, copy_stream = slot = self._free.get()
        try:
            # The core's threads do not share the caller's mode, and this one can write anywhere.
            with torch.inference_mode():
                yield memory[:size], copy_stream
        finally:
            self._free.put(slot)


def ring_for(device: torch.device) -> Ring:
    """The device's ring, once the work that this thread has queued on the device is done."""
    backend = vars(torch).get(device.type)
    if device.type != "cpu" and backend is not None and hasattr(backend, "current_stream"):
        backend.current_stream(device).synchronize()
    return _ring(device)


@functools.cache
def _ring(device: torch.device) -> Ring:
    if device.type != "cuda":
        return Ring(lambda: contextlib.nullcontext, pinned=False)
    return Ring(lambda: functools.partial(_on_stream, torch.cuda.Stream(device)), pinned=True)


@contextlib.contextmanager
def _on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    # The device first, or a new thread would start a context on the first GPU too.
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        try:
            yield
        finally:
            stream.synchronize()


def _address(view: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(view))
