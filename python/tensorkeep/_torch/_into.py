"""Filling an existing module with saved weights."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from tensorkeep import _core, _keywords
from tensorkeep._errors import Error, MismatchError, is_out_of_memory
from tensorkeep._names import is_fake
from tensorkeep._torch import _borrow, _devices, _meta
from tensorkeep._torch._targets import describe_targets, find_loaders, shape_of

_PARTLY_WRITTEN = "The module is partly written"


class _Unpaired(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class LoadedKeys(_Unpaired):
    """The keys that did not pair up, as `load_state_dict` returns them.

    Attributes:
        skipped_keys: Those that were left out on request. They are not part of the tuple.
    """

    skipped_keys: list[str]

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, skipped_keys={self.skipped_keys})"


class SavedWeights(Protocol):
    """A state dict, in a file or in memory."""

    names: list[str]
    # Whether `read_into` may be called, and whether its checksums are checked first.
    can_read_into: bool
    verify: bool

    def describe(self) -> list[_core.SavedWeight]:
        """In the order of `names`. They are valid as long as this is."""

    def device_of(self, name: str) -> torch.device | None: ...

    def read_into(self, targets: Mapping[str, Tensor]) -> None: ...

    def fetch(self, names: Iterable[str], own_state: object) -> Mapping[str, Any]:
        """These values, with the `_metadata`, for a module that now has `own_state`."""


class Fill:
    """Leaves a module as `load_state_dict` would, but checks first and copies less.

    Ordinary tensors are read into place. `load_state_dict` then runs, so that hooks, extra state
    and all other tensors are handled by torch. Where code could look for a tensor that is filled
    already, that stands in for its own saved value.
    """

    def __init__(
        self,
        module: nn.Module,
        saved: SavedWeights,
        strict: bool = True,
        selection: _core.Selection | None = None,
        skip_misshapen: bool = False,
    ) -> None:
        loaders = find_loaders(module)
        rules = _core.FillRules(
            bool(strict),
            loaders.matching,
            loaders.converting,
            selection or _keywords.selection(),
            bool(skip_misshapen),
        )
        self._module, self._saved, self._strict = module, saved, strict
        self._targets = module.state_dict(keep_vars=True)
        _require_real(self._targets)
        targets = describe_targets(module, self._targets, saved.can_read_into)
        self._plan = _core.FillPlan(saved.describe(), targets, rules)

        target_names, matched_names = list(self._targets), self._plan.match.names
        # The saved name for each of these names in the module.
        pairs = zip(matched_names, saved.names, self._plan.match.is_skipped, strict=True)
        self._saved_names = {name: saved for name, saved, is_skipped in pairs if not is_skipped}
        self._steps = {target_names[step.target]: step for step in self._plan.steps()}
        self._sources = {name: saved.names[step.source] for name, step in self._steps.items()}
        self._sources |= {matched_names[i]: saved.names[i] for i in self._plan.offered()}
        self._direct = {name for name, step in self._steps.items() if step.is_direct}
        # torch takes time for each key under each submodule, which for many is nearly all the time.
        self._left_out = {name for name in self._direct if not loaders.may_look_for(name)}

    def pairs(self) -> list[tuple[Any, str]]:
        """Each value of the module's state dict that is to be filled, and its saved name."""
        return [(self._targets[name], self._sources[name]) for name in self._steps]

    def require_only_missing(self) -> list[Any]:
        """The values that nothing was saved for. Raises if something saved has no place."""
        match = self._plan.match
        if match.unexpected:
            raise self._mismatch()
        return [self._targets[name] for name in match.missing]

    def check(self) -> None:
        """Do all that can fail without changing the module."""
        if self._plan.does_not_fit:
            raise self._mismatch()
        devices = {
            id(self._targets[name]): self._saved.device_of(self._sources[name])
            for name in self._steps
        }
        self._placements = _meta.find_placements(self._module, devices)
        wanted = {source for name, source in self._sources.items() if name not in self._direct}
        self._fetched = self._saved.fetch(wanted, self._targets)
        self._plan.check(self._saved.verify)

    def apply(self) -> LoadedKeys:
        # A submodule that matches its own keys says only late whether they fit.
        put_back = _backup(self._module, self._targets) if self._plan.is_in_doubt else None
        deallocate = _meta.allocate(self._placements)
        if self._placements:
            self._targets = self._module.state_dict(keep_vars=True)
        try:
            with _saying_that_it_is_partly_written():
                self._read_into_place()
                result = self._module.load_state_dict(self._state_dict(), strict=False)
            self._copy_what_hooks_kept()
            missing, unexpected = result or ([], [])
            missing = self._without_skipped(missing)
            if self._strict and (missing or unexpected):
                raise RuntimeError(result)
        except Error:
            raise
        except RuntimeError as error:
            if is_out_of_memory(error):
                error.add_note(_PARTLY_WRITTEN)
                raise
            if put_back is None:
                raise MismatchError(_core.printable(str(error)), remedy=_PARTLY_WRITTEN) from error
            put_back()
            deallocate()
            raise self._mismatch() from error
        ignored = [saved for name, saved in self._saved_names.items() if name not in self._sources]
        keys = LoadedKeys(missing, [*unexpected, *ignored])
        keys.skipped_keys = self._plan.match.skipped
        return keys

    def _copy_what_hooks_kept(self) -> None:
        """A saved tensor may be mapped from a file that is about to be written again."""
        saved = {_address_of(value) for value in self._fetched.values()} - {0}
        for part in self._module.modules() if saved else ():
            for value in (vars(part) | part._parameters | part._buffers).values():
                if _devices.is_plain(value) and _address_of(value) in saved:
                    value.data = value.data.clone()

    def _without_skipped(self, names: Iterable[str]) -> list[str]:
        skipped = {*self._plan.match.skipped, *self._left_out}
        return [name for name in names if name not in skipped]

    def _read_into_place(self) -> None:
        firsts = [
            name for name, step in self._steps.items() if step.is_direct and not step.is_repeat
        ]
        self._saved.read_into({self._sources[name]: self._targets[name] for name in firsts})
        for name in self._left_out:
            if not self._targets[name].is_inference():
                torch.autograd.graph.increment_version(self._targets[name])

    def _state_dict(self) -> OrderedDict[str, Any]:
        state: Any = OrderedDict(
            (name, self._targets[name] if name in self._direct else self._fetched[source])
            for name, source in self._sources.items()
            if name not in self._left_out
        )
        versions = _versions(getattr(self._fetched, "_metadata", None))
        state._metadata = _translate_metadata(versions, self._saved_names)
        return state  # type: ignore[no-any-return]

    def _mismatch(self) -> MismatchError:
        match = self._plan.match
        return MismatchError(
            self._plan.cause_of_mismatch, match.missing, match.unexpected, match.misshapen
        )


@contextmanager
def _saying_that_it_is_partly_written() -> Iterator[None]:
    try:
        yield
    except Error as error:
        error._add_remedy(_PARTLY_WRITTEN)
        raise
    except OSError as error:
        error.strerror = f"{error.strerror}. {_PARTLY_WRITTEN}"
        raise


def _address_of(value: object) -> int:
    return value.untyped_storage().data_ptr() if _devices.is_plain(value) else 0


def _require_real(targets: dict[str, Any]) -> None:
    """torch would report success, and load nothing."""
    _devices.require_real_tensors()
    if any(is_fake(cls) for cls in set(map(type, targets.values()))):
        raise MismatchError("the module has fake tensors, which have no memory to load into")


def _backup(module: nn.Module, targets: dict[str, Any]) -> Callable[[], None]:
    """A function that puts the module's state back as it is now."""
    extra = _borrow.clone_all({n: v for n, v in targets.items() if n.endswith("_extra_state")})
    tensors = [v for n, v in targets.items() if shape_of(v, n) is not None and not v.is_meta]
    copies = [tensor.detach().clone() for tensor in tensors]

    @torch.no_grad()
    def undo() -> None:
        for tensor, copy in zip(tensors, copies, strict=True):
            tensor.copy_(copy)
        for name, state in extra.items():
            module.get_submodule(name.rpartition(".")[0]).set_extra_state(state)

    return undo


def _versions(metadata: Any) -> dict[str, dict[str, Any]]:
    """Each submodule's entry, without the field that makes torch adopt the saved tensors."""
    return {
        path: {name: value for name, value in entry.items() if name != "assign_to_params_buffers"}
        for path, entry in (metadata.items() if isinstance(metadata, dict) else ())
        if isinstance(entry, dict)
    }


def _translate_metadata(metadata: Mapping[str, Any], saved_names: dict[str, str]) -> dict[str, Any]:
    """Each submodule's saved version, under its path in the module."""
    if all(name == saved for name, saved in saved_names.items()):
        return dict(metadata)
    translated: dict[str, Any] = {}
    for name, saved in saved_names.items():
        # Up both paths together, for as long as they name the same submodules.
        while name and name.rpartition(".")[2] == saved.rpartition(".")[2]:
            name, saved = name.rpartition(".")[0], saved.rpartition(".")[0]
            if saved in metadata:
                translated.setdefault(name, metadata[saved])
    return translated
