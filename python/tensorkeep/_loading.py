"""The step from a parsed file to Python values that every loading call shares."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tensorkeep import _core
from tensorkeep._checkpoint import Checkpoint
from tensorkeep._errors import FormatError
from tensorkeep._graph._build import build
from tensorkeep._trust._policy import Policy

if TYPE_CHECKING:
    from tensorkeep._torch._devices import MapLocation


def materialize(
    root: _core.Node,
    policy: Policy,
    map_location: MapLocation = None,
    *,
    mmap: bool = False,
    verify: bool = True,
) -> Any:
    return build(root, policy, map_location, Checkpoint._from_saved, mmap, verify)


def whole_value(file: _core.File) -> _core.Node:
    """The root, unless there is more to the file than data."""
    if file.is_torchscript:
        raise FormatError(
            "it is a TorchScript archive, whose model is code",
            remedy="Read its weights with tk.load_state_dict or tk.open, "
            "or run it with torch.jit.load",
        )
    return file.root
