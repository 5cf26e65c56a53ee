"""The other ways in which programs save and load, each on inputs of two different shapes."""

from __future__ import annotations

import ctypes
import functools
import gc
import io
import mmap
import pickle
import random
import re
import subprocess
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from contenders import COMMAND
from measure import GIB, Row, alternate, set_cached, sync, timed
from torch import nn

import tensorkeep as tk

Actions = Mapping[str, Callable[[], object]]
Cases = Iterator[tuple[str, Actions]]
unrestricted_load = functools.partial(torch.load, weights_only=False)


def stack(layers: int, width: int) -> nn.Module:
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))


def encoder(layers: int, width: int) -> nn.Module:
    return nn.Sequential(*(nn.TransformerEncoderLayer(width, 4, 4 * width) for _ in range(layers)))


def weights(count: int, *shape: int) -> dict[str, torch.Tensor]:
    return {f"layers.{i}.weight": torch.randn(shape) for i in range(count)}


def saved(value: object, path: Path, save: Callable[[Any, Path], object] = tk.save) -> Path:
    save(value, path)
    set_cached(path, True)
    return path


def durable_torch_save(value: object, path: Path) -> None:
    torch.save(value, path)
    sync(path)


def load_into(folder: Path) -> Cases:
    def case(model: nn.Module, dtype: torch.dtype) -> Actions:
        state = {name: value.to(dtype) for name, value in model.state_dict().items()}
        zipped, flat = (saved(state, folder / name) for name in ("w.pt", "w.safetensors"))
        return {
            "tensorkeep .pt": lambda: tk.load_into(model, zipped),
            "tensorkeep .safetensors": lambda: tk.load_into(model, flat),
            "torch": lambda: model.load_state_dict(torch.load(zipped, mmap=True)),
            "safetensors": lambda: safetensors.torch.load_model(model, flat),
        }

    for title, model in [("432 MiB", stack(27, 2048)), ("24 encoder layers", encoder(24, 512))]:
        yield title, case(model, torch.float32)
        yield f"{title}, bfloat16 into float32", case(model, torch.bfloat16)
    yield "432 MiB, float32 into float16", case(stack(27, 2048).half(), torch.float32)


def whole_model(folder: Path) -> Cases:
    for title, model in [
        ("2,000 linear layers", stack(2000, 8)),
        ("200 encoder layers, in 2,000 submodules", encoder(200, 16)),
    ]:
        path = saved(model, folder / "model.pt", torch.save)
        loads = {"tensorkeep": tk.load, "torch": unrestricted_load}
        yield title, {name: functools.partial(load, path) for name, load in loads.items()}


def checkpoint(folder: Path) -> Cases:
    def case(model: nn.Module) -> Actions:
        optimizer = torch.optim.AdamW(model.parameters())
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        optimizer.step()
        return {
            "tensorkeep": lambda: tk.save(tk.Checkpoint(model, None, optimizer), folder / "a.pt"),
            "torch": lambda: durable_torch_save(
                {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / "b.pt"
            ),
        }

    yield "9,600 tensors of linear layers", case(stack(1200, 16))
    yield "4,800 tensors of encoder layers", case(encoder(100, 32))


def arrays(folder: Path) -> Cases:
    def pickle_save(value: object, path: Path) -> None:
        path.write_bytes(pickle.dumps(value, protocol=5))

    def pickle_load(path: Path) -> object:
        with path.open("rb") as file:
            return pickle.load(file)

    def case(title: str, value: object) -> Cases:
        ours, theirs = folder / "a.pt", folder / "b.pt"
        yield (
            f"save {title}",
            {
                "tensorkeep": lambda: tk.save(value, ours),
                "torch": lambda: durable_torch_save(value, theirs),
            },
        )
        saved(value, theirs, torch.save)
        yield (
            f"load {title}",
            {"tensorkeep": lambda: tk.load(theirs), "torch": lambda: unrestricted_load(theirs)},
        )
        plain = saved(value, folder / "c.pkl", pickle_save)
        yield (
            f"load {title} from a protocol 5 pickle",
            {"tensorkeep": lambda: tk.load(plain), "pickle": lambda: pickle_load(plain)},
        )

    generator = np.random.default_rng(0)
    yield from case("128 MiB in 8", [generator.random(1 << 22, np.float32) for _ in range(8)])
    yield from case("64 MiB in 500", {i: generator.normal(size=(131, 128)) for i in range(500)})
    yield from case("20,000 of 64 bytes", [generator.random(8) for _ in range(20_000)])


def plain_data(folder: Path) -> Cases:
    for title, value in {
        "a million floats": [random.random() for _ in range(1_000_000)],
        "a dict of 500,000 words": {f"token{i}": i for i in range(500_000)},
        "100,000 small dicts": [{"step": i, "loss": random.random()} for i in range(100_000)],
    }.items():
        path = saved(value, folder / "data.pt", torch.save)
        loads = {"tensorkeep": tk.load, "torch": unrestricted_load}
        yield title, {name: functools.partial(load, path) for name, load in loads.items()}


def on_demand(folder: Path) -> Cases:
    def ours(path: Path, names: list[str]) -> object:
        with tk.open(path) as file:
            return [file[name] for name in names]

    def theirs(path: Path, names: list[str]) -> object:
        with safetensors.safe_open(path, "pt") as file:
            return [file.get_tensor(name).clone() for name in names]

    for title, value in [
        ("20,000 of 1 KiB", weights(20_000, 16, 16)),
        ("2,000 of 96 KiB", weights(2000, 96, 256)),
    ]:
        zipped, flat = (saved(value, folder / name) for name in ("w.pt", "w.safetensors"))
        for what, names in [("each", list(value)), ("one", ["layers.1000.weight"])]:
            yield (
                f"read {what} of {title}",
                {
                    "tensorkeep .pt": functools.partial(ours, zipped, names),
                    "tensorkeep .safetensors": functools.partial(ours, flat, names),
                    "safetensors": functools.partial(theirs, flat, names),
                },
            )


def file_objects(folder: Path) -> Cases:
    def to_memory(save: Callable[[Any, Any], object], value: object) -> object:
        save(value, stream := io.BytesIO())
        return stream

    def from_file(load: Callable[[Any], object], path: Path) -> object:
        with path.open("rb") as file:
            return load(file)

    def from_memory(load: Callable[[Any], object], data: bytes) -> object:
        return load(io.BytesIO(data))

    def both(use: Callable[..., object], function: str, argument: object) -> Actions:
        tools = {"tensorkeep": tk, "torch": torch}
        return {n: functools.partial(use, getattr(t, function), argument) for n, t in tools.items()}

    for title, value in [
        ("512 MiB in 64", weights(64, 2048, 1024)),
        ("150 MiB in 600", weights(600, 256, 256)),
    ]:
        path = saved(value, folder / "w.pt")
        yield f"save {title} to a BytesIO", both(to_memory, "save", value)
        yield f"load {title} from an open file", both(from_file, "load", path)
        yield f"load {title} from a BytesIO", both(from_memory, "load", path.read_bytes())


def diff(folder: Path) -> Cases:
    def in_torch(paths: tuple[Path, Path], mmap: bool, dtype: torch.dtype) -> object:
        before, after = (torch.load(path, mmap=mmap) for path in paths)
        pairs = ((old.to(dtype), after[name].to(dtype)) for name, old in before.items())
        changes = ((new - old, old) for old, new in pairs)
        return [(d.abs().max(), d.norm() / old.norm(), d.count_nonzero()) for d, old in changes]

    for title, value in [
        ("512 MiB of float32", weights(64, 2048, 1024)),
        ("200 MiB of bfloat16", {n: t.bfloat16() for n, t in weights(400, 512, 512).items()}),
    ]:
        moved = {name: tensor + 0.01 * torch.randn_like(tensor) for name, tensor in value.items()}
        paths = saved(value, folder / "a.pt"), saved(moved, folder / "b.pt")
        command = [COMMAND, "diff", *paths]
        yield (
            title,
            {
                "tensorkeep": functools.partial(subprocess.run, command, capture_output=True),
                "torch": functools.partial(in_torch, paths, False, torch.float64),
                "torch, mapped, float32": functools.partial(in_torch, paths, True, torch.float32),
            },
        )


GROUPS = {
    "load-into": load_into,
    "whole-model": whole_model,
    "checkpoint": checkpoint,
    "arrays": arrays,
    "plain-data": plain_data,
    "open": on_demand,
    "file-objects": file_objects,
    "diff": diff,
}


def reset_heap() -> None:
    """As in a new process, no freed memory is at hand, and the heap has no huge pages. Else a peer
    would gain from those that our last load asked for."""
    gc.collect()
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)
    for start, end in re.findall(r"(\w+)-(\w+) .*\[heap\]", Path("/proc/self/maps").read_text()):
        size = int(end, 16) - int(start, 16)
        libc.madvise(ctypes.c_void_p(int(start, 16)), ctypes.c_size_t(size), mmap.MADV_NOHUGEPAGE)


def trial(action: Callable[[], object]) -> float:
    reset_heap()
    return timed(action, (), GIB)


def run(group: str, folder: Path, runs: int, only: str) -> Iterator[Row]:
    for title, actions in GROUPS[group](folder):
        if only in title:
            trials = {name: functools.partial(trial, action) for name, action in actions.items()}
            yield Row(f"{group}: {title}", alternate(trials, runs))
