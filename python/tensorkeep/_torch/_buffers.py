"""Allocates a file's storages as ordinary torch memory, and has the core fill them."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from tensorkeep import _core
from tensorkeep._errors import FormatError
from tensorkeep._torch import _devices
from tensorkeep._torch._staging import Target


@functools.cache
def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise FormatError(f"it holds {name} tensors, which torch {torch.__version__} does not have")
    return dtype


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def view_of(
    storage: torch.UntypedStorage,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    offset: int = 0,
) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)


def load_buffers(
    loader: _core.Loader,
    map_location: _devices.MapLocation,
    use_mmap: bool,
    verify: bool,
) -> list[torch.Tensor]:
    """One filled tensor for each of the loader's buffers."""
    _devices.require_real_tensors()
    layouts = loader.buffers()
    stay_on_cpu = {index for index in loader.cpu_buffers() if layouts[index].device == "cpu"}
    remap = map_location if callable(map_location) else None
    devices = {layout: _devices.choose(layout.device, map_location) for layout in set(layouts)}
    mapped = loader.map_buffers() if use_mmap else None
    allocators = {layout: _allocator(layout) for layout in devices}

    buffers = []
    destinations: dict[int, int | Target | None] = {}
    for index, layout in enumerate(layouts):
        device = _devices.CPU if remap or index in stay_on_cpu else devices[layout]
        if mapped and mapped[index] and device.type == "cpu":
            raw = torch.frombuffer(mapped[index], dtype=torch.uint8)
            buffer = _view_as(raw.untyped_storage(), layout)
            if verify:
                destinations[index] = None
        else:
            buffer = allocators[layout](device=device)
            if device is _devices.CPU:
                destinations[index] = buffer.data_ptr()
            elif not buffer.is_meta:
                destinations[index] = _devices.destination(buffer)
        buffers.append(buffer)
    loader.fill(destinations)

    for index, layout in enumerate(layouts if remap else ()):
        if remap and index not in stay_on_cpu:
            moved = remap(buffers[index].untyped_storage(), layout.device)
            if moved is None:
                buffers[index] = buffers[index].to(devices[layout])
            else:
                buffers[index] = _view_as(moved.untyped(), layout)
    return buffers


def cpu_allocator(
    layout: _core.BufferLayout, map_location: _devices.MapLocation
) -> Callable[[], torch.Tensor] | None:
    """None unless such a tensor simply goes to the CPU."""
    if callable(map_location) or _devices.choose(layout.device, map_location) is not _devices.CPU:
        return None
    allocate = functools.partial(_allocator(layout), device=_devices.CPU)

    def allocate_real() -> torch.Tensor:
        _devices.require_real_tensors()
        return allocate()

    return allocate_real


def _allocator(layout: _core.BufferLayout) -> Callable[..., torch.Tensor]:
    dtype = dtype_named(layout.dtype)
    return functools.partial(torch.empty_strided, layout.shape, layout.strides, dtype=dtype)


def _view_as(storage: torch.UntypedStorage, layout: _core.BufferLayout) -> torch.Tensor:
    return view_of(storage, dtype_named(layout.dtype), layout.shape, layout.strides)
