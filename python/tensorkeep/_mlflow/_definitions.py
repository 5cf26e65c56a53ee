"""Classes and functions that no other process can import, logged with the model as code."""

from __future__ import annotations

import io
import pickle
import re
import sys
from pathlib import Path
from typing import Any

import cloudpickle

from tensorkeep import _api, _core
from tensorkeep._errors import MismatchError, UnsavableError
from tensorkeep._names import dotted_name, is_class, look_up

DEFINITIONS = "definitions.pth"
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


class Definitions:
    """Collects those of a notebook, of the running script and from inside functions."""

    def __init__(self, is_script_logged: bool) -> None:
        self._is_script_logged = is_script_logged
        self._values: dict[str, Any] = {}
        self._names: dict[int, tuple[str, str]] = {}

    def __bool__(self) -> bool:
        return bool(self._values)

    @property
    def are_all_named(self) -> bool:
        """Whether a loader could do without them, by defining them again."""
        return all(look_up(name) is value for name, value in self._values.items())

    def name(self, value: Any) -> tuple[str, str] | None:
        """The module and the name to save `value` under, or None if it can be imported."""
        if id(value) in self._names:
            return self._names[id(value)]
        module, qualname = value.__module__, value.__qualname__
        if look_up(dotted_name(value)) is value:
            if module != "__main__" or self._is_script_logged:
                return None
        elif module == "__main__" or "<" in qualname:
            qualname = "_".join([*re.findall(r"\w+", qualname), str(len(self._values))])
        else:
            return None
        self._values[f"{module}.{qualname}"] = value
        self._names[id(value)] = module, qualname
        return module, qualname

    def pickled(self) -> bytes:
        buffer = io.BytesIO()
        try:
            _Pickler(buffer).dump(self._values)
        except Exception as error:
            raise UnsavableError(
                _core.printable(f"cannot log the code of {', '.join(self._values)}: {error}"),
                remedy="Move it to the top level of a module, and put that in code_paths",
            ) from error
        return buffer.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if not is_class(value) or reduced is NotImplemented or len(reduced) < 3:
            return reduced
        # The last argument but one identifies the class. With it, a load in this process, as
        # log_model makes, would replace the live class's methods by copies with frozen globals.
        make, arguments, *rest = reduced
        return make, (*arguments[:-2], None, arguments[-1]), *rest


def write_definitions(pickled: bytes, folder: Path) -> None:
    _api.save({"python": _PYTHON, "cloudpickle": pickled}, folder / DEFINITIONS)


def run_definitions(folder: Path) -> dict[str, Any]:
    """The logged classes and functions by name. This runs their code, so it needs trust_code."""
    logged = _api.load(folder / DEFINITIONS, weights_only=True)
    if logged["python"] != _PYTHON:
        raise MismatchError(
            _core.printable(
                f"its classes were logged as the bytecode of Python {logged['python']}"
            ),
            remedy="Load it with that version, or define them and load without trust_code",
        )
    definitions: dict[str, Any] = pickle.loads(logged["cloudpickle"])
    return definitions
