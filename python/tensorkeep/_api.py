"""The public functions."""

from __future__ import annotations

import pickle
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar, Unpack, overload

from tensorkeep import _core, _keywords, _torch_settings
from tensorkeep._checkpoint import Checkpoint
from tensorkeep._errors import MismatchError, naming_file
from tensorkeep._graph._reduce import capture
from tensorkeep._io import _background, _files
from tensorkeep._io._files import File
from tensorkeep._io._urls import StorageOptions
from tensorkeep._keywords import Patterns
from tensorkeep._loading import materialize, whole_value
from tensorkeep._names import dotted_name, is_instance
from tensorkeep._trust._policy import Policy, Unknown, require_data

if TYPE_CHECKING:
    import torch
    from torch import nn

    from tensorkeep._torch._devices import MapLocation
    from tensorkeep._torch._into import LoadedKeys

T = TypeVar("T")


def save(
    obj: object,
    f: File,
    pickle_module: Any = None,
    pickle_protocol: int = 2,
    _use_new_zipfile_serialization: bool = True,
    _disable_byteorder_record: bool = False,
    *,
    format: Literal["torch", "safetensors"] | None = None,
    metadata: Mapping[str, str] | None = None,
    max_shard_size: int | str | None = None,
    background: bool = False,
    storage_options: StorageOptions = None,
) -> Future[None] | None:
    """Save whatever `torch.save` can, in a file that `torch.load` or safetensors opens.

    A path or URL is replaced atomically: the old file is whole until the new one is stored. The
    bytes depend on the value alone. A value that cannot be saved raises UnsavableError before
    anything is written. docs/switching.md says what becomes of `torch.save`'s own arguments.

    Args:
        format: By default safetensors if the file's name ends with ".safetensors", and else torch.
        metadata: Text that describes the file. `tk.open(f).metadata` has it.
        max_shard_size: Split a state dict into files of this size, such as "5GB", and an index.
            `f` is then a folder, or the name that the files are called after.
        background: Return a future once the values are copied, and write on another thread.
        storage_options: For the fsspec file system of a URL.
    """
    name = _keywords.refuse_script_definition if _keywords.stores_code(pickle_module) else None
    if pickle_protocol > pickle.HIGHEST_PROTOCOL:
        raise ValueError(f"pickle protocol must be <= {pickle.HIGHEST_PROTOCOL}")
    is_zip = _use_new_zipfile_serialization or _files.name_of(f).endswith(".safetensors")
    output = _keywords.output(format, max_shard_size, is_zip)
    notes = dict(metadata or {})
    if not all(isinstance(text, str) for text in (*notes, *notes.values())):
        raise TypeError("the keys and values of metadata must be strings")

    def describe() -> _core.Node:
        with naming_file(_files.name_of(f)):
            return capture(obj, name)

    if background:
        return _files.write_in_background(describe, f, storage_options, notes, output)
    _files.write(describe(), f, storage_options, notes, output)
    return None


def wait(*, free_memory: bool = False) -> None:
    """Return once every background save has landed, and raise a failure that nobody has seen.

    Args:
        free_memory: Also give back the memory that such saves keep for their copies.
    """
    try:
        _background.wait()
    finally:
        if free_memory:
            _core.release_snapshot_memory()


class _LoadOptions(TypedDict, total=False):
    trusted: Iterable[object]
    imports: Iterable[str]
    rename: Mapping[str, object] | None
    unknown: Unknown
    weights_only: bool | None
    mmap: bool | None
    verify: bool
    storage_options: StorageOptions
    encoding: str | None
    errors: str
    fix_imports: bool


@overload
def load(
    f: File,
    map_location: MapLocation = None,
    pickle_module: Any = None,
    *,
    cls: type[T],
    **options: Unpack[_LoadOptions],
) -> T: ...
@overload
def load(
    f: File,
    map_location: MapLocation = None,
    pickle_module: Any = None,
    *,
    cls: None = None,
    **options: Unpack[_LoadOptions],
) -> Any: ...
def load(
    f: File,
    map_location: MapLocation = None,
    pickle_module: Any = None,
    *,
    cls: type[Any] | None = None,
    trusted: Iterable[object] = (),
    imports: Iterable[str] = (),
    rename: Mapping[str, object] | None = None,
    unknown: Unknown = "raise",
    weights_only: bool | None = False,
    mmap: bool | None = None,
    verify: bool = True,
    storage_options: StorageOptions = None,
    encoding: str | None = None,
    errors: str = "strict",
    fix_imports: bool = True,
) -> Any:
    """Rebuild the saved value, without running any code that the file chose.

    Args:
        f: A path, an fsspec URL or a binary file object.
        map_location: As in `torch.load`, or "auto" for the GPU if there is one. By default a tensor
            returns to its device if that exists, and else to the CPU.
        pickle_module: pickle, dill or cloudpickle, whose files are all read without them.
        cls: The type that the result must have. It also stands in for a saved top-level class of
            the same name that can no longer be found.
        trusted: Classes, functions or exact dotted names that may be imported and called.
        imports: Packages whose modules may be imported to find the file's classes. What may be
            rebuilt stays the same.
        rename: Maps the dotted name of a class or package that has moved to what it is now.
        unknown: "keep" leaves what is not trusted as inert `Opaque` values instead of raising.
        weights_only: Allow tensors, data and torch's safe globals alone, whatever is imported or
            trusted.
        mmap: Map tensors from the file, copy-on-write, where its layout allows.
        verify: Check the checksums that the file has.
        storage_options: For the fsspec file system of a URL.
        encoding: Of Python 2's strings, as in `pickle.load`, and so too `errors`. By default those
            that are UTF-8 are text, and the rest bytes.
    """
    _keywords.stores_code(pickle_module)
    if not fix_imports:
        raise ValueError(
            "fix_imports=False is not supported: every torch file has Python 2's names"
        )
    is_mapped = _torch_settings.should_map(mmap)
    policy = Policy(trusted, rename, unknown, bool(weights_only), imports)
    with _files.parsed(f, verify, storage_options) as file:
        root = whole_value(file)
        if encoding is not None:
            _core.decode_python2(root, encoding, errors)
        if not policy.takes_classes_as_code:
            root = _core.with_classes_by_name(root)
        if cls is not None:
            policy.expect(root, cls)
        value = materialize(root, policy, map_location, mmap=is_mapped, verify=verify)
        if cls is not None and not is_instance(value, cls):
            raise MismatchError(f"it holds a {dotted_name(type(value))}, not a {dotted_name(cls)}")
    return value


def load_state_dict(
    f: File,
    map_location: MapLocation = None,
    *,
    key: str | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    rename_keys: Mapping[str, str] | None = None,
    dtype: torch.dtype | str | None = None,
    trusted: Iterable[object] = (),
    imports: Iterable[str] = (),
    verify: bool = True,
    storage_options: StorageOptions = None,
) -> OrderedDict[str, Any]:
    """The weights in a state dict, checkpoint or whole-module file. No class is needed.

    Every tensor in the file is either in the result or recognisably something else, such as an
    optimizer's state. Otherwise the error lists the keys to choose from, and `key` takes all that
    is under one. The result holds tensors and data alone, and whatever is `trusted`, as in `load`.

    Args:
        key: The path of a state dict or a submodule, whose names then start below it.
        include: Glob patterns, or names of submodules. Nothing else is read.
        exclude: The same, for what is left out.
        rename_keys: Maps the start of a name to what replaces it.
        dtype: Cast the floats as they are read. A value that would overflow is an error.
    """
    policy = Policy(trusted, imports=imports)
    selection = _keywords.selection(include, exclude, rename_keys)
    conversion = _core.Conversion(key, True, selection, _keywords.dtype_name(dtype))
    with _files.parsed(f, verify, storage_options) as file:
        if selection.is_empty and dtype is None:
            found = _core.find_weights(file.root, key)
        else:
            found = _core.converted(file.root, conversion)
        require_data(policy.beyond_data(found))
        weights: OrderedDict[str, Any] = materialize(found, policy, map_location)
    return weights


def load_into(
    module: nn.Module,
    f: File,
    *,
    key: str | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    rename_keys: Mapping[str, str] | None = None,
    trusted: Iterable[object] = (),
    imports: Iterable[str] = (),
    strict: bool = True,
    skip_misshapen: bool = False,
    map_location: MapLocation = None,
    verify: bool = True,
    storage_options: StorageOptions = None,
) -> LoadedKeys:
    """Read the file's weights straight into `module`'s own memory.

    Names, shapes, ties, ranges and checksums are checked before the module changes. Wrappers such
    as DataParallel's "module." are seen through, and a module on the meta device gets real memory.
    The module is handed only data, the classes that its own state dict has, and what is `trusted`.
    Returns the missing and unexpected keys, which are errors unless `strict` is False.

    `key`, `include`, `exclude` and `rename_keys` are as in `load_state_dict`. What they leave out,
    and with `skip_misshapen` a weight of another shape, is no error, and is in `skipped_keys`.
    Tensors on the meta device go where `map_location` says, or where the module's others are.
    """
    from tensorkeep._graph._weights import FileWeights
    from tensorkeep._torch import _devices, _into

    policy = Policy(trusted, imports=imports)
    selection = _keywords.selection(include, exclude, rename_keys)
    with _files.parsed(f, verify, storage_options, is_read_twice=bool(verify)) as file:
        place = _devices.of_module(module) if map_location is None else map_location
        weights = FileWeights(
            _core.find_weights(file.root, key), policy, verify, materialize, place
        )
        fill = _into.Fill(module, weights, strict, selection, skip_misshapen)
        fill.check()
        return fill.apply()


def restore(
    f: File,
    module: nn.Module | None = None,
    optimizer: Any = None,
    scheduler: Any = None,
    *,
    state: Mapping[str, Any] | None = None,
    rng: bool | None = None,
    map_location: MapLocation = None,
    trusted: Iterable[object] = (),
    imports: Iterable[str] = (),
    verify: bool = True,
    storage_options: StorageOptions = None,
) -> Checkpoint:
    """`load(f).restore(...)`, without holding the checkpoint twice: weights are read into place as
    by `load_into`, and what is not asked for is not read.

    Returns the rest of the Checkpoint: its hyperparameters, epoch, step, loss and extra.
    """
    from tensorkeep._graph._weights import FileWeights
    from tensorkeep._torch import _devices
    from tensorkeep._training import _holders, _restoring

    policy = Policy(trusted, imports=imports)
    targets = _holders.by_field(module, optimizer, scheduler, state)
    with _files.parsed(f, verify, storage_options, is_read_twice=bool(verify)) as file:
        if file.root.get(_core.CHECKPOINT_KEY) is None:
            raise MismatchError(
                "it is not a tk.Checkpoint",
                remedy="Read it with tk.load, or its weights with tk.load_into",
            )
        weights = {}
        for path, holder, node in _restoring.take_weights(file.root, targets):
            place = _devices.of_module(holder) if map_location is None else map_location
            weights[path] = FileWeights(node, policy, verify, materialize, place)
        checkpoint: Checkpoint = materialize(file.root, policy, "cpu")
        return checkpoint._restore_once(targets, rng, weights)


def digest(obj: object) -> str:
    """A hash of the value's content, the same across processes, devices, strides and formats.

    It leaves out a Checkpoint's random state. It detects change, but is not cryptographic.
    """
    return _core.digest(capture(obj))
