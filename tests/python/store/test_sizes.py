"""What steps take in a store, and what it costs to read them."""

import pathlib

import pytest
import torch

import tensorkeep as tk
import zoo
from stores import noise, size_of, walk
from support import command_json


def bytes_read():
    return int(pathlib.Path("/proc/self/io").read_text().split()[1])


def shares(folder):
    return [s["stored_bytes"] / s["logical_bytes"] for s in command_json("log", folder)["steps"]]


def save_and_check(folder, values):
    store = tk.Store(folder)
    for step, value in enumerate(values):
        store.save(step, value)
        zoo.assert_same(value, store.load())
        before = bytes_read()
        store.load()
        assert bytes_read() - before < 1.5 * sum(tensor.nbytes for tensor in value.values())


@pytest.mark.parametrize(
    ("dtype", "rate", "share"),
    [
        (torch.bfloat16, 5e-4, 0.34),
        (torch.bfloat16, 1e-6, 0.02),
        (torch.half, 5e-5, 0.42),
        (torch.float, 1e-5, 0.66),
    ],
)
def test_a_long_run_stays_small_and_cheap_to_read(folder, dtype, rate, share):
    save_and_check(folder, ({"w": w.to(dtype)} for w in walk(40, rate, 2_000_000)))
    assert sum(shares(folder)[1:]) / 39 < share


def test_many_small_tensors_are_cheap_to_read(folder):
    rows = (dict(enumerate(t.clone() for t in w.bfloat16().split(2000))) for w in walk(6, 1e-4))
    save_and_check(folder, rows)
    assert max(shares(folder)[1:]) < 0.5


def test_weights_that_are_rounded_from_others_take_nothing(folder, tmp_path):
    masters = list(walk(4, 1e-4))
    save_and_check(folder, ({"half": w.bfloat16(), "full": w} for w in masters))
    assert size_of(folder) < 0.9 * 4 * masters[0].nbytes
    assert torch.equal(tk.open(folder).slice("half")[70_001:], masters[-1].bfloat16()[70_001:])


@pytest.mark.parametrize("odd", [float("nan"), float("inf"), 3.4e38, 1e-40, 1.00390625])
def test_what_is_nearly_a_rounding_is_kept_as_it_is(folder, odd):
    full = noise(0)
    full[-1] = odd
    store = tk.Store(folder)
    for step in range(2):
        half = full.bfloat16()
        half.view(torch.int16)[-1] += step
        store.save(step, [half, full])
        assert torch.equal(store.load()[0].view(torch.int16), half.view(torch.int16))
