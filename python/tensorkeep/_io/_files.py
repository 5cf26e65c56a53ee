"""Paths, URLs and file objects, in the forms that the core takes."""

from __future__ import annotations

import functools
import io
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any, TypeAlias, TypeGuard

from tensorkeep import _core
from tensorkeep._errors import naming_file
from tensorkeep._io._streams import FileReader, FileWriter
from tensorkeep._io._urls import StorageOptions, resolve_url

Path: TypeAlias = "str | bytes | os.PathLike[Any]"
File: TypeAlias = "Path | IO[bytes] | io.IOBase"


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
    return _core.resolve(os.fsencode(path), functools.partial(resolve_url, options=options))


def write(
    root: _core.Node,
    file: File | _core.Address,
    options: StorageOptions = None,
    metadata: Mapping[str, str] | None = None,
    format: str | None = None,
) -> None:
    if is_path(file) or isinstance(file, _core.Address):
        with _address_of(file, options) as address:
            _core.write(root, address, metadata or {}, format)
    else:
        _core.write_stream(root, FileWriter(file, name_of(file)), metadata or {}, format)


@contextmanager
def parsed(
    file: File | _core.Address, verify: bool, options: StorageOptions = None
) -> Iterator[_core.File]:
    """Parse a file. Errors inside the block name it, and a file object ends up just past it."""
    if is_path(file) or isinstance(file, _core.Address):
        with _address_of(file, options) as address, naming_file(address.label):
            yield _core.read(address, bool(verify))
        return
    reader = FileReader(file, name_of(file))
    with naming_file(reader.name):
        result = _core.read_stream(reader, bool(verify))
        yield result
    reader.move_to(result.size)


@contextmanager
def _address_of(file: Path | _core.Address, options: StorageOptions) -> Iterator[_core.Address]:
    """Within the block, the transfers of a URL show their progress on a terminal."""
    address = file if isinstance(file, _core.Address) else resolve(file, options)
    if not is_url(file) or sys.stderr is None or not sys.stderr.isatty():
        yield address
        return
    bar = _core.ProgressBar(functools.partial(print, end="", file=sys.stderr, flush=True))
    try:
        yield bar.watch(address)
    finally:
        bar.finish()
