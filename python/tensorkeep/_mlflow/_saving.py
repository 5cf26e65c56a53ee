"""The steps of saving a model's folder."""

from __future__ import annotations

import contextlib
import os
import shutil
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import mlflow
import torch
from mlflow.exceptions import MlflowException
from torch import nn

from tensorkeep import _api, _core
from tensorkeep._errors import UnsavableError
from tensorkeep._graph._reduce import capture
from tensorkeep._io import _files
from tensorkeep._mlflow import _environment, _layout, _module, _program
from tensorkeep._mlflow._code import LoggedCode
from tensorkeep._mlflow._definitions import DEFINITIONS, Definitions, write_definitions
from tensorkeep._mlflow._pyfunc import Predictor, to_arrays
from tensorkeep._names import dotted_name


@contextlib.contextmanager
def all_or_nothing(folder: Path) -> Iterator[None]:
    """For a folder that is empty or missing, and is so again after a failure."""
    existed = folder.exists()
    if existed and any(folder.iterdir()):
        raise MlflowException(
            f"Path '{folder}' already exists and is not empty", "RESOURCE_ALREADY_EXISTS"
        )
    try:
        yield
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        if existed:
            folder.mkdir(exist_ok=True)
        raise


def add_weights(state_dict: Mapping[Any, Any], folder: Path, model: Any, **options: Any) -> None:
    _api.save(state_dict, folder / _layout.WEIGHTS, **options)
    model.add_flavor(
        _layout.STATE_DICT_FLAVOR,
        version=_layout.STATE_DICT_VERSION,
        data=_layout.WEIGHTS,
        digest=_api.digest(state_dict),
        pytorch_version=str(torch.__version__),
    )


def add_structure(
    module: nn.Module,
    weights: Mapping[str, Any],
    init_kwargs: Mapping[str, Any] | None,
    folder: Path,
) -> tuple[dict[str, Any], set[str]]:
    """Returns its fields for the flavor, and the libraries that it names."""
    code, cls = LoggedCode(folder / _layout.CODE), _module.class_of(module)
    script = code.name_of_main()
    definitions = Definitions(module, is_script_logged=script is not None)
    class_name = ".".join(definitions.name(cls) or [dotted_name(cls)])
    structure = _module.structure_of(module, weights, init_kwargs, definitions.name)
    _files.write(structure, folder / _layout.STRUCTURE)
    fields = {
        "model_class": class_name,
        "model_module": cls.__module__,
        "main_module": script,
        "trusted": _module.names_needing_trust(structure),
        "definitions": DEFINITIONS if _add_definitions(definitions, folder) else None,
    }
    bases = [base.__module__ for base in cls.__mro__]
    packages = _packages_of([*_core.names_under(structure), *bases, *definitions.imports])
    packages -= code.packages()
    needed = [*definitions.imports, *([] if definitions.name(cls) else [cls.__module__])]
    for package in sorted((_packages_of(needed) & packages) - {"__main__", "tensorkeep"}):
        if not _environment.is_installed(package):
            warnings.warn(
                f"{cls.__name__} needs {package}, which a server will not have. "
                "Put its source in code_paths",
                stacklevel=3,
            )
    return fields, packages


def add_program(
    module: nn.Module, example: Any, signature: Any, folder: Path
) -> tuple[dict[str, Any], set[str]]:
    """Returns the same as `add_structure`."""
    if isinstance(module, torch.jit.ScriptModule):
        torch.jit.save(module, folder / _program.SCRIPTED)
        return {"program": _program.SCRIPTED}, {"torch"}
    with _evaluating(module):
        program = _program.export(module, example, signature)
    torch.export.save(program, folder / _program.EXPORTED)
    imports = sorted(_program.modules_of_containers(program.call_spec.out_spec))
    return {"program": _program.EXPORTED, "imports": imports}, _packages_of(["torch", *imports])


def add_summary(module: nn.Module, weights: Mapping[str, Any], folder: Path) -> None:
    page = _core.render_html_page(capture(weights), _module.class_of(module).__name__)
    (folder / _layout.SUMMARY).write_text(page, encoding="utf-8")


def parameter_counts(module: nn.Module) -> dict[str, int]:
    known = [p for p in module.parameters() if not nn.parameter.is_lazy(p)]
    return {
        "parameters": sum(p.numel() for p in known),
        "trainable_parameters": sum(p.numel() for p in known if p.requires_grad),
    }


def add_extra_files(uris: list[str] | None, folder: Path) -> dict[str, Any]:
    """Returns their field for the flavor."""
    if not uris:
        return {}
    if not isinstance(uris, list):
        raise TypeError("Extra files argument should be a list")
    (target := folder / "extra_files").mkdir()
    for uri in uris:
        mlflow.artifacts.download_artifacts(os.fspath(uri), dst_path=str(target))
    return {target.name: [{"path": f"{target.name}/{os.path.basename(uri)}"} for uri in uris]}


def split_example(example: Any) -> tuple[Any, dict[str, Any] | None]:
    """The data, with arrays for tensors, and the inference parameters."""
    has_params = isinstance(example, tuple) and len(example) == 2 and isinstance(example[1], dict)
    data, params = example if has_params else (example, None)
    return to_arrays(data) if isinstance(data, torch.Tensor | Mapping | tuple) else data, params


def infer_signature(module: nn.Module, data: Any, params: dict[str, Any] | None) -> Any:
    """None, with a warning, if the model does not take the example, as in MLflow's flavors."""
    try:
        with _evaluating(module):
            outputs = Predictor(module).predict(data, params)
        # MLflow has no schema for a tuple.
        is_described = not isinstance(outputs, tuple | list)
        return mlflow.models.infer_signature(data, outputs if is_described else None, params)
    except Exception as error:
        warnings.warn(f"no signature was inferred from input_example: {error!r}", stacklevel=3)
        return None


def _packages_of(names: Iterable[str]) -> set[str]:
    return {name.partition(".")[0] for name in names}


def _add_definitions(definitions: Definitions, folder: Path) -> bool:
    if not definitions:
        return False
    try:
        write_definitions(definitions.pickled(), folder)
    except UnsavableError as error:
        if not definitions.are_all_named:
            raise
        warnings.warn(f"only this script can load the model: {error}", stacklevel=4)
        return False
    return True


@contextlib.contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    # A frozen TorchScript module has no mode.
    modes = [(part, part.training) for part in module.modules() if hasattr(part, "training")]
    try:
        module.eval()
        yield
    finally:
        for part, training in modes:
            part.training = training
