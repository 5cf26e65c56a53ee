"""Binary file objects, as the core reads and writes them."""

from __future__ import annotations

import errno
import gzip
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
                "get each other's bytes",
                remedy="Open it in the worker, or open a local file by its path",
            )


class Reader:
    """What the core makes a Source of.

    Attributes:
        size: None if it can only be read once, front to back.
        is_sequential: Whether it takes one read at a time, and is best read in order.
        counts_requests: Whether reads had better be few and large, as a web server wants them.
        version: Text that changes when the file is replaced, or empty.
        descriptor: Of an ordinary file, which the core then reads by itself, from `start` on.
        content: Likewise, all the bytes of a file in memory.
    """

    name: str
    size: int | None = None
    is_sequential = True
    counts_requests = False
    version = ""
    descriptor: int | None = None
    content: bytes | None = None
    start = 0

    def read(self, offset: int, out: memoryview) -> int:
        """Fill the start of `out`, and return how much that is: 0 at the end."""
        raise NotImplementedError


class Writer:
    """What the core makes a Sink of. It is written front to back, and committed or aborted.

    Attributes:
        takes_whole: Whether `write` had better get the whole file at once, in bytes that it keeps.
    """

    takes_whole = False

    def begin(self, size: int) -> None:
        pass

    def write(self, data: bytes) -> None:
        raise NotImplementedError

    def commit(self) -> None:
        """Return once the data is in its place."""

    def abort(self) -> None:
        pass


class FileReader(Reader):
    """A binary file object from its current position on."""

    def __init__(self, file: Any, name: str) -> None:
        self._file = _binary(file, "read")
        self._fork_guard = None if type(file) in (io.BytesIO, mmap.mmap) else ForkGuard()
        self.name = name
        self.descriptor = _descriptor_of(file)
        # A BytesIO shares its bytes with this value, and copies them only if it is written to.
        self.content = file.getvalue() if type(file) is io.BytesIO else None
        if _can_seek(file):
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


def _can_seek(file: Any) -> bool:
    # A GzipFile says that it can, whatever it reads from.
    if isinstance(file, gzip.GzipFile):
        return _can_seek(file.fileobj)
    try:
        if hasattr(file, "seekable") and not file.seekable():
            return False
        file.seek(file.tell())
    except (AttributeError, NotImplementedError, OSError):
        return False
    return True


def _descriptor_of(file: Any) -> int | None:
    """By exact type, because a wrapper such as GzipFile gives the descriptor of other bytes."""
    if type(file) is tempfile._TemporaryFileWrapper:
        file = file.file
    raw = file.raw if type(file) in (io.BufferedReader, io.BufferedRandom) else file
    if type(raw) is not io.FileIO or not raw.readable():
        return None
    file.flush()
    return raw.fileno() if stat.S_ISREG(os.fstat(raw.fileno()).st_mode) else None


class FileWriter(Writer):
    """A binary file object. It is the caller's, so what has been written stays after a failure."""

    def __init__(self, file: Any, name: str) -> None:
        self._file = _binary(file, "write")
        self.name = name
        self.takes_whole = _is_empty_bytes_io(file)

    def write(self, data: bytes) -> None:
        if self.takes_whole and _is_empty_bytes_io(self._file):
            self._file.__init__(data)  # This adopts the bytes, where a write would copy them.
            self._file.seek(0, os.SEEK_END)
            return
        while data:
            written = self._file.write(data)
            if written is None and isinstance(self._file, io.RawIOBase):
                raise BlockingIOError(errno.EAGAIN, "tensorkeep cannot write a non-blocking file")
            # Hand-written file objects often return nothing.
            data = data[written:] if written is not None else b""

    def commit(self) -> None:
        if hasattr(self._file, "flush"):
            self._file.flush()


def _is_empty_bytes_io(file: Any) -> bool:
    return type(file) is io.BytesIO and file.tell() == 0 and not file.getvalue()


def _binary(file: Any, method: str) -> Any:
    if isinstance(file, io.TextIOBase):
        raise TypeError(f"the file is open in text mode; open it with mode '{method[0]}b'")
    if not hasattr(file, method):
        raise TypeError(f"expected a path or a binary file object, not {type(file).__name__}")
    return file
