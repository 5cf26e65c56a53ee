"""Time zones' part of the table of data types. One that is saved by name is looked up again."""

from __future__ import annotations

import datetime
import importlib.util
import pkgutil
from collections.abc import Callable
from typing import Any

from tensorkeep._names import MISSING, class_attribute
from tensorkeep._trust._instances import set_field
from tensorkeep._trust._recipe import Recipe, expect, expect_plain, taking

_TRANSITION = "dateutil.tz.tz._ttinfo"


def recipe(name: str) -> Recipe | None:
    if name not in _RECIPE_MAKERS or not importlib.util.find_spec(name.partition(".")[0]):
        return None
    return _RECIPE_MAKERS[name](pkgutil.resolve_name(name))


def constant(name: str) -> Any:
    return MISSING


def _named(find: Callable[..., Any]) -> Recipe:
    return Recipe(taking(find, str, int, bool, type(None)))


def _with_rules(cls: Any) -> Recipe:
    """dateutil saves the rules themselves, and the name of their file, which is not opened."""
    base = datetime.tzinfo if issubclass(cls, datetime.tzinfo) else object

    def set_state(zone: Any, state: Any) -> None:
        expect_plain(state, datetime.timedelta, pkgutil.resolve_name(_TRANSITION))
        for name, value in expect(state, dict).items():
            if callable(class_attribute(cls, expect(name, str))):
                raise ValueError("it has an attribute that hides one of its methods")
            set_field(zone, name, value)

    return Recipe(lambda *source: base.__new__(cls), set_state)


_RECIPE_MAKERS = {
    "zoneinfo.ZoneInfo._unpickle": _named,
    **{f"pytz.{name}": _named for name in ("_p", "_UTC", "FixedOffset")},
    **{
        f"dateutil.tz.tz.{name}": _with_rules for name in ("tzfile", "tzlocal", "tzoffset", "tzutc")
    },
    _TRANSITION: _with_rules,
}
