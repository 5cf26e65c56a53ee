"""
The C++ core. Its functions release the GIL while they touch files or tensor data.
"""

from collections.abc import Callable, Mapping, Sequence
import enum
from typing import Any


VERSION: str = '0.1.0'

class TensorInfo:
    @property
    def layout(self) -> str: ...

    @property
    def dtype(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def strides(self) -> tuple[int, ...]: ...

    @property
    def device(self) -> str: ...

    @property
    def nbytes(self) -> int: ...

    @property
    def is_array(self) -> bool: ...

    @property
    def is_plain(self) -> bool: ...

    @property
    def offset(self) -> int: ...

    @property
    def conjugated(self) -> bool: ...

    @property
    def negated(self) -> bool: ...

    @property
    def requires_grad(self) -> bool: ...

    @property
    def is_parameter(self) -> bool: ...

class Node:
    """
    One inert value of a graph. What its kind does not have is None, or empty.
    """

    @property
    def id(self) -> int: ...

    @property
    def kind(self) -> str:
        """One of scalar, list, tuple, set, dict, name, tensor, call and new."""

    @property
    def items(self) -> list[Node]:
        """The members of a list, tuple or set, or the arguments of an object."""

    @property
    def pairs(self) -> list[tuple[Node, Node]]: ...

    @property
    def tensor(self) -> TensorInfo | None: ...

    @property
    def scalar(self) -> Any: ...

    @property
    def name(self) -> str | None:
        """
        The dotted name of a name, an object's class or function, or a tensor's subclass.
        """

    @property
    def module(self) -> str | None:
        """The part of `name` that is a module."""

    @property
    def callee(self) -> Node | None: ...

    @property
    def state(self) -> Node | None: ...

    @property
    def state_setter(self) -> Node | None: ...

    def get(self, arg: str, /) -> Node | None: ...

    def place(self) -> str: ...

class Status:
    def __init__(self, is_folder: bool, size: int) -> None: ...

    @property
    def is_folder(self) -> bool: ...

    @property
    def size(self) -> int: ...

class Guarantees:
    def __init__(self, replaces_atomically: bool = False, creates_exclusively: bool = False, has_locks: bool = False) -> None: ...

    @property
    def replaces_atomically(self) -> bool: ...

    @property
    def creates_exclusively(self) -> bool: ...

    @property
    def has_locks(self) -> bool: ...

class Address:
    """include/tensorkeep/io.hpp documents it."""

    def __init__(self, driver: object, name: str) -> None: ...

    @property
    def label(self) -> str: ...

    def child(self, name: str) -> Address: ...

    def names(self) -> list[str]: ...

    def guarantees(self) -> Guarantees: ...

    def status(self) -> Status | None: ...

    def make_parent(self) -> None: ...

    def open(self) -> Source: ...

    def create(self, if_absent: bool = False) -> Sink: ...

    def remove(self) -> None: ...

class Source:
    @property
    def size(self) -> int: ...

    @property
    def version(self) -> str: ...

    def read(self, offset: int, count: int) -> bytes: ...

class Sink:
    """Dropping one without a commit abandons it."""

    def write_all(self, data: bytes) -> None: ...

    def commit(self) -> None: ...

def resolve(name: bytes, resolve_url: Callable[[bytes], Address]) -> Address: ...

def copy(source: Address, destination: Address) -> None: ...

def is_url(name: bytes) -> bool: ...

def without_secrets(name: str) -> str: ...

class ProgressBar:
    """include/tensorkeep/progress.hpp documents it."""

    def __init__(self, draw: Callable[[str], object]) -> None: ...

    def watch(self, address: Address) -> Address: ...

    def finish(self) -> None: ...

class ReadOptions:
    """include/tensorkeep/file.hpp documents it."""

    def __init__(self, verify: bool, salvage: bool, big_endian: bool) -> None: ...

class File:
    """include/tensorkeep/file.hpp documents its fields."""

    @property
    def root(self) -> Node: ...

    @property
    def is_torchscript(self) -> bool: ...

    @property
    def size(self) -> int: ...

    @property
    def version(self) -> str: ...

    @property
    def step(self) -> int | None: ...

    @property
    def lost(self) -> list[str]: ...

    @property
    def metadata(self) -> dict[str, str]: ...

def read(address: Address, options: ReadOptions) -> File: ...

def read_stream(reader: object, options: ReadOptions) -> File: ...

class Output:
    """include/tensorkeep/convert.hpp documents it."""

    def __init__(self, format: str | None = None, max_shard_size: str | None = None) -> None: ...

def write(root: Node, address: Address, metadata: Mapping[str, str], output: Output) -> None: ...

def write_stream(root: Node, writer: object, metadata: Mapping[str, str], output: Output) -> None: ...

def run_command(arguments: Sequence[bytes], resolve_url: Callable[[bytes], Address]) -> int:
    """Returns its exit status."""

class NameForm:
    def __init__(self, module: str, qualname: str) -> None: ...

class StorageForm:
    def __init__(self, untyped: object, dtype: object | None) -> None: ...

class ArrayForm:
    def __init__(self, view: object, dtype: str, is_numpy2: bool) -> None: ...

class ObjectForm:
    def __init__(self, *, is_new: bool, callee: object, args: object, kwargs: object | None, items: object, pairs: object, state: object | None, state_setter: object | None) -> None: ...

class CheckpointForm:
    def __init__(self, *, fields: dict, hyperparameters: object | None, hyperparameters_type: object | None, module_type: object | None, random_states: object | None, notes: object | None) -> None: ...

def capture(value: object | None, hooks: object) -> Node:
    """The graph of a Python value. Its tensors borrow their memory."""

CHECKPOINT_KEY: str = '__tensorkeep__'

CHECKPOINT_STATES: list = ...

class SavedCheckpoint:
    @property
    def fields(self) -> dict: ...

    @property
    def hyperparameters(self) -> dict | None: ...

    @property
    def hyperparameters_type(self) -> str | None: ...

    @property
    def module_type(self) -> str | None: ...

    @property
    def random_states(self) -> object: ...

    @property
    def notes(self) -> object: ...

    @property
    def state_nodes(self) -> dict[str, Node]: ...

    @property
    def random_states_node(self) -> Node | None: ...

def take_out(state: Node) -> Node:
    """
    Move a value to a graph of its own, and leave an empty dict in its place.
    """

def adopt_as_checkpoint(root: Node) -> None:
    """
    Make a Checkpoint of a plain dict, as flytekit writes it. Anything else stays.
    """

class BufferLayout:
    @property
    def dtype(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def strides(self) -> tuple[int, ...]: ...

    @property
    def device(self) -> str: ...

class MappedBytes:
    """A writable buffer, copied on write."""

class Loader:
    """
    Turns a graph into Python values: allocate `buffers()`, `fill()` them, then `build()`.
    """

    def __init__(self, root: Node) -> None: ...

    def buffers(self) -> list[BufferLayout]:
        """One for each storage of tensors."""

    def arrays(self) -> list[Node]:
        """NumPy's, which the hooks must have read by themselves."""

    def map_buffers(self) -> list[MappedBytes | None]:
        """The bytes of each buffer that can be mapped."""

    def cpu_buffers(self) -> list[int]:
        """
        Those that torch needs on the CPU, such as a Checkpoint's random states.
        """

    def fill(self, destinations: dict) -> None:
        """By index. python/bindings/devices.hpp says what a destination is."""

    def build(self, buffers: list, hooks: object) -> object: ...

class Selection:
    """include/tensorkeep/select.hpp documents it."""

    def __init__(self, include: Sequence[str], exclude: Sequence[str], rename: Mapping[str, str]) -> None: ...

    @property
    def is_empty(self) -> bool: ...

class Conversion:
    """include/tensorkeep/convert.hpp documents it."""

    def __init__(self, key: str | None, weights: bool, selection: Selection, dtype: str | None = None, allow_overflow: bool = False) -> None: ...

class ShowOptions:
    def __init__(self, all: bool, sizes: bool, stats: bool) -> None: ...

def show_json(root: Node, options: ShowOptions) -> str: ...

def show_text(root: Node, options: ShowOptions) -> str: ...

def render_html(root: Node, with_statistics: bool = True) -> str: ...

def render_html_page(root: Node, title: str) -> str: ...

def verify(address: Address) -> tuple[str, str]: ...

def diff(before: Node, after: Node) -> tuple[str, str]: ...

def converted(root: Node, conversion: Conversion) -> Node:
    """A copy. No tensor data is read."""

def convert(source: Address, destination: Address, conversion: Conversion, output: Output, reading: ReadOptions) -> tuple[str, str]: ...

def average(inputs: Sequence[Address], destination: Address, conversion: Conversion, output: Output, reading: ReadOptions) -> tuple[str, str]: ...

def open_average(inputs: Sequence[Address], conversion: Conversion, reading: ReadOptions) -> Node: ...

def find_weights(root: Node, key: str | None) -> Node: ...

def plain_values(root: Node, values: dict[str, Node]) -> Node:
    """
    An OrderedDict of some of the values under `root`, with tensors that need no class.
    """

def parts_of(tensor: Node, parts: Sequence[Sequence[tuple[int, int, int]]]) -> Node:
    """
    An OrderedDict of views of a plain tensor. Each has (first, count, step) for each dimension.
    """

def copy_as_root(node: Node) -> Node: ...

class SavedWeight:
    def __init__(self, name: str, shape: Sequence[int] | None, tensor: Node | None) -> None: ...

class ModuleWeight:
    def __init__(self, name: str, shape: Sequence[int] | None = None, tie: int = 0, dtype: str | None = None, is_plain: bool = False) -> None: ...

class FillRules:
    def __init__(self, strict: bool, matching_themselves: Sequence[str], converting_themselves: Sequence[str], selection: Selection, skip_misshapen: bool) -> None: ...

class Assignment:
    def __init__(self, name: str, saved: Node, dtype: str, tie: int) -> None: ...

class WeightMatch:
    @property
    def names(self) -> list[str]: ...

    @property
    def missing(self) -> list[str]: ...

    @property
    def unexpected(self) -> list[str]: ...

    @property
    def skipped(self) -> list[str]: ...

    @property
    def is_skipped(self) -> list[bool]: ...

    @property
    def misshapen(self) -> list[str]: ...

class FillStep:
    @property
    def target(self) -> int: ...

    @property
    def source(self) -> int: ...

    @property
    def is_direct(self) -> bool: ...

    @property
    def is_repeat(self) -> bool: ...

class FillPlan:
    """include/tensorkeep/match.hpp documents it and its parts."""

    def __init__(self, saved: Sequence[SavedWeight], module: Sequence[ModuleWeight], rules: FillRules) -> None: ...

    @property
    def does_not_fit(self) -> bool: ...

    @property
    def is_in_doubt(self) -> bool: ...

    @property
    def match(self) -> WeightMatch: ...

    @property
    def cause_of_mismatch(self) -> str: ...

    def steps(self) -> list[FillStep]: ...

    def offered(self) -> list[int]: ...

    def check(self, verify: bool) -> None: ...

def check_assignments(assignments: Sequence[Assignment]) -> None: ...

def hollow_out(root: Node) -> Node:
    """
    Turn a dict of a module and its state dict, `holes`, into the module without its weights, and a list.
    """

def fill_holes(root: Node, weights: Node) -> None:
    """Give such a structure the tensors of a state dict."""

def with_classes_by_name(root: Node) -> Node:
    """
    The value with names in place of the classes that cloudpickle or dill stored as code.
    """

class DenseRead:
    """
    The values of a tensor, laid out by dense strides, go to a destination as in Loader.fill.
    """

    def __init__(self, tensor: Node, strides: Sequence[int], destination: object) -> None: ...

def read_into(requests: Sequence[DenseRead]) -> None: ...

class Audit:
    """src/model/audit.hpp documents its fields."""

    def __init__(self, root: Node) -> None: ...

    def instances(self) -> list[Node]: ...

    def references(self) -> list[Node]: ...

    def hashed_ids(self) -> set[int]: ...

    def ids_used_as_data(self) -> set[int]: ...

def names_under(node: Node) -> list[str]:
    """Of every class, function and constant in the value."""

def named_tensors(root: Node) -> dict[str, Node]: ...

def printable(text: str) -> str: ...

def digest(root: Node) -> str: ...

def decode_python2(root: Node, encoding: str, errors: str) -> None:
    """
    Decode Python 2's strings in place, as pickle would with these arguments.
    """

class ByteView:
    """include/tensorkeep/storage.hpp documents it."""

    @property
    def offset(self) -> int: ...

    @property
    def shape(self) -> list[int]: ...

    @property
    def strides(self) -> list[int]: ...

class StagedPiece:
    """src/io/device.hpp documents it."""

    @property
    def storage(self) -> int: ...

    @property
    def views(self) -> list[ByteView]: ...

    @property
    def offset(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def at(self) -> int: ...

class CopiedBytes:
    """A buffer in a snapshot's memory."""

def snapshot(root: Node) -> Node:
    """src/io/snapshot.hpp documents it."""

def snapshot_values(tensors: Node) -> list[CopiedBytes]:
    """
    The same for a list of plain tensors: the values of each, in row-major order.
    """

def release_snapshot_memory() -> None: ...

def fail_at_exit() -> None:
    """Make the process's exit status 1."""

class Goal(enum.Enum):
    MIN = 0

    MAX = 1

class KeepBest:
    def __init__(self, metric: str, goal: Goal, count: int) -> None: ...

class PreparedStep:
    def write(self) -> None: ...

class Store:
    """include/tensorkeep/store.hpp documents it."""

    def __init__(self, folder: Address, keep_last: int | None, keep_best: KeepBest | None) -> None: ...

    def save(self, arg0: int, arg1: Node, arg2: Mapping[str, float], arg3: bool, /) -> None: ...

    def prepare(self, arg0: int, arg1: Node, arg2: Mapping[str, float], arg3: bool, /) -> PreparedStep: ...

    def steps(self) -> list[int]: ...

    def log(self) -> dict[int, dict[str, float]]: ...

    def best(self, arg0: str, arg1: Goal, /) -> int | None: ...

class Chunk:
    def __init__(self, shard: str, offsets: Sequence[int], sizes: Sequence[int]) -> None: ...

    @property
    def shard(self) -> str: ...

    @property
    def offsets(self) -> list[int]: ...

    @property
    def sizes(self) -> list[int]: ...

class Item:
    """src/folders/dcp_catalog.hpp documents its fields."""

    def __init__(self, key: str, path: Sequence[int | str], dtype: str | None, shape: Sequence[int], chunks: Sequence[Chunk]) -> None: ...

    @property
    def key(self) -> str: ...

    @property
    def path(self) -> list[int | str]: ...

    @property
    def dtype(self) -> str | None: ...

    @property
    def shape(self) -> list[int]: ...

    @property
    def chunks(self) -> list[Chunk]: ...

class Box:
    def __init__(self, item: int, chunk: int, offsets: Sequence[int], sizes: Sequence[int]) -> None: ...

class PiecePlace:
    def __init__(self, key: str, offsets: Sequence[int]) -> None: ...

class ShardedCheckpoint:
    """The catalog of a distributed checkpoint."""

    def __init__(self, folder: Address, verify: bool) -> None: ...

    @property
    def checksum(self) -> int: ...

    def items(self) -> list[Item]: ...

    def open(self, boxes: Sequence[Box]) -> Node:
        """A dict with a node for each box. Plain tensors are cut to it."""

def write_shard(folder: Address, rank: int, places: Sequence[PiecePlace], values: Node) -> str: ...

def list_shards(folder: Address) -> list[str]: ...

def commit_shards(folder: Address, items: Sequence[Item], old_shards: Sequence[str]) -> None: ...
