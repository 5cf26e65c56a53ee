"""The wording of an UntrustedError, which fits on a screen however many names it has."""

from __future__ import annotations

from collections.abc import Iterable

from tensorkeep import _core
from tensorkeep._errors import UntrustedError
from tensorkeep._trust._resolver import NotImported, Refusal

_MOST_LINES = 12


def untrusted(refusals: Iterable[Refusal], way_out: str) -> UntrustedError:
    """`way_out` is a call that needs none of the names."""
    by_name: dict[str, Refusal] = {}
    for refusal in refusals:
        if refusal.name is not None:
            by_name.setdefault(refusal.name, refusal)
    groups: dict[tuple[str, str], list[str]] = {}
    for name in sorted(by_name):
        groups.setdefault((_package_of(name), by_name[name].advice), []).append(name)

    lines = [_line(names, advice) for (_, advice), names in groups.items()]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = ["The error's .names has the rest"]
    listing = ".".join(f"\n  {_core.printable(line)}" for line in lines)
    remedy = f"{way_out} without any of them"
    packages = {_package_of(name) for name, why in by_name.items() if isinstance(why, NotImported)}
    if packages:
        remedy += (
            ".\nIf a class has moved, pass rename=. To have the rest imported, pass "
            + _core.printable(f"imports={sorted(packages)[:_MOST_LINES]}")
        )
    cause = f"it needs classes or functions that are not trusted:{listing}"
    return UntrustedError(cause, by_name, remedy=remedy)


def _package_of(name: str) -> str:
    return name.partition(".")[0]


def _line(names: list[str], advice: str) -> str:
    first, *others = names
    if not others:
        return f"{first} {advice}"
    company = others[0] if len(others) == 1 else f"{len(others)} more of {_package_of(first)}"
    return f"{first} (like {company}) {advice}"
