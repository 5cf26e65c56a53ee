"""Importing this makes tensors, modules and checkpoints native task types in flytekit."""

from __future__ import annotations

import functools
import os
import re
import sys
import threading
import traceback
from pathlib import Path
from typing import Annotated, Any, TypeAlias, TypeVar

from flytekit import FlyteContext, HashMethod, PythonFunctionTask
from flytekit.core.checkpointer import SyncCheckpoint
from flytekit.core.type_engine import TypeEngine, TypeTransformer, TypeTransformerFailedError

# This import registers flytekit's own transformers. Were it to come later, it would find its types
# taken, and every look-up of any type would fail.
from flytekit.extras.pytorch import PyTorchCheckpoint
from flytekit.interaction import click_types
from flytekit.models.core.types import BlobType
from flytekit.models.literals import Blob, BlobMetadata, Literal, Scalar
from flytekit.models.types import LiteralType

from tensorkeep._checkpoint import Checkpoint
from tensorkeep._flyte import _arguments, _fields, _types
from tensorkeep._flyte._host import (
    CheckpointUris,
    Host,
    failing_as,
    pointer_in,
    register_first,
    running_task,
)
from tensorkeep._flyte._types import KINDS, Kind, Options

__all__ = ["Hashed", "Options", "load_checkpoint", "save_checkpoint"]

T = TypeVar("T")

#: An output that later tasks cache by its content: `-> Hashed[torch.Tensor]`.
Hashed: TypeAlias = Annotated[T, HashMethod(_types.content_hash)]


def save_checkpoint(
    checkpoint: Checkpoint, options: Options | None = None, *, background: bool = False
) -> None:
    """Keep `checkpoint` for the running task's next attempt, in place of any earlier one.

    It must load with `options`, by default those that the task gave `load_checkpoint`. With
    `background` this returns once the tensors are copied, and the task ends after the save does.
    """
    _Flytekit().save_checkpoint(checkpoint, options, background)


def load_checkpoint(options: Options | None = None) -> Checkpoint | None:
    """The last checkpoint that this attempt or an earlier one saved, or None."""
    return _Flytekit().load_checkpoint(options or Options())


class _Flytekit(Host):
    def __init__(self, context: FlyteContext | None = None) -> None:
        self._context = context or FlyteContext.current_context()
        self._files = self._context.file_access

    def raw_prefix(self) -> str | None:
        prefix = str(self._files.raw_output_prefix)
        return None if prefix.startswith("flyte://") else prefix

    def upload(self, local: Path) -> str:
        destination = f"{self._files.raw_output_prefix.rstrip('/')}/{local.name}"
        return str(self._files.put_data(str(local), destination))

    def file_system(self, uri: str, anonymous: bool) -> Any:
        return self._files.get_filesystem_for_path(uri, anonymous=anonymous)

    def checkpoint_uris(self) -> CheckpointUris:
        # The file that the handle's own write() and read() use. Its restore() cannot tell a missing
        # checkpoint from a failed download, and never sees this attempt's.
        def file_in(folder: str) -> str:
            return f"{str(folder).rstrip('/')}/{SyncCheckpoint.TMP_DST_PATH}"

        handle = self._context.user_space_params.checkpoint
        previous = file_in(handle._checkpoint_src) if handle.prev_exists() else None
        own = file_in(handle._checkpoint_dest) + _local_map_element()
        return CheckpointUris(own, previous, self._pointer())

    def _pointer(self) -> str | None:
        task = self._context.user_space_params
        if not task.output_metadata_prefix or self._context.execution_state.is_local_execution():
            return None
        # Propeller puts each attempt's outputs in a folder named after its number.
        folder = re.sub(r"/\d+/?$", "", task.output_metadata_prefix)
        element = os.environ.get(os.environ.get("BATCH_JOB_ARRAY_INDEX_VAR_NAME", ""))
        return pointer_in(folder, task.execution_id.name, task.task_id.name, element)


def _local_map_element() -> str:
    """A suffix that tells apart the elements of a local map, which flytekit gives one handle.

    Only its loop knows which is running, and a task may call from a thread of its own.
    """
    frames = sys._current_frames()
    for thread in (threading.current_thread(), threading.main_thread()):
        for frame, _ in traceback.walk_stack(frames[thread.ident or 0]):
            is_flytekits = frame.f_globals.get("__name__", "").startswith("flytekit.")
            if is_flytekits and frame.f_code.co_name == "_raw_execute" and "i" in frame.f_locals:
                return f"-{frame.f_locals['i']}"
    return ""


class _Transformer(TypeTransformer):  # type: ignore[misc]
    def __init__(self, kind: Kind) -> None:
        super().__init__(kind.name, kind.base)
        self._blob_type = BlobType(kind.format, BlobType.BlobDimensionality.SINGLE)

    def get_literal_type(self, t: Any) -> LiteralType:
        return LiteralType(blob=self._blob_type)

    def guess_python_type(self, literal_type: LiteralType) -> Any:
        if literal_type.blob is None or literal_type.blob != self._blob_type:
            raise ValueError(f"{literal_type} is not a {self.name}")
        return self.python_type

    def assert_type(self, t: Any, v: object) -> None:
        with failing_as(TypeTransformerFailedError):
            _types.check(v, t)

    def to_literal(
        self, ctx: FlyteContext, python_val: object, python_type: Any, expected: LiteralType
    ) -> Literal:
        with failing_as(TypeTransformerFailedError):
            uri = _Flytekit(ctx).put(python_val, python_type)
        return Literal(scalar=Scalar(blob=Blob(BlobMetadata(self._blob_type), uri)))

    def to_python_value(self, ctx: FlyteContext, lv: Literal, expected_python_type: Any) -> Any:
        scalar = lv.scalar
        if not scalar or not (scalar.blob or scalar.binary):
            raise TypeTransformerFailedError(f"expected the blob of a {self.name}, but got {lv}")
        with failing_as(TypeTransformerFailedError):
            uri = scalar.blob.uri if scalar.blob else _fields.uri_in(scalar.binary.value)
            return _Flytekit(ctx).get(uri, expected_python_type)

    def to_html(self, ctx: FlyteContext, python_val: object, expected_python_type: Any) -> str:
        return _types.summary(python_val)


def _wait_for_saves_in(task_class: Any) -> None:
    execute = task_class.execute

    @functools.wraps(execute)
    def execute_and_wait(*args: Any, **kwargs: Any) -> Any:
        with running_task():
            return execute(*args, **kwargs)

    task_class.execute = execute_and_wait


def _register() -> None:
    _wait_for_saves_in(PythonFunctionTask)
    transformers = {kind.base: _Transformer(kind) for kind in KINDS}
    register_first(
        TypeEngine._REGISTRY, transformers | {PyTorchCheckpoint: transformers[Checkpoint]}
    )
    _fields.add_host(
        lambda: FlyteContext.current_context().execution_state.mode is not None, _Flytekit
    )
    _arguments.accept_paths(click_types, _Flytekit, lambda ctx: ctx.obj.is_remote)


_register()
