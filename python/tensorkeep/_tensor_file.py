"""A file's tensors by name, read on demand."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Self

from tensorkeep import _core
from tensorkeep._errors import about
from tensorkeep._graph._build import materialize
from tensorkeep._io import _files
from tensorkeep._io._urls import StorageOptions
from tensorkeep._trust._policy import Policy

if TYPE_CHECKING:
    from torch import Tensor

    from tensorkeep._torch._devices import MapLocation


class TensorFile(Mapping[str, "Tensor"]):
    """What `tensorkeep.open` returns. Each look-up reads, verifies and returns a new tensor.

    Attributes:
        metadata: The text that describes the file, as safetensors' `__metadata__` does.
    """

    __module__ = "tensorkeep"

    def __init__(
        self, f: _files.File, map_location: MapLocation, verify: bool, options: StorageOptions
    ) -> None:
        self._name = _files.name_of(f)
        self._map_location = map_location
        with _files.parsed(f, verify, options) as (root, _):
            self._nodes: dict[str, _core.Node] | None = _core.named_tensors(root)
            self.metadata = _core.metadata(root)

    def __getitem__(self, path: str) -> Tensor:
        node = self._open_nodes()[path]
        with about(self._name):
            alone = _core.plain_values(node, {path: node})
            tensor: Tensor = materialize(alone, Policy(), self._map_location)[path]
        return tensor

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


def open(
    f: _files.File,
    map_location: MapLocation = None,
    *,
    verify: bool = True,
    storage_options: StorageOptions = None,
) -> TensorFile:
    """A read-only mapping of every tensor in any file, by dotted path. No class is needed."""
    return TensorFile(f, map_location, verify, storage_options)
