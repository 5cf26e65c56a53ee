"""From a model's folder to its module. This decides whether logged code is run."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from mlflow.exceptions import MlflowException
from torch import nn

from tensorkeep import _core, _torch_settings
from tensorkeep._errors import UntrustedError, naming_file
from tensorkeep._io import _files
from tensorkeep._mlflow import _layout, _program
from tensorkeep._mlflow._code import LoggedCode
from tensorkeep._mlflow._definitions import run_definitions
from tensorkeep._mlflow._module import Choices, Rebuilder

_MLFLOWS_SWITCHES = ("MLFLOW_ALLOW_MODEL_CODE_EXECUTION", "MLFLOW_ALLOW_PICKLE_DESERIALIZATION")


def load(folder: Path, uri: str, choices: Choices, trust_code: bool) -> nn.Module:
    """It changes `choices`."""
    ours, code = _layout.flavors_in(folder).get(_layout.FLAVOR), LoggedCode(folder / _layout.CODE)
    program = _program_in(folder, ours)
    has_definitions = bool(ours and ours.get("definitions"))
    has_code = bool(program or has_definitions or (folder / _layout.CODE).exists())
    if trust_code and has_code:
        _require_mlflows_leave()
    with naming_file(_core.printable(uri)):
        if program and not trust_code:
            raise UntrustedError(
                "its model is a TorchScript or torch.export program, which is code",
                remedy="Pass trust_code=True to run it, or read its weights with load_state_dict",
            )
        code.check_against_imported(choices.cls.__module__ if choices.cls else None)
        if trust_code:
            code.make_importable()
        if trust_code and has_definitions and not _torch_settings.forces_weights_only():
            definitions = run_definitions(folder)
            choices.trusted += definitions
            choices.rename = definitions | choices.rename
    if program:
        code.import_modules((ours or {}).get("imports", ()))
        return _program.run_program(program, choices.map_location)

    if ours and trust_code:
        choices.trusted += ours["trusted"]
    if ours and ours["main_module"] not in (None, code.name_of_main()):
        choices.rename.setdefault("__main__", ours["main_module"])
    rebuilder = Rebuilder(choices, code if trust_code else None)
    try:
        if ours is None:
            return rebuilder.from_pickle(_layout.stock_file(folder)).eval()
        return rebuilder.from_structure(folder, ours["model_module"], ours["model_class"]).eval()
    except UntrustedError as error:
        if has_code and not trust_code and "trust_code" not in str(error):
            error._add_remedy("To run the code that was logged with it, pass trust_code=True")
        raise


def _program_in(folder: Path, ours: dict[str, Any] | None) -> Path | None:
    if ours is not None:
        name = ours.get("program")
        return folder / name if name in (_program.SCRIPTED, _program.EXPORTED) else None
    file = _layout.stock_file(folder)
    if file.suffix == ".pt2":
        return file
    with _files.parsed(file, True) as parsed:
        return file if parsed.is_torchscript else None


def _require_mlflows_leave() -> None:
    for name in _MLFLOWS_SWITCHES:
        if os.environ.get(name, "true").lower() not in ("true", "1"):
            raise MlflowException(f"Running the code of this model is disallowed by {name}")
