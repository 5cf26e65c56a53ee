"""What a server installs before it loads a logged model."""

from __future__ import annotations

import functools
import importlib.metadata
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import mlflow
import yaml

from tensorkeep._mlflow._wheel import own_wheel

LOADER = "tensorkeep.mlflow"
_REQUIREMENTS, _CONSTRAINTS, _CONDA = "requirements.txt", "constraints.txt", "conda.yaml"
# By name, or as the last part of a path or URL.
_NAMES_US = re.compile(r"(^|/)tensorkeep($|[\s\[=<>~!@;#]|-\d|\.git)", re.IGNORECASE)
# Such as +cpu, which no index has.
_LOCAL_LABEL = re.compile(r"(?<=\d)\+[\w.]+$")

_distributions_by_package = functools.cache(importlib.metadata.packages_distributions)


def pinned(distribution: str) -> str:
    return _LOCAL_LABEL.sub("", f"{distribution}=={importlib.metadata.version(distribution)}")


def is_installed(package: str) -> bool:
    return package in sys.stdlib_module_names or package in _distributions_by_package()


def write_pyfunc(folder: Path, **options: Any) -> None:
    """MLflow's own part of a model: its code, example, environment and `MLmodel`."""
    # A uv project's lock file would stand in for the requirements, and has no wheel of ours.
    mlflow.pyfunc.save_model(str(folder), LOADER, uv_project_path=folder, **options)


def infer_requirements(folder: Path, packages: Iterable[str], extra: Any) -> None:
    """Require `packages`, whatever a new process imports to load the model, and `extra`."""
    by_package = _distributions_by_package()
    named = [pinned(name) for package in packages for name in by_package.get(package, ())]
    imported = mlflow.models.infer_pip_requirements(str(folder), "tensorkeep", named)
    imported = [_LOCAL_LABEL.sub("", line) for line in imported]
    # The name tensorkeep on PyPI is not ours.
    found = sorted(line for line in {*named, *imported} if not _NAMES_US.search(line))
    extra = Path(extra).read_text().splitlines() if isinstance(extra, str) else extra or ()
    with tempfile.TemporaryDirectory() as scratch:
        write_pyfunc(Path(scratch), pip_requirements=[*found, *extra])
        for name in (_REQUIREMENTS, _CONSTRAINTS, _CONDA):
            if Path(scratch, name).exists():
                shutil.copyfile(Path(scratch, name), folder / name)


def add_own_wheel(folder: Path) -> None:
    """Unless the caller's requirements say where tensorkeep comes from."""
    requirements = (folder / _REQUIREMENTS).read_text().splitlines()
    if any(map(_NAMES_US.search, requirements)):
        return
    wheel = own_wheel()
    path = f"wheels/{wheel.name}"
    (folder / "wheels").mkdir()
    (folder / path).write_bytes(wheel.content)
    (folder / _REQUIREMENTS).write_text("\n".join([*requirements, path]))
    conda = yaml.safe_load((folder / _CONDA).read_text())
    for entry in conda["dependencies"]:
        if isinstance(entry, dict) and "pip" in entry:
            entry["pip"].append(path)
    (folder / _CONDA).write_text(yaml.safe_dump(conda))
