"""Which device a tensor goes to, and how bytes get to and from memory that is not the host's."""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeGuard, cast

import torch

from tensorkeep._torch._staging import Target

MapLocation: TypeAlias = (
    "str | torch.device | Mapping[Any, Any] | Callable[[torch.UntypedStorage, str], Any] | None"
)

CPU = torch.device("cpu")


def require_real_tensors() -> None:
    """Refuse to go on in a FakeTensorMode, where new tensors and views have made-up addresses."""
    if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None:
        raise ValueError("tensors have no memory inside a FakeTensorMode. Call this outside it")


def exists(device: torch.device) -> bool:
    if device.type in ("cpu", "meta"):
        return True
    backend: Any = vars(torch).get(device.type)
    if not hasattr(backend, "is_available") or not backend.is_available():
        return False
    return bool((device.index or 0) < backend.device_count())


def choose(saved: str, map_location: MapLocation) -> torch.device:
    """The device for a tensor that was saved from `saved`. A callable has its say later."""
    wanted = map_location
    if isinstance(map_location, Mapping):
        wanted = {str(key): value for key, value in map_location.items()}.get(saved)
    if wanted == "auto":
        gpus = (torch.device(kind) for kind in ("cuda", "xpu", "mps"))
        return next(filter(exists, gpus), CPU)
    if wanted is None or callable(wanted):
        try:
            device = torch.device(saved)
        except RuntimeError:  # A backend that this torch has never heard of.
            return CPU
        return device if device.type != "cpu" and exists(device) else CPU
    device = torch.device(wanted)  # type: ignore[arg-type]
    if not exists(device):
        raise RuntimeError(
            f"map_location asks for {device}, which this machine does not have. Leave it out, or "
            'pass "auto", to use a GPU only where there is one'
        )
    return CPU if device.type == "cpu" else device


@functools.cache
def storage_field_offsets() -> tuple[int, int]:
    """Where a StorageImpl keeps its address and its size, which the core reads without the GIL."""
    sample = torch.UntypedStorage(1237, device=CPU)
    words = list((ctypes.c_uint64 * 8).from_address(sample._cdata))
    return 8 * words.index(sample.data_ptr()), 8 * words.index(sample.nbytes())


def describe_storage(storage: torch.UntypedStorage) -> str:
    """Its device."""
    device = storage.device
    if storage.nbytes() and (device.type == "meta" or not storage.data_ptr()):
        raise ValueError(f"it is on {device} and has no data")
    if device != CPU:
        require_real_tensors()
    return str(device)


def is_plain(value: object) -> TypeGuard[torch.Tensor]:
    """Whether it is a tensor that is nothing but the elements in its storage, if it has one."""
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    tensor = cast("torch.Tensor", value)
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return False
    return not (tensor.is_conj() or tensor.is_neg())


def is_fillable(tensor: object) -> TypeGuard[torch.Tensor]:
    """Whether it is plain and dense, as `destination` needs."""
    if not is_plain(tensor):
        return False
    # FSDP frees the storage under a tensor while it is not in use.
    if (
        tensor.untyped_storage().nbytes()
        < (tensor.storage_offset() + tensor.numel()) * tensor.itemsize
    ):
        return False
    return (
        tensor.is_contiguous()
        or torch.empty_like(tensor, device="meta").stride() == tensor.stride()
    )


def destination(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> int | Target:
    """Where the core should put a dense tensor's elements, which arrive as `dtype`."""
    require_real_tensors()
    is_cast = dtype is not None and dtype != tensor.dtype
    if tensor.is_cpu and not is_cast:
        return tensor.data_ptr()
    flat = tensor.detach().as_strided((tensor.numel(),), (1,))
    # Not every dtype has a copy kernel.
    return Target(flat, dtype) if dtype and is_cast else Target(flat.view(torch.uint8), torch.uint8)


def of_module(module: torch.nn.Module) -> torch.device:
    """Where its first tensor with data is, or else where a new tensor would be."""
    tensors = itertools.chain(module.parameters(), module.buffers(), [torch.empty(0)])
    return next((tensor.device for tensor in tensors if not tensor.is_meta), CPU)
