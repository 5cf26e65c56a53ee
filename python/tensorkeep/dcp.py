"""Sharded checkpoints through torch.distributed.checkpoint (DCP): atomic, verified and inert."""

from __future__ import annotations

import dataclasses
import functools
import operator
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, NamedTuple, SupportsFloat, SupportsIndex

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.stateful import Stateful

from tensorkeep import _core
from tensorkeep._dcp._reader import LoadPlanner, StorageReader
from tensorkeep._dcp._stager import stage
from tensorkeep._dcp._step_writer import StepWriter
from tensorkeep._dcp._writer import CheckpointId, StorageWriter
from tensorkeep._errors import Error
from tensorkeep._io import _background
from tensorkeep._io._urls import StorageOptions
from tensorkeep._store import Store
from tensorkeep._trust._resolver import package_names

__all__ = [
    "FileSystemReader",
    "FileSystemWriter",
    "LoadPlanner",
    "StorageReader",
    "StorageWriter",
    "async_save",
    "load",
    "save",
]

# DCP's names, so that changing the import is enough.
FileSystemReader, FileSystemWriter = StorageReader, StorageWriter

_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class _StepOptions(NamedTuple):
    store: Store | None
    step: SupportsIndex | None
    metrics: Mapping[str, SupportsFloat] | None
    overwrite: bool


def save(
    state_dict: dict[str, Any],
    *,
    checkpoint_id: CheckpointId = None,
    storage_writer: dcp.StorageWriter | None = None,
    storage_options: StorageOptions = None,
    store: Store | None = None,
    step: SupportsIndex | None = None,
    metrics: Mapping[str, SupportsFloat] | None = None,
    overwrite: bool = False,
    **options: Any,
) -> dcp.Metadata:
    """DCP's `save` with our writer. Every rank calls it, and `options` are DCP's.

    With `store`, it saves `step` there, and `metrics` and `overwrite` are as in `Store.save`.
    """
    in_store = _StepOptions(store, step, metrics, overwrite)
    writer = _writer(checkpoint_id, storage_writer, storage_options, in_store)
    # Two saves at once would mix their collectives, and remove each other's shards.
    _background.settle()
    with _background.reporting_earlier():
        return _save(state_dict, writer, checkpoint_id, options)


def async_save(
    state_dict: dict[str, Any],
    *,
    checkpoint_id: CheckpointId = None,
    storage_writer: dcp.StorageWriter | None = None,
    storage_options: StorageOptions = None,
    store: Store | None = None,
    step: SupportsIndex | None = None,
    metrics: Mapping[str, SupportsFloat] | None = None,
    overwrite: bool = False,
    **options: Any,
) -> Any:
    """DCP's `async_save` with our writer. It first waits for the one before it.

    Returns what DCP's does, which is a future unless the stager is asynchronous too.
    """
    in_store = _StepOptions(store, step, metrics, overwrite)
    writer = _writer(checkpoint_id, storage_writer, storage_options, in_store)
    has_own_staging = bool(options.keys() & {"async_stager", "async_checkpointer_type"})
    if store and has_own_staging:
        raise TypeError("a save to a store takes no async_stager or async_checkpointer_type")
    is_distributed = dist.is_available() and dist.is_initialized() and not options.get("no_dist")
    if is_distributed and options.get("process_group") is None:
        options["process_group"] = _group_for_saves(dist.group.WORLD)
    place = os.fsdecode(
        store.directory if store else checkpoint_id or getattr(writer, "_path", None) or ""
    )
    if not has_own_staging and isinstance(writer, StorageWriter | StepWriter):
        return _background.start(
            place, lambda: _staged_save(state_dict, writer, checkpoint_id, options)
        )
    response: Any = None

    def prepare() -> Callable[[], Any]:
        nonlocal response
        response = dcp.async_save(
            state_dict, checkpoint_id=checkpoint_id, storage_writer=writer, **options
        )
        upload: Future[Any] = getattr(response, "upload_completion", response)
        return _plain_errors()(upload.result)

    outcome = _background.start(place, prepare)
    if hasattr(response, "upload_completion"):
        return dataclasses.replace(response, upload_completion=outcome)
    return outcome


def load(
    state_dict: dict[str, Any],
    *,
    checkpoint_id: CheckpointId = None,
    storage_reader: dcp.StorageReader | None = None,
    planner: dcp.LoadPlanner | None = None,
    storage_options: StorageOptions = None,
    store: Store | None = None,
    step: SupportsIndex | None = None,
    trusted: Iterable[object] = (),
    imports: Iterable[str] = (),
    verify: bool = True,
    **options: Any,
) -> None:
    """DCP's `load` with our reader and planner. It fills `state_dict` in place.

    With `store`, it loads `step` from there, by default the latest. `trusted`, `imports` and
    `verify` are as in `tk.load`, and `options` are DCP's.
    """
    _background.settle()
    _check_place(store, step is not None, checkpoint_id or storage_reader or storage_options)
    trusted, imports = list(trusted), package_names(imports)
    if storage_reader and (storage_options or not verify):
        raise TypeError("pass storage_options and verify to the StorageReader")
    if (trusted or imports) and planner and (storage_reader or isinstance(planner, LoadPlanner)):
        raise TypeError(
            "with a planner of your own, pass trusted and imports to tensorkeep's LoadPlanner"
        )
    reader = storage_reader or _PatientReader(
        storage_options=storage_options, trusted=trusted, imports=imports, verify=verify
    )
    if isinstance(reader, _PatientReader) and store:
        reader.address = store._core.address(None if step is None else operator.index(step))
    # Afterwards, since a rank that raised first would leave the others waiting.
    with _background.reporting_earlier(), _plain_errors():
        dcp.load(
            state_dict,
            checkpoint_id=checkpoint_id,
            storage_reader=reader,
            planner=planner or LoadPlanner(trusted=trusted, imports=imports),
            **options,
        )


def _group_for_saves(world: Any) -> Any:
    """On the default group, the save's collectives would be paired with those of training."""
    if world not in _groups:
        _groups[world] = dist.new_group(backend="gloo")
    return _groups[world]


class _PatientReader(StorageReader):
    """DCP turns a failure to read the metadata into an AssertionError, so this raises it later."""

    address: _core.Address | None = None  # In place of a name.
    _failure: Exception | None = None

    def _name(self) -> str:
        return self.address.label if self.address else super()._name()

    def _folder(self) -> _core.Address:
        return self.address or super()._folder()

    def read_metadata(self) -> dcp.Metadata:
        try:
            return super().read_metadata()
        except Exception as error:
            self._failure = error
            return dcp.Metadata({})

    def set_up_storage_reader(
        self, metadata: dcp.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        if self._failure is not None:
            raise self._failure


def _check_place(store: Store | None, has_step_options: bool, other_place: object) -> None:
    if store is None and has_step_options:
        raise TypeError("step, metrics and overwrite are for a store")
    if store is not None and not isinstance(store, Store):
        raise TypeError(f"store must be a tensorkeep.Store, not {type(store).__name__}")
    if store and other_place:
        raise TypeError("with a store, pass no checkpoint_id, reader, writer or storage_options")


def _writer(
    folder: CheckpointId,
    given: dcp.StorageWriter | None,
    options: StorageOptions,
    in_store: _StepOptions,
) -> dcp.StorageWriter:
    store, step, metrics, overwrite = in_store
    _check_place(store, step is not None or bool(metrics) or overwrite, folder or given or options)
    if store:
        if step is None:
            raise TypeError("a save to a store needs a step")
        return StepWriter(store, step, metrics, overwrite)
    if given and options:
        raise TypeError("pass storage_options to the StorageWriter")
    return given or StorageWriter(storage_options=options)


def _save(
    state_dict: dict[str, Any],
    writer: dcp.StorageWriter,
    folder: CheckpointId,
    options: dict[str, Any],
) -> dcp.Metadata:
    try:
        with _plain_errors():
            metadata: dcp.Metadata = dcp.save(
                state_dict, checkpoint_id=folder, storage_writer=writer, **options
            )
    except BlockingIOError:
        # Another process has pruned what the step builds on, and every rank hears of it.
        if not isinstance(writer, StepWriter) or writer.is_self_contained:
            raise
        writer.is_self_contained = True
        return _save(state_dict, writer, folder, options)
    return metadata


def _staged_save(
    state_dict: dict[str, Any],
    writer: dcp.StorageWriter,
    folder: CheckpointId,
    options: dict[str, Any],
) -> Callable[[], dcp.Metadata]:
    """Copies the values, and returns what saves them."""
    group = options.get("process_group")
    if group is not None and torch.device("cpu") not in group._device_types:
        raise ValueError("a save in the background needs a process group for the CPU, such as gloo")
    states = {
        key: value.state_dict() if isinstance(value, Stateful) else value
        for key, value in state_dict.items()
    }
    return functools.partial(_save, stage(states), writer, folder, options)


@contextmanager
def _plain_errors() -> Iterator[None]:
    """DCP wraps the ranks' errors in one that `except Exception` does not catch."""
    try:
        yield
    except dcp.CheckpointException as wrapped:
        rank, (error, _) = min(wrapped.failures.items())
        if not isinstance(error, Error | OSError):
            raise
        error.add_note(f"Raised on rank {rank}.")
        raise error from None
