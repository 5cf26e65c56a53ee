"""Paths, URLs and file objects, in the forms that the core takes."""

from __future__ import annotations

import functools
import io
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from typing import IO, Any, TypeAlias, TypeGuard

from tensorkeep import _core, _torch_settings
from tensorkeep._errors import naming_file
from tensorkeep._io import _background
from tensorkeep._io._streams import FileReader, FileWriter
from tensorkeep._io._urls import StorageOptions, resolve_url

Path: TypeAlias = "str | bytes | os.PathLike[Any]"
File: TypeAlias = "Path | IO[bytes] | io.IOBase"

# The paths whose background saves are being copied, and have not been overtaken.
_copying: set[str] = set()


def is_path(file: object) -> TypeGuard[Path]:
    return isinstance(file, str | bytes | os.PathLike)


def is_url(file: object) -> bool:
    return is_path(file) and _core.is_url(os.fsencode(file))


def name_of(file: File | _core.Address) -> str:
    """The file's name for messages."""
    if isinstance(file, _core.Address):
        return file.label
    name = file if is_path(file) else getattr(file, "name", None)
    if not is_path(name):
        return f"<{type(file).__name__}>"
    return _core.printable(_core.without_secrets(os.fsdecode(name)))


def resolve(path: Path, options: StorageOptions = None) -> _core.Address:
    """Once any background save to it has landed."""
    if not is_path(path):
        raise TypeError(f"this call takes a path or a URL, not {type(path).__name__}")
    _background.wait(os.fsdecode(path))
    return resolve_now(path, options)


def resolve_now(path: Path, options: StorageOptions = None) -> _core.Address:
    return _core.resolve(os.fsencode(path), functools.partial(resolve_url, options=options))


def write(
    root: _core.Node,
    file: File | _core.Address,
    options: StorageOptions = None,
    metadata: Mapping[str, str] | None = None,
    output: _core.Output | None = None,
) -> None:
    _torch_settings.refuse_skip_data()
    output = output or _core.Output()
    _background.settle()
    if is_path(file):
        _note_new_save(file)
    with _background.reporting_earlier(), naming_file(name_of(file)):
        if is_path(file) or isinstance(file, _core.Address):
            with address_of(file, options, resolve_now) as address:
                _core.write(root, address, metadata or {}, output)
        else:
            _core.write_stream(root, FileWriter(file, name_of(file)), metadata or {}, output)


def write_in_background(
    describe: Callable[[], _core.Node],
    file: File,
    options: StorageOptions,
    metadata: Mapping[str, str],
    output: _core.Output,
) -> Future[None]:
    """`describe` is called once the save before has landed."""
    _torch_settings.refuse_skip_data()
    if not is_path(file):
        raise TypeError("a background save needs a path or a URL, since a file may be closed")
    # The working folder may change meanwhile.
    path = _absolute(file)

    def prepare() -> Callable[[], None]:
        _copying.add(path)
        try:
            address, copy = resolve_now(path, options), _core.snapshot(describe())
        finally:
            is_newest = path in _copying
            _copying.discard(path)
        write = functools.partial(_core.write, copy, address, metadata, output)
        return write if is_newest else lambda: None

    return _background.start(path, prepare)


def _absolute(file: Path) -> str:
    name = os.fsdecode(file)
    return name if is_url(name) or os.path.isabs(name) else os.path.join(os.getcwd(), name)


def _note_new_save(file: Path) -> None:
    """A signal handler's save must not be replaced by the older one that it has interrupted."""
    if _copying:
        _copying.discard(_absolute(file))


def reading(verify: bool, salvage: bool = False, is_read_twice: bool = False) -> _core.ReadOptions:
    _torch_settings.refuse_skip_data()
    return _core.ReadOptions(
        bool(verify), bool(salvage), _torch_settings.reads_big_endian(), is_read_twice
    )


@contextmanager
def parsed(
    file: File | _core.Address,
    verify: bool,
    options: StorageOptions = None,
    salvage: bool = False,
    is_read_twice: bool = False,
) -> Iterator[_core.File]:
    """Parse a file. Errors inside the block name it, and a file object ends up just past it."""
    if is_path(file) or isinstance(file, _core.Address):
        with address_of(file, options) as address, naming_file(address.label):
            yield _core.read(address, reading(verify, salvage, is_read_twice))
        return
    reader = FileReader(file, name_of(file))
    with naming_file(reader.name):
        result = _core.read_stream(reader, reading(verify, salvage))
        yield result
    reader.move_to(result.size)


@contextmanager
def address_of(
    file: Path | _core.Address,
    options: StorageOptions,
    find: Callable[[Path, StorageOptions], _core.Address] = resolve,
) -> Iterator[_core.Address]:
    """Within the block, the transfers of a URL show their progress on a terminal."""
    address = file if isinstance(file, _core.Address) else find(file, options)
    if not is_url(file) or sys.stderr is None or not sys.stderr.isatty():
        yield address
        return
    bar = _core.ProgressBar(functools.partial(print, end="", file=sys.stderr, flush=True))
    try:
        yield bar.watch(address)
    finally:
        bar.finish()
