"""Filling an existing module with saved weights."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from tensorkeep import _core
from tensorkeep._errors import Error, MismatchError
from tensorkeep._graph._weights import FileWeights, LoadedWeights, Ties, dtype_name, shape_of
from tensorkeep._names import is_fake, owners
from tensorkeep._torch import _borrow, _devices

_PARTLY_WRITTEN = "The module is partly written"


class LoadedKeys(NamedTuple):
    """The keys that did not pair up, as `load_state_dict` returns them."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def fill_module(module: nn.Module, saved: FileWeights | LoadedWeights, strict: bool) -> LoadedKeys:
    """Leave `module` as `load_state_dict` would, but check first and copy as little as possible.

    Ordinary tensors are read into place. `load_state_dict` then runs with each of those standing in
    for its own saved value, so that hooks, extra state and all other tensors are handled by torch.
    """
    targets = module.state_dict(keep_vars=True)
    _require_real(targets)
    match = _core.match_weights(
        [(name, shape, 0) for name, shape in saved.shapes.items()],
        [
            (name, shape_of(v, name), id(v) if isinstance(v, Tensor) else 0)
            for name, v in targets.items()
        ],
    )
    saved_names = dict(zip(match.names, saved.shapes, strict=True))
    unexpected = [name for name in saved_names if name not in targets]
    mismatch = MismatchError(
        f"the weights do not fit the module:{match.report}",
        match.missing, match.unexpected, match.misshapen,
    )  # fmt: skip

    # A module that loads in its own way may rename or reshape, so only it can judge its keys.
    judges, transformers = _own_loaders(module)
    doubts = match.misshapen + (match.missing + unexpected if strict else [])
    if not all(name.startswith(judges) for name in doubts):
        raise mismatch
    sources = {id(targets[name]): saved_names[name] for name in targets if name in saved_names}
    placements = _meta_placements(module, {key: saved.devices.get(n) for key, n in sources.items()})

    # Tied names are read once.
    own = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    hooked = {id(value) for name, value in targets.items() if name.startswith(transformers)}
    streamed = {
        sources[id(target)]: name
        for name, target in targets.items()
        if not doubts and id(target) in sources and id(target) in own and id(target) not in hooked
        and _devices.is_fillable(target) and saved.can_stream(sources[id(target)], target)
    }  # fmt: skip
    in_place = {id(targets[name]) for name in streamed.values()}
    # For each key that load_state_dict will get, the saved key to fetch, or None if it is in place.
    keys = {
        name: None if id(value) in in_place else saved_names.get(name, sources[id(value)])
        for name, value in targets.items()
        if name in saved_names or (isinstance(value, Tensor) and id(value) in sources)
    } | {name: saved_names[name] for name in unexpected if name.startswith(judges)}
    fetched = saved.fetch({source for source in keys.values() if source is not None}, targets)
    _check_values(saved, saved_names, targets, streamed, transformers)

    undo = _backup(module, targets, placements) if doubts else None
    if placements:
        _allocate(placements)
        targets = module.state_dict(keep_vars=True)
    state: Any = OrderedDict(
        (name, targets[name] if source is None else fetched[source])
        for name, source in keys.items()
    )
    state._metadata = _translate_metadata(
        _versions(getattr(fetched, "_metadata", None)), saved_names
    )
    try:
        saved.stream({source: targets[name] for source, name in streamed.items()})
        result = module.load_state_dict(state, strict=False) or LoadedKeys([], [])
        if strict and (result.missing_keys or result.unexpected_keys):
            raise RuntimeError(result)
    except RuntimeError as error:
        if undo is None:
            raise MismatchError(f"{_core.printable(str(error))}. {_PARTLY_WRITTEN}") from error
        undo()
        raise mismatch from error
    except Error as error:
        error.args = (f"{error}. {_PARTLY_WRITTEN}",)
        raise
    except OSError as error:
        error.strerror = f"{error.strerror}. {_PARTLY_WRITTEN}"
        raise
    ignored = [saved_names[name] for name in unexpected if name not in keys]
    return LoadedKeys(list(result.missing_keys), [*result.unexpected_keys, *ignored])


def _require_real(targets: dict[str, Any]) -> None:
    """torch would report success, and load nothing."""
    _devices.require_real_tensors()
    if any(is_fake(cls) for cls in set(map(type, targets.values()))):
        raise MismatchError("the module has fake tensors, which have no memory to load into")


def _check_values(
    saved: FileWeights | LoadedWeights,
    saved_names: dict[str, str],
    targets: dict[str, Any],
    streamed: Container[str],
    transformers: tuple[str, ...],
) -> None:
    """Check ties, ranges and quantized codes, and the checksums of what is streamed."""
    nodes, ties, copies = saved.tensors(), Ties(), []
    for name, source in saved_names.items():
        if (node := nodes.get(source)) is None or (info := node.tensor) is None:
            continue
        target = targets.get(name)
        tie = ties.number(target) if isinstance(target, Tensor) else 0
        # What a module converts by itself, it takes as it is.
        if isinstance(target, Tensor) and not name.startswith(transformers):
            dtype: str | None = dtype_name(target.dtype)
        else:
            dtype = info.dtype if name in targets or name.startswith(transformers) else None
        copies.append((source, node, dtype, tie, saved.verify and source in streamed))
    _core.check_assignments(copies)


def _own_loaders(module: nn.Module) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The prefixes of submodules that load in their own way, and those that may alter values."""
    judges, transformers = [], []
    for path, child in module.named_modules(remove_duplicate=False):
        overriders = owners(type(child), "_load_from_state_dict")[:-1]
        hooked = bool(child._load_state_dict_pre_hooks) or (
            child is module and owners(type(child), "load_state_dict")[0] is not nn.Module
        )
        prefix = f"{path}." if path else ""
        # A post-hook may strike keys from the lists of those that are missing or unexpected.
        if overriders or hooked or child._load_state_dict_post_hooks:
            judges.append(prefix)
        # torch's own overrides only add or drop the keys of old files.
        if hooked or any(not cls.__module__.startswith("torch.nn.modules.") for cls in overriders):
            transformers.append(prefix)
    return tuple(judges), tuple(transformers)


class _Placement(NamedTuple):
    owner: nn.Module
    name: str
    tensor: Tensor
    device: torch.device


def _meta_placements(
    module: nn.Module, devices: dict[int, torch.device | None]
) -> list[_Placement]:
    """The meta tensors that need memory. Raises if any would be left without data."""
    placements, stranded = [], []
    for path, child in module.named_modules():
        for name, tensor in (vars(child) | child._parameters | child._buffers).items():
            # What has a history, such as weight_norm's weight, is computed again when it is used.
            if not isinstance(tensor, Tensor) or is_lazy(tensor) or tensor.grad_fn is not None:
                continue
            device = devices.get(id(tensor))
            has_data = device is not None and device.type != "meta"
            if tensor.is_meta and device is not None and has_data:
                placements.append(_Placement(child, name, tensor, device))
            elif tensor.is_meta or (device is not None and not has_data):
                stranded.append(f"{path}.{name}" if path else name)
    if stranded:
        raise MismatchError(
            f"there is no saved data for {', '.join(stranded)}, which would be left on the meta "
            "device. Give tensors that are not in the state dict real memory before loading",
            missing=stranded,
        )
    return placements


def _allocate(placements: list[_Placement]) -> None:
    real: dict[int, Tensor] = {}
    for owner, name, tensor, device in placements:
        if id(tensor) not in real:
            memory = torch.empty_like(tensor, device=device, requires_grad=False)
            is_parameter = isinstance(tensor, nn.Parameter)
            real[id(tensor)] = (
                nn.Parameter(memory, tensor.requires_grad) if is_parameter else memory
            )
            vars(real[id(tensor)]).update(vars(tensor))
        setattr(owner, name, real[id(tensor)])


def _backup(
    module: nn.Module, targets: dict[str, Any], placements: list[_Placement]
) -> Callable[[], None]:
    """A function that puts the module's state back as it is now."""
    extra = _borrow.clone_all({n: v for n, v in targets.items() if n.endswith("_extra_state")})
    tensors = [v for n, v in targets.items() if shape_of(v, n) is not None and not v.is_meta]
    copies = [tensor.detach().clone() for tensor in tensors]

    @torch.no_grad()
    def undo() -> None:
        for tensor, copy in zip(tensors, copies, strict=True):
            tensor.copy_(copy)
        for owner, name, tensor, _ in placements:
            setattr(owner, name, tensor)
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
