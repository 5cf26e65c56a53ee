"""torch.distributed.checkpoint's StorageReader and load planner, over the core's shards."""

from __future__ import annotations

import dataclasses
import functools
import io
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata as described
from torch.distributed.checkpoint._traverse import set_element
from torch.futures import Future

from tensorkeep import _core
from tensorkeep._dcp._writer import CheckpointId, InFolder, finished
from tensorkeep._errors import CorruptError, MismatchError, naming_file
from tensorkeep._graph._weights import dense_read, require_data_or_own
from tensorkeep._io import _background, _files, _urls
from tensorkeep._loading import materialize
from tensorkeep._torch import _devices
from tensorkeep._torch._buffers import dtype_name, dtype_named
from tensorkeep._torch._targets import Ties
from tensorkeep._trust._policy import Policy
from tensorkeep._trust._resolver import package_names

_MOST_OPEN_SHARDS = 64


class LoadPlanner(dcp.DefaultLoadPlanner):
    """The default planner, but values other than tensors are loaded without running their code.

    A nested one may hold data, the classes that the state dict has already, and what is `trusted`.

    Args:
        trusted: As in `tk.load`. So too `imports`. The rest are `DefaultLoadPlanner`'s.
    """

    def __init__(
        self, *args: Any, trusted: Iterable[object] = (), imports: Iterable[str] = (), **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._make_policy = _policy_maker(trusted, imports)

    def set_up_planner(self, state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        # Now, because DCP is about to replace all objects by None.
        self._own_values = list(_values_besides_tensors(state_dict))
        super().set_up_planner(state_dict, *args, **kwargs)

    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        _load_value(self, read_item, value, self._make_policy(), self._own_values)


class StorageReader(InFolder, dcp.StorageReader):
    """Reads our checkpoints and those of DCP's own file writer, without running their code.

    Args:
        path: A folder or an fsspec URL. `checkpoint_id` overrides it.
        storage_options: For the fsspec file system of a URL.
        trusted: As in `tk.load`. So too `imports`.
        verify: Check the checksums that the files have.
    """

    def __init__(
        self,
        path: CheckpointId = None,
        *,
        storage_options: _urls.StorageOptions = None,
        trusted: Iterable[object] = (),
        imports: Iterable[str] = (),
        verify: bool = True,
    ) -> None:
        super().__init__(path, storage_options)
        self._make_policy, self._verify = _policy_maker(trusted, imports), verify

    def read_metadata(self) -> dcp.Metadata:
        # DCP's own `load` knows nothing of a background save to this folder.
        _background.settle(os.fsdecode(self._path or ""))
        with naming_file(self._name()):
            self._checkpoint = _core.ShardedCheckpoint(self._folder(), bool(self._verify))
        items = self._checkpoint.items()
        self._places = {
            (item.key, tuple(chunk.offsets)): _ChunkPlace(chunk.shard, item_index, chunk_index)
            for item_index, item in enumerate(items)
            for chunk_index, chunk in enumerate(item.chunks)
        }
        with naming_file(self._name()):
            entries = {item.key: _describe(item) for item in items}
        return dcp.Metadata(entries, planner_data={item.key: tuple(item.path) for item in items})

    def set_up_storage_reader(
        self, metadata: dcp.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        pass

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        return dataclasses.replace(plan, storage_data=self._checkpoint.checksum)

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        if len({plan.storage_data for plan in plans}) > 1:
            raise CorruptError(
                "the ranks see different checkpoints", file=self._name(), remedy="Load it again"
            )
        return plans

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        by_shard: dict[str, list[dcp.ReadItem]] = {}
        for item in sorted(plan.items, key=lambda item: item.storage_index.fqn):
            by_shard.setdefault(self._place(item).shard, []).append(item)
        groups = list(by_shard.values())
        with naming_file(self._name()):
            for start in range(0, len(groups), _MOST_OPEN_SHARDS):
                self._read([*itertools.chain(*groups[start : start + _MOST_OPEN_SHARDS])], planner)
        return finished(None)

    def _place(self, item: dcp.ReadItem) -> _ChunkPlace:
        key = item.storage_index.fqn
        try:
            return self._places[key, tuple(item.storage_index.offset or ())]
        except KeyError:
            raise MismatchError(f"it has no such part of {key!r}") from None

    def _box(self, item: dcp.ReadItem) -> _core.Box:
        place = self._place(item)
        return _core.Box(place.item, place.chunk, item.storage_offsets, item.lengths)

    def _read(self, items: list[dcp.ReadItem], planner: dcp.LoadPlanner) -> None:
        root = self._checkpoint.open([self._box(item) for item in items])
        # Another planner may lend the same buffer for each tensor in turn.
        can_batch = _is_default(planner, "resolve_tensor", "transform_tensor", "commit_tensor")
        batch: list[_Copy] = []
        for item, (_, node) in zip(items, root.pairs, strict=True):
            if node.tensor is None:
                self._read_value(item, io.BytesIO(node.scalar), planner)
                continue
            target = planner.resolve_tensor(item).detach()
            if target.shape != item.lengths or target.is_meta:
                raise MismatchError(f"{node.place()} has no memory of its shape to go to")
            copy = _Copy(item.storage_index.fqn, node, target)
            if can_batch and node.tensor.is_plain and _devices.is_fillable(target):
                batch.append(copy)
            else:
                self._read_tensor(item, copy)
                planner.commit_tensor(item, target)
        _fill(_check(batch))

    def _read_value(self, item: dcp.ReadItem, data: io.BytesIO, planner: dcp.LoadPlanner) -> None:
        if _is_default(planner, "load_bytes"):
            _load_value(planner, item, data, self._make_policy(), None)
        else:
            planner.load_bytes(item, data)

    def _read_tensor(self, item: dcp.ReadItem, copy: _Copy) -> None:
        info, target = copy.saved.tensor, copy.target
        if info is None or not info.is_plain:
            whole = _build(_core.copy_as_root(copy.saved), self._make_policy(), target, "cpu")
            for dim, (offset, length) in enumerate(
                zip(item.storage_offsets, item.lengths, strict=True)
            ):
                whole = whole if length == whole.size(dim) else whole.narrow(dim, offset, length)
            target.copy_(whole.detach())
            return
        _check([copy])
        if _devices.is_fillable(target):
            _fill([copy])
        else:
            staged = torch.empty(copy.target.shape, dtype=dtype_named(info.dtype), device="cpu")
            _fill([copy._replace(target=staged)])
            copy.target.copy_(staged)


class _ChunkPlace(NamedTuple):
    shard: str
    item: int
    chunk: int


def _describe(item: _core.Item) -> described.STORAGE_TYPES:
    if item.dtype is None:
        return described.BytesStorageMetadata()
    chunks = [
        described.ChunkStorageMetadata(torch.Size(chunk.offsets), torch.Size(chunk.sizes))
        for chunk in item.chunks
    ]
    properties = described.TensorProperties(dtype_named(item.dtype))
    return described.TensorStorageMetadata(properties, torch.Size(item.shape), chunks)


class _Copy(NamedTuple):
    key: str
    saved: _core.Node
    target: torch.Tensor


def _check(copies: list[_Copy]) -> Iterable[_Copy]:
    """Check ties and ranges. Returns the copies that are needed: one of each tie."""
    ties = Ties()
    numbered = [(ties.number(copy.target), copy) for copy in copies]
    _core.check_assignments(
        [
            _core.Assignment(key, saved, dtype_name(target.dtype), tie)
            for tie, (key, saved, target) in numbered
        ]
    )
    return dict(numbered).values()


def _values_besides_tensors(value: object) -> Iterator[object]:
    if isinstance(value, dict) or type(value) in (list, tuple):
        members: Any = value.values() if isinstance(value, dict) else value
        for member in members:
            yield from _values_besides_tensors(member)
    elif not isinstance(value, torch.Tensor):
        yield value


def _policy_maker(trusted: Iterable[object], imports: Iterable[str]) -> Callable[[], Policy]:
    """A policy serves one value."""
    return functools.partial(Policy, list(trusted), imports=package_names(imports))


def _build(root: _core.Node, policy: Policy, own: object, map_location: str | None) -> Any:
    """A value that takes the place of `own`, and goes to a `load_state_dict` next."""
    require_data_or_own(policy.beyond_data(root), [own])
    return materialize(root, policy, map_location)


def _fill(copies: Iterable[_Copy]) -> None:
    requests = []
    for _, saved, target in copies:
        torch.autograd.graph.increment_version(target)
        requests.append(dense_read(saved, target))
    _core.read_into(requests)


def _is_default(planner: dcp.LoadPlanner, *methods: str) -> bool:
    stock = dcp.DefaultLoadPlanner
    return all(getattr(type(planner), name, None) is getattr(stock, name) for name in methods)


def _load_value(
    planner: Any, item: dcp.ReadItem, data: io.BytesIO, policy: Policy, own: object
) -> None:
    key = item.dest_index.fqn
    data.name = repr(key)
    with _files.parsed(data, True) as file:
        if planner.flatten_state_dict and len(planner.mappings[key]) == 1:
            # It is no part of an object's state, and goes to the caller alone.
            value = materialize(file.root, policy)
        else:
            value = _build(file.root, policy, own, None)
    if planner.flatten_state_dict:
        set_element(planner.original_state_dict, planner.mappings[key], value)
    else:
        planner.state_dict[key] = value
