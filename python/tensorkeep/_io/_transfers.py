"""One object of any fsspec file system, read by ranges or replaced whole."""

from __future__ import annotations

import re
import shutil
import tempfile
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import IO, Any

from tensorkeep._errors import CorruptError, Error
from tensorkeep._io._remote import Remote, with_retries
from tensorkeep._io._streams import ForkGuard, Reader, Writer

# What the drivers call the fields that change when an object is replaced.
_VERSION_FIELDS = re.compile(
    "size|e_?tag|generation|version_id|ino|mtime|created|updated|last[-_]?modified", re.IGNORECASE
)


def version_of(info: Mapping[str, Any]) -> str:
    names = sorted(filter(_VERSION_FIELDS.fullmatch, info))
    return repr([(name, str(info[name])) for name in names])


def replaced() -> CorruptError:
    return CorruptError("it was replaced while it was being read", remedy="Load it again")


class Download(Reader):
    """Reads ranges, on any thread, of the version of the object that `info` describes."""

    def __init__(
        self, remote: Remote, info: Mapping[str, Any], survives_fork: bool = False
    ) -> None:
        self._remote, self._info = remote, info
        self._fork_guard = None if survives_fork else ForkGuard()
        self.name, self.size, self.version = remote.label, int(info["size"]), version_of(info)
        self.is_sequential = not remote.is_concurrent

    def read(self, offset: int, out: memoryview) -> int:
        if self._fork_guard:
            self._fork_guard.check()
        with self._remote.using_driver():
            with_retries(lambda: self._fetch(offset, out), self._check_unchanged_if_reachable)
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
        if version_of(self._remote.describe()) != self.version:
            raise replaced()


class Upload(Writer):
    """The steps that every way to write an object shares. Subclasses fill in the private ones."""

    def __init__(self, remote: Remote, if_absent: bool) -> None:
        self._remote, self._if_absent = remote, if_absent
        self._is_begun = False

    def begin(self, size: int) -> None:
        with self._remote.using_driver():
            self._size = size
            self._begin()
            self._is_begun = True

    def write(self, data: bytes) -> None:
        with self._remote.using_driver():
            self._write(data)

    def commit(self) -> None:
        with self._remote.using_driver():
            self._commit()
            self._remote.forget()

    def abort(self) -> None:
        if self._is_begun:
            with self._remote.using_driver():
                self._abort()

    def _begin(self) -> None:
        fs = self._remote.fs
        if fs.isdir(self._remote.path):
            raise IsADirectoryError("it is a folder")
        # Object stores have no folders to make, and may not let this user try.
        with suppress(OSError, NotImplementedError):
            fs.makedirs(self._remote.parent().path, exist_ok=True)

    def _write(self, data: bytes) -> None:
        raise NotImplementedError

    def _commit(self) -> None:
        raise NotImplementedError

    def _abort(self) -> None:
        pass

    def _require_absent(self) -> None:
        self._remote.forget()
        if self._if_absent and self._remote.fs.exists(self._remote.path):
            raise FileExistsError("it exists")

    def _confirm(self) -> None:
        """A driver may return before its work is done, or swallow a failure."""
        # Some credentials may write, but not look.
        with suppress(PermissionError):
            if (size := self._remote.describe()["size"]) != self._size:
                raise OSError(f"it has {size} bytes after the save, and should have {self._size}")


class StagedUpload(Upload):
    """For an object store that we know nothing of: one upload of a finished local file.

    Opening the target for writing might empty it. Nor can the file be written to another name and
    moved: that is a copy and a delete there, and the copy may not wait.
    """

    def _begin(self) -> None:
        super()._begin()
        self._staged: IO[bytes] = tempfile.NamedTemporaryFile(prefix="tensorkeep-")  # noqa: SIM115

    def _write(self, data: bytes) -> None:
        self._staged.write(data)

    def _commit(self) -> None:
        with self._staged:
            self._staged.flush()
            self._require_absent()
            if type(self._remote.fs).async_impl:
                self._remote.fs.put_file(self._staged.name, self._remote.path)
            else:
                self._copy_to_target()
        self._confirm()

    def _abort(self) -> None:
        self._staged.close()

    def _copy_to_target(self) -> None:
        self._staged.seek(0)
        file = self._remote.fs.open(self._remote.path, "wb")
        try:
            shutil.copyfileobj(self._staged, file, 8 << 20)
        except BaseException:
            _abandon(file)
            raise
        file.close()


class BufferedUpload(Upload):
    """For a driver whose files send blocks as they fill, which count only once the file closes."""

    def _begin(self) -> None:
        fs, mode = self._remote.fs, "xb" if self._if_absent else "wb"
        # Azure takes 50,000 blocks, and Google wants multiples of 256 KiB.
        block_size = (16 + self._size // (40_000 << 20)) << 20
        self._file = fs.open(self._remote.path, mode, block_size=block_size)

    def _write(self, data: bytes) -> None:
        self._file.write(data)

    def _commit(self) -> None:
        self._file.close()
        self._confirm()

    def _abort(self) -> None:
        _abandon(self._file)


def _abandon(file: Any) -> None:
    """Or the garbage collector would close the file, and so commit a part of it."""
    with suppress(Exception):
        file.discard()
    with suppress(AttributeError):
        file.closed = True


class RenamedUpload(Upload):
    """For a file system with a rename of its own, such as SFTP or HDFS."""

    def _begin(self) -> None:
        super()._begin()
        self._temporary = self._remote.parent().child(f".tensorkeep-{uuid.uuid4().hex}").path
        self._file = self._remote.fs.open(self._temporary, "wb")

    def _write(self, data: bytes) -> None:
        self._file.write(data)

    def _commit(self) -> None:
        self._file.close()
        self._require_absent()
        self._remote.fs.mv(self._temporary, self._remote.path)
        self._confirm()

    def _abort(self) -> None:
        with suppress(Exception):
            self._file.close()
        self._remote.fs.rm_file(self._temporary)


class MemoryUpload(Upload):
    def _begin(self) -> None:
        super()._begin()
        self._pieces: list[bytes] = []

    def _write(self, data: bytes) -> None:
        self._pieces.append(data)

    def _commit(self) -> None:
        self._require_absent()
        self._remote.fs.pipe_file(self._remote.path, b"".join(self._pieces))
