"""What the command does, as functions. docs/reference.md lists the fields of their results."""

from __future__ import annotations

import contextlib
import functools
import io
import json
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, overload

from tensorkeep import _core, _keywords
from tensorkeep._graph._reduce import capture
from tensorkeep._io import _files
from tensorkeep._io._files import Path
from tensorkeep._io._urls import StorageOptions
from tensorkeep._keywords import Patterns
from tensorkeep._loading import materialize
from tensorkeep._trust._policy import Policy, require_data

if TYPE_CHECKING:
    import torch


class Report(dict[str, Any]):
    """The command's JSON, with its fields as attributes too. It prints as the command does."""

    def __init__(self, fields: str, text: str) -> None:
        super().__init__(json.loads(fields))
        self._text = text

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"{name!r} is not one of the fields, which are {list(self)}")
        return self[name]

    def __repr__(self) -> str:
        return self._text.rstrip("\n") or super().__repr__()


class Outline(Report):
    """What `show` gives. A notebook draws it."""

    def __init__(self, fields: str, text: str, draw: Callable[[], str]) -> None:
        super().__init__(fields, text)
        self._repr_html_ = functools.cache(draw)

    def __reduce__(self) -> tuple[Any, ...]:
        return Report, (json.dumps(self), self._text)


class Verdict(Report):
    """It is true unless something is damaged or could not be checked."""

    def __bool__(self) -> bool:
        is_checked = not any("cause" in file for file in self.get("files", ()))
        return is_checked and not self["damaged"]


class Differences(Report):
    """It is true if there are any."""

    def __bool__(self) -> bool:
        return not self["same"]


def show(
    f: object,
    *,
    all: bool = False,
    sizes: bool = False,
    stats: bool = False,
    storage_options: StorageOptions = None,
) -> Outline:
    """What a file or a value holds. Only `stats` reads tensor data.

    Args:
        all: Fold no layers, and hide no settings.
        sizes: Say where the bytes go, in place of the tree.
    """
    options = _core.ShowOptions(all, sizes, stats)
    with _file_or_value(f, storage_options) as root:
        draw = functools.partial(_core.render_html, root, stats)
        outline = Outline(_core.show_json(root, options), _core.show_text(root, options), draw)
        if stats and not _files.is_path(f):  # It may be closed or changed before it is drawn.
            outline._repr_html_()
    return outline


def verify(f: Path, *, storage_options: StorageOptions = None) -> Verdict:
    """Read every byte of a file, a store or a folder. Damage is in the result, and not raised."""
    with _files.address_of(f, storage_options) as address:
        return Verdict(*_core.verify(address))


def diff(
    before: object,
    after: object,
    *,
    key: str | None = None,
    weights: bool = False,
    include: Patterns = None,
    exclude: Patterns = None,
    rename_keys: Mapping[str, str] | None = None,
    storage_options: StorageOptions = None,
) -> Differences:
    """Compare two files or values, in bounded memory.

    `include`, `exclude` and `rename_keys` are as in `load_state_dict`, and need only match
    on one side.

    Args:
        key: The path of the part to compare in each.
        weights: Compare just their state dicts, as `load_state_dict` finds them.
    """
    conversion = _core.Conversion(key, weights, _keywords.selection())
    roots = []
    for side in (before, after):
        with _file_or_value(side, storage_options) as root:
            roots.append(_core.converted(root, conversion))
    selection = _keywords.selection(include, exclude, rename_keys)
    return Differences(*_core.diff(roots[0], roots[1], selection))


def convert(
    source: Path,
    destination: Path,
    *,
    key: str | None = None,
    weights: bool = False,
    include: Patterns = None,
    exclude: Patterns = None,
    rename_keys: Mapping[str, str] | None = None,
    dtype: torch.dtype | str | None = None,
    allow_overflow: bool = False,
    format: Literal["torch", "safetensors"] | None = None,
    max_shard_size: int | str | None = None,
    salvage: bool = False,
    storage_options: StorageOptions = None,
) -> Report:
    """Rewrite a file or a model's folder, in bounded memory. The keywords are those of
    `load_state_dict`, `save` and `open`, and:

    Args:
        weights: Keep just the state dict.
        allow_overflow: Cast a value that is too large for `dtype` as torch does.
    """
    selection = _keywords.selection(include, exclude, rename_keys)
    name = _keywords.dtype_name(dtype)
    conversion = _core.Conversion(key, weights, selection, name, allow_overflow)
    output, reading = _keywords.output(format, max_shard_size), _files.reading(True, salvage)
    origin = _files.resolve(source, storage_options)
    with _files.address_of(destination, storage_options) as target:
        return Report(*_core.convert(origin, target, conversion, output, reading))


@overload
def average(inputs: Iterable[Path], destination: Path, **options: Any) -> Report: ...
@overload
def average(
    inputs: Iterable[Path], destination: None = None, **options: Any
) -> OrderedDict[str, Any]: ...
def average(  # type: ignore[misc]
    inputs: Iterable[Path],
    destination: Path | None = None,
    *,
    key: str | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    rename_keys: Mapping[str, str] | None = None,
    dtype: torch.dtype | str | None = None,
    allow_overflow: bool = False,
    format: Literal["torch", "safetensors"] | None = None,
    max_shard_size: int | str | None = None,
    storage_options: StorageOptions = None,
) -> Report | OrderedDict[str, Any]:
    """The mean of the weights in several files or steps, summed as doubles in bounded memory.

    What is not a float, such as a counter, is the last input's. The result is saved to
    `destination`, or without one returned as a state dict. The keywords are those of `convert`.
    """
    if _files.is_path(inputs):
        raise TypeError("average takes a list of files")
    addresses = [_files.resolve(path, storage_options) for path in inputs]
    if not addresses:
        raise ValueError("there is nothing to average")
    selection = _keywords.selection(include, exclude, rename_keys)
    conversion = _core.Conversion(key, True, selection, _keywords.dtype_name(dtype), allow_overflow)
    if destination is not None:
        output, reading = _keywords.output(format, max_shard_size), _files.reading(True)
        with _files.address_of(destination, storage_options) as target:
            return Report(*_core.average(addresses, target, conversion, output, reading))
    mean, policy = _core.open_average(addresses, conversion, _files.reading(True)), Policy()
    require_data(policy.beyond_data(mean))
    weights: OrderedDict[str, Any] = materialize(mean, policy, "cpu")
    return weights


@contextlib.contextmanager
def _file_or_value(given: object, options: StorageOptions) -> Iterator[_core.Node]:
    if _files.is_path(given) or isinstance(given, io.IOBase):
        with _files.parsed(given, True, options) as file:
            yield file.root
    else:
        yield capture(given)
