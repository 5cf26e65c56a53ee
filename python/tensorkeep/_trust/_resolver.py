"""The one place where a name from a file becomes a Python object."""

from __future__ import annotations

import importlib
import pkgutil
import sys
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

from tensorkeep._names import MISSING, dotted_name, is_class, look_up


class Refusal(Exception):
    """Why `name` cannot be used. Without a name, another refusal already covers it."""

    def __init__(self, name: str | None = None, advice: str = "") -> None:
        self.name, self.advice = name, advice


class NotImported(Refusal):
    """A refusal that naming its package in `imports=` would lift."""

    def __init__(self, name: str) -> None:
        super().__init__(name, "is not imported")


class Resolver:
    """Applies the caller's `rename`, `trusted` and `imports`, and imports nothing else."""

    def __init__(
        self, trusted: Iterable[Any], rename: Mapping[str, Any] | None, imports: Iterable[str] = ()
    ) -> None:
        self._packages = package_names(imports)
        self._failed_imports: dict[str, Exception] = {}
        if isinstance(trusted, bool | str) or is_class(trusted):
            raise TypeError("trusted takes a list of classes, functions or dotted names")
        self._trusted: dict[str, Any] = {}
        for entry in trusted:
            if isinstance(entry, str):
                self._trusted.setdefault(entry, look_up(entry))
            elif hasattr(entry, "__qualname__"):
                self._trusted[dotted_name(entry)] = entry
            else:
                raise TypeError(f"trusted takes classes, functions or dotted names, not {entry!r}")
        self._rename = dict(rename or {})

    def add_rename(self, name: str, target: object) -> None:
        self._rename.setdefault(name, target)

    def current_name(self, name: str) -> str:
        """What the caller says that `name` is called now."""
        prefix = name
        while prefix and prefix not in self._rename:
            prefix = prefix.rpartition(".")[0]
        if not prefix:
            return name
        target = self._rename[prefix]
        if not isinstance(target, str):
            target = target.__name__ if isinstance(target, ModuleType) else dotted_name(target)
        return str(target) + name[len(prefix) :]

    def find(self, name: str) -> Any:
        """What `name` stands for among the imported modules, or MISSING."""
        target = self._rename.get(name, "")
        return look_up(self.current_name(name)) if isinstance(target, str) else target

    @property
    def may_import(self) -> bool:
        return bool(self._packages)

    def import_if_allowed(self, name: str, module: str) -> None:
        """Import the module that `name` was saved from, if it is in the caller's packages."""
        if not self._packages or self.find(name) is not MISSING:
            return
        module = self.current_name(module)
        is_inside = any(f"{module}.".startswith(f"{package}.") for package in self._packages)
        if is_inside and is_importable(module) and module not in self._failed_imports:
            try:
                importlib.import_module(module)
            except Exception as error:
                self._failed_imports[module] = error

    def is_trusted(self, name: str) -> bool:
        if name in self._trusted or self.current_name(name) in self._trusted:
            return True
        found = self.find(name)
        return found is not MISSING and any(found is value for value in self._trusted.values())

    def trusts_any(self, names: Iterable[str]) -> bool:
        return bool(self._trusted) and any(map(self.is_trusted, names))

    def trusted(self, name: str) -> Any:
        """What `name` stands for if the caller trusts it, importing it if need be, or MISSING."""
        if not self._trusted or not self.is_trusted(name):
            return MISSING
        found, current = self.find(name), self.current_name(name)
        if not isinstance(self._rename.get(name, ""), str):
            return found
        given = self._trusted.get(current, MISSING)
        if given is not MISSING or found is not MISSING:
            return found if given is MISSING else given
        try:
            return pkgutil.resolve_name(current)
        except (ImportError, AttributeError, ValueError) as error:
            advice = f"is trusted, but cannot be imported ({error}). If it has moved, pass rename="
            raise Refusal(current, advice) from error

    def imported(self, name: str, module: str) -> Any:
        """What `name` stands for. It must be imported, and a class must really have that name."""
        found, current = self.find(name), self.current_name(name)
        if found is MISSING:
            module = self.current_name(module)
            if error := self._failed_imports.get(module):
                advice = f"cannot be imported ({error}). If it has moved, pass rename="
                raise Refusal(current, advice)
            if module not in sys.modules and is_importable(module):
                raise NotImported(current)
            raise Refusal(
                current,
                f"is not in {module}. Define it there, or pass rename={{'{name}': ItsClass}}",
            )
        if is_class(found) and name not in self._rename and dotted_name(found) != current:
            raise Refusal(
                current,
                f"is only another name for {dotted_name(found)}. If that is the class you mean, "
                f"pass rename={{'{name}': {found.__name__}}}",
            )
        return found


def package_names(imports: Iterable[str]) -> list[str]:
    """The caller's `imports=`, checked."""
    if not isinstance(imports, bool | str) and all(map(is_importable, names := list(imports))):
        return names
    raise TypeError('imports takes a list of the names of packages, as in ["transformers"]')


def is_importable(module: object) -> bool:
    """Importing a `__main__` would run a program."""
    parts = module.split(".") if isinstance(module, str) else [""]
    return all(part.isidentifier() and part != "__main__" for part in parts)
