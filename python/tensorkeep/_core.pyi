"""The C++ core. Its functions release the GIL while they touch files or tensor data."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Literal, TypeAlias, final

from tensorkeep._graph._build import Hooks
from tensorkeep._io._remote import Download, Upload
from tensorkeep._io._streams import Reader, Writer
from tensorkeep._io._urls import Folder

_Shape: TypeAlias = tuple[int, ...]
# An address, `write(offset, bytes)`, which is called on any thread, or None to verify alone.
_Destination: TypeAlias = int | Callable[[int, memoryview], None] | None
# A name, its shape or None for any, and a non-zero number that tied keys share.
_WeightKey: TypeAlias = tuple[str, Sequence[int] | None, int]

# A key, its path, its dtype or None for bytes, its shape, and its chunks: shard, offsets, sizes.
_Item: TypeAlias = tuple[
    str,
    Sequence[int | str],
    str | None,
    Sequence[int],
    Sequence[tuple[str, Sequence[int], Sequence[int]]],
]

VERSION: str

@final
class TensorInfo:
    @property
    def layout(self) -> str: ...
    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> _Shape: ...
    @property
    def strides(self) -> _Shape: ...
    @property
    def offset(self) -> int: ...
    @property
    def device(self) -> str: ...
    @property
    def has_storage(self) -> bool: ...
    @property
    def conjugated(self) -> bool: ...
    @property
    def negated(self) -> bool: ...
    @property
    def requires_grad(self) -> bool: ...
    @property
    def is_parameter(self) -> bool: ...

@final
class Node:
    """One inert value of a graph. What its kind does not have is None, or empty."""

    @property
    def id(self) -> int: ...
    @property
    def kind(
        self,
    ) -> Literal["scalar", "list", "tuple", "set", "dict", "name", "tensor", "call", "new"]: ...
    @property
    def scalar(self) -> Any: ...
    @property
    def items(self) -> list[Node]:
        """The members of a list, tuple or set, or the arguments of an object."""
    @property
    def pairs(self) -> list[tuple[Node, Node]]: ...
    @property
    def tensor(self) -> TensorInfo | None: ...
    @property
    def name(self) -> str | None:
        """The dotted name of a name, an object's class or function, or a tensor's subclass."""
    @property
    def module(self) -> str | None:
        """The part of `name` that is a module."""
    @property
    def callee(self) -> Node | None: ...
    @property
    def state(self) -> Node | None: ...
    @property
    def state_setter(self) -> Node | None: ...
    def get(self, key: str, /) -> Node | None:
        """A dict's value for `key`."""
    def place(self) -> str:
        """Where the node is, for a message."""

@final
class Loader:
    """Turns a graph into Python values: allocate `buffers()`, `fill()` them, then `build()`."""

    def __init__(self, root: Node, /) -> None: ...
    def buffers(self) -> list[tuple[str, _Shape, _Shape, str]]:
        """The dtype, shape, strides and saved device of one dense tensor for each storage."""
    def file_offsets(self) -> list[tuple[int, int, int] | None]:
        """For each buffer that can be mapped, a file descriptor, an offset and a size."""
    def cpu_buffers(self) -> list[int]:
        """Those that torch needs on the CPU, such as a Checkpoint's random states."""
    def fill(self, destinations: dict[int, _Destination], /) -> None: ...
    def build(self, buffers: list[Any], hooks: Hooks, /) -> Any: ...

@final
class WeightMatch:
    @property
    def names(self) -> list[str]:
        """For each saved key, its name in the module."""
    @property
    def missing(self) -> list[str]: ...
    @property
    def unexpected(self) -> list[str]: ...
    @property
    def misshapen(self) -> list[str]: ...
    @property
    def report(self) -> str: ...

@final
class Store:
    """include/tensorkeep/store.hpp documents it. A rule's bool says whether higher is better."""

    def __init__(
        self, folder: bytes, keep_last: int | None, keep_best: tuple[str, bool, int] | None
    ) -> None: ...
    def save(
        self, step: int, root: Node, metrics: dict[str, float], overwrite: bool, background: bool, /
    ) -> None: ...
    def steps(self) -> list[int]: ...
    def log(self) -> dict[int, dict[str, float]]: ...
    def best(self, metric: str, highest: bool, /) -> int | None: ...
    def wait(self) -> None: ...
    def settle(self) -> None: ...
    def close(self) -> None: ...

@final
class ShardedCheckpoint:
    """The catalog of a distributed checkpoint. src/folders/dcp.hpp documents the rest."""

    def __init__(self, folder: bytes | Folder, verify: bool, /) -> None: ...
    @property
    def checksum(self) -> int: ...
    def items(self) -> list[_Item]: ...
    def open(self, boxes: Sequence[tuple[int, int, Sequence[int], Sequence[int]]], /) -> Node:
        """A dict with a node for each (item, chunk, offsets, sizes). Plain tensors are cut."""

def write_shard(
    folder: bytes | Folder, rank: int, places: Sequence[tuple[str, Sequence[int]]], values: Node, /
) -> str: ...
def list_shards(folder: bytes | Folder, /) -> list[str]: ...
def commit_shards(
    folder: bytes | Folder, items: Sequence[_Item], old: Sequence[str], /
) -> None: ...
def capture(value: object, hooks: ModuleType) -> Node:
    """The graph of a Python value. Its tensors borrow their memory."""

def write(
    root: Node,
    target: bytes | Writer | Upload,
    safetensors: bool = False,
    metadata: dict[str, str] = ...,
) -> None: ...
def names_safetensors(name: str, /) -> bool: ...
def metadata(root: Node, /) -> dict[str, str]: ...
def read(
    target: bytes | Reader | tuple[Folder, Download | Reader | None], verify: bool, /
) -> tuple[Node, str, int]:
    """Parse a file, or a folder if it comes with none. Returns the root, format and size."""

def printable(text: str, /) -> str: ...
def progress_line(done: int, total: int, /) -> str: ...
def render_html(root: Node, /) -> str: ...
def digest(root: Node, /) -> str: ...
def audit(root: Node, /) -> tuple[list[Node], list[Node], set[int], set[int]]:
    """The instances, the names that occur as values, and the ids of those of both that would be
    hashed, and that would be used as data."""

def names_under(node: Node, /) -> list[str]:
    """Of every class, function and constant in the value."""

def named_tensors(root: Node, /) -> dict[str, Node]: ...
def plain_values(root: Node, values: dict[str, Node], /) -> Node:
    """An OrderedDict of some of the values under `root`, with tensors that need no class."""

def alone(node: Node, /) -> Node:
    """A copy of the node as the root of a graph of its own."""

def find_weights(root: Node, key: str | None) -> Node: ...
def match_weights(saved: Sequence[_WeightKey], module: Sequence[_WeightKey], /) -> WeightMatch: ...
def check_assignments(copies: Sequence[tuple[str, Node, str | None, int, bool]], /) -> None:
    """Each has the fields of an Assignment, in include/tensorkeep/match.hpp."""

def read_into(requests: Sequence[tuple[Node, Sequence[int], _Destination]], /) -> None:
    """Read the values of each tensor, laid out by the given dense strides."""

def hollow_out(root: Node, /) -> Node:
    """Turn {"module": m, "holes": its state dict} into m without its weights, and a list."""

def fill_holes(root: Node, weights: Node, /) -> None:
    """Give such a structure the tensors of a state dict."""

def with_classes_by_name(root: Node, /) -> Node:
    """The value with names in place of the classes that cloudpickle stored as code."""
