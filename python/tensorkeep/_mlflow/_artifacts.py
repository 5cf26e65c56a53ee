"""A folder of a run's artifacts, as a driver for the core's Directory."""

from __future__ import annotations

import errno
import functools
import itertools
import os
import posixpath
import random
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from tensorkeep import _core
from tensorkeep._io._remote import failing_as_os_error
from tensorkeep._io._streams import Reader, Writer

# A claim that stands for this long is taken for that of a killed process.
_CLAIM_SECONDS = 60.0


class ArtifactDirectory:
    """An ArtifactRepository moves whole files, and has no conditional write."""

    def __init__(self, repository: Any, path: str, run_label: str) -> None:
        self.repository, self._path, self._run_label = repository, path, run_label

    def location(self, name: str) -> str:
        return f"{self._run_label}/{self.path_of(name)}".rstrip("/")

    def path_of(self, name: str) -> str:
        return posixpath.join(self._path, name)

    def guarantees(self) -> _core.Guarantees:
        return _core.Guarantees(replaces_atomically=True, creates_exclusively=True)

    def names(self) -> list[str]:
        return list(self._entries())

    def status(self, name: str) -> _core.Status | None:
        entry = self._entries().get(name)
        return entry and _core.Status(entry.is_dir, entry.file_size or 0)

    def subfolder(self, name: str) -> ArtifactDirectory:
        return ArtifactDirectory(self.repository, self.path_of(name), self._run_label)

    def open(self, name: str) -> Reader:
        with self.using_repository(name):
            if (status := self.status(name)) is None:
                raise FileNotFoundError("there is no such artifact")
            if status.is_folder:
                raise IsADirectoryError("it is a folder")
        return _Download(self, name, status.size)

    def create(self, name: str, if_absent: bool) -> Writer:
        return _Upload(self, name, if_absent)

    def remove(self, name: str) -> None:
        with self.using_repository(name):
            self.repository.delete_artifacts(self.path_of(name))

    def upload(self, name: str, data: bytes) -> None:
        with tempfile.TemporaryDirectory() as scratch, self.using_repository(name):
            (file := Path(scratch, name)).write_bytes(data)
            self.repository.log_artifact(str(file), self._path)

    @contextmanager
    def claiming(self, name: str) -> Iterator[None]:
        """Keeps other processes from creating the file meanwhile.

        Each uploads a claim and then looks for others, so of two that race, at least one sees the
        other. That one withdraws its claim and tries again.
        """
        prefix, first_seen = f"{name}.claim-", dict[str, float]()
        for attempt in itertools.count(1):
            self.upload(own := prefix + uuid.uuid4().hex, b"")
            try:
                rivals = [n for n in self.names() if n.startswith(prefix) and n != own]
                now = time.monotonic()
                if all(now - first_seen.setdefault(n, now) >= _CLAIM_SECONDS for n in rivals):
                    for abandoned in rivals:
                        self.remove(abandoned)
                    yield
                    return
            finally:
                self.remove(own)
            # Not the global generator, whose numbers are the training's.
            time.sleep(random.SystemRandom().uniform(0, min(0.2 * attempt, 3)))

    @contextmanager
    def using_repository(self, name: str) -> Iterator[None]:
        with failing_as_os_error(self.location(name), False):
            yield

    def _entries(self) -> dict[str, Any]:
        with self.using_repository(""):
            entries = self.repository.list_artifacts(self._path or None)
        return {posixpath.basename(entry.path.rstrip("/")): entry for entry in entries}


class _Download(Reader):
    is_sequential = False

    def __init__(self, folder: ArtifactDirectory, name: str, size: int) -> None:
        self._folder, self._file = folder, name
        self.name, self.size = folder.location(name), size
        self.lock = threading.Lock()

    def read(self, offset: int, out: memoryview) -> int:
        with self.lock:
            data = _content_of(self)[offset : offset + len(out)]
        out[: len(data)] = data
        return len(data)

    def fetch(self) -> bytes:
        folder = self._folder
        with tempfile.TemporaryDirectory() as scratch, folder.using_repository(self._file):
            folder.repository._download_file(
                folder.path_of(self._file), os.path.join(scratch, "file")
            )
            return Path(scratch, "file").read_bytes()


# A store's files here take a few megabytes each, and a load goes through them in order.
@functools.lru_cache(16)
def _content_of(download: _Download) -> memoryview:
    return memoryview(download.fetch())


def forget_downloads() -> None:
    _content_of.cache_clear()


class _Upload(Writer):
    def __init__(self, folder: ArtifactDirectory, name: str, if_absent: bool) -> None:
        self._folder, self._file, self._if_absent = folder, name, if_absent
        self._pieces: list[bytes] = []

    def write(self, data: bytes) -> None:
        self._pieces.append(data)

    def commit(self) -> None:
        folder, name = self._folder, self._file
        with folder.claiming(name) if self._if_absent else nullcontext():
            if self._if_absent and folder.status(name):
                raise FileExistsError(errno.EEXIST, "it exists", folder.location(name))
            folder.upload(name, b"".join(self._pieces))
