"""Allocates a file's storages as ordinary torch memory, and has the core fill them."""

from __future__ import annotations

import functools
import mmap

import torch

from tensorkeep import _core
from tensorkeep._errors import FormatError
from tensorkeep._torch import _devices


@functools.cache
def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise FormatError(f"it holds {name} tensors, which torch {torch.__version__} does not have")
    return dtype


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
    layouts, stay_on_cpu = loader.buffers(), set(loader.cpu_buffers())
    remap = map_location if callable(map_location) else None
    saved_devices = {layout[3] for layout in layouts}
    devices = {saved: _devices.choose(saved, map_location) for saved in saved_devices}
    offsets = loader.file_offsets() if use_mmap else None
    mapping = functools.cache(lambda descriptor: mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))

    addressable = _devices.CPU if _devices.is_host(_devices.CPU) else None
    buffers = []
    destinations: dict[int, int | _devices.Transfer | None] = {}
    for index, (dtype, shape, strides, saved) in enumerate(layouts):
        on_cpu = remap or (saved == "cpu" and index in stay_on_cpu)
        device = _devices.CPU if on_cpu else devices[saved]
        if offsets and (place := offsets[index]) and device.type == "cpu":
            descriptor, offset, size = place
            raw = torch.frombuffer(
                mapping(descriptor), dtype=torch.uint8, offset=offset, count=size
            )
            buffer = view_of(raw.untyped_storage(), dtype_named(dtype), shape, strides)
            if verify:
                destinations[index] = None
        else:
            buffer = torch.empty_strided(shape, strides, dtype=dtype_named(dtype), device=device)
            if device is addressable:
                destinations[index] = buffer.data_ptr()
            elif not buffer.is_meta:
                destinations[index] = _devices.destination(buffer)
        buffers.append(buffer)
    loader.fill(destinations)

    for index, (dtype, shape, strides, saved) in enumerate(layouts if remap else ()):
        if remap and not (saved == "cpu" and index in stay_on_cpu):
            moved = remap(buffers[index].untyped_storage(), saved)
            if moved is None:
                buffers[index] = buffers[index].to(devices[saved])
            else:
                buffers[index] = view_of(moved.untyped(), dtype_named(dtype), shape, strides)
    return buffers
