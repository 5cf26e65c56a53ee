"""Where a Trainer's checkpoints go: `checkpoint-N` folders, or the steps of a store."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch

from tensorkeep import _commands, _core
from tensorkeep._errors import CorruptError
from tensorkeep._graph._reduce import capture
from tensorkeep._io import _files
from tensorkeep._store import Store

_WEIGHTS = ("model.safetensors", "adapter_model.safetensors")
_UNFINISHED = ".tensorkeep-unfinished-"


@dataclasses.dataclass
class Files:
    """A checkpoint's folder, in memory. Its values are not copies."""

    contents: dict[str, Any] = dataclasses.field(default_factory=dict)
    metadata: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)  # Of the values.

    def add_value(self, path: str, value: object, metadata: Mapping[str, str] | None) -> None:
        self.contents[path], self.metadata[path] = value, dict(metadata or {})

    def add_files_in(self, folder: Path) -> None:
        for file in sorted(filter(Path.is_file, folder.rglob("*"))):
            data = file.read_bytes()
            is_large = len(data) >= 1 << 18
            content = torch.frombuffer(bytearray(data), dtype=torch.uint8) if is_large else data
            self.contents[file.relative_to(folder).as_posix()] = content

    def capture(self) -> _core.Node:
        model = next(filter(self.metadata.__contains__, _WEIGHTS), "")
        return _core.folder_value(capture(self.contents), self.metadata, model)


class Place(Protocol):
    name: str

    def steps(self) -> list[int]:
        """Oldest first."""

    def name_of(self, step: int) -> str: ...

    def step_named(self, name: str) -> int | None:
        """None unless it is the name of a step here, however it is spelt."""

    def prepare(self, step: int, files: Files, metrics: dict[str, float]) -> Callable[[], None]:
        """Copy the values, and return what writes them."""

    def remove(self, steps: list[int]) -> None:
        """On the thread of a background save too."""

    def opened(self, step: int) -> contextlib.AbstractContextManager[str]:
        """A verified folder."""


class Folders:
    def __init__(self, run: str) -> None:
        self.name = os.path.abspath(run)
        self._run, self._as_given = Path(self.name), run

    def steps(self) -> list[int]:
        folders = filter(is_finished, self._run.glob("checkpoint-*"))
        steps = (number_in(folder.name) for folder in folders)
        return sorted(step for step in steps if step is not None)

    def name_of(self, step: int) -> str:
        return os.path.join(self._as_given, f"checkpoint-{step}")

    def step_named(self, name: str) -> int | None:
        folder = Path(name).absolute()
        return number_in(folder.name) if folder.parent.resolve() == self._run.resolve() else None

    def prepare(self, step: int, files: Files, metrics: dict[str, float]) -> Callable[[], None]:
        copy = _core.snapshot(files.capture())

        def write() -> None:
            self._run.mkdir(parents=True, exist_ok=True)
            for killed in self._run.glob(f"{_UNFINISHED}*"):
                shutil.rmtree(killed, ignore_errors=True)
            with self._hidden() as hidden:
                _core.write_folder(copy, _files.resolve_now(hidden / "new"))
                with contextlib.suppress(FileNotFoundError):
                    self._folder(step).rename(hidden / "old")
                (hidden / "new").rename(self._folder(step))
                _core.sync_folder(_files.resolve_now(self._run))

        return write

    def remove(self, steps: list[int]) -> None:
        with self._hidden() as hidden:
            for step in steps:
                self._folder(step).rename(hidden / str(step))

    def opened(self, step: int) -> contextlib.AbstractContextManager[str]:
        return verified(str(self._folder(step)))

    def _folder(self, step: int) -> Path:
        return self._run / f"checkpoint-{step}"

    @contextlib.contextmanager
    def _hidden(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix=_UNFINISHED, dir=self._run) as folder:
            yield Path(folder)


class Steps:
    """`scratch` is a folder with room for one checkpoint."""

    def __init__(self, store: Store, scratch: str) -> None:
        self.name, self._scratch = store.directory, Path(scratch)
        self._store, self._core = store, store._core

    def steps(self) -> list[int]:
        return list(self._core.log())

    def name_of(self, step: int) -> str:
        return f"{_files.name_of(self.name)}/@{step}"

    def step_named(self, name: str) -> int | None:
        return self._store._step_named(name)

    def prepare(self, step: int, files: Files, metrics: dict[str, float]) -> Callable[[], None]:
        return self._core.prepare(step, files.capture(), metrics, True).write

    def remove(self, steps: list[int]) -> None:
        self._core.remove(steps)

    def opened(self, step: int) -> contextlib.AbstractContextManager[str]:
        return exported(self._core.address(step), self._scratch)


def is_finished(folder: str | Path) -> bool:
    """The stock Trainer writes its state last. A folder of ours that lacks it has lost it."""
    return Path(folder, "trainer_state.json").is_file() or has_list(folder)


def has_list(folder: str | Path) -> bool:
    return Path(folder, _core.FILE_LIST_NAME).is_file()


def list_files(folder: str) -> None:
    """From now on, a file of the folder that is lost or changed counts as damage."""
    _core.write_file_list(_files.resolve_now(folder))


def unlist_files(folder: str) -> None:
    Path(folder, _core.FILE_LIST_NAME).unlink(missing_ok=True)


@contextlib.contextmanager
def verified(folder: str, only_weights: bool = False) -> Iterator[str]:
    weights = (file for kind in ("safetensors", "bin") for file in Path(folder).rglob(f"*.{kind}"))
    for part in [file for file in weights if "model" in file.name] if only_weights else [folder]:
        for damage in _commands.verify(part).damage:
            # The list of files is sound if it names what is not.
            file, names = Path(damage.get("file", part)).name, damage["names"]
            places = names if names and file == _core.FILE_LIST_NAME else [file, *names[:1]]
            raise CorruptError(
                damage["cause"],
                file=_files.name_of(folder),
                place=_core.printable(": ".join(places)),
                remedy="Restore it, or resume from an earlier checkpoint",
            )
    yield folder


@contextlib.contextmanager
def exported(step: _core.Address, scratch: Path) -> Iterator[str]:
    """The host loads from a folder alone."""
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        with _files.parsed(step, True) as file:
            _core.write_folder(file.root, _files.resolve_now(scratch))
        yield str(scratch)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def surplus(steps: list[int], limit: int | None, best: int | None) -> list[int]:
    """Those that `save_total_limit` does not keep. It always keeps the newest and the best."""
    if limit is None or limit <= 0:
        return []
    return [step for step in steps[:-1] if step != best][: max(0, len(steps) - limit)]


def number_in(name: str) -> int | None:
    """That of a checkpoint's folder, or of a store's step."""
    if number := re.fullmatch(r"checkpoint-(\d+)", os.path.basename(name)):
        return int(number[1])
    step = _core.split_step(os.fsencode(name))
    return step[1] if step else None


def exists(name: str) -> bool:
    """Whether a checkpoint's folder, or a store's step, is there."""
    if _core.split_step(os.fsencode(name)) is None:
        return os.path.isdir(name)
    try:
        with _files.parsed(name, True):
            return True
    except FileNotFoundError:
        return False
