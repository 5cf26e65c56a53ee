"""Putting saved states back into objects. All is checked before any of them changes."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tensorkeep import _core
from tensorkeep._errors import MismatchError, is_out_of_memory
from tensorkeep._graph._weights import LoadedWeights
from tensorkeep._torch import _rng
from tensorkeep._torch._borrow import clone_all
from tensorkeep._torch._into import Fill, SavedWeights
from tensorkeep._torch._targets import shape_of
from tensorkeep._training import _frozen, _holders
from tensorkeep._training._holders import MODULE, STATE, Path, label

# The states that torch's optimizers keep for each element of a parameter.
_ELEMENTWISE = ("exp_avg", "momentum_buffer", "square_avg", "sum", "prev", "ax")
_REFUSALS = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
# What a parameter that has any state must have, which after a salvage it may not.
_NEEDED = {
    **dict.fromkeys(("Adam", "AdamW", "NAdam", "RAdam"), ("step", "exp_avg", "exp_avg_sq")),
    "Adadelta": ("step", "square_avg", "acc_delta"),
    "Adagrad": ("step", "sum"),
    "Adamax": ("step", "exp_avg", "exp_inf"),
    "RMSprop": ("step", "square_avg"),
}


class Restore:
    """Making one raises MismatchError if anything can be seen not to fit.

    Args:
        targets: What `_holders.by_field` gives.
        weights: For the modules whose weights are still in a file. Then the other states are not
            copied either, but given away.
    """

    def __init__(
        self,
        targets: Mapping[str, Any],
        fields: Mapping[str, Any],
        notes: Mapping[str, Any],
        weights: Mapping[Path, SavedWeights] | None,
    ) -> None:
        self._copy = clone_all if weights is None else lambda state: state
        self._fills: list[Fill] = []
        self._optimizers: list[tuple[Any, Any]] = []
        self._others: list[tuple[Path, Any, Any]] = []
        for path, holder, saved in _pair_up(targets, fields):
            with _naming(path):
                _check_kind(_holders.kind_of(holder), notes.get("kinds", {}).get(label(path)))
                if isinstance(holder, nn.Module):
                    source = (weights or {}).get(path) or LoadedWeights(_as_state_dict(saved))
                    self._add_module(holder, source, path == (MODULE,) and notes.get("frozen"))
                elif _holders.optimizer_in(holder):
                    _check_optimizer(holder, _as_state_dict(saved))
                    self._optimizers.append((holder, saved))
                else:
                    self._others.append((path, holder, saved))
        placed = {id(tensor) for fill in self._fills for tensor, _ in fill.pairs()}
        for optimizer, _ in self._optimizers:
            weights_in = (p for group in optimizer.param_groups for p in group["params"])
            if any(p.is_meta and id(p) not in placed for p in weights_in):
                raise MismatchError(
                    "an optimizer's parameters are on the meta device, so its state would be lost",
                    remedy="Restore its module first, or in the same call",
                )
        # Asking a loader for its state may draw from a generator.
        self._others.sort(key=lambda other: _holders.is_generator(other[1]))

    @property
    def has_optimizer(self) -> bool:
        return bool(self._optimizers)

    def apply(self) -> None:
        # Only these objects can tell whether a state fits them, so they go first, and can go back.
        with contextlib.ExitStack() as undo:
            with _rng.undisturbed():
                for path, holder, saved in self._others:
                    with _naming(path), _refusal_as_mismatch():
                        self._load_other(holder, saved, undo)
            for fill in self._fills:
                fill.apply()
            undo.pop_all()
        for optimizer, saved in self._optimizers:
            optimizer.load_state_dict(self._copy(saved))

    def _load_other(self, holder: Any, saved: Any, undo: contextlib.ExitStack) -> None:
        adapter = _holders.adapt(holder)
        undo.callback(_put_back, adapter, clone_all(adapter.state_dict()))
        adapter.load_state_dict(self._copy(saved))
        # This starts its iterator, which draws a seed, before the generators are restored.
        if isinstance(holder, torch.utils.data.DataLoader):
            adapter.state_dict()

    def _add_module(self, module: nn.Module, saved: SavedWeights, frozen: object) -> None:
        fill = Fill(module, saved, strict=not frozen)
        fill.check()
        if frozen and _frozen.digest(fill.require_only_missing()) != frozen:
            raise MismatchError(
                "only its trained weights were saved, and this module's others are not the ones "
                "that those were trained on",
                remedy="Load the same base model, in the same dtype, before restoring",
            )
        self._fills.append(fill)


def take_weights(
    root: _core.Node, targets: Mapping[str, Any]
) -> Iterator[tuple[Path, nn.Module, _core.Node]]:
    """Move the modules' state dicts out of a file's Checkpoint, and drop what is not asked for."""
    named = _children(root.get(STATE))
    _drop(_children(root), targets, _core.CHECKPOINT_STATES)
    _drop(named, targets.get(STATE, ()), named)
    for field, value in targets.items():
        for path, holder in _holders.walk(value, (field,)):
            node: _core.Node | None = root
            for key in path:
                node = _children(node).get(key)
            if isinstance(holder, nn.Module) and node is not None and node.kind == "dict":
                state = _core.take_out(node)
                yield path, holder, _core.plain_values(state, _as_state_dict(_children(state)))


def adopt_dtypes(module: nn.Module, saved: Mapping[str, Any], unsaved: Mapping[str, Any]) -> None:
    """Give the floats that a constructor left at the default dtype the ones that were saved.

    `unsaved` names those of the buffers that are not in the state dict.
    """
    pairs = Fill(module, LoadedWeights(saved)).pairs()
    dtypes = [(tensor, getattr(saved[name], "dtype", None)) for tensor, name in pairs]
    dtypes += [(b, vars(torch).get(unsaved.get(name, ""))) for name, b in module.named_buffers()]
    default = torch.get_default_dtype()
    for tensor, dtype in dtypes:
        is_float = isinstance(dtype, torch.dtype) and dtype.is_floating_point
        if is_float and isinstance(tensor, Tensor) and tensor.dtype == default:
            tensor.data = tensor.data.to(dtype)


def _pair_up(targets: Any, saved: Any, path: Path = ()) -> Iterator[tuple[Path, Any, Any]]:
    """Each holder with its saved state. Fields and names in `state` may be left out."""
    if (entries := _holders.members(targets, path)) is None:
        yield path, targets, saved
        return
    if isinstance(saved, list) and not isinstance(targets, Mapping):
        if len(saved) != len(entries):
            raise MismatchError(f"{label(path)} has {len(entries)} items, but had {len(saved)}")
        saved = dict(enumerate(saved))
    if len(path) > 1 and isinstance(saved, Mapping) and (others := saved.keys() - entries.keys()):
        raise MismatchError(f"there is no {label((*path, others.pop()))} to restore")
    for key, target in entries.items():
        if not isinstance(saved, Mapping) or key not in saved:
            what = f"{label((key,))} state" if not path and key != STATE else label((*path, key))
            raise MismatchError(f"the checkpoint has no {what}")
        yield from _pair_up(target, saved[key], (*path, key))


def _put_back(adapter: Any, state: Any) -> None:
    with contextlib.suppress(*_REFUSALS):  # The error that led here is the one to report.
        adapter.load_state_dict(state)


def _drop(nodes: Mapping[Any, _core.Node], wanted: Collection[str], among: Collection[str]) -> None:
    for name in among:
        if name in nodes and name not in wanted:
            _core.take_out(nodes[name])


def _children(node: _core.Node | None) -> dict[Any, _core.Node]:
    if node is None:
        return {}
    return dict(enumerate(node.items)) | {key.scalar: value for key, value in node.pairs}


def _as_state_dict(saved: Any) -> Any:
    if not isinstance(saved, Mapping) or not set(map(type, saved)) <= {str}:
        raise MismatchError("what was saved is not a state dict")
    return saved


def _check_kind(own: str | None, saved: str | None) -> None:
    if own and saved and own != saved:
        raise MismatchError(_core.printable(f"{saved} was saved, but this is {own}"))


def _check_optimizer(optimizer: Any, saved: Mapping[str, Any]) -> None:
    """torch would find this out after the module had been restored, or at the next step."""
    if "param_groups" not in saved:
        if "param_groups" in optimizer.state_dict():
            raise MismatchError("what was saved is not an optimizer's state")
        return
    groups = saved["param_groups"], optimizer.param_groups
    sizes = [[len(group["params"]) for group in side] for side in groups]
    if sizes[0] != sizes[1]:
        raise MismatchError(
            f"the saved optimizer has parameter groups of sizes {sizes[0]}, and this one {sizes[1]}"
        )
    if not (kind := _holders.kind_of(optimizer)):
        return
    # Flags come and go with torch's versions.
    settings = [name for name, v in optimizer.defaults.items() if not isinstance(v, bool | None)]
    for old, new in zip(*groups, strict=True):
        if lacking := [name for name in settings if name not in old]:
            raise MismatchError(f"the saved optimizer is of another kind: it has no {lacking[0]}")
        names = old.get("param_names", []), new.get("param_names", [])
        if names[0] != names[1] and sorted(names[0]) == sorted(names[1]):
            raise MismatchError("its parameters are in another order than the saved ones")
        for number, parameter in zip(old["params"], new["params"], strict=True):
            state, own = saved["state"].get(number, {}), shape_of(parameter)
            if state and (lost := [name for name in _NEEDED.get(kind, ()) if name not in state]):
                raise MismatchError(
                    f"the state of its parameter {number} has no {lost[0]}",
                    remedy="Restore the module alone, and start with a new optimizer",
                )
            others = {shape_of(state.get(name)) for name in _ELEMENTWISE} - {None, own}
            if others and own is not None:
                raise MismatchError(f"its parameter {number} is {own}, but was {others.pop()}")


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except MismatchError as error:
        error.place = ": ".join(filter(None, (label(path), error.place)))
        error._compose()
        raise


@contextlib.contextmanager
def _refusal_as_mismatch() -> Iterator[None]:
    try:
        yield
    except _REFUSALS as error:
        if is_out_of_memory(error):
            raise
        raise MismatchError(_core.printable(f"it refuses its saved state: {error!r}")) from error
