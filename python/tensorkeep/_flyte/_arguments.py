"""Paths and URLs as the inputs of `pyflyte run` and `flyte run`."""

from __future__ import annotations

import contextlib
import dataclasses
import typing
from collections.abc import Callable
from types import ModuleType, NoneType, UnionType
from typing import Annotated, Any, get_args, get_origin

import click
from mashumaro.codecs import BasicDecoder

from tensorkeep._errors import Error
from tensorkeep._flyte import _types
from tensorkeep._flyte._host import Host
from tensorkeep._io import _files

_UNIONS = (typing.Union, UnionType)


def accept_paths(
    parameters: ModuleType, host: type[Host], is_remote: Callable[[Any], bool]
) -> None:
    """`parameters` is the engine's module of click types. `is_remote` is given click's context.

    An engine would make its own file type of the path, which no transformer can tell from a file
    that a task returned.
    """
    stock = parameters.literal_type_to_click_type

    def click_type(literal_type: Any, python_type: Any, *args: Any, **kwargs: Any) -> Any:
        paths = _Paths(click.UNPROCESSED, "path or URL", python_type, host, is_remote)
        if _types.kind_annotated(python_type):
            return paths
        if get_origin(python_type) in _UNIONS:
            union = stock(literal_type, python_type, *args, **kwargs)
            # The engine's type makes the option optional, but hides why a file cannot be loaded.
            choices = [choice for choice in get_args(python_type) if choice is not NoneType]
            if len(choices) == 1 and _types.kind_annotated(choices[0]):
                union.convert = paths.convert
            return union
        if _has_ours(python_type):
            parser = parameters.JsonParamType(list if get_origin(python_type) is list else dict)
            return _Paths(parser, "JSON with paths or URLs", python_type, host, is_remote)
        return stock(literal_type, python_type, *args, **kwargs)

    parameters.literal_type_to_click_type = click_type  # type: ignore[attr-defined]


def _has_ours(annotation: Any, outer: tuple[Any, ...] = ()) -> bool:
    if _types.kind_annotated(annotation):
        return True
    parts = _fields_of(annotation).values() or get_args(annotation)
    return any(_has_ours(part, (*outer, annotation)) for part in parts if part not in outer)


def _fields_of(annotation: Any) -> dict[str, Any]:
    if not dataclasses.is_dataclass(annotation) or not isinstance(annotation, type):
        return {}
    return {field.name: field.type for field in dataclasses.fields(annotation)} | _hints(annotation)


def _hints(cls: type[Any]) -> dict[str, Any]:
    # A class that was defined in a function may name others that cannot be found.
    with contextlib.suppress(NameError):
        return typing.get_type_hints(cls, include_extras=True)
    return {}


@dataclasses.dataclass
class _Paths(click.ParamType):  # type: ignore[type-arg]
    """Loads whatever `parser` leaves as text where the annotation has one of our types."""

    parser: click.ParamType[Any]
    name: str
    annotation: Any
    host: type[Host]
    is_remote: Callable[[Any], bool]

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        parsed = self.parser.convert(value, param, ctx)
        try:
            return self._load_within(parsed, self.annotation, ctx)
        except (Error, OSError) as error:
            self.fail(str(error), param, ctx)
        except (KeyError, TypeError, ValueError) as error:
            self.fail(f"it does not fit {self.annotation}: {error!r}", param, ctx)

    def _load_within(self, value: Any, annotation: Any, ctx: Any) -> Any:
        if kind := _types.kind_annotated(annotation):
            return self._load(value, annotation, kind, ctx)
        if not _has_ours(annotation):
            return BasicDecoder(annotation).decode(value)
        origin, parts, fields = get_origin(annotation), get_args(annotation), _fields_of(annotation)
        if origin is list and isinstance(value, list):
            return [self._load_within(item, parts[0], ctx) for item in value]
        if origin is dict and isinstance(value, dict):
            return {key: self._load_within(item, parts[1], ctx) for key, item in value.items()}
        if fields and isinstance(value, dict):
            return annotation(**{k: self._load_within(v, fields[k], ctx) for k, v in value.items()})
        if origin in (Annotated, *_UNIONS) and value is not None:
            return self._load_within(value, next(filter(_has_ours, parts)), ctx)
        return value

    def _load(self, value: Any, annotation: Any, kind: _types.Kind, ctx: Any) -> Any:
        # An engine gives the default of a dataclass as JSON, with its fields stored already.
        if type(value) is dict and value.get("format") == kind.format:
            value = value["uri"]
        if not isinstance(value, str):
            return value
        # It may be large, and this machine need not be able to read it.
        if _files.is_url(value) and self.is_remote(ctx):
            return _types.Reference(self.host().with_version(value), kind)
        return self.host().get(value, annotation)
