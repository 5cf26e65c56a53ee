"""torch.distributed.checkpoint's StorageWriter, over the core's shards."""

from __future__ import annotations

import abc
import io
import itertools
import os
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata as described
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from tensorkeep import _core
from tensorkeep._errors import UnsavableError, naming_file
from tensorkeep._graph._reduce import capture
from tensorkeep._io import _files, _urls
from tensorkeep._torch._buffers import dtype_name

T = TypeVar("T")
CheckpointId = str | os.PathLike[Any] | None


class InFolder:
    """It holds no connection, because an asynchronous save may pickle it for another process."""

    def __init__(self, path: CheckpointId, storage_options: _urls.StorageOptions) -> None:
        self._path, self._options = path, storage_options

    def reset(self, checkpoint_id: CheckpointId = None) -> None:
        self._path = checkpoint_id or self._path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[Any]) -> bool:
        return _files.is_path(checkpoint_id)

    def _name(self) -> str:
        return _files.name_of(self._path or "")

    def _folder(self) -> _core.Address:
        if not self._path:
            raise ValueError("name the checkpoint's folder with checkpoint_id")
        return _files.resolve_now(self._path, self._options)


class ShardWriter(dcp.StorageWriter):
    """Each rank writes one shard, and the coordinator then commits them with their catalog."""

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise ValueError("use_collectives=False leaves no one step that commits a checkpoint")

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return plan

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        if not plan.items:
            return finished([])
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        with naming_file(self._name()):
            values = [_savable(item, planner.resolve_data(item)) for item in plan.items]
            places = [_core.PiecePlace(item.index.fqn, _offsets(item)) for item in plan.items]
            shard, receipt = self._write_shard(rank, places, capture(values))
        results = []
        for item, value in zip(plan.items, values, strict=True):
            if isinstance(value, bytes):
                results.append(WriteResult(item.index, len(value), (shard, None, receipt)))
            else:
                # A planner may cast a tensor without saying so in its plan.
                dtype = dtype_name(value.dtype)
                results.append(
                    WriteResult(item.index, value.numel() * value.itemsize, (shard, dtype, receipt))
                )
        return finished(results)

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        shards, receipts = {}, {}
        dtypes: dict[str, str | None] = {}
        for result in itertools.chain(*results):
            key, (shard, dtype, receipt) = result.index.fqn, result.storage_data
            shards[key, tuple(result.index.offset or ())] = shard
            receipts[shard] = receipt
            if dtypes.setdefault(key, dtype) != dtype:
                raise UnsavableError(f"the ranks differ on the dtype of {key!r}", file=self._name())
        paths = metadata.planner_data if isinstance(metadata.planner_data, dict) else {}
        entries = metadata.state_dict_metadata
        items = []
        # The paths are in the state dict's order, and the entries in that of the ranks.
        for key in filter(entries.__contains__, dict.fromkeys([*paths, *entries])):
            entry, path = entries[key], paths[key] if isinstance(paths.get(key), tuple) else ()
            if isinstance(entry, described.TensorStorageMetadata):
                chunks = [
                    _core.Chunk(shards[key, tuple(c.offsets)], c.offsets, c.sizes)
                    for c in entry.chunks
                ]
                items.append(_core.Item(key, path, dtypes[key], entry.size, chunks))
            else:
                items.append(
                    _core.Item(key, path, None, (), [_core.Chunk(shards[key, ()], (), ())])
                )
        with naming_file(self._name()):
            self._commit(items, list(receipts.values()))

    @abc.abstractmethod
    def _name(self) -> str: ...

    @abc.abstractmethod
    def _write_shard(
        self, rank: int, places: list[_core.PiecePlace], values: _core.Node
    ) -> tuple[str, bytes]:
        """Returns the shard's name, and what else the coordinator must know of it."""

    @abc.abstractmethod
    def _commit(self, items: list[_core.Item], receipts: list[bytes]) -> None: ...


class StorageWriter(InFolder, ShardWriter):
    """Writes one checksummed safetensors file for each rank, and then the metadata.

    A checkpoint that is in the folder stays whole until that last step, and is then removed.

    Args:
        path: A folder or an fsspec URL that all ranks share. `checkpoint_id` overrides it.
        overwrite: If False, a checkpoint that is in the folder is an error.
        storage_options: For the fsspec file system of a URL.

    The other arguments are those of DCP's `FileSystemWriter`. They tune its own way of writing, and
    have no effect here.
    """

    def __init__(
        self,
        path: CheckpointId = None,
        single_file_per_rank: bool = True,
        sync_files: bool = True,
        thread_count: int = 1,
        per_thread_copy_ahead: int = 10_000_000,
        cache_staged_state_dict: bool = False,
        overwrite: bool = True,
        _extensions: Sequence[object] | None = None,
        serialization_format: object = None,
        *,
        storage_options: _urls.StorageOptions = None,
    ) -> None:
        if _extensions:
            raise ValueError("_extensions would make shards that no safetensors reader opens")
        super().__init__(path, storage_options)
        self._may_overwrite = overwrite

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        # No rank has begun to write yet.
        if not self._may_overwrite and self._folder().child(".metadata").status():
            raise UnsavableError("it holds a checkpoint, and overwrite=False", file=self._name())
        self._old_shards = _core.begin_save(self._folder())
        return plans

    def _write_shard(
        self, rank: int, places: list[_core.PiecePlace], values: _core.Node
    ) -> tuple[str, bytes]:
        return _core.write_shard(self._folder(), rank, places, values), b""

    def _commit(self, items: list[_core.Item], receipts: list[bytes]) -> None:
        _core.commit_shards(self._folder(), items, self._old_shards)


def _offsets(item: dcp.WriteItem) -> tuple[int, ...]:
    return tuple(item.tensor_data.chunk.offsets) if item.tensor_data else ()


def _savable(item: dcp.WriteItem, data: torch.Tensor | io.BytesIO) -> torch.Tensor | bytes:
    planned = item.tensor_data and item.tensor_data.chunk.sizes
    if planned != (None if isinstance(data, io.BytesIO) else data.shape):
        raise UnsavableError(f"the planner's data for {item.index.fqn!r} does not fit its plan")
    if isinstance(data, io.BytesIO):
        return data.getvalue()
    if data.is_meta:
        raise UnsavableError(f"{item.index.fqn!r} is on the meta device, and has no data")
    return data.detach()


def finished(value: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(value)
    return future
