"""What an annotation means to either Flyte plugin: a kind of blob, a class and options."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, NamedTuple, get_args, get_origin

from torch import Tensor, nn

from tensorkeep import _api, _core
from tensorkeep._checkpoint import Checkpoint
from tensorkeep._errors import MismatchError
from tensorkeep._flyte._dict import CheckpointDict
from tensorkeep._graph._reduce import capture
from tensorkeep._io._files import File, parsed
from tensorkeep._loading import materialize, whole_value
from tensorkeep._names import dotted_name, inherits, is_class, is_instance
from tensorkeep._state_dict import StateDict
from tensorkeep._torch._devices import MapLocation
from tensorkeep._trust._policy import Policy
from tensorkeep._trust._resolver import is_importable, package_names

_STOCK_CHECKPOINT = "flytekit.extras.pytorch.checkpoint.PyTorchCheckpoint"


@dataclasses.dataclass(frozen=True, eq=False)
class Options:
    """How a task's input is loaded: `Annotated[nn.Module, Options(map_location="auto")]`.

    The fields are those of `tk.load`.
    """

    map_location: MapLocation = None
    trusted: Iterable[object] = ()
    rename: Mapping[str, object] | None = None
    imports: Iterable[str] = ()


class Kind(NamedTuple):
    name: str  # The tag of a union's variant.
    format: str
    base: type[Any]


# The names and formats of the first three are flytekit's own, so either side reads the other's.
TENSOR = Kind("PyTorch Tensor", "PyTorchTensor", Tensor)
MODULE = Kind("PyTorch Module", "PyTorchModule", nn.Module)
CHECKPOINT = Kind("PyTorch Checkpoint", "PyTorchCheckpoint", Checkpoint)
STATE_DICT = Kind("PyTorch State Dict", "PyTorchStateDict", StateDict)
KINDS = (TENSOR, MODULE, CHECKPOINT, STATE_DICT)


@dataclasses.dataclass(frozen=True)
class Reference:
    """An input of a remote run that is in a bucket already, and that its task will load."""

    uri: str
    kind: Kind


def kind_of(cls: object) -> Kind | None:
    if not is_class(cls):
        return None
    if inherits(cls, _STOCK_CHECKPOINT):
        return CHECKPOINT
    return next((kind for kind in KINDS if kind.base in cls.__mro__), None)


def _split(annotation: Any) -> tuple[type[Any], Options]:
    cls, *extras = get_args(annotation) if get_origin(annotation) is Annotated else (annotation,)
    options = next((extra for extra in extras if isinstance(extra, Options)), Options())
    return get_origin(cls) or cls, options


def kind_annotated(annotation: Any) -> Kind | None:
    return kind_of(_split(annotation)[0])


def _mismatch(value: object, cls: type[Any]) -> MismatchError:
    return MismatchError(f"expected a {dotted_name(cls)}, but got a {dotted_name(type(value))}")


def check(value: object, annotation: Any) -> None:
    """Raise MismatchError unless a task with this annotation may send `value`."""
    cls, _ = _split(annotation)
    if type(value) is Reference:
        fits = value.kind is kind_of(cls)
    elif kind_of(cls) is CHECKPOINT:
        fits = kind_of(type(value)) is CHECKPOINT
    else:
        fits = is_instance(value, dict if kind_of(cls) is STATE_DICT else cls)
    if not fits:
        raise _mismatch(value, cls)


def savable(value: Any) -> object:
    """`value`, or the Checkpoint that stands for flytekit's PyTorchCheckpoint."""
    if inherits(type(value), _STOCK_CHECKPOINT):
        return Checkpoint(value.module, value.hyperparameters, value.optimizer)
    return value


def content_hash(value: object) -> str:
    return _api.digest(savable(value))


def summary(value: object) -> str:
    """HTML for a Deck or a report."""
    return _core.render_html(capture(savable(value)))


def load(file: File | _core.Address, annotation: Any) -> Any:
    """The value in `file`, which must fit the annotation."""
    cls, options = _split(annotation)
    kind = kind_of(cls)
    imports = package_names(options.imports)
    # Whoever annotates with a class has chosen its package.
    package = cls.__module__.partition(".")[0]
    if kind in (TENSOR, MODULE) and is_importable(package):
        imports.append(package)
    policy = Policy(options.trusted, options.rename, imports=imports)
    with parsed(file, True) as contents:
        root = whole_value(contents)
        if kind in (TENSOR, MODULE):
            policy.expect(root, cls)
        if kind is CHECKPOINT:
            _core.adopt_as_checkpoint(root)
        value = materialize(root, policy, options.map_location)
        check(value, annotation)
    return CheckpointDict(value) if inherits(cls, _STOCK_CHECKPOINT) else value
