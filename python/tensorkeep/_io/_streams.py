"""Binary file objects, as the core reads and writes them."""

from __future__ import annotations

import errno
import io
import mmap
import os
import stat
import tempfile
from typing import Any

from tensorkeep._errors import Error


class ForkGuard:
    """For a reader that shares a file position or a connection with any process forked from it."""

    def __init__(self) -> None:
        self._owner = os.getpid()

    def check(self) -> None:
        if os.getpid() != self._owner:
            raise Error(
                "it was opened before this process was forked, and processes that share it would "
                "get each other's bytes. Open it in the worker, or open a local file by its path"
            )


class Reader:
    """A binary file object from its current position on.

    Attributes:
        size: None if it cannot seek.
        descriptor: Of an ordinary file, which the core then reads by itself, from `start` on.
    """

    is_sequential = True

    def __init__(self, file: Any, name: str, can_seek: bool = True) -> None:
        self._file = _binary(file, "read")
        self._fork_guard = None if type(file) in (io.BytesIO, mmap.mmap) else ForkGuard()
        self.name = name
        self.descriptor = _descriptor_of(file)
        self.size: int | None = None
        if can_seek and (file.seekable() if hasattr(file, "seekable") else hasattr(file, "seek")):
            self.start = file.tell()
            file.seek(0, os.SEEK_END)
            self.size = file.tell() - self.start

    def read(self, offset: int, out: memoryview) -> int:
        if self._fork_guard:
            self._fork_guard.check()
        self.move_to(offset)
        data = self._file.read(len(out))
        if data is None:
            raise BlockingIOError(errno.EAGAIN, "tensorkeep cannot read a non-blocking file")
        out[: len(data)] = data
        return len(data)

    def move_to(self, offset: int) -> None:
        if self.size is not None:
            self._file.seek(self.start + offset)


def _descriptor_of(file: Any) -> int | None:
    """By exact type, because a wrapper such as GzipFile gives the descriptor of other bytes."""
    if type(file) is tempfile._TemporaryFileWrapper:
        file = file.file
    raw = file.raw if type(file) in (io.BufferedReader, io.BufferedRandom) else file
    if type(raw) is not io.FileIO or not raw.readable():
        return None
    file.flush()
    return raw.fileno() if stat.S_ISREG(os.fstat(raw.fileno()).st_mode) else None


class Writer:
    """A binary file object, written front to back."""

    def __init__(self, file: Any) -> None:
        self._file = _binary(file, "write")

    def begin(self, size: int) -> None:
        pass

    def write(self, data: bytes) -> None:
        while data:
            written = self._file.write(data)
            if written is None and isinstance(self._file, io.RawIOBase):
                raise BlockingIOError(errno.EAGAIN, "tensorkeep cannot write a non-blocking file")
            # Hand-written file objects often return nothing.
            data = data[written:] if written is not None else b""

    def commit(self) -> None:
        if hasattr(self._file, "flush"):
            self._file.flush()

    def abort(self) -> None:
        """The file is the caller's, so what has been written stays."""


def _binary(file: Any, method: str) -> Any:
    if isinstance(file, io.TextIOBase):
        raise TypeError(f"the file is open in text mode; open it with mode '{method[0]}b'")
    if not hasattr(file, method):
        raise TypeError(f"expected a path or a binary file object, not {type(file).__name__}")
    return file
