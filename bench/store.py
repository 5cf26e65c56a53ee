"""The store's size on real runs, and its speed against ZipNN and torch.save."""

from __future__ import annotations

import functools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import training
import transformers
import zipnn
from contenders import flat
from measure import GIB, Row, alternate, sync, timed

import tensorkeep as tk

THREADS = min(8, len(os.sched_getaffinity(0)))


def as_bf16(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: tensor.bfloat16() for name, tensor in flat(weights).items()}


def share_of_plain(values: Any, folder: Path) -> float:
    plain = 0
    for step, value in enumerate(values):
        tk.Store(folder / "sizes").save(step, value)
        torch.save(value, folder / "plain.pt")
        plain += (folder / "plain.pt").stat().st_size
    stored = sum(file.stat().st_size for file in (folder / "sizes").rglob("*") if file.is_file())
    shutil.rmtree(folder / "sizes")
    return stored / plain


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


def run(folder: Path, runs: int) -> Iterator[Row]:
    full, frozen = (training.checkpoints(folder.parent / "training", f) for f in (False, True))
    gpt2 = as_bf16(transformers.AutoModel.from_pretrained("openai-community/gpt2").state_dict())
    histories = {
        "bf16 weights": (as_bf16(tk.load(file)["model"]) for file in full),
        "5% trainable, fp32 weights": (tk.load(file)["model"] for file in frozen),
        "5% trainable, fp32 with AdamW": map(tk.load, frozen),
        "fp32 with AdamW": map(tk.load, full),
        "pretrained GPT-2 in bf16, alone": [gpt2],
    }
    for title, values in histories.items():
        print(f"store: {title} takes {share_of_plain(values, folder):.3f} of the plain files")
    pair = [tk.load(file) for file in full[3:5]]
    yield from speeds("GPT-2 in bf16, alone", [gpt2], folder, runs)
    yield from speeds(
        "bf16 weights, a later step", [as_bf16(v["model"]) for v in pair], folder, runs
    )
    yield from speeds("fp32 with AdamW, a later step", pair, folder, runs)
