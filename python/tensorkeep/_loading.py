"""The step from a parsed file to Python values that every loading call shares."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from tensorkeep import _core
from tensorkeep._checkpoint import Checkpoint
from tensorkeep._errors import FormatError, UntrustedError
from tensorkeep._graph._build import build
from tensorkeep._graph._reduce import capture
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


def require_loadable(
    value: object,
    trusted: Iterable[object] = (),
    imports: Iterable[str] = (),
    rename: Mapping[str, object] | None = None,
) -> None:
    """Raise now what loading `value` with these options would raise after a preemption."""
    try:
        Policy(trusted, rename, imports=imports).audit(_core.as_loaded(capture(value)))
    except UntrustedError as error:
        error.add_note("It was not saved, because training could not have resumed from it.")
        raise


def whole_value(file: _core.File) -> _core.Node:
    """The root, unless there is more to the file than data."""
    if file.is_torchscript:
        raise FormatError(
            "it is a TorchScript archive, whose model is code",
            remedy="Read its weights with tk.load_state_dict or tk.open, "
            "or run it with torch.jit.load",
        )
    return file.root
