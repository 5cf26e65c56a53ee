"""Paths, URLs and file objects, in the forms that the core takes."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any, NamedTuple, TypeAlias, TypeGuard

from tensorkeep import _core
from tensorkeep._errors import about
from tensorkeep._io import _urls
from tensorkeep._io._remote import Upload, without_secrets
from tensorkeep._io._streams import Reader, Writer
from tensorkeep._io._urls import StorageOptions, is_url

Path: TypeAlias = "str | bytes | os.PathLike[Any]"
File: TypeAlias = "Path | IO[bytes] | io.IOBase"


class Parsed(NamedTuple):
    root: _core.Node
    format: str


def is_path(file: object) -> TypeGuard[Path]:
    return isinstance(file, str | bytes | os.PathLike)


def name_of(file: File) -> str:
    """The file's name for messages."""
    name = file if is_path(file) else getattr(file, "name", None)
    if not is_path(name):
        return f"<{type(file).__name__}>"
    return _core.printable(without_secrets(name) if is_url(name) else os.fsdecode(name))


def locate(path: Path, options: StorageOptions) -> bytes | _urls.Location:
    return _urls.locate(path, options) if is_url(path) else os.fsencode(path)


@contextmanager
def sink(file: File, options: StorageOptions = None) -> Iterator[bytes | Writer | Upload]:
    place = locate(file, options) if is_path(file) else Writer(file)
    if isinstance(place, _urls.Location):
        with place.progress:
            yield place.create()
    else:
        yield place


@contextmanager
def parsed(file: File, verify: bool, options: StorageOptions = None) -> Iterator[Parsed]:
    """Parse a file. Errors inside the block name it, and a file object ends up just past it."""
    place = locate(file, options) if is_path(file) else Reader(file, name_of(file))
    with about(name_of(file)), ExitStack() as stack:
        if isinstance(place, _urls.Location):
            stack.enter_context(place.progress)
            root, format, size = _core.read(place.find(), bool(verify))
        else:
            root, format, size = _core.read(place, bool(verify))
        yield Parsed(root, format)
    if isinstance(place, Reader):
        place.move_to(size)
