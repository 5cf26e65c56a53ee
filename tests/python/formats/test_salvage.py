"""What is left of a file that was cut short or damaged."""

import io
import json

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorkeep as tk
import zoo
from support import command_json, flip_bit, record_offset, run_command, saved

WRITERS = {
    "torch": lambda value: saved(value, torch.save),
    "ours": saved,
    "legacy": lambda value: saved(value, torch.save, _use_new_zipfile_serialization=False),
    "safetensors": safetensors.torch.save,
    "our safetensors": lambda value: saved(value, format="safetensors"),
}


def weights(sizes):
    """Each has bytes that occur nowhere else in a file."""
    return {f"w{i}": torch.arange(size) + 0.5 + 1000 * (i + 1) for i, size in enumerate(sizes)}


@settings(max_examples=400, deadline=None)
@given(st.sampled_from(list(WRITERS)), st.lists(st.integers(2, 300), min_size=2), st.data())
def test_a_cut_file_gives_exactly_its_complete_tensors(writer, sizes, draw):
    value = weights(sizes[:12])
    data = WRITERS[writer](value)
    cut = draw.draw(st.integers(0, len(data)))
    complete = {name for name, t in value.items() if t.numpy().tobytes() in data[:cut]}
    try:
        file = tk.open(io.BytesIO(data[:cut]), salvage=True)
    except tk.Error:  # The cut is before the file has said what it holds.
        assert not complete
        return
    assert set(file) == complete and set(file.lost) == value.keys() - complete
    assert all(torch.equal(file[name], value[name]) for name in file)


@pytest.mark.parametrize("writer", ["torch", "ours", "our safetensors"])
@pytest.mark.parametrize("is_cut", [False, True])
def test_a_damaged_tensor_is_lost(writer, is_cut, path):
    value = weights([99, 99, 99])
    data = WRITERS[writer](value)
    start = {name: data.index(tensor.numpy().tobytes()) for name, tensor in value.items()}
    path.write_bytes(data[: start["w2"] + 9] if is_cut else data)
    flip_bit(path, start["w1"] + 5)
    with pytest.raises(tk.CorruptError, match="salvage=True"):
        tk.load(path)
    assert tk.open(path, salvage=True).lost == ["w1", "w2"][: 1 + is_cut]


def test_the_model_of_a_killed_save_is_converted(path, tmp_path):
    model, out = weights([50, 50]), tmp_path / "rescued.pt"
    torch.save({"epoch": 3, "model": model, "moments": [torch.rand(999), 2]}, path)
    path.write_bytes(path.read_bytes()[: record_offset(path, "data/2") + 9])
    assert "--salvage" in run_command("convert", path, out).stderr
    assert command_json("convert", path, out, "--salvage")["lost"] == ["moments.0"]
    zoo.assert_same({"epoch": 3, "model": model, "moments": [None, 2]}, torch.load(out))
    with pytest.raises(tk.FormatError, match="only copy"):
        tk.convert(path, path, salvage=True)


def test_a_lost_shard_costs_its_tensors(tmp_path):
    tk.save(weights([9, 9, 9]), tmp_path, max_shard_size=40)
    places = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    (tmp_path / places["w0"]).unlink()
    (tmp_path / places["w2"]).write_bytes(b"")
    file = tk.open(tmp_path, salvage=True)
    assert list(file) == ["w1"] and file.lost == ["w0", "w2"]


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_a_cut_npz_says_that_more_may_be_lost(write):
    write(file := io.BytesIO(), **{name: np.random.rand(999) for name in "abcd"})
    rest = tk.open(io.BytesIO(file.getvalue()[:12000]), salvage=True)
    assert list(rest) == ["a"] and "further arrays" in rest.lost[-1]
