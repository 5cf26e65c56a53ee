"""An MLflow flavor whose weights are a plain state dict. docs/mlflow.md is its manual."""

from __future__ import annotations

import contextlib
import os
import platform
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Literal, SupportsFloat

import mlflow
import torch
from mlflow.exceptions import MlflowException
from mlflow.models import Model
from torch import nn

from tensorkeep import _api
from tensorkeep._io import _background
from tensorkeep._loading import require_loadable
from tensorkeep._mlflow import (
    _artifacts,
    _checkpoints,
    _environment,
    _layout,
    _loading,
    _module,
    _saving,
)
from tensorkeep._mlflow._pyfunc import Predictor
from tensorkeep._store import KeepBest, as_floats
from tensorkeep._torch._devices import MapLocation
from tensorkeep._trust._resolver import package_names

__all__ = [
    "FLAVOR_NAME",
    "get_default_conda_env",
    "get_default_pip_requirements",
    "load_checkpoint",
    "load_model",
    "load_state_dict",
    "log_checkpoint",
    "log_model",
    "log_state_dict",
    "save_model",
    "save_state_dict",
]

FLAVOR_NAME = _layout.FLAVOR

StrPath = str | os.PathLike[str]


def save_state_dict(state_dict: Mapping[Any, Any], path: StrPath, **options: Any) -> None:
    """Write a state dict, nested or not, into the folder `path`, atomically replacing an older.

    `options` are those of `tk.save`.
    """
    _save_state_dict(state_dict, Path(path), Model(), options)


def log_state_dict(state_dict: Mapping[Any, Any], artifact_path: str, **options: Any) -> None:
    """Log a state dict as an artifact of the active run. It can be registered as a model."""
    run = mlflow.active_run() or mlflow.start_run()
    with tempfile.TemporaryDirectory() as folder:
        _save_state_dict(state_dict, Path(folder), Model(artifact_path, run.info.run_id), options)
        mlflow.log_artifacts(folder, artifact_path)


def load_state_dict(
    state_dict_uri: StrPath, map_location: MapLocation = None, **options: Any
) -> Any:
    """What `log_state_dict` logged, or the weights of a logged model, ours or mlflow.pytorch's.

    Nothing is imported, and no class is needed. `options` are those of `tk.load`.
    """
    with _fetched(state_dict_uri) as path:
        if path.is_dir() and not (path / _layout.WEIGHTS).exists():
            # The other options are about classes, and these weights need none.
            verify = options.get("verify", True)
            return _api.load_state_dict(_layout.stock_file(path), map_location, verify=verify)
        return _api.load(path / _layout.WEIGHTS if path.is_dir() else path, map_location, **options)


def log_checkpoint(
    checkpoint: object,
    step: int,
    metrics: Mapping[str, SupportsFloat] | None = None,
    *,
    keep_last: int | None = None,
    keep_best: KeepBest | None = None,
    run_id: str | None = None,
    artifact_path: str = "checkpoints",
    overwrite: bool = False,
    trusted: Iterable[object] = (),
    imports: Iterable[str] = (),
) -> Future[None]:
    """Save a step in the artifacts of a run, by default the active one, and log `metrics`.

    It returns a future once the tensors are copied. `keep_last`, `keep_best` and `overwrite` are
    as for a `tk.Store`. The checkpoint must load with `trusted` and `imports`.
    """
    run_id = run_id or (mlflow.active_run() or mlflow.start_run()).info.run_id
    rules = keep_last, keep_best and tuple(keep_best)
    store = _checkpoints.writer_for(mlflow.get_tracking_uri(), run_id, artifact_path, *rules)
    require_loadable(checkpoint, trusted, imports)
    upload = store.save(step, checkpoint, metrics, background=True, overwrite=overwrite)
    assert upload is not None
    if metrics:
        mlflow.log_metrics(as_floats(metrics), step=int(step), run_id=run_id)
    return upload


def load_checkpoint(
    run_id: str | None = None,
    step: int | tuple[str, Literal["min", "max"]] | None = None,
    *,
    artifact_path: str = "checkpoints",
    **options: Any,
) -> Any:
    """A step that `log_checkpoint` saved, by default the active run's latest.

    `step` may also name the best, as in `("loss", "min")`. A run that has no such step is a
    FileNotFoundError. `options` are those of `tk.load`.
    """
    if run_id is None and (run := mlflow.active_run()):
        run_id = run.info.run_id
    if run_id is None:
        raise ValueError("there is no active run, so pass run_id")
    _background.settle()
    store = _checkpoints.open_store(run_id, artifact_path)
    number = store.best(*step[:2]) if isinstance(step, tuple) else step
    if number is None and step is not None:
        raise FileNotFoundError(f"no checkpoint of the run {run_id} has a value for {step}")
    try:
        return store.load(number, **options)
    finally:
        _artifacts.forget_downloads()


def get_default_pip_requirements() -> list[str]:
    """tensorkeep is not among them, because each model carries it as a wheel."""
    return [_environment.pinned("torch")]


def get_default_conda_env() -> dict[str, Any]:
    pip = [f"mlflow=={mlflow.__version__}", *get_default_pip_requirements()]
    dependencies = [f"python={platform.python_version()}", "pip", {"pip": pip}]
    return {"name": "mlflow-env", "channels": ["conda-forge"], "dependencies": dependencies}


def save_model(
    pytorch_model: nn.Module,
    path: StrPath,
    conda_env: Any = None,
    mlflow_model: Any = None,
    code_paths: Iterable[StrPath] | None = None,
    pickle_module: Any = None,
    signature: Any = None,
    input_example: Any = None,
    extra_files: list[str] | None = None,
    pip_requirements: Any = None,
    extra_pip_requirements: Any = None,
    metadata: dict[str, Any] | None = None,
    export_model: bool = False,
    serialization_format: Literal["pickle", "pt2"] | None = None,
    *,
    init_kwargs: Mapping[str, Any] | None = None,
    model_config: Mapping[str, Any] | None = None,
    **options: Any,
) -> None:
    """Save a module as an MLflow model, in a folder that is empty or does not exist.

    With `init_kwargs`, it will be rebuilt as `type(model)(**init_kwargs)`; without, from its saved
    structure. The other arguments are those of `mlflow.pytorch.save_model`, of which
    `pickle_module` has no effect, and `options` are those of `tk.save`.
    """
    if not isinstance(pytorch_model, nn.Module):
        raise TypeError(f"expected an nn.Module, not {type(pytorch_model).__name__}")
    module, folder = _module.unwrapped(pytorch_model), Path(path).absolute()
    is_program = _is_program(module, serialization_format, export_model, input_example)
    if is_program and init_kwargs is not None:
        raise TypeError("a scripted or exported model has no constructor, so omit init_kwargs")
    data, params = _saving.split_example(input_example)
    # Several positional inputs can be exported, but MLflow has no schema for them.
    example = None if isinstance(data, tuple) else (data, params) if params else data
    infers_requirements = conda_env is None and pip_requirements is None
    model, weights = mlflow_model or Model(), module.state_dict()

    with _saving.all_or_nothing(folder):
        _environment.write_pyfunc(
            folder,
            mlflow_model=model,
            code_paths=_paths(code_paths),
            input_example=example,
            metadata=metadata,
            model_config={"device": None, **(model_config or {})},
            conda_env=conda_env,
            pip_requirements=[] if infers_requirements else pip_requirements,
            extra_pip_requirements=None if infers_requirements else extra_pip_requirements,
        )
        if is_program:
            fields, packages = _saving.add_program(module, data, signature, folder)
        else:
            fields, packages = _saving.add_structure(module, weights, init_kwargs, folder)
        _saving.add_weights(weights, folder, model, **options)
        _saving.add_summary(module, weights, folder)
        if signature is None and example is not None:
            signature = _saving.infer_signature(module, data, params)
        model.signature = signature or model.signature
        model.add_flavor(
            FLAVOR_NAME,
            version=_layout.VERSION,
            code=model.flavors[mlflow.pyfunc.FLAVOR_NAME]["code"],
            **fields,
            **_saving.parameter_counts(module),
            **_saving.add_extra_files(extra_files, folder),
        )
        model.model_size_bytes = sum(f.stat().st_size for f in folder.rglob("*") if f.is_file())
        model.save(str(folder / _layout.MLMODEL))
        if infers_requirements:
            _environment.infer_requirements(folder, packages, extra_pip_requirements)
        _environment.add_own_wheel(folder)


def log_model(
    pytorch_model: nn.Module,
    artifact_path: str | None = None,
    conda_env: Any = None,
    code_paths: Iterable[StrPath] | None = None,
    pickle_module: Any = None,
    registered_model_name: str | None = None,
    **options: Any,
) -> Any:
    """Log a module, and return its `ModelInfo`.

    `options` are those of `save_model`, and MLflow's own: `name`, `await_registration_for`,
    `params`, `tags`, `model_type`, `step` and `model_id`.
    """
    if isinstance(pytorch_model, nn.Module):
        counts = _saving.parameter_counts(pytorch_model)
        tags = {f"tensorkeep.{name}": count for name, count in counts.items()}
        options["tags"] = tags | (options.get("tags") or {})
    return Model.log(
        artifact_path,
        sys.modules[__name__],
        registered_model_name,
        pytorch_model=pytorch_model,
        conda_env=conda_env,
        code_paths=code_paths,
        **options,
    )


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
    device: str | torch.device | None = None,
    weights_only: bool | None = None,
    pickle_module: Any = None,
    mmap: bool | None = None,
) -> nn.Module:
    """Rebuild a logged module, in eval mode. One that mlflow.pytorch saved loads too.

    Args:
        dst_path: An existing folder to download the model into and keep.
        cls: The model's class as it is now, whatever it was called.
        trust_code: Run the code that was logged with the model. Without this, none of it is
            imported, and the only constructor called is that of `cls` or `trusted`.
        trusted: As in `tk.load`. So too `imports`, `rename` and `map_location`.
        device: Where the whole model goes, in place of `map_location`.
        weights_only: Has no effect, since only `trust_code` runs any code. Nor have
            `pickle_module` and `mmap`. They are taken for mlflow.pytorch's sake.
    """
    if weights_only and trust_code:
        raise ValueError("weights_only=True forbids what trust_code=True allows")
    choices = _module.Choices(
        cls, list(trusted), package_names(imports), dict(rename or {}), device or map_location
    )
    with _fetched(model_uri, dst_path, keep=trust_code) as folder:
        return _loading.load(folder, os.fspath(model_uri), choices, trust_code)


def _load_pyfunc(path: str, model_config: Mapping[str, Any] | None = None) -> Predictor:
    default = os.environ.get("MLFLOW_DEFAULT_PREDICTION_DEVICE") or "auto"
    device = (model_config or {}).get("device") or default
    return Predictor(load_model(path, trust_code=True, map_location=device))


def _is_program(module: nn.Module, format: str | None, export_model: bool, example: Any) -> bool:
    is_scripted = isinstance(module, torch.jit.ScriptModule)
    if format not in (None, "pickle", "pt2"):
        fault = "`serialization_format` must be one of 'pickle' or 'pt2'"
    elif not export_model and format != "pt2":
        return is_scripted
    elif format == "pickle":
        fault = "Cannot set both `export_model=True` and `serialization_format='pickle'`"
    elif is_scripted:
        fault = "A torch.jit.ScriptModule cannot be exported, so omit `serialization_format`"
    elif example is None:
        fault = "If `serialization_format` is set to 'pt2', then input_example is required"
    else:
        return True
    raise MlflowException.invalid_parameter_value(fault)


def _paths(code_paths: Iterable[StrPath] | None) -> list[str] | None:
    if isinstance(code_paths, str):
        raise TypeError("code_paths takes a list of paths")
    return None if code_paths is None else [os.fspath(entry) for entry in code_paths]


def _save_state_dict(
    state_dict: Mapping[Any, Any], folder: Path, model: Any, options: Mapping[str, Any]
) -> None:
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"expected a state dict, not {type(state_dict).__name__}")
    if _layout.flavors_in(folder).keys() - {_layout.STATE_DICT_FLAVOR}:
        raise FileExistsError(f"{folder} holds a model, which a state dict would replace")
    folder.mkdir(parents=True, exist_ok=True)
    _saving.add_weights(state_dict, folder, model, **options)
    model.save(str(folder / _layout.MLMODEL))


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
