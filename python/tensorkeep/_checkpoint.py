"""Training state that can be saved, loaded and restored."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from tensorkeep import _core
from tensorkeep._errors import MismatchError, UnsavableError
from tensorkeep._graph._reduce import SavedAsCheckpoint
from tensorkeep._names import dotted_name
from tensorkeep._trust import _instances

if TYPE_CHECKING:
    from torch import nn

    from tensorkeep._torch._borrow import BorrowedTensor
    from tensorkeep._trust._policy import Policy

M = TypeVar("M", bound="nn.Module")

_STATE_DICTS: tuple[str, ...] = tuple(_core.CHECKPOINT_STATES)
_MODULE, _OPTIMIZER, _ = _STATE_DICTS
_FIELDS = (*_STATE_DICTS, "epoch", "step", "loss", "extra")


class Checkpoint(SavedAsCheckpoint, Mapping[str, Any]):
    """State dicts, hyperparameters, progress and the state of the random generators.

    A new Checkpoint borrows the live tensors, so making one is cheap. Saving it after training has
    changed them is an error: take a `snapshot()` to keep one.

    It is also a mapping of what is on disk: "module_state_dict", "optimizer_state_dict",
    "scheduler_state_dict", "epoch", "step", "loss", "extra" and each hyperparameter, where given.

    Args:
        module: A module, or its state dict. So too `optimizer` and `scheduler`.
        hyperparameters: A dict, NamedTuple, dataclass or argparse.Namespace.
        extra: Anything else that can be saved, such as an EMA's state dict.
    """

    __module__ = "tensorkeep"
    # Mapping would compare tensors with ==.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(
        self,
        module: Any = None,
        hyperparameters: Any = None,
        optimizer: Any = None,
        scheduler: Any = None,
        *,
        epoch: int | None = None,
        step: int | None = None,
        loss: Any = None,
        extra: Any = None,
    ) -> None:
        from tensorkeep._torch import _borrow, _rng

        holders = (module, optimizer, scheduler)
        states = [h if h is None or isinstance(h, Mapping) else h.state_dict() for h in holders]
        if hasattr(loss, "detach"):
            loss = loss.detach().clone()
        given = dict(zip(_FIELDS, (*states, epoch, step, loss, extra), strict=True))
        self._borrowed: list[BorrowedTensor] = []
        # For each state that came from a file, the names in it that are neither data nor trusted.
        self._beyond_data: dict[str, set[str]] = {}

        def borrow(tensor: Any) -> Any:
            self._borrowed.append(_borrow.BorrowedTensor(tensor))
            return tensor

        self._fields: dict[str, Any] = _borrow.map_tensors(
            {name: value for name, value in given.items() if value is not None}, borrow
        )
        self._values: dict[Any, Any] | None = _borrow.map_tensors(_as_dict(hyperparameters), borrow)
        self._record_class = None if _is_dict(hyperparameters) else type(hyperparameters)
        self._notes: dict[str, Any] = {
            "hyperparameters_type": self._record_class and dotted_name(self._record_class),
            "module_type": None if _is_dict(module) else dotted_name(type(module)),
            "rng": _rng.capture(),
        }

    @property
    def hyperparameters(self) -> Any:
        """As their own type if that was imported when the file was loaded, else as a dict."""
        cls, values = self._record_class, self._values
        if cls is None or values is None:
            return values
        if issubclass(cls, tuple):
            return tuple.__new__(cls, [values[name] for name in _field_names(cls)])
        record = _instances.blank(cls)
        for name, value in values.items():
            _instances.set_field(record, name, value)
        return record

    @property
    def module_type(self) -> str | None:
        """The dotted name of the saved module's class."""
        return self._notes.get("module_type")

    @property
    def epoch(self) -> int | None:
        return self._fields.get("epoch")

    @property
    def step(self) -> int | None:
        return self._fields.get("step")

    @property
    def loss(self) -> Any:
        return self._fields.get("loss")

    @property
    def extra(self) -> Any:
        return self._fields.get("extra")

    def snapshot(self) -> Checkpoint:
        """A copy that owns its tensors, and so stays valid while training goes on."""
        from tensorkeep._torch._borrow import clone_all

        self._check_borrowed()
        return self._with(*clone_all((self._fields, self._values)))

    def restore(
        self,
        module: nn.Module | None = None,
        optimizer: Any = None,
        scheduler: Any = None,
        *,
        rng: bool = True,
    ) -> None:
        """Copy the saved state into the given objects, which share no memory with it afterwards.

        The random generators are restored too, unless `rng` is False or another rank saved them.
        """
        from tensorkeep._graph import _weights
        from tensorkeep._torch import _borrow, _into, _rng

        self._check_borrowed()
        for name, target in zip(_STATE_DICTS, (module, optimizer, scheduler), strict=True):
            if target is None:
                continue
            if name not in self._fields:
                raise MismatchError(f"the checkpoint has no {name.partition('_')[0]} state")
            if names := self._beyond_data.get(name):
                _weights.require_data_or_own(names, target.state_dict())
        state = self._notes.get("rng") if rng else None
        if state is not None:
            _weights.require_data_or_own(self._beyond_data.get("rng", ()), None)
            _rng.check(state)
        if optimizer is not None:
            _check_optimizer(optimizer, self._fields[_OPTIMIZER])

        if module is not None:
            _into.fill_module(module, _weights.LoadedWeights(self._fields[_MODULE]), True)
        for name, target in zip(_STATE_DICTS[1:], (optimizer, scheduler), strict=True):
            if target is not None:
                target.load_state_dict(_borrow.clone_all(self._fields[name]))
        if state is not None and state["rank"] == _rng.rank():
            _rng.restore(state)

    def build(self, factory: Callable[..., M]) -> M:
        """Call `factory(**hyperparameters)`, usually a class, and load the weights into it."""
        module = factory(**(self._values or {}))
        self.restore(module, rng=False)
        return module

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            advice = ""
            if f"{name}_state_dict" in _STATE_DICTS:
                advice = (
                    f". It holds state, not objects: use checkpoint['{name}_state_dict'], "
                    f"checkpoint.restore({name}=...) or checkpoint.build(YourClass)"
                )
            raise AttributeError(f"a Checkpoint has no attribute {name!r}{advice}")

    def __getitem__(self, key: str) -> Any:
        return self._flat()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._flat())

    def __len__(self) -> int:
        return len(self._flat())

    def __repr__(self) -> str:
        facts = [
            self.module_type,
            *(f"{n}={self._fields[n]}" for n in _FIELDS[3:6] if n in self._fields),
        ]
        held = [name.partition("_")[0] for name in _STATE_DICTS if name in self._fields]
        text = ", ".join(str(fact) for fact in (*facts, *held) if fact)
        return f"<tensorkeep.Checkpoint {_core.printable(text)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # For copy.deepcopy and multiprocessing. A copy has borrowed nothing.
        self._check_borrowed()
        return object.__new__, (Checkpoint,), {**vars(self), "_borrowed": []}

    def _with(self, fields: dict[str, Any], values: dict[Any, Any] | None) -> Checkpoint:
        """One like this, with content that it has not borrowed."""
        copy = object.__new__(Checkpoint)
        copy._fields, copy._values = fields, values
        copy._record_class, copy._notes, copy._borrowed = self._record_class, self._notes, []
        copy._beyond_data = self._beyond_data
        return copy

    def _flat(self) -> dict[str, Any]:
        reserved = {*self._fields, *_STATE_DICTS, _core.CHECKPOINT_KEY}
        return self._fields | {k: v for k, v in (self._values or {}).items() if k not in reserved}

    def _check_borrowed(self) -> None:
        if any(tensor.has_changed() for tensor in self._borrowed):
            raise UnsavableError(
                "its tensors have changed since this Checkpoint was made",
                remedy="Make it just before saving, or keep checkpoint.snapshot()",
            )

    def _form(self) -> _core.CheckpointForm:
        self._check_borrowed()
        return _core.CheckpointForm(
            fields=self._fields,
            hyperparameters=self._values,
            hyperparameters_type=self._notes["hyperparameters_type"],
            module_type=self._notes["module_type"],
            random_states=self._notes["rng"],
        )

    @staticmethod
    def _from_saved(saved: _core.SavedCheckpoint, policy: Policy) -> Checkpoint:
        checkpoint = object.__new__(Checkpoint)
        checkpoint._borrowed = []
        checkpoint._fields, checkpoint._values = saved.fields, saved.hyperparameters
        checkpoint._notes = {
            "hyperparameters_type": saved.hyperparameters_type,
            "module_type": saved.module_type,
            "rng": saved.random_states,
        }
        states = {**saved.state_nodes, "rng": saved.random_states_node}
        checkpoint._beyond_data = {
            name: policy.beyond_data(node) for name, node in states.items() if node
        }
        checkpoint._record_class = _find_record_class(saved, policy)
        return checkpoint


def _find_record_class(saved: _core.SavedCheckpoint, policy: Policy) -> type[Any] | None:
    """The class of the hyperparameters, if it may be used and still has their fields."""
    name, values = saved.hyperparameters_type, saved.hyperparameters
    if name == "argparse.Namespace":
        return argparse.Namespace
    cls = policy.record_class(name) if name and values is not None else None
    return cls if cls is not None and set(_field_names(cls)) == set(values or ()) else None


def _is_dict(value: object) -> bool:
    return value is None or isinstance(value, Mapping)


def _field_names(cls: type[Any]) -> list[str]:
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return list(cls._fields)


def _as_dict(hyperparameters: Any) -> dict[Any, Any] | None:
    cls = type(hyperparameters)
    if _is_dict(hyperparameters):
        return None if hyperparameters is None else dict(hyperparameters)
    if cls is argparse.Namespace:
        return dict(vars(hyperparameters))
    if dataclasses.is_dataclass(cls) or (issubclass(cls, tuple) and hasattr(cls, "_fields")):
        return {name: getattr(hyperparameters, name) for name in _field_names(cls)}
    raise TypeError(
        f"hyperparameters must be a dict, NamedTuple, dataclass or Namespace, not {cls.__name__}"
    )


def _check_optimizer(optimizer: Any, saved: Any) -> None:
    """torch would find this out only after the module had been restored."""
    if not hasattr(optimizer, "param_groups") or "param_groups" not in saved:
        return
    sizes = [
        [len(g["params"]) for g in groups]
        for groups in (saved["param_groups"], optimizer.param_groups)
    ]
    if sizes[0] != sizes[1]:
        raise MismatchError(
            f"the saved optimizer has parameter groups of sizes {sizes[0]}, and this one {sizes[1]}"
        )
