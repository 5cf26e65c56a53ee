"""What a task that is annotated with flytekit's PyTorchCheckpoint receives."""

from __future__ import annotations

import copy
from collections import OrderedDict
from multiprocessing.reduction import ForkingPickler
from typing import Any

from tensorkeep import _core
from tensorkeep._checkpoint import Checkpoint


class CheckpointDict(dict[str, Any], Checkpoint):
    """The dict that flytekit gives there, and a Checkpoint of whatever the dict holds now."""

    __hash__ = object.__hash__  # type: ignore[assignment, misc]
    __repr__ = Checkpoint.__repr__

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._borrowed, self._beyond_data = None, checkpoint._beyond_data
        self._notes, self._first_class = checkpoint._notes, checkpoint._record_class
        self._field_names = {*checkpoint._fields, *_core.CHECKPOINT_STATES}
        self._first_names = list(checkpoint._values or ())
        # The hyperparameters whose names are taken by fields.
        self._hidden = {
            name: value
            for name, value in (checkpoint._values or {}).items()
            if name in self._field_names or name not in self
        }

    @property
    def _fields(self) -> dict[str, Any]:  # type: ignore[override]
        return {name: value for name, value in self.items() if name in self._field_names}

    @property
    def _values(self) -> dict[Any, Any] | None:  # type: ignore[override]
        values = {k: v for k, v in self.items() if k not in self._field_names} | self._hidden
        return {name: values[name] for name in self._first_names if name in values} | values or None

    @property
    def _record_class(self) -> type[Any] | None:  # type: ignore[override]
        return self._first_class if list(self._values or ()) == self._first_names else None

    def __copy__(self) -> CheckpointDict:
        return CheckpointDict(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> CheckpointDict:
        return CheckpointDict(copy.deepcopy(self._with(self._fields, self._values), memo))

    def __reduce__(self) -> tuple[Any, ...]:
        # So that torch.save writes what torch.load reads, as it did for flytekit's dict.
        return OrderedDict, (), None, None, iter(self.items())


ForkingPickler.register(
    CheckpointDict, lambda sent: (CheckpointDict, (sent._with(sent._fields, sent._values),))
)
