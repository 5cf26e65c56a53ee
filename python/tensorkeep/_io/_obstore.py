"""Buckets through obstore, which Flyte 2 puts in the place of fsspec's usual drivers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorkeep import _core
from tensorkeep._io._directory import Directory
from tensorkeep._io._remote import Remote
from tensorkeep._io._s3 import part_size, parts_in_flight
from tensorkeep._io._streams import Reader, Writer
from tensorkeep._io._transfers import Download, Upload


def _store_and_key(file: Remote) -> tuple[Any, str]:
    bucket, key = file.fs._split_path(file.path)
    return file.fs._construct_store(bucket), key


class ObstoreDirectory(Directory):
    def guarantees(self) -> _core.Guarantees:
        return _core.Guarantees(replaces_atomically=True, creates_exclusively=True)

    def create(self, name: str, if_absent: bool) -> Writer:
        return ObstoreUpload(self._child(name), if_absent)

    def _open(self, file: Remote, info: Mapping[str, Any]) -> Reader:
        return ObstoreDownload(file, info)


class ObstoreDownload(Download):
    def _fetch(self, offset: int, out: memoryview) -> None:
        store, key = _store_and_key(self._remote)
        response = store.get(key, options={"range": (offset, offset + len(out))})
        if response.meta["e_tag"] != self._info["e_tag"]:
            raise OSError("the server sent another version than was asked for")
        out[:] = memoryview(response.bytes())


class ObstoreUpload(Upload):
    """Streams in parts. obstore can make only a single request conditional."""

    def _begin(self) -> None:
        import obstore

        self._store, self._key = _store_and_key(self._remote)
        self._whole = bytearray()
        size = part_size(self._size)
        self._writer = obstore.open_writer(
            self._store, self._key, buffer_size=size, max_concurrency=parts_in_flight(size)
        )

    def _write(self, data: bytes) -> None:
        if self._if_absent:
            self._whole += data
        else:
            self._writer.write(data)

    def _commit(self) -> None:
        from obstore.exceptions import AlreadyExistsError

        if not self._if_absent:
            return self._writer.close()
        try:
            self._store.put(self._key, self._whole, mode="create")
        except AlreadyExistsError:
            raise FileExistsError("it exists") from None
