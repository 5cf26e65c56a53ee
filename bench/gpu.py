"""Saving from a CUDA GPU and loading onto it, against torch and safetensors."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from background import stalls
from contenders import OURS, PEERS, flat
from files import WORKLOADS, time_save
from measure import PREPARE, Row, alternate, set_cached, timed
from torch import nn

import tensorkeep as tk

TOOLS = OURS | PEERS
MOST_TENSORS = 2000
MOST_RUNS = 3  # Time on a GPU is dear.


def load(tool: str, path: Path) -> dict[str, torch.Tensor]:
    if tool == "safetensors":
        return safetensors.torch.load_file(path, device="cuda")
    return (torch.load if tool == "torch" else tk.load)(path, "cuda")


def load_into(module: nn.Module, tool: str, path: Path) -> None:
    if tool in OURS:
        tk.load_into(module, path)
    else:
        module.load_state_dict(TOOLS[tool].load_mapped(path))


def time_on_gpu(
    action: Callable[[str, Path], object], tool: str, path: Path, prepare: int
) -> float:
    """In this process, because starting CUDA in a new one takes longer than the load."""

    def finished() -> object:
        result = action(tool, path)
        torch.cuda.synchronize()
        return result

    set_cached(path, True)
    torch.cuda.empty_cache()
    return timed(finished, (), prepare)


def module_holding(weights: list[torch.Tensor]) -> nn.Module:
    module = nn.Module()
    for index, weight in enumerate(weights):
        module.register_buffer(f"w{index}", weight.cuda())
    return module


def run_workload(workload: str, folder: Path, runs: int) -> Iterator[Row]:
    prepare = PREPARE if workload == "1gib" else 0
    module = module_holding(list(WORKLOADS[workload]().values())[:MOST_TENSORS])
    weights = dict(module.state_dict())
    paths = {name: folder / f"{i}{tool.suffix}" for i, (name, tool) in enumerate(TOOLS.items())}

    def save(tool: str, durable: bool) -> float:
        return time_save(TOOLS[tool], weights, paths[tool], prepare, durable, then_load=False)

    measures: dict[str, Callable[[str], float]] = {
        "durable save": functools.partial(save, durable=True),
        "save, peers without fsync": functools.partial(save, durable=False),
        "cached load": lambda tool: time_on_gpu(load, tool, paths[tool], prepare),
        "cached load into a module": lambda tool: time_on_gpu(
            functools.partial(load_into, module), tool, paths[tool], prepare
        ),
    }
    for title, trial in measures.items():
        trials = {tool: functools.partial(trial, tool) for tool in TOOLS}
        yield Row(f"gpu, {workload}: {title}", alternate(trials, runs))
    yield stalls(f"gpu, {workload}", weights.copy, weights, folder, runs)


def run_training(folder: Path, runs: int) -> Iterator[Row]:
    """GPT-2 with AdamW. Its weights are random, since such a machine may have no network."""
    import transformers

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config()).cuda()
    optimizer, tokens = torch.optim.AdamW(model.parameters()), torch.arange(128).cuda()[None]
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    states = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    checkpoint = functools.partial(tk.Checkpoint, model, optimizer=optimizer)
    pinned = [
        (torch.empty_like(t, device="cpu", pin_memory=True), t) for t in flat(states).values()
    ]

    def stock_async_save() -> float:
        saves = []
        seconds = timed(lambda: saves.append(dcp.async_save(states, checkpoint_id=folder)), (), 0)
        saves[0].result()
        os.sync()
        return seconds

    def bare_copy() -> None:
        for copy, tensor in pinned:
            copy.copy_(tensor, non_blocking=True)
        torch.cuda.synchronize()

    others = {"DCP's async_save": stock_async_save, "bare copy": lambda: timed(bare_copy, (), 0)}
    yield stalls("gpu, GPT-2 with AdamW", checkpoint, states, folder, runs, others)

    def resume(tool: str, path: Path) -> object:
        if tool == "tensorkeep":
            return tk.restore(path, model, optimizer)
        saved = torch.load(path, "cpu", mmap=True) if "mmap" in tool else torch.load(path)
        model.load_state_dict(saved["model"])
        return optimizer.load_state_dict(saved["optimizer"])

    files = {"tensorkeep": "ours.pt", "torch": "plain.pt", "torch, mmap": "plain.pt"}
    trials = {t: functools.partial(time_on_gpu, resume, t, folder / n, 0) for t, n in files.items()}
    yield Row("gpu, GPT-2 with AdamW: cached resume", alternate(trials, runs))


def run(folder: Path, runs: int) -> Iterator[Row]:
    if not torch.cuda.is_available():
        print("gpu: skipped, as there is no CUDA GPU")
        return
    for workload in ("1gib", "small"):
        yield from run_workload(workload, folder, min(runs, MOST_RUNS))
    yield from run_training(folder, min(runs, MOST_RUNS))
