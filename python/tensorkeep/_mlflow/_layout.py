"""The names in a model's folder. docs/formats/mlflow.md says what each holds."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from mlflow.models import Model

from tensorkeep import _core
from tensorkeep._errors import FormatError

MLMODEL = "MLmodel"
WEIGHTS = "state_dict.pth"
STRUCTURE = "structure.pth"
SUMMARY = "summary.html"
CODE = "code"

FLAVOR, VERSION = "tensorkeep", 2
STATE_DICT_FLAVOR, STATE_DICT_VERSION = "pytorch_state_dict", 1


def flavors_in(folder: Path) -> dict[str, Any]:
    file = folder / MLMODEL
    flavors: dict[str, Any] = Model.load(str(file)).flavors if file.exists() else {}
    version = flavors.get(FLAVOR, {}).get("version", VERSION)
    if version not in range(1, VERSION + 1):
        raise FormatError(
            _core.printable(f"{file}: its tensorkeep flavor is of version {version}"),
            remedy=f"This tensorkeep reads up to version {VERSION}, so upgrade it",
        )
    return flavors


def stock_file(folder: Path) -> Path:
    """The model that mlflow.pytorch saved there."""
    for name in ("model.pth", "model.pt2"):
        if (folder / "data" / name).exists():
            return folder / "data" / name
    if (folder / WEIGHTS).exists():
        cause = "it is a state dict, with no model. Load it with load_state_dict"
    else:
        cause = "it holds no PyTorch model or state dict"
    raise FormatError(cause, file=_core.printable(str(folder)))
