"""How long a background save makes training wait, and how much it slows it afterwards."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from files import WORKLOADS, trained_gpt2
from measure import PREPARE, Row, alternate, sync, timed

import tensorkeep as tk


def stalls(
    title: str,
    ours: Callable[[], Any],
    theirs: Any,
    folder: Path,
    runs: int,
    others: Mapping[str, Callable[[], float]] | None = None,
) -> Row:
    """`ours` makes the value, which is part of the stall. `others` are further trials."""

    def background(is_first: bool) -> float:
        tk.wait(free_memory=is_first)
        seconds = timed(lambda: tk.save(ours(), folder / "ours.pt", background=True), (), PREPARE)
        tk.wait()
        return seconds

    def plain() -> float:
        (folder / "plain.pt").unlink(missing_ok=True)
        seconds = timed(torch.save, (theirs, folder / "plain.pt"), PREPARE)
        sync(folder / "plain.pt")
        return seconds

    background(is_first=True)
    trials = {
        "tensorkeep": functools.partial(background, False),
        "tensorkeep, first save": functools.partial(background, True),
        "torch.save, no fsync": plain,
        **(others or {}),
    }
    return Row(f"background, {title}: the stall", alternate(trials, runs))


def loop(step: Callable[[], None], saves: dict[str, Callable[[], Any]], runs: int) -> Row:
    """A few steps that outlast the write, with one save before them."""

    def trial(save: Callable[[], Any]) -> float:
        start = time.perf_counter()
        save()
        for _ in range(3):
            step()
        tk.wait()
        seconds = time.perf_counter() - start
        os.sync()
        return seconds

    trials = {name: functools.partial(trial, save) for name, save in saves.items()}
    return Row("background, GPT-2 with AdamW: a save and three steps", alternate(trials, runs))


def run(folder: Path, runs: int) -> Iterator[Row]:
    weights = WORKLOADS["1gib"]()
    yield stalls("1 GiB", weights.copy, weights, folder, runs)
    weights.clear()

    model, optimizer, step = trained_gpt2()
    checkpoint = functools.partial(tk.Checkpoint, model, optimizer=optimizer)
    states = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    yield stalls("GPT-2 with AdamW", checkpoint, states, folder, runs)
    saves = {
        "no save": lambda: None,
        "tensorkeep": lambda: tk.save(checkpoint(), folder / "ours.pt", background=True),
        "torch.save, no fsync": lambda: torch.save(states, folder / "plain.pt"),
    }
    yield loop(step, saves, runs)
    tk.wait(free_memory=True)
