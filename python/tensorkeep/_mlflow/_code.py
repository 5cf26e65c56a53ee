"""The source code that is logged with a model, and the modules of the same names."""

from __future__ import annotations

import ast
import contextlib
import importlib
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from tensorkeep import _core
from tensorkeep._errors import MismatchError

# Logged files that have been importable, by path. MLflow may have deleted their folder since.
_offered: dict[str, bytes] = {}


class LoggedCode:
    """A model's folder of code, which need not exist."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files = {
            ".".join(path.relative_to(folder).with_suffix("").parts).removesuffix(".__init__"): path
            for path in sorted(folder.rglob("*.py"))
        }

    def defines(self, module: str | None) -> bool:
        return module in self._files

    def packages(self) -> set[str]:
        return {name.partition(".")[0] for name in self._files}

    def name_of_main(self) -> str | None:
        """The name under which the running script is logged, if it is."""
        return next((name for name in self._files if self._is_running_as(name, "__main__")), None)

    def check_against_imported(self, exempt: str | None) -> None:
        """Raise if a module that is already imported would stand in for different logged code."""
        differing = [
            name
            for name in self._files
            if name in sys.modules and name != exempt and not self._is_running_as(name, name)
        ]
        if differing:
            raise MismatchError(
                f"the imported {_core.printable(', '.join(differing))} differs from the code of "
                "that name that was logged with the model, so predictions could differ too. Load "
                "it with trust_code=True in a process that has not imported it, or pass cls= to "
                "choose the class as it is now"
            )

    def make_importable(self) -> None:
        if self._folder.is_dir() and sys.path[0] != str(self._folder):
            sys.path.insert(0, str(self._folder))
        _offered.update({os.path.abspath(path): path.read_bytes() for path in self._files.values()})
        importlib.invalidate_caches()

    def import_modules(self, names: Iterable[str]) -> None:
        """Import what a model needs, after `make_importable`."""
        for name in names:
            # The audit will say that a library is missing. A failure of logged code is its own.
            with contextlib.suppress(*([] if self.defines(name) else [ModuleNotFoundError])):
                importlib.import_module(name)

    def _is_running_as(self, logged: str, imported: str) -> bool:
        """Whether two modules have the same code, comments and layout aside."""
        file = getattr(sys.modules[imported], "__file__", None)
        if file is None or not file.endswith(".py"):
            return False
        running = _offered.get(os.path.abspath(file))
        if running is None and os.path.exists(file):
            running = Path(file).read_bytes()
        source = self._files[logged].read_bytes()
        if running is None or running == source:
            return running is not None
        try:
            return ast.dump(ast.parse(running)) == ast.dump(ast.parse(source))
        except SyntaxError:
            return False
