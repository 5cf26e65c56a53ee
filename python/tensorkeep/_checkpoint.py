"""Training state that can be saved, loaded and restored."""

from __future__ import annotations

import argparse
import dataclasses
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from tensorkeep import _core
from tensorkeep._errors import CorruptError, UnsavableError
from tensorkeep._graph._reduce import SavedAsCheckpoint
from tensorkeep._names import dotted_name
from tensorkeep._trust import _instances
from tensorkeep._trust._policy import Policy, require_data
from tensorkeep._trust._recipe import expect

if TYPE_CHECKING:
    from torch import nn

    from tensorkeep._torch._borrow import BorrowedTensors

M = TypeVar("M", bound="nn.Module")

_STATE_DICTS: tuple[str, ...] = tuple(_core.CHECKPOINT_STATES)
_MODULE, _STATE = _STATE_DICTS[0], "state"
_NAMES_FOR_SETTINGS = ("config", "cfg", "args", "hparams", "hyperparameters", "opt", "options")
_PROGRESS = ("epoch", "step", "loss")


class Checkpoint(SavedAsCheckpoint, Mapping[str, Any]):
    """State dicts, hyperparameters, progress and the state of the random generators.

    A new Checkpoint borrows the live tensors, so making one is cheap. Saving it after training has
    changed them is an error: take a `snapshot()` to keep one.

    It is also a mapping of what is on disk: "module_state_dict", "optimizer_state_dict",
    "scheduler_state_dict", "state", "epoch", "step", "loss", "extra" and each hyperparameter, where
    given.

    Args:
        module: A module, or its state dict. So too `optimizer` and `scheduler`.
        hyperparameters: A dict, NamedTuple, dataclass or argparse.Namespace.
        state: Further objects by name: whatever has `state_dict` and `load_state_dict`, random
            generators, tensors, and lists and dicts of these.
        trainable_only: Leave out the frozen parameters of `module`, and keep their digest.
        extra: Anything else that can be saved.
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
        state: Mapping[str, Any] | None = None,
        trainable_only: bool = False,
        epoch: int | None = None,
        step: int | None = None,
        loss: Any = None,
        extra: Any = None,
    ) -> None:
        from tensorkeep._torch import _borrow, _rng
        from tensorkeep._training import _holders, _keeping

        holders = _holders.by_field(module, optimizer, scheduler, state)
        fields, notes = _keeping.states_and_notes(holders, trainable_only)
        if hasattr(loss, "detach"):
            loss = loss.detach().clone()
        given = {"epoch": epoch, "step": step, "loss": loss, "extra": extra}
        fields |= {name: value for name, value in given.items() if value is not None}
        tensors: list[Any] = []
        # For each state that came from a file, the names in it that are neither data nor trusted.
        self._beyond_data: dict[tuple[str, ...], set[str]] = {}
        self._fields: dict[str, Any]
        self._values: dict[Any, Any] | None
        self._fields, self._values = _borrow.freeze(
            (fields, _as_dict(hyperparameters)),
            tensors.append,
        )
        self._borrowed: BorrowedTensors | None = _borrow.BorrowedTensors(tensors)
        self._record_class = None if _is_dict(hyperparameters) else type(hyperparameters)
        self._notes: dict[str, Any] = {
            "hyperparameters_type": self._record_class and dotted_name(self._record_class),
            "module_type": None if _is_dict(module) else dotted_name(type(module)),
            "rng": _rng.capture(),
            "checks": notes or None,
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
        state: Mapping[str, Any] | None = None,
        rng: bool | None = None,
    ) -> None:
        """Copy the saved state into the given objects, which share no memory with it afterwards.

        If any of them does not fit, it raises MismatchError and none has changed.

        Args:
            state: Some or all of the objects that were saved under these names.
            rng: Whether to restore the global random generators. By default they are restored if an
                optimizer is. Those that another rank saved never are.
        """
        from tensorkeep._training._holders import by_field

        self._restore(by_field(module, optimizer, scheduler, state), rng)

    def build(self, factory: Callable[..., M]) -> M:
        """Call `factory`, usually a class, with the hyperparameters that it takes, and load the
        weights into the result, in the dtypes that they were saved in."""
        from tensorkeep._training._restoring import adopt_dtypes

        module = _construct(factory, dict(self._values or {}), self.hyperparameters)
        if isinstance(saved := self._fields.get(_MODULE), Mapping):
            self._require_data({_MODULE: module})
            adopt_dtypes(module, saved, (self._notes["checks"] or {}).get("dtypes", {}))
        self.restore(module)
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
            *(f"{n}={self._fields[n]}" for n in _PROGRESS if n in self._fields),
        ]
        held = [name.partition("_")[0] for name in _STATE_DICTS if name in self._fields]
        held += list(states) if isinstance(states := self._fields.get(_STATE), dict) else []
        text = ", ".join(str(fact) for fact in (*facts, *held) if fact)
        return f"<tensorkeep.Checkpoint {_core.printable(text)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # For copy.deepcopy and multiprocessing. A copy has borrowed nothing.
        self._check_borrowed()
        return object.__new__, (Checkpoint,), {**vars(self), "_borrowed": None}

    def _restore(self, targets: dict[str, Any], rng: bool | None, weights: Any = None) -> None:
        from tensorkeep._torch import _rng
        from tensorkeep._training._restoring import Restore

        self._check_borrowed()
        self._require_data(targets)
        restore = Restore(targets, self._fields, self._notes["checks"] or {}, weights)
        states = self._notes["rng"] if (restore.has_optimizer if rng is None else rng) else None
        if states is not None:
            require_data(self._beyond_data.get(("rng",), ()))
            _rng.check(states)
        restore.apply()
        if states is not None and states["rank"] == _rng.rank():
            _rng.restore(states)

    def _restore_once(self, targets: dict[str, Any], rng: bool | None, weights: Any) -> Checkpoint:
        """Give the states away, and return what is left."""
        self._restore(targets, rng, weights)
        states = (*_STATE_DICTS, _STATE)
        return self._with({k: v for k, v in self._fields.items() if k not in states}, self._values)

    def _require_data(self, targets: dict[str, Any]) -> None:
        from tensorkeep._graph._weights import require_data_or_own
        from tensorkeep._training._holders import state_of

        by_path: dict[tuple[str, ...], Any] = {(field,): one for field, one in targets.items()}
        by_path |= {(_STATE, name): one for name, one in targets.get(_STATE, {}).items()}
        for path, target in by_path.items():
            if names := self._beyond_data.get(path):
                require_data_or_own(names, state_of(target, path))

    def _with(self, fields: dict[str, Any], values: dict[Any, Any] | None) -> Checkpoint:
        """One like this, with content that it has not borrowed."""
        copy = object.__new__(Checkpoint)
        copy._fields, copy._values = fields, values
        copy._record_class, copy._notes, copy._borrowed = self._record_class, self._notes, None
        copy._beyond_data = self._beyond_data
        return copy

    def _flat(self) -> dict[str, Any]:
        reserved = {*self._fields, *_STATE_DICTS, _core.CHECKPOINT_KEY}
        return self._fields | {k: v for k, v in (self._values or {}).items() if k not in reserved}

    def _check_borrowed(self) -> None:
        if self._borrowed and self._borrowed.have_changed():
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
            notes=self._notes["checks"],
        )

    @staticmethod
    def _from_saved(saved: _core.SavedCheckpoint, policy: Policy) -> Checkpoint:
        checkpoint = object.__new__(Checkpoint)
        checkpoint._borrowed = None
        checkpoint._fields, checkpoint._values = saved.fields, saved.hyperparameters
        checkpoint._notes = {
            "hyperparameters_type": saved.hyperparameters_type,
            "module_type": saved.module_type,
            "rng": saved.random_states,
            "checks": _checked_notes(saved.notes),
        }
        nodes: dict[Any, Any] = {(name,): node for name, node in saved.state_nodes.items()}
        if others := nodes.pop((_STATE,), None):
            nodes |= {(_STATE, key.scalar): node for key, node in others.pairs}
        nodes["rng",] = saved.random_states_node
        checkpoint._beyond_data = {
            path: policy.beyond_data(node) for path, node in nodes.items() if node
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


def _checked_notes(notes: Any) -> Any:
    """A dict of texts, and of dicts of them."""
    try:
        if notes is not None:
            expect(expect(notes, dict).get("frozen", ""), str)
            for table in ("kinds", "dtypes"):
                for text in expect(notes.get(table, {}), dict).values():
                    expect(text, str)
    except TypeError as error:
        raise CorruptError("the Checkpoint's own record is malformed") from error
    return notes


def _construct(factory: Callable[..., M], values: dict[Any, Any], whole: Any) -> M:
    """Hyperparameters also have settings for training, such as the learning rate."""
    parameters = inspect.signature(factory).parameters
    named = [name for name, one in parameters.items() if one.kind is not one.VAR_POSITIONAL]
    holder = next((name for name in _NAMES_FOR_SETTINGS if name in named), None)
    if holder and values and not values.keys() & parameters.keys():
        return factory(**{holder: whole})
    if not any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
        return factory(**{name: value for name, value in values.items() if name in parameters})
    # It may pass them on to another constructor, which alone can tell.
    while True:
        try:
            return factory(**values)
        except TypeError as error:
            unwanted = re.search(r"unexpected keyword argument '(\w+)'", str(error))
            if not unwanted or unwanted[1] not in values:
                raise
            del values[unwanted[1]]
