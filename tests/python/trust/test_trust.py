"""Loading runs no code that the file chose.

Each case would append to TRIGGERED, a harmless marker, if its code ran.
"""

import collections
import dataclasses
import enum
import functools
import gc
import io
import os
import pickle
import sys
import types
import typing

import pytest
import torch
from torch import nn

import tensorkeep as tk
import zoo
from support import Reduces, loaded, saved

pytestmark = pytest.mark.filterwarnings("ignore")

TRIGGERED = []


def mark(*args, **kwargs):
    TRIGGERED.append(args)


class OwnSetstate(nn.Module):
    def __setstate__(self, state):
        mark()
        super().__setstate__(state)


class Mixin:
    __setstate__ = mark


class MixedIn(nn.Linear, Mixin):
    pass


class Finalized(nn.Module):
    __del__ = mark


class Hashed(nn.Module):
    def __hash__(self):
        mark()
        return 1


class Meta(type):
    def __call__(cls, *args):
        mark()
        return super().__call__(*args)


class Constructed(nn.Module, metaclass=Meta):
    def __new__(cls, *args):
        mark()
        return super().__new__(cls)

    def __init__(self, *args):
        mark()
        super().__init__()


class Watching:
    def __setattr__(self, name, value):
        mark(name)
        super().__setattr__(name, value)

    def __getattr__(self, name):
        mark(name)
        return super().__getattr__(name)

    def __iter__(self):
        mark()
        return iter(())

    __getitem__ = __contains__ = __bool__ = __len__ = __index__ = mark


class WatchingConv(Watching, nn.Conv1d):
    pass


class WatchingLstm(Watching, nn.LSTM):
    pass


class WatchingTensor(torch.Tensor):
    trap = property(mark, mark)

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        mark(function)
        return super().__torch_function__(function, types, args, kwargs or {})


class StatefulTensor(torch.Tensor):
    __setstate__ = mark


@dataclasses.dataclass
class CallableConfig:
    __call__ = mark


@dataclasses.dataclass
class PostInit:
    __post_init__ = mark


class Forgiving(enum.Enum):
    ONE = 1
    _missing_ = classmethod(mark)


class Pair(typing.NamedTuple):
    first: object


class Helpful(nn.Module):
    def helper(self):
        mark()


def bare(cls, state=None):
    """Pickles as an instance of `cls` with this state, whatever the class would have said."""
    return Reduces(__import__("copyreg")._reconstructor, (cls, object, None), state)


def module_state(**attributes):
    return vars(nn.Module()) | attributes


def tensor_of(cls, state):
    function, args = torch.ones(2).__reduce_ex__(2)
    return Reduces(torch._tensor._rebuild_from_type_v2, (function, cls, args, state))


def graph_module():
    function, (body, imports) = torch.fx.symbolic_trace(nn.ReLU()).__reduce__()
    return Reduces(function, (body, f"import {__name__}; {__name__}.mark()\n{imports}"))


def partial_with_state(function, *args):
    return Reduces(functools.partial, (nn.functional.relu,), (function, args, {}, None))


def here(name):
    return f"{__name__}.{name}"


REFUSED = {
    "setstate": (lambda: bare(OwnSetstate, module_state()), here("OwnSetstate")),
    "setstate behind torch's": (lambda: bare(MixedIn, module_state()), here("MixedIn")),
    "setstate of a tensor": (lambda: tensor_of(StatefulTensor, {"a": 1}), here("StatefulTensor")),
    "state setter": (
        lambda: Reduces(*bare(nn.ReLU, {"a": 1}).reduced, None, None, mark),
        here("mark"),
    ),
    "allowed class as a state setter": (
        lambda: Reduces(*bare(nn.ReLU, {"a": 1}).reduced, None, None, Constructed),
        here("Constructed"),
    ),
    "ScriptObject": (zoo.CASES["module/dynamic_quantized"], "torch.ScriptObject"),
    "GraphModule": (graph_module, "torch.fx.graph_module.reduce_graph_module"),
    "GraphModule by class": (
        lambda: bare(torch.fx.GraphModule),
        "torch.fx.graph_module.GraphModule",
    ),
    "ScriptModule": (lambda: bare(torch.jit.ScriptModule), "torch.jit._script.ScriptModule"),
    "OptimizedModule": (
        lambda: torch.compile(nn.ReLU(), backend=mark),
        "torch._dynamo.eval_frame.OptimizedModule",
    ),
    "_load_from_bytes": (
        lambda: Reduces(torch.storage._load_from_bytes, (saved(Reduces(mark, ()), torch.save),)),
        "torch.storage._load_from_bytes",
    ),
    "call": (lambda: Reduces(mark, ()), here("mark")),
    "constructor": (lambda: Reduces(Constructed, (1,)), here("Constructed")),
    "function inside a tensor": (
        lambda: Reduces(torch._tensor._rebuild_from_type_v2, (mark, torch.Tensor, (), {})),
        here("mark"),
    ),
    "hash of a key": (lambda: {bare(Hashed): 1}, here("Hashed")),
    "hash inside a member": (lambda: {(1, Pair(bare(Hashed)))}, here("Hashed")),
    "del": (lambda: bare(Finalized, module_state()), here("Finalized")),
    "function reference": (lambda: zoo.Holder(hook=mark), here("mark")),
    "torch.load reference": (lambda: zoo.Holder(hook=torch.load), "torch.serialization.load"),
    "class reference": (lambda: zoo.Holder(hook=Mixin), here("Mixin")),
    "callable object": (lambda: bare(CallableConfig), here("CallableConfig")),
    "factory": (lambda: collections.defaultdict(mark), here("mark")),
    "partial": (lambda: functools.partial(mark, 1), here("mark")),
    "partial by state": (lambda: partial_with_state(mark), here("mark")),
    "partial of a user's class": (lambda: functools.partial(Constructed), "functools.partial"),
    "partial with an object": (
        lambda: partial_with_state(nn.functional.relu, nn.ReLU()),
        "functools.partial",
    ),
    "getattr of a method": (lambda: Helpful().helper, here("Helpful.helper")),
    "getattr of anything": (lambda: Reduces(getattr, (nn.ReLU(), "__class__")), "builtins.getattr"),
    "hidden method": (
        lambda: bare(nn.ReLU, module_state(eval=Constructed)),
        "torch.nn.modules.activation.ReLU",
    ),
    "hidden tensor method": (lambda: tensor_of(torch.Tensor, {"to": Constructed}), "torch.Tensor"),
}


def prepare(value):
    data = saved(value, torch.save)
    gc.collect()
    TRIGGERED.clear()
    return data


@pytest.mark.parametrize("case", REFUSED)
def test_refused_without_running(case):
    make, name = REFUSED[case]
    data = prepare(make())
    loaded(saved(zoo.CASES["module/mlp"]()))
    modules = set(sys.modules)

    with pytest.raises(tk.UntrustedError) as refused:
        loaded(data)
    assert name in refused.value.names and name in str(refused.value)
    del refused
    kept = loaded(data, unknown="keep")
    assert tk.digest(loaded(saved(kept), unknown="keep")) == tk.digest(kept)
    del kept
    dict(tk.open(io.BytesIO(data)))
    gc.collect()
    assert not TRIGGERED
    assert {
        name for name in set(sys.modules) - modules if not name.startswith("tensorkeep")
    } == set()


BUILT = {
    "constructor, __new__ and metaclass": lambda: bare(Constructed, module_state()),
    "__setattr__ and __getattr__": lambda: bare(WatchingConv, {"training": True}),
    "RNN": lambda: bare(WatchingLstm, nn.LSTM(1, 1).__getstate__()),
    "tensor property and __torch_function__": lambda: tensor_of(WatchingTensor, {"trap": 1}),
    "__post_init__": lambda: bare(PostInit, {"a": 1}),
    "__hash__ of a value": lambda: [bare(Hashed, module_state())],
}


@pytest.mark.parametrize("case", BUILT)
def test_built_without_running(case):
    data = prepare(BUILT[case]())
    result = loaded(data)
    assert result is not None
    del result
    gc.collect()
    assert not TRIGGERED


def watcher():
    return bare(WatchingConv, module_state())


def ordered_dict_with(**attributes):
    result = collections.OrderedDict()
    return Reduces(type(result), (), attributes)


MALFORMED = {
    "_missing_": lambda: Reduces(Forgiving, (2,)),
    "an iterable for a deque": lambda: Reduces(collections.deque, (watcher(),)),
    "an index for a range": lambda: Reduces(range, (watcher(),)),
    "an iterable for a Size": lambda: Reduces(torch.Size, (watcher(),)),
    "a module as state": lambda: bare(nn.ReLU, watcher()),
    "a module as a table": lambda: bare(nn.Conv1d, {"_parameters": watcher()}),
    "a module in an RNN": lambda: bare(
        nn.LSTM, nn.LSTM(1, 1).__getstate__() | {"_all_weights": watcher()}
    ),
    "a method of an OrderedDict": lambda: bare(nn.ReLU, ordered_dict_with(keys=Constructed)),
}


@pytest.mark.parametrize("case", MALFORMED)
def test_a_failed_load_runs_nothing(case):
    data = prepare([bare(Constructed, module_state()), MALFORMED[case]()])
    with pytest.raises(tk.FormatError):
        loaded(data)
    gc.collect()
    assert not TRIGGERED


def test_calls_that_are_hidden_from_the_value():
    call = pickle.dumps(Reduces(mark, ()), 2)[:-1]
    method = pickle.dumps(Helpful().forward, 2)[:-1]
    TRIGGERED.clear()
    for data in (call + b"0N.", method + b")R."):
        with pytest.raises(tk.UntrustedError):
            loaded(data)
    with pytest.raises(tk.FormatError, match="state of a class"):
        loaded(pickle.dumps(nn.ReLU, 2)[:-1] + b"}b.")
    assert not TRIGGERED


def test_code_inside_an_embedded_storage():
    inner = saved(Reduces(mark, ()), torch.save, _use_new_zipfile_serialization=False)
    data = pickle.dumps(Reduces(torch.storage._load_from_bytes, (inner,)))
    TRIGGERED.clear()
    with pytest.raises(tk.UntrustedError):
        loaded(data)
    assert not TRIGGERED


def test_only_a_trusted_name_is_imported(tmp_path, monkeypatch):
    marker = tmp_path / "imported"
    source = f"open({str(marker)!r}, 'w').close()\nclass Thing: pass\n"
    (tmp_path / "not_imported_yet.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    data = b"\x80\x02cnot_imported_yet\nThing\n)\x81."
    with pytest.raises(tk.UntrustedError, match=r"imports=\['not_imported_yet'\]"):
        loaded(data, trusted=["not_imported_yet", "not_imported_yet.Other"])
    assert not marker.exists() and "not_imported_yet" not in sys.modules
    assert type(loaded(data, trusted=["not_imported_yet.Thing"])).__name__ == "Thing"
    del sys.modules["not_imported_yet"]


def test_a_lazy_module_is_not_woken(monkeypatch):
    lazy = types.ModuleType("lazy")
    lazy.__getattr__ = mark
    monkeypatch.setitem(sys.modules, "lazy", lazy)
    TRIGGERED.clear()
    with pytest.raises(tk.UntrustedError):
        loaded(b"\x80\x02clazy\nNet\n)\x81.")
    assert not TRIGGERED


def test_a_re_export_is_not_a_name():
    with pytest.raises(tk.UntrustedError, match="only another name"):
        loaded(b"\x80\x02czoo\nnn.ReLU\n)\x81.".replace(b"zoo\nnn.", b"torch.nn\n"))


def test_one_error_lists_everything_with_advice():
    data = saved([os.getcwd, OwnSetstate(), zoo.CASES["module/fx_graph"]()])
    with pytest.raises(tk.UntrustedError) as refused:
        loaded(data)
    lines = {line.split()[0]: line for line in str(refused.value).splitlines()[1:]}
    assert "trusted=" in lines[here("OwnSetstate")]
    assert "running the file's code" in lines["posix.getcwd"]
    assert "tk.load_state_dict" in lines
    assert pickle.loads(pickle.dumps(refused.value)).names == refused.value.names


def test_trust_by_object_or_by_any_of_its_names():
    data = saved(torch.distributions.Normal(0.0, 2.0))
    cls = torch.distributions.Normal
    for entry in (cls, "torch.distributions.Normal", "torch.distributions.normal.Normal"):
        assert loaded(data, trusted=[entry]).scale == 2
    for everything in (True, "*", cls):
        with pytest.raises(TypeError):
            loaded(data, trusted=everything)
    with pytest.raises(tk.UntrustedError):
        loaded(data, trusted=["*", "torch", "torch.distributions"])


def test_trusting_a_method_or_a_partials_function():
    assert loaded(saved(Helpful().helper), trusted=[Helpful.helper]).__func__ is Helpful.helper
    assert loaded(saved(functools.partial(mark, 1)), trusted=[mark]).args == (1,)


def test_weights_only_allows_data_alone():
    value = zoo.CASES["checkpoint/training_script"]()
    zoo.assert_same(value, loaded(saved(value), weights_only=True))
    for other in (nn.ReLU(), zoo.RunConfig(), zoo.CASES["tensor/subclass"]()):
        with pytest.raises(tk.UntrustedError, match="weights_only"):
            loaded(saved(other), weights_only=True, trusted=[type(other)])


def test_opaque_values_can_be_inspected():
    kept = loaded(saved({"model": zoo.CustomState()}), unknown="keep")["model"]
    assert isinstance(kept, tk.Opaque) and kept.name == "zoo.CustomState"
    assert isinstance(kept.state["fields"]["_modules"]["linear"], nn.Linear)
    assert not callable(kept)


class Permission(enum.Flag):
    READ = 1
    WRITE = 2


class Outer:
    class Inner(nn.Module):
        pass


def test_flags_and_nested_classes():
    value = [Permission.READ | Permission.WRITE, Outer.Inner(), {zoo.Split.TEST: 1, torch.half: 2}]
    zoo.assert_same(value, loaded(saved(value)))
    zoo.assert_same(value, torch.load(io.BytesIO(saved(value)), weights_only=False))
