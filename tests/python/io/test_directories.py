"""The contract of include/tensorkeep/io.hpp, which every driver passes.

A new driver gets a row in the `folder` fixture.
"""

import concurrent.futures
import os
import uuid

import fsspec
import pytest
from fsspec.asyn import AsyncFileSystem
from obstore.fsspec import FsspecStore

import tensorkeep as tk
from clouds import cloud
from support import MIB
from tensorkeep._io import _files
from tensorkeep._io._urls import address_on


class LazyCloud(AsyncFileSystem):
    """An object store whose copies, like Azure's, return long before they are done."""

    protocol = "lazy"
    objects = {}  # noqa: RUF012

    async def _info(self, path, **options):
        if path in self.objects:
            data, tag = self.objects[path]
            return {"name": path, "type": "file", "size": len(data), "etag": tag}
        if any(name.startswith(f"{path}/") for name in self.objects):
            return {"name": path, "type": "directory", "size": 0}
        raise FileNotFoundError(path)

    async def _ls(self, path, detail=False, **options):
        inside = (name[len(path) + 1 :] for name in self.objects if name.startswith(f"{path}/"))
        return sorted({f"{path}/{name.partition('/')[0]}" for name in inside})

    async def _cat_file(self, path, start=None, end=None, **options):
        await self._info(path)
        return self.objects[path][0][start:end]

    async def _put_file(self, local, path, **options):
        with open(local, "rb") as file:
            self.objects[path] = file.read(), uuid.uuid4().hex

    async def _cp_file(self, source, path, **options):
        self.objects[path] = b"", "pending"

    async def _rm_file(self, path, **options):
        await self._info(path)
        del self.objects[path]


fsspec.register_implementation("lazy", LazyCloud, clobber=True)


@pytest.fixture(params=["local", "memory", "s3", "obstore", "gcs", "az", "lazy"])
def folder(request, tmp_path):
    driver, url = request.param, f"{request.param}://bucket/{uuid.uuid4().hex}"
    if driver == "local":
        yield _files.resolve(tmp_path / "folder")
    elif driver == "s3":
        yield _files.resolve(request.getfixturevalue("url"), request.getfixturevalue("s3").options)
    elif driver == "obstore":
        endpoint = request.getfixturevalue("s3").endpoint
        fs = FsspecStore("s3", endpoint=endpoint, client_options={"allow_http": True})
        yield address_on(fs, url.partition("://")[2], url)
    elif driver in ("gcs", "az"):
        with cloud(driver) as options:
            yield _files.resolve(url, options)
    else:
        yield _files.resolve(url)


def put(file, data, **options):
    file.make_parent()
    sink = file.create(**options)
    sink.write_all(data)
    sink.commit()


def get(file):
    source = file.open()
    return source.read(0, source.size)


@pytest.mark.parametrize("size", [0, 1, 20 * MIB])
def test_what_is_written_is_read(folder, size):
    data = os.urandom(size)
    put(folder.child("a"), data)
    assert get(folder.child("a")) == data
    status = folder.child("a").status()
    assert (status.is_folder, status.size) == (False, size)


@pytest.mark.parametrize("folder", ["s3", "obstore", "gcs", "az"], indirect=True)
def test_the_clouds_need_no_temporary_file(folder, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", "/no/such/folder")
    put(folder.child("a"), data := os.urandom(40 * MIB))
    assert get(folder.child("a")) == data


def test_ranges_are_read_from_several_threads(folder):
    put(folder.child("a"), data := os.urandom(MIB))
    source, offsets = folder.child("a").open(), range(0, MIB - 999, 50_001)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        pieces = list(pool.map(lambda offset: source.read(offset, 999), offsets))
    assert pieces == [data[offset : offset + 999] for offset in offsets]
    with pytest.raises(tk.CorruptError):
        source.read(MIB - 1, 2)


def test_what_is_missing(folder):
    assert folder.names() == [] and folder.child("a").status() is None
    with pytest.raises(FileNotFoundError):
        folder.child("a").open()
    folder.child("a").remove()


@pytest.mark.parametrize("name", ["a b", "run[1]*", "100%41", "é.pt"])
def test_a_name_is_taken_as_it_is(folder, name):
    put(folder.child("run1"), b"other")
    put(folder.child(name), b"data")
    assert set(folder.names()) == {name, "run1"} and get(folder.child(name)) == b"data"
    folder.child(name).remove()
    assert folder.names() == ["run1"]


def test_subfolders(folder):
    put(folder.child("a"), b"file")
    put(folder.child("ab").child("c"), b"inner")
    assert sorted(folder.names()) == ["a", "ab"] and folder.child("ab").names() == ["c"]
    assert folder.child("ab").status().is_folder
    with pytest.raises(IsADirectoryError):
        folder.child("ab").open()


@pytest.mark.parametrize("size", [3, 20 * MIB])
def test_nothing_changes_before_the_commit(folder, size):
    file = folder.child("a")
    assert file.guarantees().replaces_atomically
    put(file, b"old")
    sink = file.create()
    sink.write_all(bytes(size))
    assert get(file) == b"old"
    del sink
    assert get(file) == b"old" and folder.names() == ["a"]


def test_a_reader_never_gets_a_mixture(folder):
    file = folder.child("a")
    put(file, b"o" * 3 * MIB)
    source = file.open()
    put(file, b"n" * 3 * MIB)
    assert file.open().version != source.version
    try:
        assert source.read(MIB, 4) == b"oooo"
    except tk.CorruptError as error:
        assert "replaced" in error.cause


@pytest.mark.parametrize("size", [3, 20 * MIB])
def test_creating_only_what_is_absent(folder, size):
    put(folder.child("a"), b"first", if_absent=True)
    with pytest.raises(FileExistsError):
        put(folder.child("a"), bytes(size), if_absent=True)
    assert get(folder.child("a")) == b"first" and folder.names() == ["a"]


def test_of_two_that_have_begun_the_first_to_commit_wins(folder):
    file = folder.child("a")
    file.make_parent()
    first, second = file.create(if_absent=True), file.create(if_absent=True)
    first.write_all(b"first")
    second.write_all(b"second")
    first.commit()
    with pytest.raises(FileExistsError):
        second.commit()
    assert get(file) == b"first"


def test_no_answer_is_stale(s3, url):
    folder = _files.resolve(url, s3.options)
    put(folder.child("a"), b"old")
    assert folder.names() == ["a"] and folder.child("b").status() is None
    s3.fs.pipe({f"{url}/a": b"longer", f"{url}/b": b"new"})
    assert get(folder.child("a")) == b"longer" and get(folder.child("b")) == b"new"
    s3.fs.rm(f"{url}/a")
    assert folder.names() == ["b"]


def test_an_upload_that_did_not_arrive_is_an_error(monkeypatch):
    url = f"lazy://bucket/{uuid.uuid4().hex}"
    tk.save("old", url)
    monkeypatch.setattr(fsspec.filesystem("lazy"), "put_file", lambda local, path: None)
    with pytest.raises(OSError, match="bytes after the save"):
        tk.save(list(range(999)), url)
    assert tk.load(url) == "old"
