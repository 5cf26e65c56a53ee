"""From a URL to the driver that serves it. A new driver gets a row in `_DRIVERS`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, TypeAlias

from tensorkeep import _core
from tensorkeep._io._directory import CacheDirectory, CloudDirectory, Directory, MemoryDirectory
from tensorkeep._io._obstore import ObstoreDirectory
from tensorkeep._io._remote import Remote, failing_as_os_error
from tensorkeep._io._s3 import S3Directory
from tensorkeep._io._web import HubDirectory, WebDirectory
from tensorkeep._names import inherits

StorageOptions: TypeAlias = Mapping[str, Any] | None

# By the class of the file system, since another package may have taken over a scheme. Any other
# class gets the plain Directory, which uses only what all of fsspec has.
_DRIVERS: dict[str, type[Directory]] = {
    "s3fs.core.S3FileSystem": S3Directory,
    "gcsfs.core.GCSFileSystem": CloudDirectory,
    "adlfs.spec.AzureBlobFileSystem": CloudDirectory,
    "obstore.fsspec.FsspecStore": ObstoreDirectory,
    "fsspec.implementations.http.HTTPFileSystem": WebDirectory,
    "huggingface_hub.hf_file_system.HfFileSystem": HubDirectory,
    "fsspec.implementations.memory.MemoryFileSystem": MemoryDirectory,
    "fsspec.implementations.cached.CachingFileSystem": CacheDirectory,
}


def resolve_url(url: bytes, options: StorageOptions = None) -> _core.Address:
    """fsspec's ImportError names a missing driver."""
    import fsspec

    text = os.fsdecode(url)
    label = _core.without_secrets(text)
    # Some drivers connect here.
    with failing_as_os_error(label, label != text):
        fs, path = fsspec.core.url_to_fs(text, **(options or {}))
    return address_on(fs, path, text)


def address_on(fs: Any, path: str, url: str) -> _core.Address:
    """For a file system that is set up already, on which `url` has this path."""
    if inherits(type(fs), "fsspec.implementations.local.LocalFileSystem"):
        return _core.resolve(os.fsencode(path), resolve_url)
    label = _core.without_secrets(url)
    target = Remote(fs, path, label, label != url, driver_for)
    return _core.Address(driver_for(target.parent(), target), target.name)


def driver_for(folder: Remote, named: Remote | None = None) -> Directory:
    drivers = (driver for base, driver in _DRIVERS.items() if inherits(type(folder.fs), base))
    return next(drivers, Directory)(folder, named)
