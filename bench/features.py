"""Every other feature against what users do without it: at a usual size, with ten times the bytes,
and with many small tensors."""

from __future__ import annotations

import functools
import hashlib
import shutil
import subprocess
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from contenders import COMMAND, load_safetensors
from everyday import Cases, durable_torch_save, saved, stack, trial
from measure import Row, alternate, set_cached, sync
from torch import nn

import tensorkeep as tk

SIZES = {"64 MiB": (64, 512), "640 MiB": (160, 1024), "4,000 small tensors": (2000, 8)}


def command(*arguments: object) -> Callable[[], object]:
    words = [COMMAND, *map(str, arguments)]
    return functools.partial(subprocess.run, words, capture_output=True, check=True)


def durable_safetensors_save(weights: dict[str, torch.Tensor], path: Path) -> None:
    safetensors.torch.save_file(weights, path)
    sync(path)


def reading(model: nn.Module, folder: Path) -> Cases:
    state = model.state_dict()
    zipped, flat = (saved(state, folder / name) for name in ("w.pt", "w.safetensors"))

    def cast_in_torch() -> dict[str, torch.Tensor]:
        return {name: tensor.bfloat16() for name, tensor in torch.load(zipped, mmap=True).items()}

    yield (
        "load_state_dict as bfloat16",
        {
            "tensorkeep": lambda: tk.load_state_dict(zipped, dtype=torch.bfloat16),
            "torch": cast_in_torch,
        },
    )
    yield (
        "load_into",
        {
            "tensorkeep": lambda: tk.load_into(model, zipped),
            "torch": lambda: model.load_state_dict(torch.load(zipped, mmap=True)),
        },
    )

    def our_rows() -> object:
        with tk.open(flat) as file:
            return [file.slice(name)[: len(tensor) // 2] for name, tensor in state.items()]

    def their_rows() -> object:
        with safetensors.safe_open(flat, "pt") as file:
            return [file.get_slice(name)[: len(t) // 2].clone() for name, t in state.items()]

    yield "half of each tensor's rows", {"tensorkeep": our_rows, "safetensors": their_rows}

    np.savez(arrays := folder / "w.npz", **{name: t.numpy() for name, t in state.items()})
    yield (
        "load an .npz",
        {
            "tensorkeep": lambda: tk.load(arrays),
            "NumPy": lambda: dict(np.load(arrays)),
        },
    )

    def untar() -> object:
        with tarfile.open(folder / "w.tar") as archive:
            return torch.load(archive.extractfile("w.pt"))

    with tarfile.open(folder / "w.tar", "w") as archive:
        archive.add(zipped, "w.pt")
    yield "load from a tar", {"tensorkeep": lambda: tk.load(folder / "w.tar"), "torch": untar}


def shards(model: nn.Module, folder: Path) -> Cases:
    import huggingface_hub

    state, ours, theirs = model.state_dict(), folder / "ours", folder / "theirs"
    size = sum(tensor.nbytes for tensor in state.values()) // 4
    theirs.mkdir()

    def their_save() -> None:
        huggingface_hub.save_torch_state_dict(state, theirs, max_shard_size=size)
        for path in theirs.iterdir():
            sync(path)

    yield (
        "save in shards",
        {
            "tensorkeep": lambda: tk.save(state, ours, max_shard_size=size),
            "huggingface_hub": their_save,
        },
    )
    tk.save(state, ours, max_shard_size=size)
    yield (
        "load shards",
        {
            "tensorkeep": lambda: tk.load(ours),
            "safetensors": lambda: list(map(load_safetensors, ours.glob("*.safetensors"))),
        },
    )


def training(model: nn.Module, folder: Path) -> Cases:
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    path = saved(tk.Checkpoint(model, optimizer=optimizer), folder / "checkpoint.pt")

    def in_torch() -> None:
        checkpoint = torch.load(path, mmap=False)
        model.load_state_dict(checkpoint["module_state_dict"])
        optimizer.load_state_dict(checkpoint["optimizer_state_dict"])

    yield "restore", {"tensorkeep": lambda: tk.restore(path, model, optimizer), "torch": in_torch}

    state = model.state_dict()

    def to_store() -> None:
        shutil.rmtree(folder / "run", ignore_errors=True)
        tk.Store(folder / "run").save(0, state)

    yield (
        "save a first step to a store",
        {
            "tensorkeep": to_store,
            "torch": lambda: durable_torch_save(state, folder / "w.pt"),
        },
    )
    to_store()
    saved(state, folder / "w.pt")
    yield (
        "load it",
        {
            "tensorkeep": lambda: tk.load(folder / "run"),
            "torch": lambda: torch.load(folder / "w.pt"),
        },
    )


def commands(model: nn.Module, folder: Path) -> Cases:
    state, out = model.state_dict(), folder / "out.safetensors"
    paths = [saved(state, folder / f"{i}.pt") for i in range(3)]
    first = paths[0]

    def mapped(path: Path = first) -> dict[str, torch.Tensor]:
        return torch.load(path, mmap=True)

    def three(function: Callable[[], Any], words: list[object], peer: Callable[[], Any]) -> Any:
        return {"tensorkeep": function, "the command": command(*words), "torch": peer}

    yield "verify", three(lambda: tk.verify(first), ["verify", first], lambda: torch.load(first))
    yield (
        "show with statistics",
        three(
            lambda: tk.show(first, stats=True),
            ["show", first, "--stats"],
            lambda: [(t.aminmax(), t.mean(), t.std(), t.isnan().sum()) for t in mapped().values()],
        ),
    )
    yield (
        "convert to bfloat16 safetensors",
        three(
            lambda: tk.convert(first, out, dtype="bfloat16"),
            ["convert", first, out, "--dtype", "bfloat16"],
            lambda: durable_safetensors_save({n: t.bfloat16() for n, t in mapped().items()}, out),
        ),
    )

    def average() -> None:
        inputs = list(map(mapped, paths))
        durable_safetensors_save({n: sum(one[n] for one in inputs) / 3 for n in state}, out)

    yield (
        "average three",
        three(lambda: tk.average(paths, out), ["average", *paths, "-o", out], average),
    )
    yield (
        "digest",
        {
            "tensorkeep": lambda: tk.digest(state),
            "hashlib": lambda: [hashlib.sha256(t.numpy()).digest() for t in state.values()],
        },
    )


def mlflow_flavor(model: nn.Module, folder: Path) -> Cases:
    import mlflow.pytorch

    import tensorkeep.mlflow

    flavors = {"tensorkeep": (tensorkeep.mlflow, {})}
    flavors["mlflow.pytorch"] = mlflow.pytorch, {"serialization_format": "pickle"}

    def save(name: str) -> None:
        flavor, options = flavors[name]
        shutil.rmtree(folder / name, ignore_errors=True)
        flavor.save_model(model, folder / name, pip_requirements=["torch"], **options)
        for path in (folder / name).rglob("*"):
            sync(path)

    yield "MLflow's save_model", {name: functools.partial(save, name) for name in flavors}
    for name in flavors:
        save(name)
    yield (
        "MLflow's load_model",
        {
            name: functools.partial(flavor.load_model, str(folder / name))
            for name, (flavor, _) in flavors.items()
        },
    )


def libtorch(folder: Path, runs: int) -> Iterator[Row]:
    """The C++ interface, against libtorch's own archives. It needs the build of `make install`."""
    root, program = Path(__file__).parent.parent, folder / "libtorch"
    torch_root = Path(torch.__file__).parent
    includes = [root / "include", torch_root / "include"]
    includes.append(torch_root / "include/torch/csrc/api/include")
    build = ["c++", "-std=c++20", "-O1", root / "bench/libtorch.cpp", "-o", program]
    build += [f"-I{include}" for include in includes] + [root / "build/wheel/libtensorkeep.a"]
    build += [f"-L{torch_root}/lib", f"-Wl,-rpath,{torch_root}/lib", "-ltorch_cpu", "-lc10"]
    subprocess.run([*build, "-lfmt", "-lhwy", "-lisal", "-lxxhash", "-lz", "-lzstd"], check=True)

    def time(tool: str, action: str, shape: tuple[int, int]) -> float:
        if action == "load":
            set_cached(folder / f"{tool}.pt", True)
        words = [program, f"{tool} {action}", folder / f"{tool}.pt", *map(str, shape)]
        return float(subprocess.check_output(words))

    for size, shape in SIZES.items():
        for action in ("save", "load"):
            tools = "tensorkeep", "libtorch"
            trials = {tool: functools.partial(time, tool, action, shape) for tool in tools}
            yield Row(f"libtorch: {action}, {size}", alternate(trials, runs))


def run(folder: Path, runs: int, only: str) -> Iterator[Row]:
    for size, shape in SIZES.items():
        model = stack(*shape)
        for group in (reading, shards, training, commands, mlflow_flavor):
            (place := folder / "files").mkdir()
            for title, actions in group(model, place):
                if only in (title := f"features: {title}, {size}"):
                    trials = {name: functools.partial(trial, act) for name, act in actions.items()}
                    yield Row(title, alternate(trials, runs))
            shutil.rmtree(place)
