"""The disk, other loaders, a hand-over between Flyte tasks, growth, and a quick `show`."""

from __future__ import annotations

import functools
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

import everyday
import torch
from contenders import COMMAND, OURS, Contender, bare_load, bare_save, build_bare_loop
from files import WORKLOADS, time_load, time_save
from measure import GIB, PREPARE, Row, alternate, set_cached, sync, timed
from torch import nn

import tensorkeep as tk


def make_module() -> nn.Module:
    return _MODULE[0]


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


_MODULE: list[nn.Module] = []


def flyte(folder: Path, runs: int) -> Iterator[Row]:
    import flytekit
    from flytekit.core.type_engine import TypeEngine
    from flytekit.extras.pytorch import PyTorchModuleTransformer

    import tensorkeep.flyte  # noqa: F401

    # Without this, flytekit's own transformer cannot load a module at all.
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
    _MODULE[:] = [nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(32)))]
    make, count = flytekit.task(make_module), flytekit.task(count_parameters)

    @flytekit.workflow
    def hand_over() -> int:
        return count(module=make())

    files = flytekit.FlyteContext.current_context().file_access

    def run(then_sync: bool) -> None:
        hand_over()
        for blob in Path(files.raw_output_prefix).rglob("*") if then_sync else ():
            sync(blob)

    def trial(transformer: object, then_sync: bool) -> float:
        TypeEngine.register_additional_type(transformer, nn.Module, override=True)
        seconds = timed(run, (then_sync,), PREPARE)
        for place in (files.raw_output_prefix, files.local_sandbox_dir):
            for file in [path for path in Path(place).rglob("*") if path.is_file()]:
                file.unlink()
        return seconds

    transformers = {
        "tensorkeep .pt": (TypeEngine.get_transformer(nn.Module), False),
        "torch": (PyTorchModuleTransformer(), True),
        "torch, no fsync": (PyTorchModuleTransformer(), False),
    }
    trials = {name: functools.partial(trial, *t) for name, t in transformers.items()}
    yield Row("flyte: a 512 MiB module between two tasks", alternate(trials, runs))


def disk(folder: Path, runs: int) -> Iterator[Row]:
    """What the other figures depend on."""
    build_bare_loop()
    value, path = WORKLOADS["1gib"](), folder / "bare.bin"
    bare = Contender(".bin", bare_save, print, print, True)
    read = functools.partial(bare_load, count=len(value), cached=False)
    trials = {
        "write": lambda: time_save(bare, value, path, PREPARE, True, False),
        "read": lambda: time_load(read, path, PREPARE, False),
    }
    yield Row("disk: 1 GiB in the bare loop", alternate(trials, runs))


def load_with_fastsafetensors(path: Path) -> object:
    import fastsafetensors

    with fastsafetensors.fastsafe_open(str(path), device="cpu", nogds=True) as file:
        return {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118


def load_with_runai(path: Path | str) -> object:
    import runai_model_streamer

    with runai_model_streamer.SafetensorsStreamer() as streamer:
        streamer.stream_file(str(path))
        return dict(streamer.get_tensors())


def loaders(folder: Path, runs: int) -> Iterator[Row]:
    """In this process, so that their imports are not timed."""
    tk.save(WORKLOADS["1gib"](), path := folder / "w.safetensors")
    loads = {
        "tensorkeep": tk.load,
        "fastsafetensors": load_with_fastsafetensors,
        "Run:ai": load_with_runai,
    }

    def trial(name: str, cached: bool) -> float:
        set_cached(path, cached)
        return everyday.trial(lambda: loads[name](path))

    for title, cached in [("cached", True), ("uncached", False)]:
        trials = {name: functools.partial(trial, name, cached) for name in loads}
        yield Row(f"loaders: {title} load of 1 GiB", alternate(trials, runs))


def growth(folder: Path, runs: int) -> Iterator[Row]:
    """Each row is one format at one size and at ten times that."""
    sizes = {"bytes": [(25, 1 << 21), (25, 10 << 21)], "tensors": [(10_000, 16), (100_000, 16)]}
    for what, pair in sizes.items():
        values = [{f"w{i}": torch.rand(size) for i in range(count)} for count, size in pair]
        for name, tool in OURS.items():
            paths = [folder / f"{label}{tool.suffix}" for label in ("once", "tenfold")]
            saves = {
                path.stem: functools.partial(time_save, tool, value, path, PREPARE, True, False)
                for path, value in zip(paths, values, strict=True)
            }
            loads = {
                p.stem: functools.partial(time_load, tool.load, p, PREPARE, True) for p in paths
            }
            yield Row(f"ten times the {what}: {name} save", alternate(saves, runs))
            yield Row(f"ten times the {what}: {name} load", alternate(loads, runs))


def show(folder: Path, runs: int) -> Iterator[Row]:
    weights = {f"layers.{i}.w": torch.empty(750_000) for i in range(999)}
    weights["big"] = torch.empty(GIB // 2)
    trials = {}
    for name, tool in OURS.items():
        path = folder / f"large{tool.suffix}"
        tk.save(weights, path)
        trials[name] = functools.partial(
            timed, subprocess.check_output, ([COMMAND, "show", path],), 0
        )
    yield Row("show: 5 GB in 1,000 tensors", alternate(trials, runs))
