"""A run's checkpoints in one folder, on a disk or in a bucket."""

from __future__ import annotations

import functools
import operator
import os
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any, Literal, Self, SupportsFloat, SupportsIndex, TypeAlias

from tensorkeep import _api, _core
from tensorkeep._errors import StepRemovedError
from tensorkeep._graph._reduce import capture
from tensorkeep._io import _background, _files
from tensorkeep._io._urls import StorageOptions

Mode: TypeAlias = Literal["min", "max"]
KeepBest: TypeAlias = tuple[str, Mode, int]


class Store:
    """A run's checkpoints: lossless, deduplicated and compressed. Processes may share one.

    "Latest" means last saved, so a run that rolls back goes on from there. Every method first waits
    for the background save, and raises if that failed.

    Args:
        directory: A folder or an fsspec URL. The first save makes it.
        keep_last: After each save, keep this many of the latest steps.
        keep_best: Also keep the best, as in `("loss", "min", 3)`. With neither, all steps are kept.
        storage_options: For the fsspec file system of a URL.
    """

    __module__ = "tensorkeep"

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        keep_last: int | None = None,
        keep_best: KeepBest | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        name = os.fsdecode(directory)
        name = name.rstrip("/") if _files.is_url(name) else os.path.abspath(name)
        self._storage_options = storage_options
        # With the slash, no name is taken for a step.
        self._open(
            _files.resolve(os.path.join(name, ""), storage_options), name, keep_last, keep_best
        )

    @classmethod
    def _at(
        cls, folder: _core.Address, name: str, keep_last: int | None, keep_best: KeepBest | None
    ) -> Store:
        """For a place that has no URL."""
        store = cls.__new__(cls)
        store._open(folder, name, keep_last, keep_best)
        return store

    def _open(
        self, folder: _core.Address, name: str, keep_last: int | None, keep_best: KeepBest | None
    ) -> None:
        if keep_best is not None and (len(keep_best) != 3 or not isinstance(keep_best[0], str)):
            raise TypeError(f'keep_best must be like ("loss", "min", 3), not {keep_best!r}')
        if (keep_last is not None and keep_last < 1) or (keep_best and keep_best[2] < 1):
            raise ValueError("keep_last and keep_best must keep at least one step")
        self.directory, self._keep_last, self._keep_best = name, keep_last, keep_best
        best = keep_best and _core.KeepBest(keep_best[0], _goal(keep_best[1]), keep_best[2])
        self._core = _core.Store(folder, keep_last, best)

    def save(
        self,
        step: SupportsIndex,
        obj: object,
        metrics: Mapping[str, SupportsFloat] | None = None,
        *,
        background: bool = False,
        overwrite: bool = False,
    ) -> Future[None] | None:
        """Save whatever `tk.save` can. A step that exists is a FileExistsError unless `overwrite`.

        With `background`, it returns a future once the tensors are copied.
        """
        number, options = operator.index(step), (as_floats(metrics), bool(overwrite))
        if background:
            return _background.start(
                self.directory, lambda: self._core.prepare(number, capture(obj), *options).write
            )
        _background.settle()
        with _background.reporting_earlier():
            self._core.save(number, capture(obj), *options)
        return None

    def load(self, step: SupportsIndex | None = None, *args: Any, **options: Any) -> Any:
        """A step, by default the latest. The other arguments are those of `tk.load`."""
        self.wait()
        address: Any = self._core.address(None if step is None else operator.index(step))
        while True:
            try:
                return _api.load(address, *args, **options)
            except StepRemovedError:
                if step is not None:
                    raise

    def path(self, step: SupportsIndex | None = None) -> str:
        """A name for a step, by default the latest, that every loading call takes."""
        self.wait()
        return f"{self.directory}/@{'latest' if step is None else operator.index(step)}"

    def _step_named(self, name: str) -> int | None:
        """None unless it names a step of this store. It does not wait for a background save."""
        if (found := _core.split_step(os.fsencode(name))) is None:
            return None
        folder, step = os.path.realpath(os.fsdecode(found[0])), found[1]
        if folder not in map(os.path.realpath, (self.directory, _files.name_of(self.directory))):
            return None
        return next(reversed(self._core.log()), None) if step is None else step

    def steps(self) -> list[int]:
        """In ascending order."""
        self.wait()
        return self._core.steps()

    def metrics(self) -> dict[int, dict[str, float]]:
        """Each step's metrics, in the order in which the steps were saved."""
        self.wait()
        return self._core.log()

    def best(self, metric: str, mode: Mode | None = None) -> int | None:
        """The step with the best value, or None if no step has one. A NaN is never best.

        `mode` is by default that of `keep_best` if that is for this metric, and else "min".
        """
        if mode is None:
            mode = self._keep_best[1] if self._keep_best and self._keep_best[0] == metric else "min"
        self.wait()
        return self._core.best(metric, _goal(mode))

    def annotate(self, step: SupportsIndex, metrics: Mapping[str, SupportsFloat]) -> None:
        """Add metrics to a step, or replace those of the same names. It removes nothing."""
        self.wait()
        self._core.annotate(operator.index(step), as_floats(metrics))

    def discard_after(self, step: SupportsIndex) -> list[int]:
        """Remove the steps with higher numbers, for a run that rolls back, and return them."""
        self.wait()
        return self._core.discard_after(operator.index(step))

    def wait(self) -> None:
        """Return once the background save is on disk."""
        _background.wait(self.directory)

    def close(self) -> None:
        """Wait, and free the memory and temporary files that saves reuse."""
        try:
            self.wait()
        finally:
            self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as a spawned worker gets, opens the same folder and sees all that is saved."""
        self.wait()
        reopen = functools.partial(
            Store,
            self.directory,
            keep_last=self._keep_last,
            keep_best=self._keep_best,
            storage_options=self._storage_options,
        )
        return reopen, ()

    def __repr__(self) -> str:
        return f"<tensorkeep.Store {_files.name_of(self.directory)}>"


def _goal(mode: str) -> _core.Goal:
    if mode not in ("min", "max"):
        raise ValueError(f'the mode must be "min" or "max", not {mode!r}')
    return _core.Goal.MAX if mode == "max" else _core.Goal.MIN


def as_floats(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    floats = {}
    for name, value in (metrics or {}).items():
        try:
            # float() warns about a tensor that needs gradients, as a loss does.
            floats[name] = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"the metric {name!r} is not one number: {error}") from None
    return floats
