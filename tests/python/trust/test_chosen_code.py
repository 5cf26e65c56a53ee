"""No loading call runs an object's code because the file put that object where data belongs."""

import collections
import contextlib
import dataclasses
import enum
import io
import itertools
import pickle
import pickletools
import random
import types
import zipfile

import pytest
import torch
from torch import nn

import tensorkeep as tk
import tensorkeep.dcp
import zoo
from support import Reduces, loaded, rezip, saved

pytestmark = pytest.mark.filterwarnings("ignore")

calls = []

SPECIAL_METHODS = """init new getattribute setattr delattr call bool len iter next reversed
    contains getitem setitem delitem eq ne lt le gt ge hash int index float complex neg abs add radd
    sub rsub mul rmul truediv floordiv mod and or str repr format bytes fspath array reduce_ex
    deepcopy copy"""


def recorder(name):
    def record(*args, **kwargs):
        calls.append(name)
        raise RuntimeError(f"{name} was called")

    return record


def recording(*but):
    def decorate(cls):
        for name in set(SPECIAL_METHODS.split()) - set(but):
            setattr(cls, f"__{name}__", recorder(f"{cls.__name__}.__{name}__"))
        return cls

    return decorate


@recording()
class SpyModule(nn.Module):
    pass


@recording("call")
@dataclasses.dataclass
class SpyRecord:
    pass


@recording("new", "getattribute")
class SpyTensor(torch.Tensor):
    __torch_function__ = classmethod(recorder("SpyTensor.__torch_function__"))


def opcodes_of(value):
    """Instructions that push `value`, and leave the memo alone."""
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream, 2)
    pickler.fast = True
    pickler.dispatch_table = {}
    pickler.dump(value)
    return stream.getvalue()[2:-1]


def instance_of(cls):
    return opcodes_of(cls) + pickle.EMPTY_TUPLE + pickle.NEWOBJ


META_TENSOR = torch.empty(2, device="meta").__reduce_ex__(2)
USED_BY_NAME = ("keys", "items", "get", "tolist", "cpu", "detach", "to", "shape", "device")
SPIES = [
    instance_of(SpyModule) + opcodes_of(vars(nn.Module())) + pickle.BUILD,
    instance_of(SpyRecord),
    opcodes_of(SpyModule),
    opcodes_of(types.SimpleNamespace(**dict.fromkeys(USED_BY_NAME, SpyModule))),
    opcodes_of(
        Reduces(
            torch._tensor._rebuild_from_type_v2, (META_TENSOR[0], SpyTensor, META_TENSOR[1], {})
        )
    ),
]


def positions(pickled):
    """Each offset at which a value tops the stack, with the instructions that lead to it."""
    memo, recent = {}, collections.deque(maxlen=4)
    for (opcode, argument, _), (_, _, end) in itertools.pairwise(pickletools.genops(pickled)):
        if "PUT" in opcode.name:
            memo[argument] = recent[-1]
            continue
        is_text = isinstance(argument, str) and not argument[:1].isdigit()
        word = argument.rpartition(".")[2] if is_text else opcode.name
        recent.append(memo[argument] if "GET" in opcode.name else word)
        if opcode.name not in ("PROTO", "MARK"):
            yield end, tuple(recent)


def training():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1])
    model(torch.randn(2, 2)).sum().backward()
    optimizer.step()
    return model, optimizer, scheduler


def holds_a_spy(value):
    return any(spy in saved(value) for spy in (b"SpyModule", b"SpyRecord", b"SpyTensor"))


def loading_calls(value):
    def read_all(file):
        assert not holds_a_spy(dict(tk.open(file)))

    def read_weights(file):
        assert not holds_a_spy(tk.load_state_dict(file))

    def restore(file):
        if type(checkpoint := tk.load(file)) is tk.Checkpoint:
            checkpoint.restore(*targets)

    yield from (lambda file: tk.load(file, cls=nn.Module), read_all, read_weights)
    if isinstance(value, nn.Module):
        yield lambda file: tk.load_into(value, file, strict=False)
    if isinstance(value, tk.Checkpoint):
        targets = training()
        yield from (restore, lambda file: tk.load_into(targets[0], file))


def checkpoint():
    model, optimizer, scheduler = training()
    return tk.Checkpoint(model, {"width": 2}, optimizer, scheduler, epoch=1)


CASES = {
    "a checkpoint": checkpoint,
    **{n: make for n, make in zoo.CASES.items() if "torchvision" not in n and "timm" not in n},
}


@pytest.fixture(scope="module")
def tried():
    """The zoo repeats itself, layer after layer, so a position is tried where it first occurs."""
    return set()


@pytest.mark.parametrize("name", CASES)
def test_a_spy_in_each_position_is_never_run(name, tried):
    value = CASES[name]()
    data = saved(value)
    pickled = zipfile.ZipFile(io.BytesIO(data)).read("archive/data.pkl")
    loaders = list(loading_calls(value))
    # An optimizer's state and a Checkpoint's record are where most is taken for granted.
    spies_each = len(SPIES) if name == "a checkpoint" else 2
    choices = random.Random(name)
    for offset, context in positions(pickled):
        if name != "a checkpoint" and context in tried:
            continue
        tried.add(context)
        for spy in choices.sample(SPIES, spies_each):
            changed = pickled[:offset] + pickle.POP + spy + pickled[offset:]
            file = rezip(
                data, lambda record, old, new=changed: new if "data.pkl" in record else old
            )
            for loader in loaders:
                calls.clear()
                # Data of the wrong shape may fail inside torch, in any way.
                with contextlib.suppress(
                    tk.Error, AttributeError, LookupError, RuntimeError, TypeError, ValueError
                ):
                    loader(io.BytesIO(file))
                assert not calls, (context, spy[:40], loader)


def test_the_spies_load_and_record():
    for spy in SPIES[:3] + SPIES[4:]:
        value = loaded(b"\x80\x02" + spy + pickle.STOP)
        calls.clear()
        with pytest.raises(RuntimeError):
            value() if value is SpyModule else len(value)
        assert calls


@dataclasses.dataclass
class Note:
    text: str = ""


class Noted(nn.Linear):
    def __init__(self, note):
        super().__init__(1, 1)
        self.note = note

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def test_extra_state_is_data_or_of_the_module_s_own_classes_or_trusted(path, tmp_path):
    source = Noted(Note("saved"))
    tk.save(tk.Checkpoint(source), path)
    tensorkeep.dcp.save({"model": source}, checkpoint_id=tmp_path / "dcp")
    fillers = [
        lambda module, **trust: tk.load_into(module, path, **trust),
        lambda module, **trust: tk.load(path, **trust).restore(module),
        lambda module, **trust: tensorkeep.dcp.load(
            {"model": module}, checkpoint_id=tmp_path / "dcp", **trust
        ),
    ]
    for fill in fillers:
        with pytest.raises(tk.UntrustedError) as refused:
            fill(Noted(None))
        assert refused.value.names == ["test_chosen_code.Note"]
        for target, trusted in [(Noted(Note()), []), (Noted(None), [Note])]:
            fill(target, trusted=trusted)
            assert target.note == source.note
    with pytest.raises(tk.UntrustedError, match="Note"):
        tk.load_state_dict(path)
    assert tk.load_state_dict(path, trusted=[Note])["_extra_state"] == source.note


def test_versions_are_data():
    state = nn.Linear(2, 2).state_dict()
    state._metadata = {"": {"version": Note()}}
    with pytest.raises(tk.UntrustedError, match="where data belongs"):
        loaded(saved(state))
    assert not hasattr(tk.load_state_dict(io.BytesIO(saved(state))), "_metadata")


def test_the_file_cannot_make_a_module_adopt_its_tensors():
    state = nn.Linear(2, 2).double().state_dict()
    state._metadata[""]["assign_to_params_buffers"] = True
    target = nn.Linear(2, 2)
    target.register_load_state_dict_pre_hook(lambda *args: None)
    weight = target.weight
    tk.load_into(target, io.BytesIO(saved(state)))
    assert target.weight is weight and weight.dtype == torch.float32


class TwoForwards(nn.Module):
    def forward_fast(self):
        pass


@pytest.mark.parametrize("hidden", ["eval", "_load_from_state_dict", "state_dict"])
def test_a_bound_method_hides_only_its_like(hidden):
    module = TwoForwards()
    module.forward = module.forward_fast
    assert loaded(saved(module)).forward.__name__ == "forward_fast"
    setattr(module, hidden, module.forward_fast)
    with pytest.raises(tk.UntrustedError, match=f"hides its method {hidden}"):
        loaded(saved(module))


class Hashed(enum.Enum):
    ONE = 1

    def __hash__(self):
        return 1


def test_an_enum_member_that_goes_by_its_name_is_not_hashed_by_its_own_code():
    with pytest.raises(tk.UntrustedError, match="its own __hash__"):
        loaded(pickle.dumps({Reduces(getattr, (Hashed, "ONE")): 1}))


def test_a_malformed_random_state_changes_nothing():
    record = torch.load(io.BytesIO(saved(tk.Checkpoint(nn.Linear(2, 2)))))
    record["__tensorkeep__"]["rng"]["torch"] = torch.zeros(3, dtype=torch.uint8)
    target = nn.Linear(2, 2)
    before = target.weight.clone()
    with pytest.raises(tk.CorruptError, match="rng=False"):
        loaded(saved(record)).restore(target, rng=True)
    assert torch.equal(target.weight, before)


class Watchful(torch.Tensor):
    def __getattribute__(self, name):
        return super().__getattribute__(name)


def test_a_tensor_class_that_sees_its_own_making_needs_trust():
    with pytest.raises(tk.UntrustedError, match="__getattribute__"):
        loaded(saved(torch.ones(1).as_subclass(Watchful)))
