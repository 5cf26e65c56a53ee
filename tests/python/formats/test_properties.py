"""Random values, views and damage. The examples are seeded, so every run has the same ones."""

import collections
import contextlib
import io
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorkeep as tk
import zoo
from support import flip_bit, loaded, saved
from tensorkeep import dcp

seeded = settings(max_examples=300, derandomize=True, deadline=None, database=None)
DTYPES = [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float32, torch.complex64]


@st.composite
def views(draw):
    """Up to three views of one storage, with any strides: zero, overlapping, or with gaps."""
    dtype = draw(st.sampled_from(DTYPES))
    base = (torch.arange(600) * 7 % (2 if dtype is torch.bool else 251)).to(dtype)
    dimensions = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 30)), max_size=4)
    layouts = draw(
        st.lists(st.tuples(dimensions, st.integers(0, 200), st.booleans()), min_size=1, max_size=3)
    )
    result = []
    for dims, offset, conjugate in layouts:
        view = base.as_strided([size for size, _ in dims], [step for _, step in dims], offset)
        result.append(view.conj() if conjugate else view)
    return result


keys = st.none() | st.booleans() | st.integers() | st.text(max_size=4) | st.binary(max_size=4)
trees = st.recursive(
    keys | st.floats() | views() | st.sets(keys, max_size=3),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.lists(inner, max_size=4).map(tuple)
        | st.dictionaries(keys, inner, max_size=4)
        | st.dictionaries(keys, inner, max_size=4).map(collections.OrderedDict)
    ),
    max_leaves=12,
)


@st.composite
def graphs(draw):
    """Lists of trees, with links among them that make sharing and cycles."""
    lists = draw(st.lists(st.lists(trees, max_size=2), min_size=1, max_size=3))
    place = st.integers(0, len(lists) - 1)
    for source, target in draw(st.lists(st.tuples(place, place), max_size=3)):
        lists[source].append(lists[target])
    return lists


@seeded
@given(graphs())
def test_any_value_goes_both_ways_between_us_and_torch(value):
    ours = saved(value)
    zoo.assert_same(value, torch.load(io.BytesIO(ours), weights_only=False))
    zoo.assert_same(value, loaded(ours))
    zoo.assert_same(value, loaded(saved(value, format="safetensors")))
    zoo.assert_same(value, loaded(saved(value, torch.save)))
    assert saved(loaded(ours)) == ours


@seeded
@given(views(), st.sampled_from([saved, lambda value: saved(value, torch.save)]))
def test_any_view_is_read_alone_or_into_place(tensors, save):
    data = save({str(i): tensor for i, tensor in enumerate(tensors)})
    module = torch.nn.Module()
    with tk.open(io.BytesIO(data)) as file:
        for i, tensor in enumerate(tensors):
            assert torch.equal(file[str(i)], tensor)
            module.register_buffer(
                str(i),
                torch.zeros(tensor.shape[::-1], dtype=tensor.dtype).permute(
                    *range(tensor.dim())[::-1] or [()]
                ),
            )
    tk.load_into(module, io.BytesIO(data))
    assert all(map(torch.equal, module.buffers(), tensors))
    assert tk.digest(tensors) == tk.digest(
        [tensor.resolve_conj().contiguous() for tensor in tensors]
    )


def sample():
    torch.manual_seed(0)
    model = {"w": torch.rand(9, 7), "half": torch.rand(40).bfloat16(), "ids": torch.arange(5)}
    return {"model": model, "lr": 0.25}


@pytest.fixture(params=["torch", "safetensors", "store", "distributed"])
def stored(request, tmp_path):
    """What to load, and the files that it is made of."""
    target = tmp_path / "value"
    if request.param == "store":
        tk.Store(target).save(0, sample())
    elif request.param == "distributed":
        with pytest.warns(UserWarning, match="single process"):
            dcp.save(sample(), checkpoint_id=target)
    else:
        tk.save(sample(), target, format=request.param)
    return target, sorted(f for f in tmp_path.rglob("*") if f.is_file() and f.stat().st_size)


def test_a_thousand_flipped_bits_are_errors_or_harmless(stored):
    target, files = stored
    bits = [(file, bit) for file in files for bit in range(8 * file.stat().st_size)]
    errors = 0
    for file, bit in random.Random(0).sample(bits, 1000):
        flip_bit(file, *divmod(bit, 8))
        try:
            zoo.assert_same(sample(), tk.load(target))
        except (tk.CorruptError, tk.FormatError):
            errors += 1
        # Without checksums the value may be wrong, but a failure is still one of our errors.
        with contextlib.suppress(tk.Error, FileNotFoundError):
            tk.load(target, verify=False)
        flip_bit(file, *divmod(bit, 8))
    print(f"{errors} errors, {1000 - errors} identical")
    assert errors == 0 if (target / "packs").exists() else errors > 500


# Parity makes up for some of a store's.
@pytest.mark.parametrize("stored", ["torch", "safetensors", "distributed"], indirect=True)
def test_every_truncation_is_an_error(stored):
    target, files = stored
    for file in files:
        whole = file.read_bytes()
        for size in reversed(range(len(whole))):
            with open(file, "r+b") as handle:
                handle.truncate(size)
            with pytest.raises((tk.CorruptError, tk.FormatError)):
                tk.load(target)
        file.write_bytes(whole)
    zoo.assert_same(sample(), tk.load(target))
