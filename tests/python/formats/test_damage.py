"""Damage is never silent."""

import io
import os
import pickle

import numpy as np
import pytest
import torch

import tensorkeep as tk
import zoo
from support import MIB, Reduces, flip_bit, loaded, record_offset, rezip, saved

WRITERS = pytest.mark.parametrize("save", [tk.save, torch.save], ids=["ours", "torch"])


def sample():
    return {"first": torch.arange(10.0), "nested": {"second": torch.arange(3.0 * MIB)}}


@WRITERS
@pytest.mark.parametrize("mmap", [False, True])
def test_a_flipped_bit_names_the_tensor(path, save, mmap):
    save(sample(), path)
    flip_bit(path, record_offset(path, "data/1") + 9 * MIB)
    with pytest.raises(tk.CorruptError, match=r"value\.pt: 'nested\.second': record \w+/data/1"):
        tk.load(path, mmap=mmap)
    assert tk.load(path, verify=False)["nested"]["second"].shape == (3 * MIB,)
    with tk.open(path) as tensors:
        assert torch.equal(tensors["first"], torch.arange(10.0))
        for _ in range(2):
            with pytest.raises(tk.CorruptError, match=r"nested\.second"):
                tensors["nested.second"]


@WRITERS
def test_a_flipped_bit_in_a_key_names_the_record(path, save):
    save(sample(), path)
    flip_bit(path, path.read_bytes().index(b"first"))
    with pytest.raises(tk.CorruptError, match=r"data\.pkl"):
        tk.load(path)


@WRITERS
def test_partial_reads_are_verified(path, save):
    base = torch.arange(3.0 * MIB)
    save({"all": base, "head": base[:10], "tail": base[-10:]}, path)
    flip_bit(path, record_offset(path, "data/0") + 12 * MIB - 1)
    with tk.open(path) as tensors:
        with pytest.raises(tk.CorruptError):
            tensors["tail"]
        if save is tk.save:  # Only ours has a checksum for each block.
            assert torch.equal(tensors["head"], base[:10])


def test_a_stale_list_of_checksums_yields_to_the_zip():
    size = 12 * MIB
    data = rezip(saved(sample()), lambda name, old: bytes(size) if name.endswith("data/1") else old)
    assert not loaded(data)["nested"]["second"].any()


def test_every_flipped_bit_is_an_error_or_harmless():
    value = {"w": torch.arange(4.0), "step": 3}
    data = saved(value)
    for bit in range(8 * len(data)):
        damaged = bytearray(data)
        damaged[bit // 8] ^= 1 << bit % 8
        try:
            result = loaded(damaged)
        except (tk.CorruptError, tk.FormatError):
            continue
        zoo.assert_same(value, result)


@pytest.mark.parametrize("as_zip", [True, False], ids=["zip", "legacy"])
def test_every_truncation_says_so(as_zip):
    data = saved({"w": torch.arange(4.0)}, torch.save, _use_new_zipfile_serialization=as_zip)
    for size in range(1, len(data)):
        with pytest.raises(tk.CorruptError, match="truncated"):
            loaded(data[:size])


def test_a_file_that_shrinks_is_an_error(path):
    tk.save(sample(), path)
    with tk.open(path) as tensors:
        os.truncate(path, MIB)
        with pytest.raises(tk.CorruptError, match="truncated"):
            tensors["nested.second"]


@pytest.mark.parametrize(("content", "problem"), [(None, "missing"), (b"1234", "truncated")])
def test_a_bad_record(content, problem):
    data = rezip(saved(sample()), lambda name, old: content if name.endswith("data/0") else old)
    with pytest.raises(tk.CorruptError, match=f"data/0' is {problem}"):
        loaded(data)


def strided(offset, shape, strides):
    storage = torch.zeros(4)._typed_storage()
    return Reduces(torch._utils._rebuild_tensor_v2, (storage, offset, shape, strides, False, {}))


def nested(size, offset):
    sizes, strides, offsets = torch.tensor([[size]]), torch.tensor([[1]]), torch.tensor([offset])
    return Reduces(torch._utils._rebuild_nested_tensor, (torch.zeros(4), sizes, strides, offsets))


def jagged(offsets):
    from torch.nested._internal.nested_tensor import _rebuild_njt

    return Reduces(_rebuild_njt, ({"values": torch.zeros(4, 2), "offsets": torch.tensor(offsets)},))


def csr(rows, columns):
    return torch.sparse_csr_tensor(rows, columns, [1.0, 2.0], (1, 3), check_invariants=False)


def object_array(state):
    return Reduces(np._core.multiarray._reconstruct, (np.ndarray, (0,), b"b"), state)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda: strided(0, (5,), (1,)),
        lambda: strided(4, (1,), (1,)),
        lambda: strided(-1, (1,), (1,)),
        lambda: strided(3, (2,), (-1,)),
        lambda: strided(0, (2**62, 4), (0, 0)),
        lambda: strided(0, (3,), (2**62,)),
        lambda: strided(0, (2, 2), (1,)),
        lambda: torch.sparse_coo_tensor([[7]], [1.0], (3,), check_invariants=False),
        lambda: csr([0, 2], [0, 3]),
        lambda: csr([0, 2], [9, 0]),
        lambda: csr([0, 5], [0, 1]),
        lambda: nested(5, 0),
        lambda: nested(2, -1),
        lambda: jagged([0, 9]),
        lambda: jagged([3, 1]),
        lambda: object_array((1, (5,), np.dtype("O"), False, [1])),
        lambda: object_array((1, (1,), np.dtype("O"), False, b"AAAAAAAA")),
    ],
)
def test_nothing_reaches_outside_its_memory(make):
    with pytest.raises((tk.CorruptError, tk.FormatError)):
        loaded(saved(make(), torch.save))


def test_a_dtype_cannot_lie_about_holding_objects():
    liar = Reduces(np.dtype, ("O8", False, True), (3, "|", None, None, None, -1, -1, 0))
    with pytest.raises(tk.FormatError, match="expected list"):
        loaded(pickle.dumps(object_array((1, (1,), liar, False, b"AAAAAAAA"))))


def test_nesting_has_a_limit():
    with pytest.raises(tk.FormatError, match="nested more than"):
        loaded(b"\x80\x02" + b"]" * 100_000 + b"a" * 99_999 + b".")
    deep = []
    for _ in range(100_000):
        deep = [deep]
    with pytest.raises(tk.UnsavableError, match="nested more than"):
        saved(deep)


def test_shared_references_cannot_explode():
    with pytest.raises(tk.FormatError, match="key"):
        loaded(b"\x80\x02})" + b"2\x86" * 60 + b"Ns.")
    value = [torch.ones(1)]
    for _ in range(60):
        value = [value, value]
    data = saved(value)
    assert len(loaded(data)) == 2
    with pytest.raises(tk.FormatError, match="limit"):
        tk.open(io.BytesIO(data))


def test_text_from_a_file_stays_text():
    with pytest.raises(tk.UntrustedError) as refused:
        loaded(b"\x80\x02c\x1b[2J\nx\n.")
    assert "\x1b" not in str(refused.value)
