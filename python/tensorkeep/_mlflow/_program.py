"""Models whose code is a program of torch's: TorchScript, or what torch.export makes."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tensorkeep import _core
from tensorkeep._errors import CorruptError
from tensorkeep._io import _files
from tensorkeep._torch import _devices

SCRIPTED, EXPORTED = "program.pt", "program.pt2"


def export(module: nn.Module, example: Any) -> torch.export.ExportedProgram:
    """Traced for any batch size. `example` is an array, a sequence of them or a dict."""
    if isinstance(example, dict):
        args, kwargs = [], {name: torch.as_tensor(value) for name, value in example.items()}
    else:
        values = example if isinstance(example, list | tuple) else [example]
        args, kwargs = list(map(torch.as_tensor, values)), {}
    # A size of one would be taken as fixed.
    args = [_at_least_two_rows(tensor) for tensor in args]
    kwargs = {name: _at_least_two_rows(tensor) for name, tensor in kwargs.items()}
    shapes = torch.export.ShapesCollection()
    for tensor in (*args, *kwargs.values()):
        if tensor.dim() > 0:
            shapes[tensor] = {0: torch.export.Dim.AUTO}
    return torch.export.export(module, tuple(args), kwargs, dynamic_shapes=shapes)


def run_program(file: Path, map_location: _devices.MapLocation) -> nn.Module:
    """torch's loaders run what the file says, so this needs trust_code. They check no checksum."""
    if damage := json.loads(_core.verify(_files.resolve(file)))["damage"]:
        raise CorruptError(damage[0]["cause"], file=_files.name_of(file))
    with _files.parsed(file, False) as parsed:
        tensors = (node.tensor for node in _core.named_tensors(parsed.root).values())
        saved_on = next((tensor.device for tensor in tensors if tensor), "cpu")
    device = _devices.choose(saved_on, map_location)
    module: nn.Module
    if parsed.is_torchscript:
        module = torch.jit.load(file, device).eval()
        return module
    program = torch.export.load(file)
    if device != torch.device(saved_on):
        from torch.export.passes import move_to_device_pass

        program = move_to_device_pass(program, device)
    return program.module()


def _at_least_two_rows(tensor: torch.Tensor) -> torch.Tensor:
    return torch.cat([tensor, tensor]) if tensor.shape[:1] == (1,) else tensor
