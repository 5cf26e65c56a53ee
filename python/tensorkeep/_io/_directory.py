"""A folder of any fsspec file system, as a driver for the core's Directory.

include/tensorkeep/io.hpp has the contract, and tests/python/io/test_directories.py checks it.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tensorkeep import _core
from tensorkeep._io._remote import Remote
from tensorkeep._io._streams import FileReader, Reader, Writer
from tensorkeep._io._transfers import (
    BufferedUpload,
    Download,
    MemoryUpload,
    RenamedUpload,
    StagedUpload,
    version_of,
)


class Directory:
    """`named` is the file that the user's URL named, whose path may say more than its name does."""

    def __init__(self, folder: Remote, named: Remote | None = None) -> None:
        self._folder, self._named = folder, named

    def location(self, name: str) -> str:
        return (self._child(name) if name else self._folder).label

    def guarantees(self) -> _core.Guarantees:
        # The asynchronous drivers are those of the clouds, whose uploads replace in one step.
        return _core.Guarantees(
            replaces_atomically=self._folder.is_concurrent or self._has_rename()
        )

    def names(self) -> list[str]:
        folder = self._folder
        with suppress(FileNotFoundError), folder.using_driver():
            folder.forget()
            paths = [path.rstrip("/") for path in folder.fs.ls(folder.path, detail=False)]
            # Some list the folder's own marker, and some list a file as its own content.
            return [path.rpartition("/")[2] for path in paths if path != folder.path.rstrip("/")]
        return []

    def status(self, name: str) -> _core.Status | None:
        file = self._child(name)
        with suppress(FileNotFoundError), file.using_driver():
            info = file.describe()
            return _core.Status(info["type"] == "directory", info.get("size") or 0)
        return None

    def subfolder(self, name: str) -> Directory:
        return type(self)(self._child(name))

    def open(self, name: str) -> Reader:
        file = self._child(name)
        with file.using_driver():
            info = file.describe()
            if info["type"] == "directory":
                raise IsADirectoryError("it is a folder")
            return self._open(file, info)

    def create(self, name: str, if_absent: bool) -> Writer:
        return (RenamedUpload if self._has_rename() else StagedUpload)(self._child(name), if_absent)

    def remove(self, name: str) -> None:
        file = self._child(name)
        with suppress(FileNotFoundError), file.using_driver():
            file.fs.rm_file(file.path)
            file.forget()

    def _open(self, file: Remote, info: Mapping[str, Any]) -> Reader:
        return Download(file, info)

    def _child(self, name: str) -> Remote:
        if self._named is not None and name == self._named.name:
            return self._named
        return self._folder.child(name, self._quote(name))

    def _quote(self, name: str) -> str:
        return name

    def _has_rename(self) -> bool:
        from fsspec import AbstractFileSystem

        cls = type(self._folder.fs)
        return cls.mv is not AbstractFileSystem.mv and not cls.async_impl


class CloudDirectory(Directory):
    """Google Cloud Storage through gcsfs, and Azure Blob Storage through adlfs."""

    def guarantees(self) -> _core.Guarantees:
        return _core.Guarantees(replaces_atomically=True, creates_exclusively=True)

    def create(self, name: str, if_absent: bool) -> Writer:
        return BufferedUpload(self._child(name), if_absent)


class MemoryDirectory(Directory):
    def guarantees(self) -> _core.Guarantees:
        # Calls to a driver that is not asynchronous go one at a time.
        return _core.Guarantees(replaces_atomically=True, creates_exclusively=True)

    def create(self, name: str, if_absent: bool) -> Writer:
        return MemoryUpload(self._child(name), if_absent)

    def _open(self, file: Remote, info: Mapping[str, Any]) -> Reader:
        return Download(file, info, survives_fork=True)


class CacheDirectory(Directory):
    """simplecache:: and filecache::, which read a local copy of another file system's object."""

    def guarantees(self) -> _core.Guarantees:
        return self._uncached().guarantees()

    def create(self, name: str, if_absent: bool) -> Writer:
        # The write goes past the cache, which must not serve the old content afterwards.
        file = self._child(name)
        with file.using_driver():
            file.fs.pop_from_cache(file.path)
            if isinstance(copy := file.fs._check_file(file.path), str):
                os.remove(copy)
        return self._uncached().create(name, if_absent)

    def _open(self, file: Remote, info: Mapping[str, Any]) -> Reader:
        reader = FileReader(file.fs.open(file.path), file.label)
        reader.version = version_of(info)
        return reader

    def _uncached(self) -> Directory:
        folder = dataclasses.replace(self._folder, fs=self._folder.fs.fs)
        driver: Directory = folder.driver_for(folder)
        return driver
