"""Lightning under either of its names, and when a save of its may go on in the background."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import traceback
from typing import Any, NamedTuple

from tensorkeep._trainers._hosts import require_version

# Each Trainer refuses the other's classes, so ours derive from all that are installed.
HOSTS = [
    importlib.import_module(name)
    for name in ("lightning.pytorch", "pytorch_lightning")
    if importlib.util.find_spec(name.partition(".")[0])
]
if not HOSTS:
    raise ModuleNotFoundError("tensorkeep.lightning needs lightning", name="lightning")


def classes(module: str, name: str) -> list[Any]:
    return [getattr(importlib.import_module(f"{host.__name__}.{module}"), name) for host in HOSTS]


def host_of(cls: type[Any]) -> Any:
    """The package that a Trainer, a module or a data module is from, if its private parts fit."""
    for host in HOSTS:
        if issubclass(cls, host.Trainer | host.LightningModule | host.LightningDataModule):
            require_version(host, (2, 6), (2, 7))
            return host
    raise TypeError(f"expected a class of Lightning's, not {cls.__name__}")


class Occasion(NamedTuple):
    """Tells whether two saves are of the same weights."""

    callback: int
    epoch: int
    batches: int
    is_for_last: bool


def background_occasion() -> Occasion | None:
    """None if the caller of the running save may read the file as soon as that returns.

    A plugin is told nothing of its caller. MLflow's autologging, loggers that keep models, and
    users' own code all expect the file, so only a stock ModelCheckpoint is taken not to.
    """
    frames = {f.f_code.co_name: f for f, _ in reversed([*traceback.walk_stack(None)])}
    frame = frames.get("_save_checkpoint")
    callback, trainer = (frame.f_locals.get(n) if frame else None for n in ("self", "trainer"))
    stock = [cls._save_checkpoint for cls in classes("callbacks", "ModelCheckpoint")]
    if (
        callback is None
        or trainer is None
        or inspect.getattr_static(callback, "_save_checkpoint") not in stock
    ):
        return None
    name = callback.filename or "{step}"
    # A link would dangle, and a name that is taken would not look it.
    reuses_names = (
        callback.save_top_k not in (0, 1) and "{step" not in name and "{epoch" not in name
    )
    if callback.save_last == "link" or reuses_names or any(map(_uploads, trainer.loggers)):
        return None
    batches, is_for_last = trainer.fit_loop.total_batch_idx, "_save_last_checkpoint" in frames
    return Occasion(id(callback), trainer.current_epoch, batches, is_for_last)


def _uploads(logger: Any) -> bool:
    hook = type(logger).after_save_checkpoint
    if not hook.__module__.startswith(tuple(f"{host.__name__}." for host in HOSTS)):
        return True
    return bool(getattr(logger, "_log_model", False))
