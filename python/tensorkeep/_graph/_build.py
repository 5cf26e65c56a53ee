"""From a parsed file to Python values: audit, allocate, fill, build."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from tensorkeep import _core
from tensorkeep._errors import FormatError, is_out_of_memory
from tensorkeep._trust._policy import Policy

if TYPE_CHECKING:
    from torch import Tensor

    from tensorkeep._torch._devices import MapLocation

MakeCheckpoint = Callable[[_core.SavedCheckpoint, Policy], object]


def build(
    root: _core.Node,
    policy: Policy,
    map_location: MapLocation,
    make_checkpoint: MakeCheckpoint,
    mmap: bool,
    verify: bool,
) -> Any:
    loader = _core.Loader(root)
    # torch's classes count as imported wherever torch is installed.
    has_torch = importlib.util.find_spec("torch") is not None
    if has_torch:
        from tensorkeep._torch._buffers import load_buffers
    elif any(
        not (t := node.tensor) or not t.is_array for node in _core.named_tensors(root).values()
    ):
        raise ModuleNotFoundError("the file holds tensors, so install torch", name="torch")
    hooks = Hooks(root, policy, map_location, make_checkpoint)
    buffers = load_buffers(loader, map_location, mmap, verify) if has_torch else []
    if loader.has_arrays:
        from tensorkeep._graph._arrays import allocator_for

        loader.read_arrays(allocator_for)
    return loader.build(buffers, hooks)


class Hooks:
    """What the core calls for each value that is not a built-in container or a bare tensor."""

    def __init__(
        self,
        root: _core.Node,
        policy: Policy,
        map_location: MapLocation,
        make_checkpoint: MakeCheckpoint,
    ) -> None:
        self._make_checkpoint = make_checkpoint
        self._references, self._recipes = policy.audit(root)
        self._policy = policy
        self._map_location = map_location

    def reference(self, node_id: int) -> Any:
        return self._references[node_id]

    def takes_state(self, node_id: int) -> bool:
        return self._recipes[node_id].takes_state

    def create(self, node_id: int, callee: Any, args: list[Any], kwargs: Any, state: Any) -> Any:
        recipe = self._recipes[node_id]
        first = [state] if recipe.takes_state else [] if callee is None else [callee]
        return recipe.create(*first, *args, **(kwargs or {}))

    def add(self, node_id: int, instance: Any, items: list[Any], pairs: list[Any]) -> None:
        add = self._recipes[node_id].add
        if add is None:
            raise TypeError("it is not a container, but the file gives it items")
        add(instance, items, pairs)

    def set_state(self, node_id: int, instance: Any, state: Any, setter: Any = None) -> None:
        set_state = self._recipes[node_id].set_state
        if set_state is None:
            raise TypeError("it has no state, but the file gives it some")
        set_state(instance, state, *([] if setter is None else [setter]))

    def parameter_maker(self) -> Callable[[Tensor, bool], object]:
        """What `nn.Parameter(data, requires_grad)` comes to for an ordinary tensor."""
        import torch

        return functools.partial(torch.Tensor._make_subclass, torch.nn.Parameter)

    def tensor(self, node: _core.Node, buffer: Tensor | None, parts: dict[str, Any]) -> object:
        from tensorkeep._torch._tensors import make_tensor

        info, recipe = node.tensor, self._recipes.get(node.id)
        assert info is not None
        return make_tensor(info, buffer, parts, recipe and recipe.create(), self._map_location)

    def checkpoint(self, saved: _core.SavedCheckpoint) -> object:
        return self._make_checkpoint(saved, self._policy)

    def fail(self, node: _core.Node, error: Exception) -> NoReturn:
        if is_out_of_memory(error):
            raise error
        what = _core.printable(f" ({node.name})" if node.name else "")
        cause = _core.printable(f"{type(error).__name__}: {error}")
        raise FormatError(f"cannot rebuild {node.place()}{what}: {cause}") from error
