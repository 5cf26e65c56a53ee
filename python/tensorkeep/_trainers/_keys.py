"""Whether a checkpoint's weights are those of the model, where the Trainer would only warn."""

from __future__ import annotations

import collections
import contextlib
import sys
from collections.abc import Collection, Iterator
from typing import Any

from torch import nn

from tensorkeep import _api, _core
from tensorkeep._errors import MismatchError
from tensorkeep._io import _files
from tensorkeep._trainers._hosts import replacing


def require_none(folder: str, missing: Collection[str], unexpected: Collection[str]) -> None:
    kinds = {"it lacks": missing, "the model lacks": unexpected}
    if faults := [f"{who} {sorted(keys)[:5]}" for who, keys in kinds.items() if keys]:
        cause = _core.printable(f"its weights are not those of this model: {' and '.join(faults)}")
        raise MismatchError(cause, missing, unexpected, file=_files.name_of(folder))


def require_loaded(
    model: nn.Module, folder: str, missing: list[str], unexpected: list[str]
) -> None:
    """After a `load_state_dict` that gave these keys.

    Frozen parameters may be missing, since a subclass of the Trainer may save only the others.
    """
    names_of = collections.defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names_of[parameter].append(name)
    absent, never_saved = set(missing), getattr(model, "_keys_to_ignore_on_save", None) or ()
    lacking = []
    for parameter, names in names_of.items():
        loaded = [name for name in names if name not in absent]
        if len(loaded) > 1:
            _require_one_value(folder, loaded)
        if not loaded and parameter.requires_grad and names[0] not in never_saved:
            lacking.append(names[0])
    require_none(folder, lacking, unexpected)


def _require_one_value(folder: str, tied: list[str]) -> None:
    saved = _api.load_state_dict(folder, "cpu", include=tied)
    if len({_api.digest(tensor) for tensor in saved.values()}) > 1:
        cause = f"the model ties {tied}, which were saved with different values"
        raise MismatchError(cause, file=_files.name_of(folder))


@contextlib.contextmanager
def checking_adapters() -> Iterator[None]:
    """The Trainer drops what PEFT says of an adapter's keys."""
    if (peft := sys.modules.get("peft.peft_model")) is None:
        yield
        return
    load_adapter = peft.PeftModel.load_adapter

    def load_whole_adapter(model: Any, folder: str, *args: Any, **kwargs: Any) -> Any:
        result = load_adapter(model, folder, *args, **kwargs)
        require_none(folder, result.missing_keys, result.unexpected_keys)
        return result

    with replacing(peft.PeftModel, "load_adapter", load_whole_adapter):
        yield
