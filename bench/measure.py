"""How a benchmark times things: contenders in turn, prepared memory, loads in new processes."""

from __future__ import annotations

import mmap
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

GIB = 1 << 30
PREPARE = 3 * GIB


class Timing(NamedTuple):
    median: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.median:.4f} ({self.low:.4f}-{self.high:.4f})"


class Row(NamedTuple):
    title: str
    timings: dict[str, Timing]


def prepare_memory(size: int) -> None:
    """Touch and free memory. A virtual machine may have handed its free pages back to its host,
    and the first touch of those costs more than anything that is being measured."""
    if size:
        with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) as memory:
            memory.madvise(mmap.MADV_HUGEPAGE)
            memory[:: mmap.PAGESIZE] = bytes(len(range(0, size, mmap.PAGESIZE)))


def timed(action: Callable[..., object], args: tuple[Any, ...], prepare: int) -> float:
    prepare_memory(prepare)
    start = time.perf_counter()
    result = action(*args)
    seconds = time.perf_counter() - start
    del result  # Freeing it is not part of the time.
    return seconds


def timed_in_new_process(
    action: Callable[..., object], args: tuple[Any, ...], prepare: int
) -> float:
    # Forked from a server that has done the imports and nothing else.
    os.environ["PYTHONPATH"] = str(Path(__file__).parent)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["contenders", "files", "others"])
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(timed, action, args, prepare).result()


def alternate(trials: Mapping[str, Callable[[], float]], runs: int) -> dict[str, Timing]:
    """Run each trial `runs` times, taking turns, so that drift in the machine hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in trials}
    for run in range(runs):
        names = list(trials)
        for name in names[run % len(names) :] + names[: run % len(names)]:
            times[name].append(trials[name]())
    return {name: Timing(statistics.median(t), min(t), max(t)) for name, t in times.items()}


def sync(path: Path) -> None:
    """What a durable save needs: the file, and its entry in the folder."""
    for target in (path, path.parent):
        descriptor = os.open(target, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def set_cached(path: Path, cached: bool) -> None:
    with open(path, "rb", buffering=0) as file:
        if cached:
            buffer = bytearray(4 << 20)
            while file.readinto(buffer):
                pass
        else:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
