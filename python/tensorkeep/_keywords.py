"""Checks the callers' keywords, and turns them into the core's options."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from tensorkeep import _core
from tensorkeep._errors import UnsavableError

Patterns: TypeAlias = str | Iterable[str] | None

_PLAIN_PICKLES = ("pickle", "_pickle")
_PICKLES_OF_CODE = ("dill", "cloudpickle")


def selection(
    include: Patterns = None, exclude: Patterns = None, rename_keys: Mapping[str, str] | None = None
) -> _core.Selection:
    included, excluded = ([p] if isinstance(p, str) else list(p or ()) for p in (include, exclude))
    if include is not None and not included:
        raise ValueError("include= is empty, so nothing would be taken")
    return _core.Selection(included, excluded, dict(rename_keys or {}))


def dtype_name(dtype: object) -> str | None:
    return None if dtype is None else str(dtype)


def output(
    format: str | None, max_shard_size: int | str | None = None, is_zip: bool = True
) -> _core.Output:
    if format not in (None, "torch", "safetensors"):
        raise ValueError(f'format must be "torch" or "safetensors", not {format!r}')
    size = None if max_shard_size is None else str(max_shard_size)
    return _core.Output(format if is_zip or format == "safetensors" else "legacy", size)


def stores_code(pickle_module: Any) -> bool:
    """Whether it is a pickle that stores classes as code. Raises for one that we cannot stand in
    for, since its classes would have to be run."""
    name = "pickle" if pickle_module is None else getattr(pickle_module, "__name__", None)
    if name not in (*_PLAIN_PICKLES, *_PICKLES_OF_CODE):
        raise ValueError(
            "pickle_module must be pickle, dill or cloudpickle, because tensorkeep runs no Pickler "
            "or Unpickler. To find classes that have moved, load with rename="
        )
    return name in _PICKLES_OF_CODE


def refuse_script_definition(definition: Any) -> None:
    """For `capture`, when the caller counts on a pickle that would store it as code."""
    if definition.__module__ == "__main__":
        raise UnsavableError(
            f"this pickle_module would store the code of {definition.__qualname__}, and "
            "tensorkeep stores only its name",
            remedy="Move it to a module, or leave pickle_module out",
        )
