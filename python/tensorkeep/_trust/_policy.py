"""The trust policy: which of a file's names are rebuilt, and how. docs/trust.md explains it.

The whole file is audited before anything is built. The audit ends with a recipe for each object and
a value for each name, and the build can use nothing else.
"""

from __future__ import annotations

import enum
import functools
import sys
from collections.abc import Iterable, Mapping
from types import FunctionType
from typing import Any, Literal, NamedTuple, TypeAlias

from tensorkeep import _core, _torch_settings
from tensorkeep._core import Node
from tensorkeep._names import (
    MISSING,
    class_attribute,
    dotted_name,
    inherits,
    is_class,
    look_up,
    owners,
)
from tensorkeep._trust import _data, _instances, _libraries
from tensorkeep._trust._advice import untrusted
from tensorkeep._trust._allowed import (
    CLASS_MAKERS,
    FUNCTIONS,
    HELPERS,
    HOOKS,
    KERNEL_LAYERS,
    METHODS,
    RUN_CODE,
)
from tensorkeep._trust._kinds import RECIPE_MAKERS, kind_of, method_names, objection_to
from tensorkeep._trust._opaque import opaque_name
from tensorkeep._trust._recipe import Recipe
from tensorkeep._trust._resolver import Refusal, Resolver

Unknown: TypeAlias = Literal["raise", "keep"]

_GETATTR, _PARTIAL = "builtins.getattr", "functools.partial"
_TRUST_IT = "Pass it in trusted= if you trust its code with this file's data"
_NOT_DATA = f"stands where data belongs, and would be used as if it were. {_TRUST_IT}"
_RUNS_CODE = "Trusting it means running the file's code"


class Plan(NamedTuple):
    """What the audit approved, by node id."""

    references: dict[int, Any]
    recipes: dict[int, Recipe]


class Policy:
    """The rules for one load."""

    def __init__(
        self,
        trusted: Iterable[object] = (),
        rename: Mapping[str, object] | None = None,
        unknown: Unknown = "raise",
        weights_only: bool = False,
        imports: Iterable[str] = (),
        heeds_torch: bool = True,
    ) -> None:
        """`heeds_torch` is whether this process's safe globals and environment count."""
        self._heeds_torch = heeds_torch
        self._is_forced = heeds_torch and _torch_settings.forces_weights_only()
        weights_only = weights_only or self._is_forced
        if unknown not in ("raise", "keep"):
            raise ValueError(f'unknown must be "raise" or "keep", not {unknown!r}')
        self._names = Resolver((), rename) if weights_only else Resolver(trusted, rename, imports)
        self._keep, self._weights_only = unknown == "keep", weights_only
        self._refused: set[int] = set()
        self._trusted: set[int] = set()
        self._classes: dict[int, type[Any]] = {}
        self._hashed: set[int] = set()
        self._used_as_data: set[int] = set()
        # What is the same for every instance, by the name in the file or by the class.
        self._approved: dict[str, type[Any]] = {}
        self._makers: dict[str, tuple[str, str | None, Recipe | None]] = {}
        self._methods: dict[type[Any], _core.NameSet] = {}

    @functools.cached_property
    def _safe(self) -> dict[str, Any]:
        """It is first needed after the imports, which may add to it."""
        return _torch_settings.safe_globals() if self._heeds_torch else {}

    @property
    def takes_classes_as_code(self) -> bool:
        """Whether a class that dill or cloudpickle stored is kept or run, and not looked up."""
        return self._keep or self._names.trusts_any(CLASS_MAKERS)

    def expect(self, root: Node, cls: type[Any]) -> None:
        """Let `cls` stand in for a top-level class of the same name, unless that is still there."""
        if root.name and root.name.endswith(f".{cls.__name__}"):
            self._names.import_if_allowed(root.name, str(root.module))
            found = self._names.find(root.name)
            if found is MISSING or found is cls:
                self._names.add_rename(root.name, cls)

    def record_class(self, name: str) -> Any:
        """The class that a Checkpoint names for its hyperparameters, if it may be used, or None."""
        self._names.import_if_allowed(name, name.rpartition(".")[0])
        cls = self._names.find(name)
        is_record = is_class(cls) and kind_of(cls, name) in ("dataclass", "namedtuple")
        return cls if is_record and not self._weights_only and not objection_to(cls) else None

    def beyond_data(self, node: Node) -> set[str]:
        """The names in the value that are neither data nor trusted."""
        if self._names.may_import:
            found = _core.Audit(node)
            self._import_for(found.references() + found.instances())
        return {
            name
            for name in _core.names_under(node)
            if not _data.recipe(name)
            and _data.constant(name) is MISSING
            and not self._names.is_trusted(name)
            and name not in self._safe
        }

    def audit(self, root: Node) -> Plan:
        """Rule on every name and object. Raises one UntrustedError for all that are refused."""
        found = _core.Audit(root)
        instances, references = found.instances(), found.references()
        self._hashed, self._used_as_data = found.hashed_ids(), found.ids_used_as_data()
        if self._names.may_import:
            self._import_for(references + instances)
        plan = Plan({}, {})
        refusals: list[Refusal] = []
        # Methods, partials and calls of objects go by the rulings on what they are made from.
        instances.sort(key=lambda node: (node.name in (None, _GETATTR, _PARTIAL), node.id))
        for node in references + instances:
            try:
                if node.kind == "name":
                    plan.references[node.id] = self._reference(node)
                else:
                    plan.recipes[node.id] = self._recipe(node)
            except Refusal as refusal:
                self._refused.add(node.id)
                refusals.append(refusal.with_traceback(None))
        if self._refused and not self._keep:
            raise untrusted(refusals, "tk.load_state_dict and tk.open read its weights")
        self._keep_refused(plan, references, instances)
        return plan

    def _import_for(self, nodes: list[Node]) -> None:
        """Before any ruling, so that none depends on the order of the file."""
        for name, module in dict.fromkeys((node.name, node.module) for node in nodes):
            if name and module:
                self._names.import_if_allowed(name, module)

    def _reference(self, node: Node) -> Any:
        """A class or function that is stored as a value. Loading never calls it."""
        name = str(node.name)
        if (value := _data.constant(name)) is not MISSING:
            return value
        if (value := self._names.trusted(name)) is not MISSING:
            self._trusted.add(node.id)
            return value
        if name in self._safe:
            return self._safe[name]
        self._require_more_than_data(node)
        if name in FUNCTIONS and (value := look_up(FUNCTIONS[name])) is not MISSING:
            return value.__func__ if type(value) is staticmethod else value
        if (value := _libraries.annotation(name)) is not MISSING:
            return value
        owner, _, member = name.rpartition(".")
        if is_class(cls := self._names.find(owner)) and issubclass(cls, enum.Enum):
            value = cls._member_map_.get(member, MISSING)
        value = self._class(node) if value is MISSING else value
        self._check_hash(node, type(value), name)
        return value

    def _recipe(self, node: Node) -> Recipe:
        if node.kind == "tensor":
            return self._tensor_recipe(node)
        if (setter := node.state_setter) and setter.id not in self._trusted:
            raise Refusal(setter.name or _GETATTR, f"is called with the file's data. {_RUNS_CODE}")
        if node.name is None:
            assert node.callee is not None
            if node.callee.id in self._refused:
                raise Refusal
            if node.callee.id not in self._trusted:
                raise Refusal(
                    node.callee.name or _GETATTR, f"is made and then called. {_RUNS_CODE}"
                )
            self._trusted.add(node.id)
            return _instances.trusted_recipe(node)
        if (callee := self._names.trusted(node.name)) is not MISSING:
            self._trusted.add(node.id)
            if is_class(callee):
                self._classes[node.id] = callee
            return _instances.trusted_recipe(node, callee)
        if setter is None and (recipe := _data.recipe(node.name)):
            return recipe
        if setter is None and node.name in self._safe and not _reaches_internals(node):
            if is_class(callee := self._safe[node.name]):
                self._classes[node.id] = callee
            return _instances.trusted_recipe(node, callee)
        self._require_more_than_data(node)
        if recipe := _libraries.annotation_recipe(node):
            return recipe
        if node.name == _GETATTR:
            return self._method_recipe(node)
        if node.name == _PARTIAL:
            return self._partial_recipe(node)
        if node.name in KERNEL_LAYERS and node.id not in self._hashed and setter is None:
            return _instances.KERNEL_LAYER
        return self._instance_recipe(node, self._class(node))

    def _require_more_than_data(self, node: Node) -> None:
        if self._weights_only:
            cause = _torch_settings.FORCE_WEIGHTS_ONLY if self._is_forced else "weights_only=True"
            raise Refusal(node.name, f"is not data, and {cause} allows nothing else")
        if node.id in self._used_as_data:
            raise Refusal(node.name, _NOT_DATA)

    def _class(self, node: Node) -> type[Any]:
        """The node's class, if it is imported and of a kind that can be made without its code."""
        if str(node.name) in self._approved:
            return self._approved[str(node.name)]
        name = self._names.current_name(str(node.name))
        cls = look_up(name) if name in HELPERS | HOOKS else _libraries.listed_class(name)
        if cls is MISSING:
            cls = self._names.imported(str(node.name), str(node.module))
        if not is_class(cls):
            raise Refusal(name, f"is a function, or other code. {_RUNS_CODE}")
        if inherits(cls, *RUN_CODE):
            raise Refusal(name, f"keeps its behaviour in the file. {_RUNS_CODE}")
        if kind_of(cls, name) is None:
            raise Refusal(
                name, f"is not a module, tensor, dataclass, NamedTuple or enum. {_TRUST_IT}"
            )
        if name not in HOOKS and not _libraries.kind_of(cls) and (objection := objection_to(cls)):
            raise Refusal(name, f"{objection}. {_TRUST_IT}")
        self._approved[str(node.name)] = cls
        return cls

    def _instance_recipe(self, node: Node, cls: type[Any]) -> Recipe:
        if (saved_name := str(node.name)) not in self._makers:
            kind = kind_of(cls, name := self._names.current_name(saved_name))
            make = RECIPE_MAKERS.get(str(kind))
            self._makers[saved_name] = name, kind, make(cls) if make else None
        name, kind, recipe = self._makers[saved_name]
        constructed = node.kind == "call" or (node.items and kind != "namedtuple")
        if recipe is None or node.state_setter or (constructed and kind != "enum"):
            raise Refusal(name, f"is rebuilt by calling its constructor. {_TRUST_IT}")
        self._check_use(node, cls, name)
        if kind == "config" and (resolver := _libraries.foreign_resolver(node)):
            cause = f"holds text that calls the resolver {resolver!r} when it is read"
            raise Refusal(name, f"{cause}. Pass the class in trusted= if you trust that text")
        self._classes[node.id] = cls
        return recipe

    def _tensor_recipe(self, node: Node) -> Recipe:
        name = node.name or "torch.Tensor"
        cls = self._names.trusted(name)
        if cls is MISSING and node.name:
            cls = self._safe.get(name, MISSING)
        trusted = cls is not MISSING
        if not trusted and node.name:
            self._require_more_than_data(node)
            cls = self._class(node)
        if node.name and not (is_class(cls) and inherits(cls, "torch.Tensor")):
            raise Refusal(name, "is the class of a tensor in the file, but is not a Tensor now")
        if node.tensor and node.tensor.layout == "jagged" and not node.name:
            return _instances.JAGGED
        if not trusted:
            self._check_use(node, cls if node.name else look_up(name), name)
        return _instances.tensor_recipe(cls if node.name else None, trusted)

    def _check_hash(self, node: Node, cls: type[Any], name: str) -> None:
        for method in ("__hash__", "__eq__") if node.id in self._hashed else ():
            if owners(cls, method)[0].__module__ not in ("builtins", "enum", "torch", "torch._C"):
                raise Refusal(name, f"is a key, and has its own {method}. {_TRUST_IT}")

    def _check_use(self, node: Node, cls: type[Any], name: str) -> None:
        """Refuse an instance that would be hashed by its own code, or that hides its methods."""
        self._check_hash(node, cls, name)
        if cls not in self._methods:
            self._methods[cls] = _core.NameSet(method_names(cls))
        for method, value in node.attributes_among(self._methods[cls]):
            if not _may_stand_for(method, value):
                raise Refusal(name, f"has an attribute that hides its method {method}. {_TRUST_IT}")

    def _method_recipe(self, node: Node) -> Recipe:
        """A listed method, bound to a module from this file."""
        if len(node.items) == 2 and type(method := node.items[1].scalar) is str:
            target = node.items[0]
            is_listed = METHODS.fullmatch(method)
            if target.id in self._refused and is_listed:
                raise Refusal
            cls = self._classes.get(target.id)
            function = class_attribute(cls, method) if cls else MISSING
            if (
                cls
                and f"{dotted_name(cls)}.{method}" in FUNCTIONS
                and type(function) is staticmethod
            ):
                return Recipe(lambda *_: function.__func__)  # It was a method in older versions.
            if target.id in self._refused or (cls and type(function) is FunctionType):
                name = f"{self._names.current_name(str(target.name))}.{method}"
                allowed = is_listed and cls and inherits(cls, "torch.nn.Module")
                if cls and (allowed or self._names.is_trusted(f"{target.name}.{method}")):
                    return _instances.method_recipe(function)
                raise Refusal(name, f"is a method that the file keeps for later. {_TRUST_IT}")
        raise Refusal(_GETATTR, f"can reach any object. {_RUNS_CODE}")

    def _partial_recipe(self, node: Node) -> Recipe:
        """A listed or trusted function or a torch.nn layer class, with data as its arguments."""
        # The state replaces the function that the partial is made with, so it is what counts.
        fields = node.state.items if node.state and node.state.kind == "tuple" else []
        if len(fields) == 4 and fields[0].kind == "name":
            function, name = fields[0], str(fields[0].name)
            if function.id in self._refused:
                raise Refusal
            allowed = name in FUNCTIONS or name.startswith("torch.nn.modules.")
            if (allowed or function.id in self._trusted) and _is_data(fields[1:]):
                return _instances.PARTIAL
        raise Refusal(_PARTIAL, f"chooses a function and its arguments. {_RUNS_CODE}")

    def _keep_refused(self, plan: Plan, references: list[Node], instances: list[Node]) -> None:
        # A data type cannot be made from an Opaque value, so it becomes one too.
        data = [n for n in instances if self._refused and n.name and _data.recipe(n.name)]
        while spoiled := [
            node
            for node in data
            if node.id not in self._refused
            and any(part.id in self._refused for part in _ingredients(node))
        ]:
            self._refused.update(node.id for node in spoiled)
        for node in references:
            if node.id in self._refused:
                plan.references[node.id] = opaque_name(str(node.module), str(node.name))
        for node in instances:
            if node.id in self._refused:
                plan.recipes[node.id] = _instances.opaque_recipe(node)


def _may_stand_for(method: str, value: Node) -> bool:
    """Whether `value` is a bound method of the same family, or one that needs trust anyway."""
    if (
        value.name != _GETATTR
        or len(value.items) != 2
        or type(other := value.items[1].scalar) is not str
    ):
        return False
    is_same_family = other == method or (
        other.startswith("forward") and method.startswith("forward")
    )
    return is_same_family or not METHODS.fullmatch(other)


def _reaches_internals(node: Node) -> bool:
    """People list getattr as safe for an enum's sake. Through `__globals__` it reaches anything."""
    names = [item.scalar for item in node.items[1:2]] if node.name == _GETATTR else []
    return any(type(name) is not str or name.startswith("__") for name in names)


def _is_data(nodes: list[Node]) -> bool:
    seen = set()
    while nodes:
        node = nodes.pop()
        if node.kind == "name" and _data.constant(str(node.name)) is MISSING:
            return False
        if node.kind in ("tensor", "new", "call") and node.name != "torch.device":
            return False
        if node.id not in seen:
            seen.add(node.id)
            nodes += [*node.items, *(side for pair in node.pairs for side in pair)]
    return True


def _ingredients(node: Node) -> list[Node]:
    return [*node.items, *(node.state.items if node.state else [])]


def require_data(names: Iterable[str]) -> None:
    """Raise UntrustedError if there are any `names`, which `Policy.beyond_data` gave."""
    refusals = []
    for name in names:
        package = name.partition(".")[0]
        hint = f". If {package} makes it one of torch's safe globals, imports=['{package}'] will do"
        refusals.append(Refusal(name, _NOT_DATA + ("" if package in sys.modules else hint)))
    if refusals:
        raise untrusted(refusals, "tk.open reads its tensors")
