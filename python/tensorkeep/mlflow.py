"""An MLflow flavor whose weights are a plain state dict. docs/mlflow.md is its manual."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import mlflow
import torch
import yaml
from mlflow import pyfunc
from mlflow.environment_variables import MLFLOW_DEFAULT_PREDICTION_DEVICE
from mlflow.models import Model
from mlflow.models.signature import _infer_signature_from_input_example
from mlflow.models.utils import _save_example
from mlflow.utils import environment, model_utils
from mlflow.utils.requirements_utils import _get_pinned_requirement
from torch import nn

from tensorkeep import _api, _core
from tensorkeep._errors import FormatError, naming_file
from tensorkeep._io import _files
from tensorkeep._mlflow import _module
from tensorkeep._mlflow._code import LoggedCode
from tensorkeep._mlflow._module import STRUCTURE, WEIGHTS, Rebuilder
from tensorkeep._mlflow._pyfunc import Predictor, to_arrays
from tensorkeep._names import dotted_name
from tensorkeep._torch._devices import MapLocation

__all__ = [
    "FLAVOR_NAME",
    "get_default_pip_requirements",
    "load_model",
    "load_state_dict",
    "log_model",
    "log_state_dict",
    "save_model",
    "save_state_dict",
]

FLAVOR_NAME = "tensorkeep"
_STATE_DICT_FLAVOR = "pytorch_state_dict"
_VERSION = 1
_MLMODEL = "MLmodel"
_CODE = "code"
_STOCK_PICKLE = Path("data", "model.pth")

StrPath = str | os.PathLike[str]


def save_state_dict(state_dict: Mapping[Any, Any], path: StrPath) -> None:
    """Write a state dict, nested or not, into the folder `path`, atomically replacing an older."""
    _save_state_dict(state_dict, Path(path), Model())


def log_state_dict(state_dict: Mapping[Any, Any], artifact_path: str) -> None:
    """Log a state dict as an artifact of the active run. It can be registered as a model."""
    run = mlflow.active_run() or mlflow.start_run()
    with tempfile.TemporaryDirectory() as folder:
        _save_state_dict(state_dict, Path(folder), Model(artifact_path, run.info.run_id))
        mlflow.log_artifacts(folder, artifact_path)


def load_state_dict(
    state_dict_uri: StrPath, map_location: MapLocation = None, **options: Any
) -> Any:
    """What `log_state_dict` logged, or the weights of a logged model, ours or mlflow.pytorch's.

    Nothing is imported, and no class is needed. `options` are those of `tk.load`.
    """
    with _fetched(state_dict_uri) as path:
        if path.is_dir() and not (path / WEIGHTS).exists():
            # The other options are about classes, and these weights need none.
            verify = options.get("verify", True)
            return _api.load_state_dict(_stock_pickle(path), map_location, verify=verify)
        return _api.load(path / WEIGHTS if path.is_dir() else path, map_location, **options)


def get_default_pip_requirements() -> list[str]:
    return [_get_pinned_requirement("torch"), f"tensorkeep=={_core.VERSION}"]


def save_model(
    pytorch_model: nn.Module,
    path: StrPath,
    conda_env: Any = None,
    mlflow_model: Any = None,
    code_paths: Iterable[StrPath] | None = None,
    *,
    init_kwargs: Mapping[str, Any] | None = None,
    signature: Any = None,
    input_example: Any = None,
    extra_files: list[str] | None = None,
    pip_requirements: Any = None,
    extra_pip_requirements: Any = None,
    metadata: dict[str, Any] | None = None,
    model_config: Mapping[str, Any] | None = None,
) -> None:
    """Save a module as an MLflow model, in a folder that is empty or does not exist.

    With `init_kwargs`, it will be rebuilt as `type(model)(**init_kwargs)`; without, from its saved
    structure. The other arguments are those of `mlflow.pytorch.save_model`.
    """
    if not isinstance(pytorch_model, nn.Module):
        raise TypeError(f"expected an nn.Module, not {type(pytorch_model).__name__}")
    environment._validate_env_arguments(conda_env, pip_requirements, extra_pip_requirements)
    module, folder = _module.unwrapped(pytorch_model), Path(path).absolute()
    weights, cls = module.state_dict(), _module.class_of(module)
    structure = _module.structure_of(module, weights, init_kwargs)

    model = mlflow_model or Model()
    model_utils._validate_and_prepare_target_save_path(str(folder))
    _add_weights(weights, folder, model)
    _files.write(structure, folder / STRUCTURE)
    _add_signature(module, folder, model, signature, input_example)
    model.metadata = metadata or model.metadata
    paths = None if code_paths is None else [os.fspath(entry) for entry in code_paths]
    code = model_utils._validate_and_copy_code_paths(paths, str(folder), _CODE)
    script = LoggedCode(folder / _CODE).name_of_main()
    if cls.__module__ == "__main__" and script is None:
        warnings.warn(
            f"{cls.__name__} is defined in the running script, so no other process can serve it. "
            "Move it to a module, or put the script in code_paths",
            stacklevel=2,
        )
    model.add_flavor(
        FLAVOR_NAME,
        version=_VERSION,
        model_class=dotted_name(cls),
        model_module=cls.__module__,
        main_module=script,
        trusted=_module.names_needing_trust(structure),
        code=code,
        **model_utils._copy_extra_files(extra_files, str(folder)),
    )
    pyfunc.add_to_model(
        model,
        loader_module=__name__,
        code=code,
        conda_env=environment._CONDA_ENV_FILE_NAME,
        python_env=environment._PYTHON_ENV_FILE_NAME,
        model_config={"device": None, **(model_config or {})},
    )
    model.model_size_bytes = sum(f.stat().st_size for f in folder.rglob("*") if f.is_file())
    model.save(str(folder / _MLMODEL))
    _write_environment(folder, conda_env, pip_requirements, extra_pip_requirements)


def log_model(pytorch_model: nn.Module, artifact_path: str | None = None, **options: Any) -> Any:
    """Log a module, and return its `ModelInfo`.

    `options` are those of `save_model`, and MLflow's own: `name`, `registered_model_name`,
    `await_registration_for`, `params`, `tags`, `model_type`, `step` and `model_id`.
    """
    flavor = sys.modules[__name__]
    return Model.log(artifact_path, flavor, pytorch_model=pytorch_model, **options)


def load_model(
    model_uri: StrPath,
    dst_path: StrPath | None = None,
    *,
    cls: type[nn.Module] | None = None,
    trusted: Iterable[object] = (),
    imports: Iterable[str] = (),
    rename: Mapping[str, object] | None = None,
    trust_code: bool = False,
    map_location: MapLocation = None,
) -> nn.Module:
    """Rebuild a logged module, in eval mode. One that mlflow.pytorch pickled loads too.

    Args:
        dst_path: An existing folder to download the model into and keep.
        cls: The model's class as it is now, whatever it was called.
        trust_code: Import the code that was logged with the model, and so run it. Without this,
            none of it is imported, and the only constructor called is that of `cls` or `trusted`.
        trusted: As in `tk.load`. So too `imports`, `rename` and `map_location`.
    """
    with _fetched(model_uri, dst_path, keep=trust_code) as folder:
        flavors = _flavors(folder)
        ours, code = flavors.get(FLAVOR_NAME), LoggedCode(folder / _CODE)
        with naming_file(_core.printable(os.fspath(model_uri))):
            code.check_against_imported(cls.__module__ if cls else None)
        rename = dict(rename or {})
        if trust_code:
            model_utils._add_code_from_conf_to_system_path(
                str(folder), ours or flavors.get("pytorch", {})
            )
            trusted = [*trusted, *(ours["trusted"] if ours else ())]
        if ours and ours["main_module"] not in (None, code.name_of_main()):
            rename.setdefault("__main__", ours["main_module"])
        importable = code if trust_code else None
        rebuilder = Rebuilder(cls, trusted, imports, rename, map_location, importable)
        if ours is None:
            return rebuilder.from_pickle(_stock_pickle(folder)).eval()
        return rebuilder.from_structure(folder, ours["model_module"], ours["model_class"]).eval()


def _load_pyfunc(path: str, model_config: Mapping[str, Any] | None = None) -> Predictor:
    device = (model_config or {}).get("device") or MLFLOW_DEFAULT_PREDICTION_DEVICE.get() or "auto"
    return Predictor(load_model(path, trust_code=True, map_location=device))


def _save_state_dict(state_dict: Mapping[Any, Any], folder: Path, model: Any) -> None:
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"expected a state dict, not {type(state_dict).__name__}")
    if _flavors(folder).keys() - {_STATE_DICT_FLAVOR}:
        raise FileExistsError(f"{folder} holds a model, which a state dict would replace")
    folder.mkdir(parents=True, exist_ok=True)
    _add_weights(state_dict, folder, model)
    model.save(str(folder / _MLMODEL))


def _add_weights(state_dict: Mapping[Any, Any], folder: Path, model: Any) -> None:
    _api.save(state_dict, folder / WEIGHTS)
    model.add_flavor(
        _STATE_DICT_FLAVOR,
        version=_VERSION,
        data=WEIGHTS,
        digest=_api.digest(state_dict),
        pytorch_version=str(torch.__version__),
    )


def _add_signature(
    module: nn.Module, folder: Path, model: Any, signature: Any, example: Any
) -> None:
    if isinstance(example, tuple):  # The data, and inference parameters.
        example = (to_arrays(example[0]), *example[1:])
    elif isinstance(example, torch.Tensor | dict):
        example = to_arrays(example)
    saved = _save_example(model, example, str(folder))
    if signature is None and saved is not None:
        modes = [(child, child.training) for child in module.modules()]
        try:
            signature = _infer_signature_from_input_example(saved, Predictor(module.eval()))
        finally:
            for child, training in modes:
                child.training = training
    if signature:
        model.signature = signature


def _write_environment(folder: Path, conda_env: Any, requirements: Any, extra: Any) -> None:
    if conda_env is not None:
        conda_env, requirements, constraints = environment._process_conda_env(conda_env)
    else:
        defaults = get_default_pip_requirements()
        if requirements is None:
            found = mlflow.models.infer_pip_requirements(str(folder), FLAVOR_NAME, defaults)
            defaults = sorted({*found, *defaults})
        conda_env, requirements, constraints = environment._process_pip_requirements(
            defaults if requirements is None else None, requirements, extra
        )
    (folder / environment._CONDA_ENV_FILE_NAME).write_text(yaml.safe_dump(conda_env))
    (folder / environment._REQUIREMENTS_FILE_NAME).write_text("\n".join(requirements))
    if constraints:
        (folder / environment._CONSTRAINTS_FILE_NAME).write_text("\n".join(constraints))
    environment._PythonEnv.current().to_yaml(str(folder / environment._PYTHON_ENV_FILE_NAME))


@contextlib.contextmanager
def _fetched(uri: StrPath, dst_path: StrPath | None = None, keep: bool = False) -> Iterator[Path]:
    """A local copy, which is removed afterwards unless it is to be kept or the caller placed it."""
    with contextlib.ExitStack() as cleanup:
        if dst_path is None and os.path.exists(uri):
            yield Path(uri).absolute()
            return
        if dst_path is None and not keep:
            dst_path = cleanup.enter_context(tempfile.TemporaryDirectory())
        target = dst_path and os.fspath(dst_path)
        yield Path(mlflow.artifacts.download_artifacts(os.fspath(uri), dst_path=target))


def _flavors(folder: Path) -> dict[str, Any]:
    file = folder / _MLMODEL
    flavors: dict[str, Any] = Model.load(str(file)).flavors if file.exists() else {}
    version = flavors.get(FLAVOR_NAME, {}).get("version", _VERSION)
    if version != _VERSION:
        raise FormatError(
            _core.printable(f"{file}: its tensorkeep flavor is of version {version}. ")
            + f"This tensorkeep reads version {_VERSION}, so upgrade it"
        )
    return flavors


def _stock_pickle(folder: Path) -> Path:
    if (folder / _STOCK_PICKLE).exists():
        return folder / _STOCK_PICKLE
    if (folder / _STOCK_PICKLE.with_suffix(".pt2")).exists():
        cause = (
            "it is a torch.export program, which is code. Load it with mlflow.pytorch.load_model"
        )
    elif (folder / WEIGHTS).exists():
        cause = "it is a state dict, with no model. Load it with load_state_dict"
    else:
        cause = "it holds no PyTorch model or state dict"
    raise FormatError(f"{_core.printable(str(folder))}: {cause}")
