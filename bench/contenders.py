"""The tools that are compared. A load ends with every byte in memory that the tensors own."""

from __future__ import annotations

import ctypes
import functools
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch

import tensorkeep as tk
import tensorkeep._torch._buffers  # What the first load would import.

LIBRARY = Path(__file__).parent.parent / "build" / "bare.so"
COMMAND = Path(sys.executable).with_name("tensorkeep")


class Contender(NamedTuple):
    suffix: str
    save: Callable[[Any, Path], object]
    load: Callable[[Path], object]
    load_mapped: Callable[[Path], object]
    syncs: bool  # Whether its save is durable by itself.


def flat(value: Any, prefix: str = "") -> dict[str, torch.Tensor]:
    """The tensors of nested dicts, without ties, since safetensors takes nothing else."""
    if not isinstance(value, dict):
        return {prefix: value} if isinstance(value, torch.Tensor) else {}
    found = [pair for key, item in value.items() for pair in flat(item, f"{prefix}.{key}").items()]
    return dict({tensor.data_ptr(): (name, tensor) for name, tensor in found}.values())


def load_safetensors(path: Path) -> object:
    return {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}


_tk_mapped = functools.partial(tk.load, mmap=True)
OURS = {
    "tensorkeep .pt": Contender(".pt", tk.save, tk.load, _tk_mapped, True),
    "tensorkeep .safetensors": Contender(".safetensors", tk.save, tk.load, _tk_mapped, True),
}
PEERS = {
    "torch": Contender(
        ".pt", torch.save, torch.load, functools.partial(torch.load, mmap=True), False
    ),
    "safetensors": Contender(
        ".safetensors",
        safetensors.torch.save_file,
        load_safetensors,
        safetensors.torch.load_file,
        False,
    ),
}


def build_bare_loop() -> None:
    source = Path(__file__).with_name("bare.cpp")
    flags = ["-std=c++20", "-O2", "-shared", "-fPIC", "-pthread"]
    subprocess.run(["c++", *flags, source, "-lisal", "-o", LIBRARY], check=True)


def _call_bare(function: str, path: Path, tensors: list[torch.Tensor], *more: object) -> None:
    addresses = (ctypes.c_void_p * len(tensors))(*(tensor.data_ptr() for tensor in tensors))
    sizes = map(ctypes.c_size_t, (len(tensors), tensors[0].nbytes))
    getattr(ctypes.CDLL(str(LIBRARY)), function)(bytes(path), addresses, *sizes, *more)


def bare_save(value: dict[str, torch.Tensor], path: Path) -> None:
    _call_bare("bare_save", path, list(value.values()))


def bare_load(path: Path, count: int, cached: bool) -> object:
    size = path.stat().st_size // count
    tensors = [torch.empty(size, dtype=torch.uint8) for _ in range(count)]
    _call_bare("bare_load", path, tensors, ctypes.c_bool(cached))
    return tensors
