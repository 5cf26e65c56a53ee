"""What a program has told torch about saving and loading. docs/switching.md lists the effects.

Nothing here imports torch: where it is not imported, it has been told nothing.
"""

from __future__ import annotations

import mmap
import os
import sys
from typing import Any

FORCE_WEIGHTS_ONLY = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"
# torch refuses what is in these modules even if it is listed.
_NEVER_SAFE = ("os", "posix", "nt", "sys")


def forces_weights_only() -> bool:
    return os.environ.get(FORCE_WEIGHTS_ONLY, "0").lower() in ("1", "y", "yes", "true")


def safe_globals() -> dict[str, Any]:
    """What `add_safe_globals` was given, by the name that a file would use."""
    serialization = _serialization()
    entries = serialization.get_safe_globals() if serialization else ()
    pairs = (e if type(e) is tuple else (e, f"{e.__module__}.{e.__qualname__}") for e in entries)
    return {name: value for value, name in pairs if name.partition(".")[0] not in _NEVER_SAFE}


def reads_big_endian() -> bool:
    """Of a file that does not state its byte order."""
    config = _load_config()
    return bool(config and config.endianness and config.endianness.name == "BIG")


def should_map(asked: bool | None) -> bool:
    config = _load_config()
    is_mapped = bool(config and config.mmap) if asked is None else bool(asked)
    if is_mapped and config and config.mmap_flags == mmap.MAP_SHARED:
        raise ValueError(
            "torch's mmap options ask for MAP_SHARED, but writing through to a file would break "
            "its checksums. Use MAP_PRIVATE, and save the changed value"
        )
    return is_mapped


def refuse_skip_data() -> None:
    state = getattr(_serialization(), "_serialization_tls", None)  # Since torch 2.5.
    if state and state.skip_data:
        raise ValueError(
            "torch.serialization.skip_data is not supported, since its tensors look whole and are "
            'not. To leave data out, save meta tensors, or load with map_location="meta"'
        )


def _serialization() -> Any:
    return sys.modules.get("torch.serialization")


def _load_config() -> Any:
    return getattr(sys.modules.get("torch.utils.serialization.config"), "load", None)
