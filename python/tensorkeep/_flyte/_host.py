"""Moves values to and from a Flyte engine's storage. Each plugin supplies the engine's calls."""

from __future__ import annotations

import abc
import contextlib
import contextvars
import dataclasses
import hashlib
import logging
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from tensorkeep import _core
from tensorkeep._checkpoint import Checkpoint
from tensorkeep._errors import Error, MismatchError
from tensorkeep._flyte import _types
from tensorkeep._flyte._types import Options
from tensorkeep._graph._reduce import capture
from tensorkeep._io import _background, _files
from tensorkeep._io._remote import failing_as_os_error
from tensorkeep._io._transfers import version_of
from tensorkeep._io._urls import address_on
from tensorkeep._loading import require_loadable

_log = logging.getLogger("tensorkeep")
_VERSION = "#tensorkeep-version="


class CheckpointUris(NamedTuple):
    """An engine tells an attempt of the one before it alone, which may never have run its code."""

    own: str
    previous: str | None
    #: A small file with the URI of the latest checkpoint, in a place that all attempts know.
    pointer: str | None


def pointer_in(folder: str, *identity: object) -> str:
    """`identity` tells the task's execution from any other that shares the folder."""
    return f"{folder.rstrip('/')}/tensorkeep-checkpoint-{_short_hash(identity)}"


def _short_hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


@dataclasses.dataclass
class RunningTask:
    options: Options | None = None  # Those that it has loaded its checkpoint with.
    saves: list[_background.Save] = dataclasses.field(default_factory=list)

    def wait(self) -> None:
        while self.saves:
            if not (save := self.saves.pop(0)).is_seen:
                save.result()


_running: contextvars.ContextVar[RunningTask] = contextvars.ContextVar("tensorkeep_task")


@contextlib.contextmanager
def running_task() -> Iterator[RunningTask]:
    """Around a task's code. Whether that returns or raises, its saves end first, or fail it."""
    token = _running.set(task := RunningTask())
    try:
        yield task
    finally:
        _running.reset(token)
        task.wait()


def _write_now(root: _core.Node, address: _core.Address) -> None:
    """On the thread of a background save too."""
    address.make_parent()
    _core.write(root, address, {}, _core.Output())


class Host(abc.ABC):
    """An engine, as the running task sees it."""

    @abc.abstractmethod
    def raw_prefix(self) -> str | None:
        """Where blobs go, or None if that is for the engine's control plane to say."""

    @abc.abstractmethod
    def upload(self, local: Path) -> str:
        """Send an input of a remote run through the control plane, and return where it went."""

    @abc.abstractmethod
    def file_system(self, uri: str, anonymous: bool) -> Any:
        """The engine's fsspec file system for a URL, with its endpoint and credentials."""

    @abc.abstractmethod
    def checkpoint_uris(self) -> CheckpointUris: ...

    def put(self, value: object, annotation: Any) -> str:
        """Store `value` as a new blob, and return its URI."""
        _types.check(value, annotation)
        if type(value) is _types.Reference:
            return value.uri
        prefix = self.raw_prefix()
        if prefix is None:
            with tempfile.TemporaryDirectory(prefix="tensorkeep-") as folder:
                local = Path(folder, f"{uuid.uuid4().hex}.pt")
                self._store(value, str(local))
                return self.upload(local)
        # The engines name blobs with `random`, so a task that seeds it, or restores a checkpoint,
        # would get the same name twice and overwrite an earlier output.
        uri = f"{prefix.rstrip('/')}/{uuid.uuid4().hex}.pt"
        self._store(value, uri)
        return uri

    def with_version(self, url: str) -> str:
        """The URL with a fragment that changes when the file does, since caches go by the URL.

        It is new each time if there is no way to tell, as for a folder or a bucket out of reach.
        """
        url, info = url.partition(_VERSION)[0], {}
        with contextlib.suppress(OSError, ImportError), failing_as_os_error(url, True):
            fs = self.file_system(url, False)
            fs.invalidate_cache()
            info = fs.info(url)
        version = version_of(info)
        is_known = info.get("type") == "file" and version != version_of({"size": info["size"]})
        return url + _VERSION + _short_hash(version if is_known else uuid.uuid4())

    def get(self, uri: str, annotation: Any) -> Any:
        uri = uri.partition(_VERSION)[0]
        try:
            return self._load(self._resolve(uri), annotation)
        except OSError as error:
            if isinstance(error, FileNotFoundError) or not _files.is_url(uri):
                raise
            # As the engines do, for a public bucket that the task's credentials do not reach.
            with contextlib.suppress(OSError):
                return self._load(self._resolve(uri, anonymous=True), annotation)
            raise

    def save_checkpoint(
        self, checkpoint: Checkpoint, options: Options | None, background: bool
    ) -> None:
        _types.check(checkpoint, Checkpoint)
        task = _running.get(None)
        options = options or (task.options if task else None)
        if options:
            require_loadable(
                _types.savable(checkpoint), options.trusted, options.imports, options.rename
            )
        uris = self.checkpoint_uris()
        # Outside a task's own context, nothing would make the task wait.
        if not background or task is None:
            self._store(checkpoint, uris.own)
            self._point_at_own(uris)
            return
        address = self._resolve(uris.own)
        point = contextvars.copy_context().run

        def prepare() -> Callable[[], None]:
            copy = _core.snapshot(capture(_types.savable(checkpoint)))

            def write() -> None:
                _write_now(copy, address)
                point(self._point_at_own, uris)

            return write

        task.wait()
        task.saves.append(_background.start(uris.own, prepare))

    def load_checkpoint(self, options: Options) -> Checkpoint | None:
        if task := _running.get(None):
            task.options = options
            task.wait()
        uris = self.checkpoint_uris()
        known = (uri for uri in (uris.own, uris.previous) if uri and self._resolve(uri).status())
        uri = next(known, None) or self._pointed_at(uris)
        if uri is None:
            return None
        checkpoint: Checkpoint = self.get(uri, Annotated[Checkpoint, options])
        # The next attempt looks here first, and this one may fail before it saves any.
        if uri != uris.own:
            destination = self._resolve(uris.own)
            destination.make_parent()
            _core.copy(self._resolve(uri), destination)
            self._point_at_own(uris)
        return checkpoint

    def _point_at_own(self, uris: CheckpointUris) -> None:
        if uris.pointer is None:
            return
        try:
            _write_now(capture(uris.own), self._resolve(uris.pointer))
        except PermissionError as error:
            _log.warning("the checkpoint would not survive an attempt that never starts: %s", error)

    def _pointed_at(self, uris: CheckpointUris) -> str | None:
        if uris.pointer is None or uris.previous is None:
            return None
        # Whoever may not read it could not write it.
        with (
            contextlib.suppress(FileNotFoundError, PermissionError),
            _files.parsed(self._resolve(uris.pointer), True) as pointer,
        ):
            return str(pointer.root.scalar)
        return None

    def _resolve(self, uri: str, anonymous: bool = False) -> _core.Address:
        def on_own_file_system(url: bytes) -> _core.Address:
            fs = self.file_system(uri, anonymous)
            return address_on(fs, fs._strip_protocol(uri), uri)

        return _core.resolve(os.fsencode(uri), on_own_file_system)

    def _store(self, value: object, uri: str) -> None:
        root, address = capture(_types.savable(value)), self._resolve(uri)
        address.make_parent()
        _files.write(root, address)

    @staticmethod
    def _load(address: _core.Address, annotation: Any) -> Any:
        try:
            return _types.load(address, annotation)
        except Error as error:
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


@contextlib.contextmanager
def failing_as(engine_error: type[Exception]) -> Iterator[None]:
    """Raise our errors as the one that the engine expects of a transformer."""
    try:
        yield
    except Error as error:
        raise engine_error(str(error)) from error
