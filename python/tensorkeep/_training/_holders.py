"""The objects whose state a Checkpoint keeps, and lists and dicts of them."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from tensorkeep import _core
from tensorkeep._names import inherits

# The key of a field, and then the keys and indices within it.
Path: TypeAlias = tuple[Any, ...]

MODULE, OPTIMIZER, SCHEDULER = _core.CHECKPOINT_STATES
STATE = "state"


class _Adapter(NamedTuple):
    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], object]


def by_field(module: Any, optimizer: Any, scheduler: Any, state: Any) -> dict[str, Any]:
    """The arguments that were given, checked."""
    given = {MODULE: module, OPTIMIZER: optimizer, SCHEDULER: scheduler}
    for field, value in given.items():
        if isinstance(value, Mapping):
            is_one = not any(hasattr(part, "state_dict") for part in value.values())
        else:
            is_one = value is None or hasattr(value, "state_dict")
        if not is_one:
            name = label((field,))
            raise TypeError(
                f"{name}= takes one {name} or its state dict, not this {type(value).__name__}. "
                "Pass several as state={'name': ...}"
            )
    if state is not None and not (isinstance(state, Mapping) and set(map(type, state)) <= {str}):
        raise TypeError("state= takes a dict from names to objects")
    return {field: value for field, value in (given | {STATE: state}).items() if value is not None}


def adapt(value: Any) -> Any:
    """Something with `state_dict` and `load_state_dict` for it, or None."""
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return value
    if isinstance(value, Tensor):
        return _Adapter(value.detach, lambda saved: _copy(saved, value))
    if isinstance(value, torch.Generator):
        return _Adapter(value.get_state, lambda saved: value.set_state(saved.cpu()))
    if isinstance(value, random.Random):
        return _Adapter(value.getstate, value.setstate)
    if inherits(type(value), "numpy.random.Generator"):
        return adapt(value.bit_generator)
    if inherits(type(value), "numpy.random.BitGenerator"):
        return _numpy_adapter(lambda: value.state, lambda saved: setattr(value, "state", saved))
    if inherits(type(value), "numpy.random.RandomState"):
        return _numpy_adapter(lambda: value.get_state(legacy=False), value.set_state)
    return None


def is_generator(value: Any) -> bool:
    return adapt(value) is not value and not isinstance(value, Tensor)


def members(value: Any, path: Path) -> dict[Any, Any] | None:
    """The entries of a list or dict of holders, or None for a holder."""
    if adapt(value) is not None:
        return None
    if isinstance(value, Mapping | list | tuple):
        return dict(value) if isinstance(value, Mapping) else dict(enumerate(value))
    raise TypeError(
        f"{label(path)} ({type(value).__name__}) lacks state_dict or load_state_dict, and is no "
        "tensor or random generator. Plain values go in extra="
    )


def walk(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if (entries := members(value, path)) is None:
        yield path, value
    for key, entry in (entries or {}).items():
        yield from walk(entry, (*path, key))


def state_of(value: Any, path: Path) -> Any:
    if (entries := members(value, path)) is None:
        return adapt(value).state_dict()
    states = {key: state_of(entry, (*path, key)) for key, entry in entries.items()}
    return states if isinstance(value, Mapping) else list(states.values())


def label(path: Path) -> str:
    """As the caller wrote it: "optimizer", or "state['critics'][0]"."""
    keys = "".join(f"[{key!r}]" for key in path[1:])
    return _core.printable(path[0].partition("_")[0] + keys)


def optimizer_in(holder: Any) -> Any:
    """The optimizer, from inside any wrapper such as accelerate's, or None."""
    if not hasattr(holder, "param_groups"):
        return None
    return optimizer_in(getattr(holder, "optimizer", None)) or holder


def kind_of(holder: Any) -> str | None:
    """Which of torch's optimizers or schedulers it is. Other classes may be renamed."""
    inner = optimizer_in(holder) or getattr(holder, "scheduler", holder)
    cls = type(inner)
    if not f"{cls.__module__}.".startswith("torch.optim.") or issubclass(cls, torch.nn.Module):
        return None
    parts = [kind_of(part) or "?" for part in getattr(inner, "_schedulers", ())]
    return cls.__name__ + (f"[{', '.join(parts)}]" if parts else "")


def _copy(saved: Any, target: Tensor) -> None:
    if not isinstance(saved, Tensor) or (saved.shape, saved.dtype) != (target.shape, target.dtype):
        raise ValueError(f"what was saved is not a {target.dtype} tensor of {list(target.shape)}")
    if target.is_meta:
        raise ValueError("it is on the meta device")
    target.detach().copy_(saved)


def _numpy_adapter(get: Callable[[], Any], put: Callable[[Any], object]) -> _Adapter:
    from tensorkeep._trust._data_numpy import check_random_state

    def as_lists(state: Any) -> Any:
        """torch.load takes no arrays."""
        if isinstance(state, dict):
            return {key: as_lists(value) for key, value in state.items()}
        return state.tolist() if hasattr(state, "tolist") else state

    return _Adapter(lambda: as_lists(get()), lambda saved: put(check_random_state(saved)))
