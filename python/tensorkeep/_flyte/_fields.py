"""Tensors, modules and checkpoints as fields of dataclasses.

Both engines give a whole dataclass to mashumaro, and never ask a field's transformer. So mashumaro
is taught to store such a field as a blob, and to keep `{"uri": ..., "format": ...}` in its place.
"""

from __future__ import annotations

import functools
import uuid
from collections.abc import Callable
from typing import Any

import msgpack
from mashumaro.core.meta.types.common import ValueSpec
from mashumaro.core.meta.types.pack import PackerRegistry
from mashumaro.core.meta.types.unpack import UnpackerRegistry
from mashumaro.jsonschema import schema

from tensorkeep._errors import MismatchError
from tensorkeep._flyte._host import Host
from tensorkeep._flyte._types import Kind, kind_of

_hosts: list[tuple[Callable[[], bool], Callable[[], Host]]] = []


def add_host(is_running: Callable[[], bool], make: Callable[[], Host]) -> None:
    _hosts.append((is_running, make))


def uri_in(packed: bytes) -> str:
    """The blob of a field that the engine has cut out of its dataclass, as `outputs.field` does."""
    return _uri_of(msgpack.loads(packed))


def _uri_of(field: object) -> str:
    if not isinstance(field, dict) or not isinstance(field.get("uri"), str):
        raise MismatchError(f"expected a reference to a blob, but got a {type(field).__name__}")
    return str(field["uri"])


def _host() -> Host:
    return next((make for is_running, make in _hosts if is_running()), _hosts[0][1])()


def _pack(kind: Kind, annotation: Any, value: object) -> dict[str, str]:
    return {"uri": _host().put(value, annotation), "format": kind.format}


def _unpack(kind: Kind, annotation: Any, field: Any) -> Any:
    uri = _uri_of(field)
    # A Union tries each variant in turn, and this spares it the downloads.
    if field.get("format") != kind.format:
        raise MismatchError(f"expected a {kind.format} blob, but got a {field.get('format')}")
    return _host().get(uri, annotation)


def _expression(convert: Callable[[Kind, Any, Any], Any], spec: ValueSpec) -> str | None:
    kind = kind_of(spec.origin_type)
    if kind is None:
        return None
    # Inside a container, annotated_type may be the container's.
    is_own = getattr(spec.annotated_type, "__origin__", None) is spec.type
    annotation = spec.annotated_type if is_own else spec.type
    name = f"tensorkeep_{uuid.uuid4().hex}"
    spec.builder.ensure_object_imported(functools.partial(convert, kind, annotation), name)
    return f"{name}({spec.expression})"


def _schema(instance: schema.Instance, context: Any) -> Any:
    if kind_of(instance.origin_type) is None:
        return None
    return schema.get_schema(instance.derive(type=dict[str, str]), context)


# After a field's own serializer, and before the rules for dataclasses and mappings.
PackerRegistry._registry.insert(1, functools.partial(_expression, _pack))
UnpackerRegistry._registry.insert(1, functools.partial(_expression, _unpack))
schema.Registry._registry.insert(1, _schema)
