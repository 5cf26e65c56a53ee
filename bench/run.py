"""Runs the benchmarks and prints their table. docs/performance.md has the method."""

from __future__ import annotations

import argparse
import functools
import importlib
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import everyday
import features
import files
from measure import Row


def later(module: str, function: str = "run") -> Callable[[Path, int], Iterator[Row]]:
    """So that a benchmark needs only its own peers installed."""
    return lambda folder, runs: getattr(importlib.import_module(module), function)(folder, runs)


def describe(row: Row) -> str:
    """Each contender's time, and that as a multiple of the first's."""
    first = next(iter(row.timings.values())).median
    lines = [f"  {name:24} {t}  {t.median / first:5.2f}x" for name, t in row.timings.items()]
    return "\n".join([row.title, *lines])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmarks", nargs="*")
    parser.add_argument("--only", default="", help="the measures with this in their title")
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--folder", type=Path, default=Path("build"), help="on the disk to test")
    options = parser.parse_args()
    benchmarks: dict[str, Callable[[Path, int], Iterator[Row]]] = {
        **{name: functools.partial(files.run, name, only=options.only) for name in files.WORKLOADS},
        **{n: functools.partial(everyday.run, n, only=options.only) for n in everyday.GROUPS},
        "features": functools.partial(features.run, only=options.only),
        "libtorch": features.libtorch,
        **{name: later(name) for name in ("background", "gpu", "store", "trainers")},
        **{name: later("others", name) for name in ("disk", "flyte", "growth", "loaders", "show")},
        **{name: later("remote", name) for name in ("s3", "sharded")},
    }
    if unknown := set(options.benchmarks) - benchmarks.keys():
        parser.error(f"{', '.join(unknown)} is not one of {', '.join(benchmarks)}")
    results = {}
    for name in options.benchmarks or benchmarks:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            for row in benchmarks[name](Path(folder), options.runs):
                print(describe(row), flush=True)
                results[row.title] = row.timings
    (options.folder / "bench.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
