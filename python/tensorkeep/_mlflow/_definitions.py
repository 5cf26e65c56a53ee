"""Classes and functions that no other process can import, logged with the model as code."""

from __future__ import annotations

import io
import os
import pickle
import re
import sys
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
from torch import nn

from tensorkeep import _api, _core
from tensorkeep._errors import MismatchError, UnsavableError
from tensorkeep._names import dotted_name, is_class, look_up

DEFINITIONS = "definitions.pth"
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_SECRET = re.compile(r"(TOKEN|SECRET|PASSWORD|KEY)(_|$)", re.IGNORECASE)
_SHORTEST_SECRET = 12


class Definitions:
    """Collects those of a notebook, of the running script and from inside functions."""

    def __init__(self, model: nn.Module, is_script_logged: bool) -> None:
        self.imports: set[str] = set()  # The modules that the pickled code needs.
        self._model = model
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
        pickler = _Pickler(buffer, self._model)
        try:
            pickler.dump(self._values)
        except MismatchError:
            raise
        except Exception as error:
            raise UnsavableError(
                _core.printable(f"cannot log the code of {', '.join(self._values)}: {error}"),
                remedy="Move it to the top level of a module, and put that in code_paths",
            ) from error
        self.imports = pickler.imports
        _refuse_secrets(pickled := buffer.getvalue())
        return pickled


def _refuse_secrets(pickled: bytes) -> None:
    """The globals that the code uses go with it, to all who can read the model."""
    for name, value in os.environ.items():
        if (
            _SECRET.search(name)
            and len(value) >= _SHORTEST_SECRET
            and os.fsencode(value) in pickled
        ):
            raise UnsavableError(
                f"its code holds the value of {_core.printable(name)}, which would be logged",
                remedy="Read os.environ where the value is used, and not into a global",
            )


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, model: nn.Module) -> None:
        super().__init__(file)
        self.imports: set[str] = set()
        parts = (*model.named_modules(), *model.named_parameters(), *model.named_buffers())
        self._parts = {id(part): f"model.{name}".rstrip(".") for name, part in parts}

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._parts:
            raise MismatchError(
                f"the model's code reaches {self._parts[id(value)]} through a global or a closure, "
                "so a loaded model would use a second copy of it",
                remedy="Reach it through self",
            )
        reduced = super().reducer_override(value)
        if isinstance(value, ModuleType):
            self.imports.add(value.__name__)
        elif reduced is NotImplemented and (is_class(value) or isinstance(value, FunctionType)):
            self.imports.add(value.__module__)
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
