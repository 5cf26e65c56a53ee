"""Writes each fuzzer's first inputs, from the values that the tests use: seeds.py FOLDER."""

from __future__ import annotations

import gzip
import io
import itertools
import logging
import pickle
import subprocess
import sys
import tarfile
import tempfile
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import torch.distributed.checkpoint as stock_dcp

import tensorkeep as tk
import tensorkeep.dcp

TESTS = Path(__file__).parent.parent / "tests"
sys.path.insert(0, str(TESTS / "python"))

import zoo  # noqa: E402
from support import COMMAND, rezip, saved  # noqa: E402

LARGEST = 16 << 10


def files() -> Iterator[tuple[str, bytes]]:
    for name, build in zoo.CASES.items():
        if "torchvision" in name or "timm" in name:
            continue
        torch.manual_seed(0)
        value = build()
        theirs = saved(value, torch.save)
        yield from (("zip", data) for data in (theirs, saved(value, metadata={"a": "b"})))
        yield "safetensors", saved(value, format="safetensors")
        yield "pickle", zipfile.ZipFile(io.BytesIO(theirs)).read("archive/data.pkl")
        # The legacy format lacks some dtypes.
        with suppress(RuntimeError, KeyError):
            yield "legacy", saved(value, torch.save, _use_new_zipfile_serialization=False)
        if name.startswith("data/"):
            yield from (("legacy", pickle.dumps(value, protocol)) for protocol in (2, 5))
    plain = {"w": torch.rand(2, 3), "b": torch.arange(3)}
    yield "legacy", pickle.dumps([plain, {1.5, 2**70}, b"x", "\u20ac"], 0)
    yield "safetensors", safetensors.torch.save(plain, {"format": "pt"})
    yield "zip", rezip(saved(plain), compression=zipfile.ZIP_DEFLATED)
    yield "zip", saved(torch.jit.script(torch.nn.Linear(2, 2)), torch.jit.save)
    program = torch.export.export(torch.nn.Linear(2, 2), (torch.ones(1, 2),))
    yield "zip", rezip(saved(program, torch.export.save), compression=zipfile.ZIP_DEFLATED)
    yield from numpy_files()
    yield from archives(plain)


def numpy_files() -> Iterator[tuple[str, bytes]]:
    arrays = [np.eye(3, order="F"), np.arange(4, dtype=">i2"), np.array(True), np.array(["a"])]
    for array in (*arrays, np.zeros(2, [("a", "i4", (2,)), ("b", [("c", "f4")])])):
        yield "numpy", saved(array, lambda value, file: np.save(file, value))
    for write in (np.savez, np.savez_compressed):
        write(file := io.BytesIO(), *arrays[:3])
        yield "numpy", file.getvalue()


def archives(weights: dict[str, torch.Tensor]) -> Iterator[tuple[str, bytes]]:
    members = {
        "config.json": b"{}",
        "policy.pth": saved(weights),
        f"{'long' * 30}/model.safetensors": saved(weights, format="safetensors"),
    }
    for compression in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as archive:
            for name, content in members.items():
                archive.writestr(name, content)
        yield "archive", file.getvalue()
    for layout in (tarfile.GNU_FORMAT, tarfile.PAX_FORMAT, tarfile.USTAR_FORMAT):
        with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=layout) as tar:
            for name, content in members.items():
                entry = tarfile.TarInfo(name)
                entry.size = len(content)
                tar.addfile(entry, io.BytesIO(content))
        yield from (("archive", data) for data in (file.getvalue(), gzip.compress(file.getvalue())))


def folders(scratch: Path) -> Iterator[Path]:
    weights = {"w": torch.rand(2, 3), "b": torch.arange(3)}
    for name, writer in {"ours": tk.dcp, "stock": stock_dcp}.items():
        writer.save({"model": weights, "groups": [{"lr": 0.1}]}, checkpoint_id=scratch / name)
    tk.save(weights, scratch / "one.pt")
    convert = [COMMAND, "convert", scratch / "one.pt", scratch / "model", "--max-shard-size", "30B"]
    subprocess.run(convert, check=True)
    yield from (
        scratch / "ours",
        scratch / "stock",
        scratch / "model",
        TESTS / "fixtures" / "dcp-v1",
    )


def seeds() -> Iterator[tuple[str, bytes]]:
    for target, data in files():
        yield target, data
        if target != "pickle":
            yield "convert", data
            yield "salvage", data[: len(data) * 3 // 4]
    with tempfile.TemporaryDirectory() as scratch:
        for folder in folders(Path(scratch)):
            parts = (
                b"==FILE %s\n%s" % (f.name.encode(), f.read_bytes())
                for f in sorted(folder.iterdir())
            )
            yield "sharded", b"".join(parts)
    store = TESTS / "fixtures" / "store-v1"
    yield from (("store", file.read_bytes()) for file in sorted(store.glob("steps/*")))
    yield from (("store", part + bytes(8)) for part in (b"I", b"T", b"D"))
    for dtype, stride in itertools.product(range(24), (0, 99)):
        yield "store", bytes([ord("C"), dtype, 0, 200, stride, *range(40, 140)])


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable()
    for number, (target, data) in enumerate(seeds()):
        if len(data) <= LARGEST:
            folder = Path(sys.argv[1], target)
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"seed-{number}").write_bytes(data)


if __name__ == "__main__":
    main()
