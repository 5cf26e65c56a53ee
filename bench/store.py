"""The store's size on real runs, and its speed against ZipNN and torch.save."""

from __future__ import annotations

import functools
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import fsspec
import torch
import training
import transformers
import zipnn
from contenders import flat
from measure import GIB, Row, alternate, sync, timed
from remote import distant_s3

import tensorkeep as tk

THREADS = min(8, len(os.sched_getaffinity(0)))


def as_bf16(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: tensor.bfloat16() for name, tensor in flat(weights).items()}


def bytes_read() -> int:
    return int(Path("/proc/self/io").read_text().split()[1])


def report_sizes(title: str, values: Iterable[Any], folder: Path) -> None:
    store, plain, stored, reads = tk.Store(folder / "sizes"), [], [], []
    for step, value in enumerate(values):
        store.save(step, value)
        torch.save(value, folder / "plain.pt")
        plain.append((folder / "plain.pt").stat().st_size)
        stored.append(sum(f.stat().st_size for f in folder.glob("sizes/**/*") if f.is_file()))
        before = bytes_read()
        store.load()
        reads.append((bytes_read() - before) / plain[-1])
    shutil.rmtree(folder / "sizes")
    further = (stored[-1] - stored[0]) / max(sum(plain[1:]), 1)
    print(
        f"store: {title}: {stored[-1] / sum(plain):.3f} of the plain files, each further step"
        f" {further:.4f}, and a load reads at most {max(reads):.2f}"
    )


def codec(dtype: torch.dtype) -> Any:
    name = str(dtype).removeprefix("torch.")
    return zipnn.ZipNN(input_format="torch", bytearray_dtype=name, threads=THREADS)


def zipnn_save(tensors: dict[str, torch.Tensor], path: Path) -> None:
    with open(path, "wb") as file:
        for tensor in tensors.values():
            data = codec(tensor.dtype).compress(tensor)
            file.write(len(data).to_bytes(8, "little"))
            file.write(data)
    sync(path)


def zipnn_load(path: Path, dtype: torch.dtype) -> object:
    tensors = []
    with open(path, "rb") as file:
        while size := int.from_bytes(file.read(8), "little"):
            tensors.append(codec(dtype).decompress(file.read(size)))
    return tensors


def speeds(title: str, history: list[Any], folder: Path, runs: int) -> Iterator[Row]:
    """Saving the last of `history` after the others, and loading it."""
    # ZipNN takes floats with at least one dimension.
    *earlier, last = ({k: t for k, t in flat(value).items() if t.dim()} for value in history)
    path, dtype = folder / "weights.znn", next(iter(last.values())).dtype

    def ours() -> float:
        shutil.rmtree(folder / "speed", ignore_errors=True)
        store = tk.Store(folder / "speed")
        for step, value in enumerate(earlier):
            store.save(step, value)
        return timed(store.save, (len(earlier), last), GIB)

    def theirs() -> float:
        path.unlink(missing_ok=True)
        # It rearranges the bits of the tensors that it is given.
        return timed(zipnn_save, ({k: t.clone() for k, t in last.items()}, path), GIB)

    yield Row(f"store: save {title}", alternate({"tensorkeep": ours, "ZipNN": theirs}, runs))
    loads = {
        "tensorkeep": functools.partial(timed, tk.load, (folder / "speed",), GIB),
        "ZipNN": functools.partial(timed, zipnn_load, (path, dtype), GIB),
    }
    yield Row(f"store: load {title}", alternate(loads, runs))


def to_bucket(history: list[Any], folder: Path, runs: int) -> Iterator[Row]:
    """Saving the last of `history` from a writer that has saved the others."""
    with distant_s3(folder) as (_, options):

        def ours() -> float:
            store = tk.Store(f"s3://bucket/{uuid.uuid4().hex}", storage_options=options)
            for step, value in enumerate(history[:-1]):
                store.save(step, value)
            return timed(store.save, (len(history), history[-1]), GIB)

        def torch_save() -> None:
            with fsspec.open(f"s3://bucket/{uuid.uuid4().hex}", "wb", **options) as file:
                torch.save(history[-1], file)

        trials = {"tensorkeep": ours, "torch": functools.partial(timed, torch_save, (), GIB)}
        yield Row(f"store: save bf16 step {len(history)} to a distant S3", alternate(trials, runs))


def run(folder: Path, runs: int) -> Iterator[Row]:
    tuning, dense_files = training.histories(folder.parent / "training")
    weights = [as_bf16(tk.load(file)["model"]) for file in tuning]
    dense = [tk.load(file) for file in dense_files]
    gpt2 = as_bf16(transformers.AutoModel.from_pretrained("openai-community/gpt2").state_dict())
    report_sizes("bf16, 100 steps apart", weights, folder)
    report_sizes("bf16, every step", dense, folder)
    report_sizes("fp32 with AdamW", map(tk.load, tuning), folder)
    mixed = ({"bf16": as_bf16(value["model"])} | value for value in map(tk.load, tuning))
    report_sizes("the same, with its bf16 weights", mixed, folder)
    report_sizes("pretrained GPT-2 in bf16, alone", [gpt2], folder)

    # Steps 4 and 17 end the longest chains.
    yield from speeds("GPT-2 in bf16, alone", [gpt2], folder, runs)
    for count in (1, 2, 4):
        yield from speeds(f"bf16, 100 steps apart, step {count}", weights[:count], folder, runs)
    yield from speeds("bf16, every step, step 17", dense[:17], folder, runs)
    yield from speeds("fp32 with AdamW, step 3", [*map(tk.load, tuning[:3])], folder, runs)
    yield from to_bucket(weights[:4], folder, runs)
