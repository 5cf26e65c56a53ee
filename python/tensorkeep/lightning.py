"""Lightning's checkpoints: atomic, verified, loaded without running their code, and in a store."""

from __future__ import annotations

import argparse
import copy
import functools
import importlib
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import fsspec

from tensorkeep import _api, _core, _keywords
from tensorkeep._errors import UntrustedError
from tensorkeep._graph._reduce import capture
from tensorkeep._io import _background, _files
from tensorkeep._io._urls import StorageOptions
from tensorkeep._loading import require_loadable
from tensorkeep._store import Store, as_floats
from tensorkeep._trainers._hosts import replacing
from tensorkeep._trainers._lightning import Occasion, background_occasion, classes, host_of
from tensorkeep._trust._resolver import package_names

__all__ = ["CheckpointIO", "StoreCheckpoint", "load_from_checkpoint"]

T = TypeVar("T")

_LARGE = ("state_dict", "optimizer_states")
_LATEST = "memory://latest-step-of/"


class CheckpointIO(*classes("plugins.io", "TorchCheckpointIO")):  # type: ignore[misc]
    """For `Trainer(plugins=[CheckpointIO()])`. Its files are ordinary `.ckpt` files.

    Args:
        trusted: As in `tk.load`, for what a checkpoint holds besides data and modules.
        imports: As in `tk.load`.
        background: Train on while ModelCheckpoint's files are written, unless they are uploaded.
    """

    def __init__(
        self,
        trusted: Iterable[object] = (),
        imports: Iterable[str] = (),
        *,
        background: bool = False,
    ) -> None:
        self._trust: dict[str, Any] = {"trusted": list(trusted), "imports": package_names(imports)}
        self._in_background = background
        self._is_first_save = True
        self._last: tuple[Occasion, str] | None = None  # In the background.

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        if self._is_first_save:
            require_loadable(checkpoint, **self._trust)
            self._is_first_save = False
        if not _files.is_url(path):
            path = os.path.abspath(path)
            os.makedirs(os.path.dirname(path), exist_ok=True)
        occasion = background_occasion() if self._in_background else None
        last, self._last = self._last, occasion and (occasion, path)
        if (
            occasion
            and occasion.is_for_last
            and last
            and last[0] == occasion._replace(is_for_last=False)
        ):
            self._save_again(last[1], checkpoint, path)
            return
        _api.save(
            checkpoint,
            path,
            format="torch",
            storage_options=storage_options,
            background=bool(occasion),
        )

    def _save_again(self, first: str, checkpoint: dict[str, Any], path: str) -> None:
        """last.ckpt follows the same step's own file. A second copy would have to wait for that."""
        rest = copy.deepcopy({key: value for key, value in checkpoint.items() if key not in _LARGE})
        _background.follow(path, lambda: _write_with(first, rest, path))

    def load_checkpoint(
        self, path: Any, map_location: Any = "cpu", weights_only: bool | None = None
    ) -> dict[str, Any]:
        checkpoint: dict[str, Any] = _api.load(
            path, map_location, weights_only=weights_only, **self._trust
        )
        return checkpoint

    def remove_checkpoint(self, path: Any) -> None:
        remove = super().remove_checkpoint
        if self._last:
            _background.follow(os.fspath(path), lambda: remove(path))
        else:
            remove(path)

    def teardown(self) -> None:
        self._last = None
        _background.wait()


class StoreCheckpoint(*classes("callbacks", "ModelCheckpoint")):  # type: ignore[misc]
    """A ModelCheckpoint that saves in the background to a store, and always keeps the latest step.

    Args:
        store: A `tk.Store`, or its folder or URL.
        storage_options: For the fsspec file system of a URL.
        trusted: As in `tk.load`. So too `imports`.
        options: Those of ModelCheckpoint, but for the ones that name files.
    """

    def __init__(
        self,
        store: Store | str | os.PathLike[str],
        *,
        storage_options: StorageOptions = None,
        trusted: Iterable[object] = (),
        imports: Iterable[str] = (),
        **options: Any,
    ) -> None:
        if named := options.keys() & {"dirpath", "filename", "save_last"}:
            raise TypeError(f"a store names its own steps, so omit {min(named)}")
        super().__init__(save_last=True, enable_version_counter=False, **options)
        if not isinstance(store, Store):
            store = Store(store, storage_options=storage_options)
        self.store = store
        self.dirpath = _files.name_of(self.store.directory)
        self._trust: dict[str, Any] = {"trusted": list(trusted), "imports": package_names(imports)}
        self._is_first_save = True
        self._resumes_own_step = False
        self._own_steps: set[int] = set()  # Those that it may remove.

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "own_steps": sorted(self._own_steps)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self._resumes_own_step:
            return
        # The store may have been moved or copied since.
        state: dict[str, Any] = {**state_dict, "dirpath": self.dirpath}
        rename = functools.partial(re.sub, r".*/@", lambda _: f"{self.dirpath}/@")
        for key in ("best_model_path", "kth_best_model_path", "last_model_path"):
            state[key] = rename(state[key])
        state["best_k_models"] = {rename(k): v for k, v in state["best_k_models"].items()}
        self._own_steps = set(state.get("own_steps", ()))
        super().load_state_dict(state)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        strategy = trainer.strategy
        if (
            type(strategy).save_checkpoint
            is not host_of(type(trainer)).strategies.Strategy.save_checkpoint
        ):
            raise ValueError(f"StoreCheckpoint does not handle {type(strategy).__name__}")
        stores = [c.dirpath for c in trainer.callbacks if isinstance(c, StoreCheckpoint)]
        if stores.count(self.dirpath) > 1:
            raise ValueError(f"two callbacks would remove each other's steps from {self.store}")
        if not _StepLoader.serves(strategy.checkpoint_io, self):
            strategy.checkpoint_io = _StepLoader(strategy.checkpoint_io, self)
        if self.save_top_k >= 0:
            self.store._core.expect_kept(1 if self.monitor is None else self.save_top_k + 1)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        super().on_train_start(trainer, pl_module)
        if self._is_first_save and not self._resumes_own_step and self.store.steps():
            raise FileExistsError(
                f"{self.store} holds a run, which this one would overwrite. "
                'Pass ckpt_path="last", or choose another store'
            )
        trainer.strategy.barrier()

    def format_checkpoint_name(self, metrics: Mapping[str, Any], *args: Any, **kwargs: Any) -> str:
        return f"{self.dirpath}/@{int(metrics['step'])}"

    def _step_of(self, path: object) -> int | None:
        return self.store._step_named(str(path).removeprefix(_LATEST))

    def _find_last_checkpoints(self, trainer: Any) -> set[str]:
        """The host wants a file whose date it can read, so an empty one in memory stands for it."""
        names = {f"{_LATEST}{self.dirpath}/@{step}" for step in list(self.store.metrics())[-1:]}
        for name in names:
            fsspec.filesystem("memory").pipe_file(name, b"")
        return names

    def _save_topk_checkpoint(self, trainer: Any, monitor_candidates: Mapping[str, Any]) -> None:
        super()._save_topk_checkpoint(trainer, monitor_candidates)
        # The host would pass over a step that is not among the best.
        self._save_last_checkpoint(trainer, monitor_candidates)

    def _save_last_checkpoint(self, trainer: Any, monitor_candidates: Mapping[str, Any]) -> None:
        self.last_model_path = self.format_checkpoint_name(monitor_candidates)
        if self._last_checkpoint_saved != self.last_model_path:
            self._save_checkpoint(trainer, self.last_model_path)

    def _save_checkpoint(self, trainer: Any, filepath: str) -> None:
        step = trainer.global_step
        self.last_model_path = self._last_checkpoint_saved = filepath
        self._last_global_step_saved = step
        best = set(map(self._step_of, self.best_k_models))
        unwanted = [old for old in self._own_steps if old < step and old not in best]
        if self.save_top_k != -1:
            self._own_steps.add(step)
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(self.save_weights_only)
        if self._is_first_save:
            require_loadable(checkpoint, **self._trust)
            self._is_first_save = False
        # The checkpoint still has them, in case a kill comes before they are removed.
        self._own_steps.difference_update(unwanted)
        if not trainer.is_global_zero:
            return
        core = self.store._core
        metrics = as_floats({k: v for k, v in trainer.callback_metrics.items() if v.numel() == 1})

        def prepare() -> Callable[[], None]:
            write = core.prepare(step, capture(checkpoint), metrics, True).write

            def write_and_rotate() -> None:
                write()
                core.remove(unwanted)

            return write_and_rotate

        _background.start(self.store.directory, prepare)

    def _remove_checkpoint(self, trainer: Any, filepath: str) -> None:
        """Each save does that, once it is safe."""

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self.store.wait()
        trainer.strategy.barrier()


class _StepLoader:
    """The Trainer's plugin for files, which loads a StoreCheckpoint's steps too."""

    def __init__(self, plugin: Any, callback: StoreCheckpoint) -> None:
        self._plugin, self._callback = plugin, callback

    @classmethod
    def serves(cls, plugin: Any, callback: StoreCheckpoint) -> bool:
        if not isinstance(plugin, cls):
            return False
        return plugin._callback is callback or cls.serves(plugin._plugin, callback)

    def load_checkpoint(self, path: Any, *args: Any, **options: Any) -> Any:
        step = self._callback._step_of(path)
        self._callback._resumes_own_step = step is not None
        if step is None:
            return self._plugin.load_checkpoint(path, *args, **options)
        return self._callback.store.load(step, "cpu", **self._callback._trust)

    def save_checkpoint(self, *args: Any, **options: Any) -> None:
        self._plugin.save_checkpoint(*args, **options)

    def remove_checkpoint(self, path: Any) -> None:
        self._plugin.remove_checkpoint(path)

    def teardown(self) -> None:
        self._plugin.teardown()


def load_from_checkpoint(
    cls: type[T],
    checkpoint_path: Any,
    map_location: Any = None,
    *,
    trusted: Iterable[object] = (),
    imports: Iterable[str] = (),
    storage_options: StorageOptions = None,
    **options: Any,
) -> T:
    """`cls.load_from_checkpoint`, but it verifies the file and runs none of its code.

    `checkpoint_path` may be whatever `tk.load` takes, such as a step of a store. `trusted`,
    `imports` and `storage_options` are as there, and `options` are Lightning's.
    """
    saving = importlib.import_module(f"{host_of(cls).__name__}.core.saving")
    admitted = list(trusted)
    checkpoint = _api.load(
        checkpoint_path,
        map_location,
        trusted=admitted,
        imports=imports,
        storage_options=storage_options,
    )
    # The host calls this on the hyperparameters.
    kind = checkpoint.get("hparams_type", dict)
    is_container = isinstance(kind, type) and issubclass(kind, Mapping | argparse.Namespace)
    if not is_container and not isinstance(kind, str) and kind not in admitted:
        raise UntrustedError(
            "its hyperparameters are of a type that is not a mapping",
            file=_files.name_of(checkpoint_path),
            remedy="Pass that in trusted=",
        )
    with replacing(saving, "pl_load", lambda *_, **__: checkpoint):
        module: T = cls.load_from_checkpoint(_files.name_of(checkpoint_path), **options)  # type: ignore[attr-defined]
    return module


def _write_with(source: str, entries: dict[str, Any], path: str) -> None:
    """Copy a checkpoint, with `entries` in place of its own. Nothing of it is loaded."""
    with _files.parsed(_files.resolve_now(source), True) as file:
        merged = _core.with_entries(file.root, capture(entries))
        _core.write(merged, _files.resolve_now(path), {}, _keywords.output("torch", None, True))
