"""A file's tensors by name, read on demand."""

from __future__ import annotations

import functools
import io
import os
import pathlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast

from tensorkeep import _core
from tensorkeep._errors import CorruptError, Error, naming_file
from tensorkeep._io import _files
from tensorkeep._io._urls import StorageOptions
from tensorkeep._loading import materialize
from tensorkeep._trust._policy import Policy

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from tensorkeep._torch._devices import MapLocation


class TensorInfo(NamedTuple):
    """What a file says of a tensor. A dtype that torch does not have is given by its name."""

    shape: torch.Size
    dtype: torch.dtype | str
    device: str
    layout: str
    nbytes: int


class TensorSlice:
    """A tensor in a file. Indexing it reads only what the index covers."""

    def __init__(self, file: TensorFile, path: str) -> None:
        self._file, self._path = file, path
        self.shape, self.dtype = file.info(path)[:2]

    def __getitem__(self, index: Any) -> Tensor:
        return self._file._read_part(self._path, index)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<tensorkeep slice of {self._path!r}, {self.dtype} {list(self.shape)}>"


class TensorFile(Mapping[str, "Tensor"]):
    """What `tensorkeep.open` returns. Each look-up reads, verifies and returns a new tensor.

    Attributes:
        metadata: The text that describes the file, as safetensors' `__metadata__` does.
        lost: After a salvage, the paths of the tensors that are not whole, and so are left out.
    """

    __module__ = "tensorkeep"

    def __init__(
        self,
        f: _files.File,
        map_location: MapLocation,
        verify: bool,
        options: StorageOptions,
        salvage: bool,
    ) -> None:
        self._salvage = salvage
        self._name = _files.name_of(f)
        self._map_location, self._verify, self._options = map_location, verify, options
        self._reader = _core.TensorReader(functools.partial(_allocator_for, map_location))
        way_back = _way_back_to(f)
        with _files.parsed(f, verify, options, salvage) as file:
            self._nodes: dict[str, _core.Node] | None = _core.named_tensors(file.root)
            self.metadata, self.lost, self._version = file.metadata, file.lost, file.version
        # A store's latest step may be another by the time that a copy of this opens it.
        if (
            isinstance(way_back, str)
            and file.step is not None
            and not way_back.endswith(f"@{file.step}")
        ):
            way_back = f"{way_back.rstrip('/')}/@{file.step}"
        self._way_back = way_back

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as a spawned worker gets, opens the file again and checks that it is the same."""
        self._open_nodes()
        way_back = self._way_back
        if way_back is None:
            raise TypeError(f"{self._name} cannot be opened again, so call tk.open in the worker")
        file = way_back if isinstance(way_back, str) else way_back.copy()
        options = self._map_location, self._verify, self._options, self._salvage
        return _open_again, (self._version, file, *options)

    def __getitem__(self, path: str) -> Tensor:
        node = self._open_nodes()[path]
        try:
            tensor = self._reader.read(node, path)
            if tensor is None:
                values = _core.plain_values(node, {path: node})
                tensor = materialize(values, Policy(), self._map_location)[path]
        except Error:
            with naming_file(self._name):  # Entering it takes as long as reading a small tensor.
                raise
        return cast("Tensor", tensor)

    def info(self, path: str) -> TensorInfo:
        """The shape and dtype of a tensor, for which no data is read."""
        import torch

        saved = self._open_nodes()[path].tensor
        assert saved is not None
        dtype = vars(torch).get(saved.dtype)
        dtype = dtype if isinstance(dtype, torch.dtype) else saved.dtype
        return TensorInfo(torch.Size(saved.shape), dtype, saved.device, saved.layout, saved.nbytes)

    def slice(self, path: str) -> TensorSlice:
        """As in `f.slice("embedding.weight")[10:20]`, which reads those rows alone."""
        return TensorSlice(self, path)

    def _read_part(self, path: str, index: Any) -> Tensor:
        from tensorkeep._torch._slices import read_index

        node = self._open_nodes()[path]
        if not (saved := node.tensor) or not saved.is_plain:
            whole = self[path]
            return (whole.to_dense() if "sparse" in str(whole.layout) else whole)[index]

        def read(parts: list[list[tuple[int, int, int]]]) -> list[Tensor]:
            views = _core.parts_of(node, parts)
            if len(parts) == 1 and (part := self._reader.read(views.pairs[0][1], path)) is not None:
                return [cast("Tensor", part)]
            return list(materialize(views, Policy(), self._map_location).values())

        with naming_file(self._name):
            return read_index(saved.shape, index, read)

    def __contains__(self, path: object) -> bool:
        return path in self._open_nodes()

    def __iter__(self) -> Iterator[str]:
        return iter(self._open_nodes())

    def __len__(self) -> int:
        return len(self._open_nodes())

    def __repr__(self) -> str:
        state = "closed" if self._nodes is None else f"{len(self)} tensors"
        return f"<tensorkeep.TensorFile {self._name}, {state}>"

    def close(self) -> None:
        """Let go of the file. Tensors that were read stay valid."""
        self._nodes = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open_nodes(self) -> dict[str, _core.Node]:
        if self._nodes is None:
            raise ValueError(f"{self._name} is closed")
        return self._nodes


def _allocator_for(map_location: MapLocation, layout: _core.BufferLayout) -> object:
    from tensorkeep._torch._buffers import cpu_allocator

    return cpu_allocator(layout, map_location)


class _InMemory(NamedTuple):
    stream: io.BytesIO
    start: int

    def copy(self) -> io.BytesIO:
        return io.BytesIO(self.stream.getvalue()[self.start :])


def _way_back_to(f: Any) -> str | _InMemory | None:
    """What another process can open, whatever its working folder."""
    if type(f) is io.BytesIO:
        return _InMemory(f, f.tell())
    if type(f) in (io.FileIO, io.BufferedReader) and f.seekable() and f.tell() == 0:
        f = f.name
    if not _files.is_path(f):
        return None
    return os.fsdecode(f) if _files.is_url(f) else str(pathlib.Path(os.fsdecode(f)).absolute())


def _open_again(version: str, *arguments: Any) -> TensorFile:
    file = TensorFile(*arguments)
    if file._version != version:
        raise CorruptError(
            "it has been replaced since it was opened", file=file._name, remedy="Open it again"
        )
    return file


def open(
    f: _files.File,
    map_location: MapLocation = None,
    *,
    verify: bool = True,
    salvage: bool = False,
    storage_options: StorageOptions = None,
) -> TensorFile:
    """A read-only mapping of every tensor in any file, by dotted path. No class is needed.

    With `salvage`, a truncated or damaged file gives the tensors that are whole, and `lost` names
    the rest. All of the file is then read and checked first.
    """
    return TensorFile(f, map_location, verify, storage_options, salvage)
