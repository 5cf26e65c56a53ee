"""Moves values to and from a Flyte engine's storage. Each plugin supplies the engine's calls."""

from __future__ import annotations

import abc
import contextlib
import logging
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from tensorkeep import _api
from tensorkeep._checkpoint import Checkpoint
from tensorkeep._errors import Error, MismatchError
from tensorkeep._flyte import _types
from tensorkeep._flyte._types import Options

_log = logging.getLogger("tensorkeep")


class Host(abc.ABC):
    """An engine, as the running task sees it."""

    @abc.abstractmethod
    def raw_prefix(self) -> str | None:
        """Where blobs go, or None if `upload` chooses."""

    @abc.abstractmethod
    def upload(self, local: Path, uri: str | None) -> str:
        """Returns where the file went."""

    @abc.abstractmethod
    def download(self, uri: str, local: Path) -> None: ...

    @abc.abstractmethod
    def exists(self, uri: str) -> bool: ...

    @abc.abstractmethod
    def checkpoint_uris(self) -> tuple[str, str | None]:
        """Where this attempt's checkpoint goes, and where the previous attempt's went."""

    def put(self, value: object, annotation: Any) -> str:
        """Store `value` as a new blob, and return its URI."""
        _types.check(value, annotation)
        prefix = self.raw_prefix()
        # The engines name blobs with `random`, so a task that seeds it, or restores a checkpoint,
        # would get the same name twice and overwrite an earlier output.
        uri = prefix and f"{prefix.rstrip('/')}/{uuid.uuid4().hex}.pt"
        return self._store(_types.savable(value), uri)

    def get(self, uri: str, annotation: Any) -> Any:
        with self._fetched(uri) as path:
            return _types.load(path, annotation)

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        _types.check(checkpoint, Checkpoint)
        self._store(_types.savable(checkpoint), self.checkpoint_uris()[0])

    def load_checkpoint(self, options: Options) -> Checkpoint | None:
        own, previous = self.checkpoint_uris()
        uri = next((uri for uri in (own, previous) if uri and self.exists(uri)), None)
        if uri is None:
            return None
        with self._fetched(uri) as path:
            checkpoint: Checkpoint = _types.load(path, Annotated[Checkpoint, options])
            # The next attempt sees only this one's, which may fail before it saves any.
            if uri != own:
                self._copy(path, own)
        return checkpoint

    def _store(self, value: object, uri: str | None) -> str:
        if uri and (path := _local_path(uri)):
            path.parent.mkdir(parents=True, exist_ok=True)
            _api.save(value, path)
            return uri
        with _temporary_file() as path:
            # As a stream, which is not synced: the upload reads it from the page cache.
            with path.open("wb") as file:
                _api.save(value, file)
            return self.upload(path, uri)

    def _copy(self, source: Path, uri: str) -> None:
        if path := _local_path(uri):
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, path.with_suffix(".partial")).replace(path)
        else:
            self.upload(source, uri)

    @contextlib.contextmanager
    def _fetched(self, uri: str) -> Iterator[Path]:
        with contextlib.ExitStack() as cleanup:
            path = _local_path(uri)
            if path is None:
                path = cleanup.enter_context(_temporary_file())
                self.download(uri, path)
            try:
                yield path
            except Error as error:
                error.args = (str(error).replace(str(path), uri),)
                # Inside an Optional or a Union, the engines drop the cause of a failure.
                if not isinstance(error, MismatchError):
                    _log.error("%s", error)
                raise


def register_first(registry: dict[type[Any], Any], transformers: dict[type[Any], Any]) -> None:
    """Put our transformers in an engine's table, ahead of all others.

    To guess a type, an engine asks each in turn, and its file transformer claims any blob.
    """
    others = [cls for cls in registry if cls not in transformers]
    registry.update(transformers)
    for cls in others:
        registry[cls] = registry.pop(cls)


def _local_path(uri: str) -> Path | None:
    path = uri.removeprefix("file://")
    return None if "://" in path else Path(path)


@contextlib.contextmanager
def _temporary_file() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="tensorkeep-") as folder:
        yield Path(folder, "value.pt")


@contextlib.contextmanager
def failing_as(engine_error: type[Exception]) -> Iterator[None]:
    """Raise our errors as the one that the engine expects of a transformer."""
    try:
        yield
    except Error as error:
        raise engine_error(str(error)) from error
