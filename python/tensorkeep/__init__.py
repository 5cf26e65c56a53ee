"""Fast, atomic, verified saving and loading for PyTorch, without running a file's code."""

from tensorkeep import _core
from tensorkeep._api import digest, load, load_into, load_state_dict, restore, save, wait
from tensorkeep._checkpoint import Checkpoint
from tensorkeep._commands import average, convert, diff, show, verify
from tensorkeep._errors import (
    CorruptError,
    Error,
    FormatError,
    MismatchError,
    UnsavableError,
    UntrustedError,
)
from tensorkeep._state_dict import StateDict
from tensorkeep._store import Store
from tensorkeep._tensor_file import TensorFile, open
from tensorkeep._trust._opaque import Opaque

__version__: str = _core.VERSION

__all__ = [
    "Checkpoint",
    "CorruptError",
    "Error",
    "FormatError",
    "MismatchError",
    "Opaque",
    "StateDict",
    "Store",
    "TensorFile",
    "UnsavableError",
    "UntrustedError",
    "average",
    "convert",
    "diff",
    "digest",
    "load",
    "load_into",
    "load_state_dict",
    "open",
    "restore",
    "save",
    "show",
    "verify",
    "wait",
]
