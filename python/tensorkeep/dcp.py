"""Sharded checkpoints through torch.distributed.checkpoint (DCP): atomic, verified and inert."""

from __future__ import annotations

import dataclasses
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from tensorkeep._dcp._reader import LoadPlanner, StorageReader
from tensorkeep._dcp._stager import Stager
from tensorkeep._dcp._writer import CheckpointId, StorageWriter
from tensorkeep._errors import Error
from tensorkeep._io import _background
from tensorkeep._io._urls import StorageOptions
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


def save(
    state_dict: dict[str, Any],
    *,
    checkpoint_id: CheckpointId = None,
    storage_writer: dcp.StorageWriter | None = None,
    storage_options: StorageOptions = None,
    **options: Any,
) -> dcp.Metadata:
    """DCP's `save` with our writer. Every rank calls it, and `options` are DCP's."""
    writer = _writer(storage_writer, storage_options)
    # Two saves at once would mix their collectives, and remove each other's shards.
    _background.settle()
    with _background.reporting_earlier(), _plain_errors():
        metadata: dcp.Metadata = dcp.save(
            state_dict, checkpoint_id=checkpoint_id, storage_writer=writer, **options
        )
    return metadata


def async_save(
    state_dict: dict[str, Any],
    *,
    checkpoint_id: CheckpointId = None,
    storage_writer: dcp.StorageWriter | None = None,
    storage_options: StorageOptions = None,
    **options: Any,
) -> Any:
    """DCP's `async_save` with our writer. It first waits for the one before it.

    Returns what DCP's does, which is a future unless the stager is asynchronous too.
    """
    writer = _writer(storage_writer, storage_options)
    if not options.keys() & {"async_stager", "async_checkpointer_type"} and isinstance(
        writer, StorageWriter
    ):
        options["async_stager"] = Stager()
    is_distributed = dist.is_available() and dist.is_initialized() and not options.get("no_dist")
    if is_distributed and options.get("process_group") is None:
        options["process_group"] = _group_for_saves(dist.group.WORLD)
    response: Any = None

    def prepare() -> Callable[[], Any]:
        nonlocal response
        response = dcp.async_save(
            state_dict, checkpoint_id=checkpoint_id, storage_writer=writer, **options
        )
        upload: Future[Any] = getattr(response, "upload_completion", response)
        return _plain_errors()(upload.result)

    folder = checkpoint_id or getattr(writer, "_path", None) or ""
    outcome = _background.start(os.fsdecode(folder), prepare)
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
    trusted: Iterable[object] = (),
    imports: Iterable[str] = (),
    verify: bool = True,
    **options: Any,
) -> None:
    """DCP's `load` with our reader and planner. It fills `state_dict` in place.

    `trusted`, `imports` and `verify` are as in `tk.load`, and `options` are DCP's.
    """
    _background.settle()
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

    _failure: Exception | None = None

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


def _writer(given: dcp.StorageWriter | None, options: StorageOptions) -> dcp.StorageWriter:
    if given and options:
        raise TypeError("pass storage_options to the StorageWriter")
    return given or StorageWriter(storage_options=options)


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
