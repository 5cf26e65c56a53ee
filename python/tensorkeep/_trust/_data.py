"""The fixed table of data types, which load whatever is imported or trusted.

Each entry checks the types of its arguments, so that it calls nothing on an object of the file's
choice. Sets, bytes, OrderedDicts and tensors are not here: the core makes those.
"""

from __future__ import annotations

import argparse
import builtins
import collections
import datetime
import decimal
import fractions
import io
import os
import pathlib
import random
import re
import types
import uuid
from typing import Any

from tensorkeep._names import MISSING
from tensorkeep._trust import _data_zones, _instances
from tensorkeep._trust._recipe import Recipe, expect, expect_plain, python2_bytes, taking


def recipe(name: str) -> Recipe | None:
    """The recipe for instances of a data type, or None."""
    table = _library_table(name)
    return table.recipe(name) if table else _RECIPES.get(name)


def constant(name: str) -> Any:
    """The value of a name that is data itself, such as a dtype, or MISSING."""
    table = _library_table(name)
    return table.constant(name) if table else _CONSTANTS.get(name, MISSING)


def _library_table(name: str) -> Any:
    if name.startswith(("zoneinfo.", "pytz.", "dateutil.")):
        return _data_zones
    try:
        if name.startswith("torch."):
            from tensorkeep._trust import _data_torch

            return _data_torch
        if name.startswith("numpy."):
            from tensorkeep._trust import _data_numpy

            return _data_numpy
    except ImportError as error:
        error.add_note(f"The file holds values of {name.partition('.')[0]}, so install it.")
        raise
    return None


def _moment(cls: type[Any]) -> Recipe:
    def create(packed: Any, zone: Any = None) -> Any:
        # A tzinfo exists only if it is in these tables, or the caller trusted its class.
        zones = [zone] if issubclass(type(zone), datetime.tzinfo) else []
        expect(None if zones else zone, type(None))
        return cls(expect(python2_bytes(packed), bytes), *zones)

    return Recipe(create)


def _uuid(state: Any) -> uuid.UUID:
    safety = uuid.SafeUUID(expect_plain(state).get("is_safe"))
    return uuid.UUID(int=expect(state["int"], int), is_safe=safety)


def _deque(items: Any = (), maxlen: Any = None) -> collections.deque[Any]:
    return collections.deque(expect(items, tuple, list), expect(maxlen, int, type(None)))


def _fill_bytes_io(stream: io.BytesIO, state: Any) -> None:
    content, position, attributes = expect(state, tuple)
    if expect_plain(attributes):
        raise TypeError("it has attributes of its own")
    stream.write(expect(content, bytes))
    stream.seek(expect(position, int))


def _pattern(source: Any, flags: Any) -> re.Pattern[Any]:
    # re.DEBUG would print the pattern.
    return re.compile(expect(source, str, bytes), expect(flags, int) & ~re.DEBUG)


# A path from the other kind of system cannot be concrete here, but it can still be read.
_PATHS = {
    "Path": pathlib.Path,
    "PosixPath": pathlib.PurePosixPath if os.name == "nt" else pathlib.PosixPath,
    "WindowsPath": pathlib.WindowsPath if os.name == "nt" else pathlib.PureWindowsPath,
    "PurePosixPath": pathlib.PurePosixPath,
    "PureWindowsPath": pathlib.PureWindowsPath,
}

_RECIPES: dict[str, Recipe] = {
    "_io.BytesIO": Recipe(taking(io.BytesIO), _fill_bytes_io),
    "builtins.complex": Recipe(taking(complex, float, int)),
    "builtins.range": Recipe(taking(range, int)),
    "builtins.slice": Recipe(slice),
    "collections.Counter": Recipe(taking(collections.Counter, dict)),
    "collections.defaultdict": Recipe(
        lambda factory=None: collections.defaultdict(factory), add=_instances.add_natively
    ),
    "collections.deque": Recipe(_deque, add=_instances.add_natively),
    "argparse.Namespace": Recipe(taking(argparse.Namespace), _instances.set_attributes),
    "types.SimpleNamespace": Recipe(taking(types.SimpleNamespace), _instances.set_attributes),
    "datetime.date": _moment(datetime.date),
    "datetime.time": _moment(datetime.time),
    "datetime.datetime": _moment(datetime.datetime),
    "datetime.timedelta": Recipe(taking(datetime.timedelta, int)),
    "datetime.timezone": Recipe(taking(datetime.timezone, datetime.timedelta, str)),
    "decimal.Decimal": Recipe(taking(decimal.Decimal, str)),
    "fractions.Fraction": Recipe(taking(fractions.Fraction, int)),
    "re._compile": Recipe(_pattern),
    "uuid.UUID": Recipe(_uuid, takes_state=True),
    "random.Random": Recipe(
        taking(random.Random), lambda generator, state: generator.setstate(expect_plain(state))
    ),
    **{
        f"{module}.{name}": Recipe(taking(cls, str))
        for module in ("pathlib", "pathlib._local")
        for name, cls in _PATHS.items()
    },
}

# They occur as the factory of a defaultdict, or among a script's settings.
_BUILTINS = "bool bytes complex dict float frozenset int list set str tuple Ellipsis NotImplemented"
_CONSTANTS: dict[str, Any] = {
    **{f"builtins.{name}": getattr(builtins, name) for name in _BUILTINS.split()},
    "collections.OrderedDict": collections.OrderedDict,
    "collections.Counter": collections.Counter,
    "collections.deque": collections.deque,
}
