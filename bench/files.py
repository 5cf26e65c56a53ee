"""Saving and loading files, against torch, safetensors and a bare loop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from contenders import OURS, PEERS, Contender, bare_load, bare_save, build_bare_loop, flat
from measure import GIB, PREPARE, Row, alternate, set_cached, sync, timed, timed_in_new_process

BARE = "bare loop"


def trained_gpt2() -> tuple[Any, torch.optim.Optimizer, Callable[[], None]]:
    """The model and its optimizer after one step, and what takes another."""
    import transformers

    model = transformers.GPT2LMHeadModel.from_pretrained("openai-community/gpt2")
    model.double().float()  # Out of the file that it is mapped from.
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.arange(128)[None]

    def step() -> None:
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()

    step()
    return model, optimizer, step


def gpt2(with_optimizer: bool) -> Any:
    model, optimizer, _ = trained_gpt2()
    if not with_optimizer:
        return model.state_dict()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


WORKLOADS: dict[str, Callable[[], Any]] = {
    "1gib": lambda: {f"w{i}": torch.rand(GIB // 4 // 128) for i in range(128)},
    "small": lambda: {f"layers.{i}.weight": torch.rand(16, 16) for i in range(20_000)},
    "4gib": lambda: {"w": torch.rand(GIB)},
    "gpt2": lambda: gpt2(with_optimizer=False),
    "gpt2-adamw": lambda: gpt2(with_optimizer=True),
}


def time_save(
    tool: Contender, value: Any, path: Path, prepare: int, durable: bool, then_load: bool
) -> float:
    def save() -> object:
        tool.save(value, path)
        if durable and not tool.syncs:
            sync(path)
        return then_load and tool.load(path)

    path.unlink(missing_ok=True)
    sync(path.parent)
    seconds = timed(save, (), prepare)
    sync(path)
    return seconds


def time_load(load: Callable[[Path], object], path: Path, prepare: int, cached: bool) -> float:
    set_cached(path, cached)
    return timed_in_new_process(load, (path,), prepare)


def run(workload: str, folder: Path, runs: int, only: str) -> Iterator[Row]:
    value = WORKLOADS[workload]()
    tensors = flat(value)
    tools = OURS | PEERS
    # The bare loop takes equal tensors of whole chunks.
    if workload in ("1gib", "4gib"):
        build_bare_loop()
        tools[BARE] = Contender(".bin", bare_save, print, print, True)
    paths = {name: folder / f"{i}{tool.suffix}" for i, (name, tool) in enumerate(tools.items())}
    values = dict.fromkeys(tools, value) | {"safetensors": tensors}
    room = 5 * GIB if workload == "4gib" else PREPARE

    def make_room() -> None:
        """Five such files do not fit in the page cache beside the value and what is loaded."""
        for path in paths.values() if workload == "4gib" else ():
            if path.exists():
                set_cached(path, False)

    def save(name: str, prepare: int, durable: bool = True, then_load: bool = False) -> float:
        make_room()
        return time_save(tools[name], values[name], paths[name], prepare, durable, then_load)

    def load(name: str, prepare: int, cached: bool, mapped: bool = False) -> float:
        action = tools[name].load_mapped if mapped else tools[name].load
        if name == BARE:
            action = functools.partial(bare_load, count=len(tensors), cached=cached)
        make_room()
        return time_load(action, paths[name], prepare, cached)

    # The title, the trial, and whether the bare loop takes part.
    measures: list[tuple[str, Callable[[str], float], bool]] = [
        ("durable save", lambda name: save(name, room), True),
        ("cached load", lambda name: load(name, room, cached=True), True),
        ("uncached load", lambda name: load(name, room, cached=False), True),
    ]
    if workload in ("1gib", "small"):
        measures += [
            ("save, peers without fsync", lambda name: save(name, room, durable=False), False),
            ("save then load, peers without fsync", lambda n: save(n, room, False, True), False),
            ("mapped load", lambda name: load(name, room, cached=True, mapped=True), False),
            ("durable save, unprepared", lambda name: save(name, 0), True),
            ("cached load, unprepared", lambda name: load(name, 0, cached=True), True),
        ]
    for name in tools:
        save(name, 0)
    for title, trial, with_bare in measures:
        if only in title:
            trials = {n: functools.partial(trial, n) for n in tools if with_bare or n != BARE}
            yield Row(f"{workload}: {title}", alternate(trials, runs))
