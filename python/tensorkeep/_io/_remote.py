"""One object of any fsspec file system, read by ranges or replaced whole."""

from __future__ import annotations

import dataclasses
import errno
import os
import re
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from tensorkeep import _core
from tensorkeep._errors import CorruptError, Error
from tensorkeep._io._progress import Progress
from tensorkeep._io._streams import ForkGuard

_ATTEMPTS = 5
_ONE_AT_A_TIME = threading.RLock()
# What the drivers call the fields that change when an object is replaced.
_VERSION_FIELDS = frozenset(
    [
        "size",
        "etag",
        "generation",
        "version_id",
        "ino",
        "mtime",
        "created",
        "updated",
        "lastmodified",
        "last_modified",
        "last-modified",
    ]
)


def without_secrets(url: str) -> str:
    """The URL without any user, password or query."""
    return re.sub(r"://[^/]*@", "://", url).partition("?")[0]


@contextmanager
def failing_as_os_error(name: str, has_secrets: bool) -> Iterator[None]:
    """Drivers raise what they like, and may quote the URL or a signed one that it led to."""
    try:
        yield
    except (Error, MemoryError, ImportError):
        raise
    except Exception as error:
        cause = error.__cause__ or error
        status = getattr(cause, "status", None)
        # The HTTP driver reports every failure as a missing file, with the cause behind it.
        is_masked = type(cause).__module__.startswith("aiohttp") or isinstance(cause, TimeoutError)
        code = errno.EIO
        if status in (404, 410) or (isinstance(error, FileNotFoundError) and not is_masked):
            code = errno.ENOENT
        elif status in (401, 403) or isinstance(error, PermissionError):
            code = errno.EACCES
        detail = (
            str(status or os.strerror(code)) if has_secrets else re.sub(r"\?\S+", "", str(cause))
        )
        raise OSError(code, _core.printable(f"{type(cause).__name__}: {detail}"), name) from None


@dataclasses.dataclass(frozen=True)
class Remote:
    """A path on a file system. `name` is for messages, and lacks the URL's secrets."""

    fs: Any
    path: str
    name: str
    has_secrets: bool
    progress: Progress

    @property
    def is_concurrent(self) -> bool:
        """Other drivers share one connection or open archive, and mix up reads from two threads."""
        return bool(type(self.fs).async_impl and getattr(self.fs, "fs", self.fs).async_impl)

    @contextmanager
    def using_driver(self) -> Iterator[None]:
        """Every call to `fs` goes inside this."""
        with (
            failing_as_os_error(self.name, self.has_secrets),
            nullcontext() if self.is_concurrent else _ONE_AT_A_TIME,
        ):
            yield

    def describe(self) -> Mapping[str, Any]:
        """What the server says now, whatever the driver has cached."""
        self.fs.invalidate_cache(self.path)
        info: Mapping[str, Any] = self.fs.info(self.path)
        return info


class Download:
    """Reads ranges, on any thread, of the version of the object that `info` describes."""

    descriptor = None

    def __init__(self, remote: Remote, info: Mapping[str, Any]) -> None:
        self._remote, self._info = remote, info
        self.is_sequential = not remote.is_concurrent
        self._fork_guard = None if "memory" in remote.fs.protocol else ForkGuard()
        self.size = int(info["size"])
        remote.progress.expect(self.size)

    def read(self, offset: int, out: memoryview) -> int:
        if self._fork_guard:
            self._fork_guard.check()
        with self._remote.using_driver():
            for attempt in range(1, _ATTEMPTS + 1):
                try:
                    self._fetch(offset, out)
                    break
                except Error:
                    raise
                except Exception as error:
                    self._check_unchanged_if_reachable()
                    if attempt == _ATTEMPTS or isinstance(error, PermissionError):
                        raise
                    time.sleep(0.05 * 2**attempt)
        self._remote.progress.advance(len(out))
        return len(out)

    def _fetch(self, offset: int, out: memoryview) -> None:
        data = self._remote.fs.cat_file(self._remote.path, start=offset, end=offset + len(out))
        if len(data) != len(out):
            raise OSError(f"the server sent {len(data)} bytes in place of {len(out)}")
        # fsspec has no conditional read. If the object is still the same, these are its bytes.
        self._check_unchanged()
        out[:] = data

    def _check_unchanged_if_reachable(self) -> None:
        try:
            self._check_unchanged()
        except Error:
            raise
        except Exception:
            return  # The same outage, which the next attempt will meet or outlast.

    def _check_unchanged(self) -> None:
        if _version(self._remote.describe()) != _version(self._info):
            raise CorruptError("it was replaced while it was being read. Load it again")


class Upload:
    """Writes to a name of its own and then moves that, since closing an fsspec file commits it."""

    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self._folder = remote.path.rpartition("/")[0]
        self._temporary = f"{self._folder}/.tensorkeep-{uuid.uuid4().hex}"
        self._file: Any = None

    def begin(self, size: int) -> None:
        self._remote.progress.expect(size)
        with self._remote.using_driver():
            self._begin(size)

    def write(self, data: bytes) -> None:
        with self._remote.using_driver():
            self._write(data)
        self._remote.progress.advance(len(data))

    def commit(self) -> None:
        with self._remote.using_driver():
            self._commit()
            self._remote.fs.invalidate_cache(self._remote.path)

    def abort(self) -> None:
        if self._file is None:
            return
        with self._remote.using_driver():
            with suppress(Exception):
                self._file.close()
            self._remote.fs.rm_file(self._temporary)

    def _begin(self, size: int) -> None:
        fs = self._remote.fs
        # Moving a file onto a folder would put it inside, under its temporary name.
        if fs.isdir(self._remote.path):
            raise IsADirectoryError("it is a folder")
        # Object stores have no folders to make, and may not let this user try.
        with suppress(OSError, NotImplementedError):
            fs.makedirs(self._folder, exist_ok=True)
        self._file = fs.open(self._temporary, "wb")

    def _write(self, data: bytes) -> None:
        self._file.write(data)

    def _commit(self) -> None:
        from fsspec import AbstractFileSystem

        self._file.close()
        fs = self._remote.fs
        # fsspec's own mv is these two steps, but takes brackets in a name for a pattern.
        if type(fs).mv is AbstractFileSystem.mv:
            fs.cp_file(self._temporary, self._remote.path)
            fs.rm_file(self._temporary)
        else:
            fs.mv(self._temporary, self._remote.path)


def _version(info: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in info.items() if name.lower() in _VERSION_FIELDS}
