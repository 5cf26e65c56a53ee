"""Importing this makes tensors, modules and checkpoints native task types in Flyte 2."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import io
import sys
from collections.abc import Awaitable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import flyte
import flyte.report
import flyte.storage
from flyte._context import internal_ctx
from flyte._task import AsyncFunctionTaskTemplate
from flyte.types import TypeEngine, TypeTransformer, TypeTransformerFailedError
from flyteidl2.core.literals_pb2 import Blob, BlobMetadata, Literal, Scalar
from flyteidl2.core.types_pb2 import BlobType, LiteralType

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

__all__ = ["Options", "load_checkpoint", "report", "save_checkpoint"]

T = TypeVar("T")


def save_checkpoint(
    checkpoint: Checkpoint, options: Options | None = None, *, background: bool = False
) -> None:
    """Keep `checkpoint` for the running task's next attempt, in place of any earlier one.

    It must load with `options`, by default those that the task gave `load_checkpoint`. With
    `background` this returns once the tensors are copied, and the task ends after the save does.
    """
    _Flyte2().save_checkpoint(checkpoint, options, background)


def load_checkpoint(options: Options | None = None) -> Checkpoint | None:
    """The last checkpoint that this attempt or an earlier one saved, or None."""
    return _Flyte2().load_checkpoint(options or Options())


def report(value: object, tab: str = "tensorkeep") -> None:
    """Add a summary of `value` to the report of a task that has `report=True`."""
    flyte.report.get_tab(tab).log(_types.summary(value))


def _wait_for(operation: Awaitable[T]) -> T:
    async def wait() -> T:
        return await operation

    # On a thread of its own, because this one may be running the engine's event loop.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(contextvars.copy_context().run, lambda: asyncio.run(wait())).result()


class _Flyte2(Host):
    def raw_prefix(self) -> str | None:
        context = internal_ctx()
        return context.raw_data.path if context.has_raw_data else None

    def upload(self, local: Path) -> str:
        from flyte.remote import upload_file

        return str(_wait_for(upload_file.aio(local))[1])

    def file_system(self, uri: str, anonymous: bool) -> Any:
        return flyte.storage.get_underlying_filesystem(path=uri, anonymous=anonymous)

    def checkpoint_uris(self) -> CheckpointUris:
        # The handle's own load() takes a failed download for "no checkpoint", and starts over.
        task = flyte.ctx()
        handle = task.checkpoint if task else None
        if not task or handle is None:
            raise RuntimeError("checkpoints are available only inside a running task")
        if task.mode == "local":
            # All tasks of a local run are given the same place, and all attempts too.
            return CheckpointUris(f"{handle.remote_destination}-{task.action.name}", None, None)
        pointer = pointer_in(task.run_base_dir, task.action.unique_id_str())
        return CheckpointUris(handle.remote_destination, handle.remote_source, pointer)


class _Transformer(TypeTransformer[Any]):
    def __init__(self, kind: Kind) -> None:
        super().__init__(kind.name, kind.base)
        self._blob_type = BlobType(format=kind.format, dimensionality=BlobType.SINGLE)

    def get_literal_type(self, t: Any) -> LiteralType:
        return LiteralType(blob=self._blob_type)

    def guess_python_type(self, literal_type: LiteralType) -> Any:
        if literal_type.blob != self._blob_type:
            raise ValueError(f"{literal_type} is not a {self.name}")
        return self.python_type

    def assert_type(self, t: Any, v: object) -> None:
        with failing_as(TypeTransformerFailedError):
            _types.check(v, t)

    async def to_literal(
        self, python_val: object, python_type: Any, expected: LiteralType
    ) -> Literal:
        host = _Flyte2()
        with failing_as(TypeTransformerFailedError):
            if host.raw_prefix() is None:
                # The upload to the control plane needs the loop that is running this.
                uri = await asyncio.to_thread(host.put, python_val, python_type)
            else:
                # On this thread, so that no other coroutine changes the value meanwhile.
                uri = host.put(python_val, python_type)
        blob = Blob(metadata=BlobMetadata(type=self._blob_type), uri=uri)
        digest = "" if type(python_val) is _types.Reference else _types.content_hash(python_val)
        return Literal(scalar=Scalar(blob=blob), hash=digest)

    async def to_python_value(self, lv: Literal, expected_python_type: Any) -> Any:
        scalar = lv.scalar
        if not (scalar.HasField("blob") or scalar.HasField("binary")):
            raise TypeTransformerFailedError(f"expected the blob of a {self.name}, but got {lv}")
        with failing_as(TypeTransformerFailedError):
            if scalar.HasField("binary"):
                # Without this plugin, Flyte 2 pickles the value into the literal.
                return _types.load(io.BytesIO(scalar.binary.value), expected_python_type)
            return await asyncio.to_thread(_Flyte2().get, scalar.blob.uri, expected_python_type)

    def to_html(self, python_val: object, expected_python_type: Any) -> str:
        return _types.summary(python_val)


def _keep_loop_free(transformer: Any) -> None:
    """A dataclass's fields are stored by plain calls, whose uploads need the engine's loop."""
    convert = transformer.to_literal

    async def to_literal(*args: Any, **kwargs: Any) -> Any:
        if _Flyte2().raw_prefix() is None:
            return await asyncio.to_thread(asyncio.run, convert(*args, **kwargs))
        return await convert(*args, **kwargs)

    transformer.to_literal = to_literal


def _wait_for_saves_in(task_class: Any) -> None:
    execute = task_class.execute

    @functools.wraps(execute)
    async def execute_and_wait(*args: Any, **kwargs: Any) -> Any:
        with running_task() as task:
            try:
                return await execute(*args, **kwargs)
            finally:
                if task.saves:
                    await asyncio.to_thread(task.wait)  # Other tasks go on meanwhile.

    task_class.execute = execute_and_wait


def _register() -> None:
    _wait_for_saves_in(AsyncFunctionTaskTemplate)
    _keep_loop_free(TypeEngine._DATACLASS_TRANSFORMER)
    register_first(TypeEngine._REGISTRY, {kind.base: _Transformer(kind) for kind in KINDS})
    _fields.add_host(lambda: internal_ctx().has_raw_data, _Flyte2)
    # The command imports the user's file. Nothing else needs its modules.
    if "flyte.cli" in sys.modules:
        from flyte.cli import _params

        _arguments.accept_paths(_params, _Flyte2, lambda ctx: not ctx.obj.run_args.local)


_register()
