"""Models whose code is a program of torch's: TorchScript, or what torch.export makes."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import nn

from tensorkeep import _commands, _core
from tensorkeep._errors import CorruptError
from tensorkeep._io import _files
from tensorkeep._mlflow._pyfunc import to_tensor
from tensorkeep._torch import _devices

SCRIPTED, EXPORTED = "program.pt", "program.pt2"


def export(module: nn.Module, example: Any, signature: Any) -> torch.export.ExportedProgram:
    """`example` is an array, a sequence of them or a dict. The batch may have any size, and so may
    a dimension that is -1 in the signature."""
    is_named = isinstance(example, dict)
    if not is_named:
        example = dict(enumerate(example if isinstance(example, list | tuple) else [example]))
    specs = signature.inputs.inputs if signature and signature.inputs else []
    sizes = {
        spec.name if is_named else index: getattr(spec, "shape", ())
        for index, spec in enumerate(specs)
    }
    inputs = {}
    shapes: Any = torch.export.ShapesCollection()
    for key, value in example.items():
        tensor = to_tensor(value)
        if isinstance(value, pd.DataFrame):
            tensor = tensor.to(torch.get_default_dtype())
        free = {0} | {dim for dim, size in enumerate(sizes.get(key, ())) if size == -1}
        free &= set(range(tensor.dim()))
        # A size of one would be taken as fixed.
        repeats = [2 if dim in free and size == 1 else 1 for dim, size in enumerate(tensor.shape)]
        inputs[key] = tensor.repeat(repeats)
        shapes[inputs[key]] = dict.fromkeys(free, torch.export.Dim.AUTO)
    args, kwargs = ((), inputs) if is_named else (tuple(inputs.values()), {})
    return torch.export.export(module, args, kwargs, dynamic_shapes=shapes)


def modules_of_containers(spec: Any) -> set[str]:
    """torch can load a program only once these have registered the types of its outputs."""
    own = {spec.type.__module__} if isinstance(spec.type, type) else set()
    return own.union(*map(modules_of_containers, spec.children())) - {"builtins", "__main__"}


def run_program(file: Path, map_location: _devices.MapLocation) -> nn.Module:
    """torch's loaders run what the file says, so this needs trust_code. They check no checksum."""
    if damage := _commands.verify(file)["damage"]:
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
