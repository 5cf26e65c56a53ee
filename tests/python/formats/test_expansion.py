"""A small file gets a quick answer, and whatever a save accepts, a load reads."""

import collections
import copyreg
import dataclasses
import fractions
import io
import pickle
import re
import resource
import subprocess
import types
import typing

import numpy as np
import pytest
import torch
from torch import nn

import tensorkeep as tk
import tensorkeep.dcp
import zoo
from support import COMMAND, MIB, Reduces, child_environment, loaded, python_command, saved


def sparse_with_zero_strides():
    indices = torch.zeros(1, 1, dtype=torch.long).expand(1, 1 << 36)
    parts = (indices, torch.zeros(1).expand(1 << 36), torch.Size([2]), False)
    return Reduces(torch._utils._rebuild_sparse_tensor, (torch.sparse_coo, parts))


def array_of(dtype, data, shape=(1,)):
    function, args, _ = np.empty(0).__reduce__()
    return Reduces(function, args, (1, shape, dtype, False, data))


def doubled_dtype(times):
    dtype = np.dtype([])
    for _ in range(times):
        state = (3, "|", None, ("a", "b"), {"a": (dtype, 0), "b": (dtype, 0)}, 0, 1, 16)
        dtype = Reduces(np.dtype, ("V0", False, True), state)
    return dtype


def sharing(make, shared, count=20_000):
    return [make(shared) for _ in range(count)]


def attributes():
    return {f"a{i}": i for i in range(20_000)}


COSTLY = {
    "sparse indices with zero strides": sparse_with_zero_strides,
    "a subarray from one number": lambda: array_of(
        np.dtype([("o", "O"), ("a", "f8", (2 * 10**8,))]), [(None, 0.0)] * 4, (4,)
    ),
    "elements that are subarrays": lambda: array_of(np.dtype(("O", (2 * 10**8,))), [None]),
    "a dtype of shared fields": lambda: doubled_dtype(60),
    "arrays of one string": lambda: sharing(
        lambda data: array_of(np.dtype(">f4"), data, (MIB // 4,)), bytes(MIB)
    ),
    "wide ranges in a pattern": lambda: Reduces(re._compile, ("[\0-\uffff]" * 5000, re.I.value)),
    "escaped ranges in a pattern": lambda: Reduces(re._compile, (r"[\0-\uffff]" * 5000, 2)),
    "a long prefix in a pattern": lambda: Reduces(re._compile, ("|".join(["a" * MIB] * 2), 0)),
    "a huge fraction": lambda: Reduces(fractions.Fraction, (3**2_000_000, 2**3_000_000 - 1)),
    "one state": lambda: sharing(lambda s: Reduces(types.SimpleNamespace, (), s), attributes()),
    "one list in deques": lambda: sharing(
        lambda items: Reduces(collections.deque, (items,)), list(range(20_000))
    ),
    "one list in sets": lambda: sharing(lambda items: Reduces(set, (items,)), list(range(20_000))),
    "one dict in Counters": lambda: sharing(
        lambda counts: Reduces(collections.Counter, (counts,)), attributes()
    ),
    "one list in Sizes": lambda: sharing(lambda s: Reduces(torch.Size, (s,)), [1] * 20_000),
    "one list in arrays": lambda: sharing(
        lambda items: array_of(np.dtype("O"), items, (20_000,)), [None] * 20_000
    ),
    "one key": lambda: sharing(lambda key: {key: 1}, tuple(range(9000)), 50_000),
}


def capped(command, gibibytes):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (gibibytes << 30, gibibytes << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

    options = {"capture_output": True, "text": True, "env": child_environment()}
    return subprocess.run(command, preexec_fn=cap, **options)


@pytest.fixture(scope="module")
def costly_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("costly")
    for name, make in COSTLY.items():
        torch.save(make(), folder / name)
    return folder


def test_a_load_refuses_them_in_little_time_and_memory(costly_files):
    script = """
        import pathlib, sys, tensorkeep as tk
        for file in pathlib.Path(sys.argv[1]).iterdir():
            try:
                tk.load(file)
            except tk.FormatError as error:
                assert "limit" in str(error) or "arrays themselves" in str(error), error
                print(file.name)
    """
    result = capped(python_command(script, costly_files), 2)
    assert sorted(result.stdout.splitlines()) == sorted(COSTLY), result.stderr


@pytest.mark.parametrize("name", COSTLY)
def test_the_command_answers_in_little_time_and_memory(name, costly_files):
    file = costly_files / name
    for arguments in (["show"], ["show", "--json"], ["diff", file], ["verify"]):
        result = capped([COMMAND, *arguments, file], 1)
        assert result.returncode == 0 or "past the limit" in result.stderr, result.stderr


def test_the_weights_come_out_beside_what_costs_too_much():
    data = saved({"model": {"w": torch.ones(1)}, "args": COSTLY["a huge fraction"]()}, torch.save)
    assert list(tk.load_state_dict(io.BytesIO(data))) == ["w"]


@dataclasses.dataclass
class Example:
    vocabulary: list


class Row(typing.NamedTuple):
    vocabulary: list


def test_ordinary_sharing_is_free(path):
    vocabulary = list(range(50_000))
    value = [kind(vocabulary) for kind in (Example, Row) for _ in range(20_000)]
    tk.save(value + [vocabulary] * 20_000, path)
    result = tk.load(path)
    assert result[0].vocabulary is result[20_000].vocabulary is result[-1]
    for arguments in (["show"], ["show", "--json"], ["diff", path]):
        assert capped([COMMAND, *arguments, path], 1).returncode == 0


def test_ordinary_patterns_and_records_load():
    letters = "".join(f"{chr(i)}-{chr(i + 20)}" for i in range(0x100, 0xD000, 40))
    record = np.zeros(2, [("o", "O"), ("a", "f8", (3,)), ("n", [("t", "M8[s]"), ("b", "O", (2,))])])
    value = [
        re.compile(f"[{letters}]+|[\u4e00-\u9fff]"),
        re.compile("|".join(map(str, range(9999)))),
    ]
    assert loaded(saved(value)) == value
    assert pickle.dumps(loaded(saved(record))) == pickle.dumps(pickle.loads(pickle.dumps(record)))


@pytest.mark.parametrize("format", ["torch", "safetensors"])
def test_equal_values_come_back_apart(format):
    value = [[bytearray(MIB) for _ in range(8)], [np.zeros(1000) for _ in range(8)]]
    result = loaded(saved(value, format=format))
    zoo.assert_same(value, result)
    for copies in result:
        copies[0][0] = 1
        assert [copy[0] for copy in copies] == [1] + [0] * 7


def ordered_dict_with(**hiding):
    result = collections.OrderedDict()
    vars(result).update(hiding)
    return result


def class_with_a_long_name():
    name = "Long" * 2000
    globals()[name] = type(name, (), {})
    return globals()[name]


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


UNLOADABLE = {
    "a large key": lambda: {tuple(range(20_000)): 1},
    "a long name": class_with_a_long_name,
    "a hidden method": lambda: ordered_dict_with(items=1),
    "nesting": lambda: nested(2001),
    "a set with state": lambda: Reduces(set, ([1],), {"a": 1}),
    "modules of one state": lambda: sharing(
        lambda state: Reduces(copyreg._reconstructor, (nn.ReLU, object, None), state), attributes()
    ),
    "a sparse tensor": sparse_with_zero_strides,
    "a pattern": COSTLY["wide ranges in a pattern"],
}


@pytest.mark.parametrize("name", UNLOADABLE)
def test_what_a_load_would_refuse_is_not_saved(name, tmp_path):
    store = tk.Store(tmp_path / "store")
    savers = {
        tmp_path / "a.pt": tk.save,
        tmp_path / "a.safetensors": tk.save,
        tmp_path / "store": lambda value, _: store.save(0, value, overwrite=True, background=True),
    }
    for path, save in savers.items():
        save("old", path)
        store.wait()
        with pytest.raises(tk.UnsavableError):
            save({"value": UNLOADABLE[name]()}, path)
        assert tk.load(path) == "old"


@pytest.mark.filterwarnings("ignore")
def test_a_distributed_save_checks_its_values_too(tmp_path):
    tensorkeep.dcp.save({"value": 1}, checkpoint_id=tmp_path)
    with pytest.raises(BaseException, match="could not be loaded again"):
        tensorkeep.dcp.save({"value": {tuple(range(20_000))}}, checkpoint_id=tmp_path)
    assert tk.load(tmp_path) == {"value": 1}


def test_the_deepest_value_that_saves_loads():
    def saves(depth):
        try:
            return saved(nested(depth))
        except tk.UnsavableError:
            return None

    deepest = next(filter(None, map(saves, range(2005, 1990, -1))))
    assert type(loaded(deepest)) is list
