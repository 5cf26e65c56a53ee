"""fsspec URLs, as the folders, readers and writers that the core takes."""

from __future__ import annotations

import dataclasses
import os
import re
import urllib.parse
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeAlias, TypeGuard

from tensorkeep import _core
from tensorkeep._io._progress import Progress
from tensorkeep._io._remote import Download, Remote, Upload, failing_as_os_error, without_secrets
from tensorkeep._io._s3 import S3Download, S3Upload
from tensorkeep._io._streams import Reader

StorageOptions: TypeAlias = Mapping[str, Any] | None


def is_url(file: object) -> TypeGuard[str]:
    return isinstance(file, str) and bool(re.match(r"([a-z][\w+.-]*::)*[a-zA-Z][\w+.-]*://", file))


def locate(url: str, options: StorageOptions) -> bytes | Location:
    """A file:// URL is just a path. fsspec's ImportError names a missing driver."""
    import fsspec
    from fsspec.implementations.local import LocalFileSystem

    name, has_secrets = _core.printable(without_secrets(url)), without_secrets(url) != url
    # Some drivers connect here.
    with failing_as_os_error(name, has_secrets):
        fs, path = fsspec.core.url_to_fs(url, **(options or {}))
    if isinstance(fs, LocalFileSystem):
        return os.fsencode(path)
    return Location(fs, path, name, has_secrets, Progress())


class Location(Remote):
    """Where a file or a folder is, or is to be."""

    def find(self) -> tuple[Folder, Download | Reader | None]:
        """The file here and the folder that it is in, or else the folder here."""
        with self.using_driver():
            info = self.describe()
            if info["type"] == "directory":
                return Folder(self), None
            path, name = self.path.rpartition("/")[0], self.name.rpartition("/")[0]
            return Folder(dataclasses.replace(self, path=path, name=name)), self.open(info)

    def open(self, info: Mapping[str, Any]) -> Download | Reader:
        if self._is_s3():
            return S3Download(self, info)
        if self._is_cache():
            return _Opened(self, self.fs.open(self.path), info, can_seek=True)
        if "http" in self.fs.protocol and not self._serves_ranges(info):
            return _Opened(self, self._open_response(), info, can_seek=False)
        return Download(self, info)

    def create(self) -> Upload:
        if self._is_cache():
            # The write goes past the cache, which must not serve the old content afterwards.
            self.fs.pop_from_cache(self.path)
            if isinstance(copy := self.fs._check_file(self.path), str):
                os.remove(copy)
            return dataclasses.replace(self, fs=self.fs.fs).create()
        return S3Upload(self) if self._is_s3() else Upload(self)

    def _is_s3(self) -> bool:
        # Another package may have registered its own driver for the scheme.
        return hasattr(type(self.fs), "call_s3")

    def _is_cache(self) -> bool:
        return hasattr(type(self.fs), "pop_from_cache")

    def _open_response(self) -> Any:
        from aiohttp import ClientTimeout

        # By default a whole response must arrive within five minutes.
        patience = {"timeout": ClientTimeout(total=None, sock_connect=60, sock_read=300)}
        options = self.fs.storage_options | {"client_kwargs": patience | self.fs.client_kwargs}
        return type(self.fs)(**options).open(self.path, block_size=0)

    def _serves_ranges(self, info: Mapping[str, Any]) -> bool:
        if (info["size"] or 0) < 2:
            return False
        try:
            with self.fs.open(self.path, size=info["size"], cache_type="none") as file:
                file.seek(1)
                file.read(1)
        except ValueError:
            return False
        return True


class _Opened(Reader):
    """A cache's copy, or the one response of a web server that has no ranges."""

    def __init__(
        self, location: Location, file: Any, info: Mapping[str, Any], can_seek: bool
    ) -> None:
        super().__init__(file, location.name, can_seek)
        self._location = location
        location.progress.expect(info["size"] or 0)

    def read(self, offset: int, out: memoryview) -> int:
        with self._location.using_driver():
            count = super().read(offset, out)
        self._location.progress.advance(count)
        return count


class Folder:
    """src/io/posix/local_directory.hpp has the contract."""

    def __init__(self, location: Location) -> None:
        self._location = location
        self.name = location.name

    def list(self) -> list[str]:
        fs, path = self._location.fs, self._location.path
        try:
            with self._location.using_driver():
                fs.invalidate_cache(path)
                return [name.rstrip("/").rpartition("/")[2] for name in fs.ls(path, detail=False)]
        except FileNotFoundError:
            return []

    def open(self, name: str) -> Download | Reader:
        file = self._file(name)
        with file.using_driver():
            return file.open(file.describe())

    def create(self, name: str) -> Upload:
        return self._file(name).create()

    def remove(self, name: str) -> None:
        file = self._file(name)
        with file.using_driver(), suppress(FileNotFoundError):
            file.fs.rm_file(file.path)

    def _file(self, name: str) -> Location:
        here = self._location
        label = f"{here.name.rstrip('/')}/{_core.printable(name)}"
        # A web server would decode these, and "%2e%2e/" leads out of the folder.
        part = urllib.parse.quote(name) if "http" in here.fs.protocol else name
        return dataclasses.replace(here, path=f"{here.path.rstrip('/')}/{part}", name=label)
