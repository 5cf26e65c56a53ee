"""transformers' Trainer, with whole, verified checkpoints that are written in the background."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from transformers import TrainerCallback, TrainerState, modeling_utils
from transformers.trainer import TRAINER_STATE_NAME

from tensorkeep import _api
from tensorkeep._io import _background, _files
from tensorkeep._loading import require_loadable
from tensorkeep._store import Store
from tensorkeep._trainers import _keys, _places
from tensorkeep._trainers._hosts import replacing, require_version
from tensorkeep._trust._resolver import package_names

__all__ = ["Trainer", "TrainerMixin"]

Resumable = str | os.PathLike[str] | int | None

require_version(transformers, (5, 27), (5, 28))

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object


class TrainerMixin(_Base):  # type: ignore[misc]
    """Put it before any Trainer: `class Mine(TrainerMixin, Seq2SeqTrainer): ...`.

    Args:
        store: A `tk.Store`, or its folder or URL, to keep the checkpoints in place of folders.
        background: Whether training goes on while a checkpoint is written. By default it does,
            unless a callback may read the checkpoint in its `on_save`.
        trusted: As in `tk.load`, for what the optimizer's state holds besides data.
        imports: As in `tk.load`.
    """

    def __init__(
        self,
        *args: Any,
        store: Store | str | os.PathLike[str] | None = None,
        background: bool | None = None,
        trusted: Iterable[object] = (),
        imports: Iterable[str] = (),
        **kwargs: Any,
    ) -> None:
        self.store = store if store is None or isinstance(store, Store) else Store(store)
        self._in_background = background
        self._trust: dict[str, Any] = {"trusted": list(trusted), "imports": package_names(imports)}
        self._is_first_save, self._trial = True, None
        self._resumed = contextlib.ExitStack()  # The folder that training resumes from.
        self._staging: str | None = None  # While the host writes a checkpoint.
        self._open_to_callbacks: str | None = None  # The folder that has just been saved.
        self._loading_from: str | None = None
        self._resumed_best: str | None = None
        self._resumes_own_run = True
        super().__init__(*args, **kwargs)
        _refuse_other_modes(self)
        if self.store and (limit := self.args.save_total_limit or 0) > 0:
            self.store._core.expect_kept(limit)

    def train(
        self,
        resume_from_checkpoint: Resumable = None,
        trial: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """`resume_from_checkpoint` may also be a store's step, or "auto" for the latest if any."""
        self._is_first_save, self._trial = True, trial
        _background.wait()
        with self._resumed:
            folder = self._open_for_resume(resume_from_checkpoint)
            state = folder and TrainerState.load_from_json(os.path.join(folder, TRAINER_STATE_NAME))
            self._resumes_own_run = self._is_own(resume_from_checkpoint)
            self._resumed_best = state.best_model_checkpoint if state else None
            try:
                return super().train(folder, trial, *args, **kwargs)
            finally:
                _background.settle()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """As the host's. If it saves into a checkpoint's folder, that does not count as damage."""
        super().save_model(output_dir, _internal_call)
        if output_dir and self.args.should_save and _places.has_list(output_dir):
            _places.list_files(output_dir)

    def _place(self) -> _places.Place:
        if self.store is None:
            return _places.Folders(super()._get_output_dir(self._trial))
        return _places.Steps(self.store, self._scratch())

    def _scratch(self) -> str:
        return os.path.join(self.args.output_dir, f".tensorkeep-step-{self.args.process_index}")

    def _open_for_resume(self, wanted: Resumable) -> str | None:
        if wanted == "auto" and self.args.save_only_model:
            raise ValueError("with save_only_model, a checkpoint lacks what it takes to resume")
        place = self._place()
        if wanted is True or wanted == "auto":
            # A run that had folders may go on in a store.
            folders = _places.Folders(self._get_output_dir(self._trial))
            source = place if place.steps() else folders
            if steps := source.steps():
                return self._resumed.enter_context(source.opened(steps[-1]))
            if wanted is True:
                raise ValueError(f"No valid checkpoint found in {_files.name_of(place.name)}")
            return None
        name = place.name_of(wanted) if type(wanted) is int else wanted and os.fspath(wanted)  # type: ignore[arg-type]
        if self.store and place.step_named(name or "") is None and self.store.steps():
            raise FileExistsError(
                f"{self.store} holds a run, which this one would overwrite. "
                'Pass resume_from_checkpoint="auto", or choose another store'
            )
        return self._resumed.enter_context(self._opened(name)) if name else None

    def _is_own(self, wanted: Resumable) -> bool:
        if wanted is None or isinstance(wanted, int) or wanted == "auto":
            return True
        return self._place().step_named(os.fspath(wanted)) is not None

    def _opened(
        self, name: str, only_weights: bool = False
    ) -> contextlib.AbstractContextManager[str]:
        if _places.is_finished(name):
            return _places.verified(name, only_weights)
        if (step := self._place().step_named(name)) is not None:
            return self._place().opened(step)
        return _places.exported(_files.resolve(name), Path(self._scratch()))

    # Saving. The host does its own, into a temporary folder, and its large values are taken on
    # their way there. So whatever it or a subclass does to the weights or the folder is kept.

    def _get_output_dir(self, trial: Any) -> str:
        return self._staging or super()._get_output_dir(trial)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self._staging is None:
            super()._push_from_checkpoint(checkpoint_folder)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self._open_to_callbacks = None
        super()._maybe_log_save_evaluate(*args, **kwargs)
        # Their `on_save` may have changed its files, or moved it away.
        if self._open_to_callbacks and os.path.isdir(self._open_to_callbacks):
            _places.list_files(self._open_to_callbacks)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        place, step = self._place(), self.state.global_step
        self._resumed.close()
        _background.settle()
        files = self._collect(functools.partial(super()._save_checkpoint, model, trial), step)
        if not self.args.should_save:
            return
        if self._is_first_save:
            self._is_first_save = False
            for name in files.metadata:
                require_loadable(files.contents[name], **self._trust)
        best = place.step_named(self.state.best_model_checkpoint or "")
        limit = self.args.save_total_limit

        def prepare() -> Callable[[], None]:
            write = place.prepare(step, files, _logged_at(self.state, step))

            def write_and_rotate() -> None:
                write()
                steps = [old for old in place.steps() if old < step]
                if surplus := _places.surplus([*steps, step], limit, best):
                    place.remove(surplus)

            return write_and_rotate

        _background.start(place.name, prepare)
        is_folder_used = self._may_use_folder()
        is_awaited = is_folder_used if self._in_background is None else not self._in_background
        if is_awaited or self.args.push_to_hub:
            _background.wait()
        if is_awaited and is_folder_used and not self.store:
            # Or a kill in the middle of a callback's changes would leave it looking damaged.
            self._open_to_callbacks = place.name_of(step)
            _places.unlist_files(self._open_to_callbacks)
        if self.args.push_to_hub:
            self._push_from_checkpoint(place.name_of(step))

    def _collect(self, save: Callable[[], None], step: int) -> _places.Files:
        files, best_before = _places.Files(), self.state.best_model_checkpoint
        with tempfile.TemporaryDirectory(prefix="tensorkeep-") as staging:
            folder = Path(staging, f"checkpoint-{step}")
            self._staging = staging
            try:
                with _taking_values(folder, files):
                    save()
            finally:
                self._staging = None
            is_best = self.state.best_global_step == step
            self.state.best_model_checkpoint = (
                self._place().name_of(step) if is_best else best_before
            )
            if self.args.should_save:
                self.state.save_to_json(str(folder / TRAINER_STATE_NAME))
            files.add_files_in(folder)
        if self.args.world_size > 1:
            others: list[Any] = [None] * self.args.world_size
            dist.all_gather_object(others, _places.Files() if self.args.should_save else files)
            for other in others:
                files.contents |= other.contents
                files.metadata |= other.metadata
        return files

    def _may_use_folder(self) -> bool:
        """Whether a subclass or a callback may read or change a folder that has just been saved."""
        is_overridden = type(self)._save_checkpoint is not TrainerMixin._save_checkpoint
        return is_overridden or any(map(_reads_checkpoint, self.callback_handler.callbacks))

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        _background.wait()
        self.accelerator.wait_for_everyone()
        # The host would take a store's best step for a folder, and remove those beside it.
        self._staging = self._scratch() if self.store else None
        try:
            return super()._finalize_training(*args, **kwargs)
        finally:
            self._staging = None

    # Loading.

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        # The host forgets a best checkpoint that is not a folder where it was, and says so.
        place, best = self._place(), self._resumed_best or ""
        step, is_folder = _places.number_in(best), os.path.isdir
        is_own = step is not None and self._resumes_own_run and step in place.steps()
        best = place.name_of(step) if is_own and step is not None else best
        is_known = is_own or _places.exists(best)
        with replacing(
            os.path,
            "isdir",
            lambda path: is_known if path == self._resumed_best else is_folder(path),
        ):
            result = super()._init_training_state(*args, **kwargs)
        if self.state.best_model_checkpoint:
            self.state.best_model_checkpoint = best
        return result

    @contextlib.contextmanager
    def _loading(self, folder: str | None) -> Iterator[None]:
        def load(file: Any, map_location: Any = None, **_: Any) -> Any:
            return _api.load(file, map_location, **self._trust)

        self._loading_from = folder
        with replacing(torch, "load", load), _keys.checking_adapters():
            yield

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        with self._loading(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        with self._loading(checkpoint):
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_scaler(self, checkpoint: str | None) -> None:
        with self._loading(checkpoint):
            super()._load_scaler(checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        with self._loading(checkpoint):
            super()._load_rng_state(checkpoint)

    def _load_best_model(self) -> None:
        best = self.state.best_model_checkpoint
        self._resumed.close()
        with self._opened(best, only_weights=True) as folder, self._loading(folder):
            self.state.best_model_checkpoint = folder
            try:
                super()._load_best_model()
            finally:
                self.state.best_model_checkpoint = best

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        """The host only warns. Some models are rightly saved under other keys than they have."""
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        folder, is_pretrained = self._loading_from, isinstance(model, transformers.PreTrainedModel)
        assert folder is not None
        if not any(load_result) and any(Path(folder).rglob("adapter_model.*")):
            return  # For an adapter, which has been checked, the host makes this result up.
        if load_result.unexpected_keys and is_pretrained:
            saved, report = type(model).from_pretrained(
                folder, config=model.config, dtype=model.dtype, output_loading_info=True
            )
            _keys.require_none(folder, report["missing_keys"], report["unexpected_keys"])
            model.load_state_dict(saved.state_dict())
            return
        _keys.require_loaded(self.model, folder, *load_result)
        if is_pretrained:
            super()._issue_warnings_after_load(load_result)


class Trainer(TrainerMixin, transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer`, with the arguments of `TrainerMixin` too."""


def _refuse_other_modes(trainer: Any) -> None:
    modes = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "FSDP": trainer.is_fsdp_enabled or trainer.is_fsdp_xla_enabled,
        "a model that is sharded across ranks": trainer.is_distributed_loading_by_transformers,
        "XLA": transformers.utils.is_torch_xla_available(),
        "SageMaker's model parallelism": transformers.utils.is_sagemaker_mp_enabled(),
        "save_on_each_node": trainer.args.save_on_each_node,
        "push_to_hub with a store": trainer.args.push_to_hub and trainer.store,
    }
    for mode, is_used in modes.items():
        if is_used:
            raise ValueError(f"tensorkeep's Trainer does not handle {mode}. Use transformers' own")


@contextlib.contextmanager
def _taking_values(folder: Path, files: _places.Files) -> Iterator[None]:
    """The weights and states that the host would save in `folder` go to `files`."""

    def instead_of(
        save: Callable[..., None], is_wanted: Callable[[Path], bool]
    ) -> Callable[..., None]:
        def take(value: object, file: Any, *args: Any, **kwargs: Any) -> None:
            path = Path(os.fsdecode(file)) if _files.is_path(file) else Path()
            if not path.is_relative_to(folder) or not is_wanted(path):
                return save(value, file, *args, **kwargs)
            metadata = kwargs.get("metadata", args[0] if args else None)
            files.add_value(path.relative_to(folder).as_posix(), value, metadata)

        return take

    take_weights = instead_of(
        safetensors.torch.save_file, lambda path: path.suffix == ".safetensors"
    )
    take_state = instead_of(torch.save, lambda path: path.suffix == ".pt")
    with contextlib.ExitStack() as stack:
        stack.enter_context(replacing(torch, "save", take_state))
        stack.enter_context(replacing(safetensors.torch, "save_file", take_weights))
        for module in filter(None, (modeling_utils, sys.modules.get("peft.peft_model"))):
            stack.enter_context(replacing(module, "safe_save_file", take_weights))
        yield


def _logged_at(state: TrainerState, step: int) -> dict[str, float]:
    return {
        name: float(value)
        for entry in state.log_history[-8:]
        if entry.get("step") == step
        for name, value in entry.items()
        if name != "step" and isinstance(value, int | float)
    }


def _reads_checkpoint(callback: Any) -> bool:
    on_save = type(callback).on_save
    if on_save is TrainerCallback.on_save:
        return False
    if not on_save.__module__.startswith("transformers."):
        return True
    # The host's own integrations do, if they have been asked to upload it.
    uploads = getattr(callback, "_log_model", getattr(callback, "_log_artifacts", True))
    return bool(getattr(uploads, "is_enabled", uploads))
