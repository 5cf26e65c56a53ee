"""Giving real memory to a module that was built on the meta device."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from tensorkeep._errors import MismatchError
from tensorkeep._torch._devices import is_plain


class Placement(NamedTuple):
    tensor: Tensor
    device: torch.device


def find_placements(module: nn.Module, devices: dict[int, torch.device | None]) -> list[Placement]:
    """The meta tensors that need memory. Raises if any would be left without data."""
    placements, stranded = [], []
    for path, child in module.named_modules():
        for name, tensor in (vars(child) | child._parameters | child._buffers).items():
            # What has a history, such as weight_norm's weight, is computed again when it is used.
            if not isinstance(tensor, Tensor) or is_lazy(tensor) or tensor.grad_fn is not None:
                continue
            device = devices.get(id(tensor))
            has_data = device is not None and device.type != "meta"
            if tensor.is_meta and device is not None and has_data:
                placements.append(Placement(tensor, device))
            elif tensor.is_meta or (device is not None and not has_data):
                stranded.append(f"{path}.{name}" if path else name)
    if stranded:
        raise MismatchError(
            f"there is no saved data for {', '.join(stranded)}, which would be left on the meta "
            "device",
            remedy="Give tensors that are not in the state dict real memory before loading",
            missing=stranded,
        )
    return placements


def allocate(placements: list[Placement]) -> Callable[[], None]:
    """The tensors stay the same objects, so an optimizer that has them trains the module.

    Returns a function that undoes it.
    """
    pairs = {}
    for tensor, device in placements:
        if id(tensor) not in pairs:
            memory = torch.empty_like(tensor, device=device, requires_grad=False)
            is_parameter = isinstance(tensor, nn.Parameter)
            real = nn.Parameter(memory, tensor.requires_grad) if is_parameter else memory
            pairs[id(tensor)] = tensor, real

    def swap() -> None:
        for tensor, real in pairs.values():
            if is_plain(tensor):  # swap_tensors refuses an RNN's, which have weak references.
                torch._C._swap_tensor_impl(tensor, real)
            else:
                vars(real).update(vars(tensor) | vars(real))
                torch.utils.swap_tensors(tensor, real)

    swap()
    return swap
