"""`diff` compares values, and not the ways in which pickles spell them."""

import array
import pickle

import numpy as np
import pytest
import torch

import tensorkeep as tk
import zoo
from support import Reduces, command_json, rezip, saved

pytestmark = pytest.mark.filterwarnings("ignore")

CASES = [name for name in zoo.CASES if "torchvision" not in name and "timm" not in name]


def differences(folder, first, second):
    (folder / "a").write_bytes(first)
    (folder / "b").write_bytes(second)
    return command_json("diff", folder / "a", folder / "b")["differences"]


def numpy_values():
    grid = np.arange(24.0).reshape(2, 3, 4)
    return {
        "arrays": [grid, grid.T, grid.transpose(1, 0, 2), grid[::2], grid.astype(">f4")],
        "others": [np.array(["a", "bc"]), np.array([1, None]), np.zeros((0, 2)), np.array(True)],
        "times": np.array(["2020-01-01"], "M8[D]"),
        "records": np.ones((2, 2), np.dtype([("a", "i1"), ("b", "f8", (2,))], align=True)),
        "scalars": [np.float64(0.5), np.int8(1), np.bool_(True), np.str_("a")],
        "states": [np.random.RandomState(0).get_state(), np.random.RandomState(0)],
        "generator": np.random.default_rng(0),
        "array": array.array("f", [1, 2]),
    }


@pytest.mark.parametrize("name", [*CASES, "numpy"])
def test_protocols_and_kept_copies_are_the_same(name, tmp_path):
    value = numpy_values() if name == "numpy" else zoo.CASES[name]()
    original = saved(value, torch.save)
    # Pickling one of torch's C++ objects with protocol 1 aborts the process.
    for protocol in (3, 4, 5) if "dynamic_quantized" in name else (1, 3, 4, 5):
        try:
            other = saved(value, torch.save, pickle_protocol=protocol)
        except (TypeError, pickle.PicklingError):
            assert protocol == 1  # It cannot pickle slots.
            continue
        assert differences(tmp_path, original, other) == [], protocol
    copy = saved(tk.load(tmp_path / "a", unknown="keep"))
    assert differences(tmp_path, original, copy) == []


def test_numpy_1_and_2_are_the_same(tmp_path):
    new = numpy_values()
    constructors = np.random._pickle
    legacy, generator = new["states"][1], new["generator"]

    def as_numpy_1(constructor, state):
        engine = vars(constructors)["__bit_generator_ctor"]
        return Reduces(vars(constructors)[constructor], (state["bit_generator"], engine), state)

    old = new | {
        "states": [new["states"][0], as_numpy_1("__randomstate_ctor", legacy.get_state(False))],
        "generator": as_numpy_1("__generator_ctor", generator.bit_generator.state),
    }
    data = rezip(saved(old, torch.save), lambda _, b: b.replace(b"numpy._core", b"numpy.core"))
    assert differences(tmp_path, data, saved(new, torch.save)) == []


def spawned():
    generator = np.random.default_rng(0)
    generator.spawn(1)
    return generator


@pytest.mark.parametrize(
    "before, after",
    [
        (np.zeros(2), np.zeros(2, "f4")),
        (np.zeros(2), np.zeros((2, 1))),
        (np.zeros(2), torch.zeros(2, dtype=torch.float64)),
        (np.array(["a"]), np.array(["b"])),
        (np.array([None, 1]), np.array([None, 2])),
        (np.zeros(1, "M8[s]"), np.zeros(1, "M8[D]")),
        (np.zeros(1, [("a", "i1")]), np.zeros(1, [("b", "i1")])),
        (np.float64(1), np.float64(2)),
        (np.random.default_rng(0), np.random.default_rng(1)),
        (np.random.default_rng(0), spawned()),
        (array.array("f", [1]), array.array("f", [2])),
    ],
)
def test_real_changes_are_still_seen(before, after, tmp_path):
    assert differences(
        tmp_path, saved(before, torch.save), saved(after, torch.save, pickle_protocol=5)
    )


def test_arrays_are_measured_as_tensors_are(tmp_path):
    (change,) = differences(
        tmp_path, saved({"a": np.zeros(3)}), saved({"a": np.array([0, 2.0, 0])})
    )
    assert (change["name"], change["changed"], change["max_absolute"]) == ("a", 1, 2)
