"""Taking part of a checkpoint, and reading no more than that."""

import io
import pathlib

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import tensorkeep as tk
from proxy import Proxy
from support import command_json, flip_bit, saved

MIB = 1 << 20


def net(classes=2, body="body"):
    parts = {body: nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), "head": nn.Linear(3, classes)}
    return nn.ModuleDict(parts)


@pytest.fixture
def model(path):
    torch.save({"model": (model := net()).state_dict(), "epoch": 1}, path)
    return model


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"include": "head"}, ["head.weight", "head.bias"]),
        ({"include": ["*.bias"], "exclude": ["body.1"]}, ["body.0.bias", "head.bias"]),
        ({"key": "model.head"}, ["weight", "bias"]),
        ({"key": "body", "include": "0.*"}, ["0.weight", "0.bias"]),
        ({"exclude": "body.*", "rename_keys": {"head.": "fc."}}, ["fc.weight", "fc.bias"]),
    ],
)
def test_a_selection(options, names, model, path, tmp_path):
    assert list(tk.load_state_dict(path, **options)) == names
    tk.convert(path, tmp_path / "part.safetensors", weights=True, **options)
    assert list(tk.load(tmp_path / "part.safetensors")) == names


@pytest.mark.parametrize(
    "options",
    [{"include": "haed"}, {"exclude": "haed"}, {"rename_keys": {"haed.": ""}}, {"key": "haed"}],
)
def test_a_slip_is_an_error(options, model, path):
    for call in (tk.load_state_dict, lambda *args, **kwargs: tk.load_into(net(), *args, **kwargs)):
        with pytest.raises(tk.FormatError, match="haed"):
            call(path, **options)


def test_a_renaming_loses_nothing(model, path):
    with pytest.raises(tk.FormatError, match="two of its keys"):
        tk.load_state_dict(path, rename_keys={"head.": "body.0."}, exclude="body")


def test_what_is_left_out_is_not_read(model, path):
    flip_bit(path, path.read_bytes().index(model.head.weight.detach().numpy().tobytes()))
    assert torch.equal(tk.load_state_dict(path, exclude="head")["body.0.bias"], model.body[0].bias)
    assert tk.load_into(net(), path, exclude="head").skipped_keys == ["head.weight", "head.bias"]
    assert tk.open(path).info("model.head.weight")[:2] == ((2, 3), torch.float32)


def test_floats_are_cast_as_they_are_read(model, path):
    weights = tk.load_state_dict(path, dtype=torch.bfloat16)
    assert torch.equal(weights["head.weight"], model.head.weight.bfloat16())
    assert weights["body.1.num_batches_tracked"].dtype == torch.int64
    with pytest.raises(tk.Error, match="wider"):
        tk.load_state_dict(io.BytesIO(saved({"w": torch.tensor([1e9])})), dtype="fp16")


def test_a_new_head_keeps_its_own_weights(model, path):
    other = net(classes=5, body="trunk")
    head, renaming = other.head.weight.clone(), {"body.": "trunk."}
    with pytest.raises(tk.MismatchError, match="misshapen"):
        tk.load_into(other, path, rename_keys=renaming)
    result = tk.load_into(other, path, rename_keys=renaming, skip_misshapen=True)
    assert result == ([], []) and result.skipped_keys == ["head.weight", "head.bias"]
    assert torch.equal(other.trunk[0].weight, model.body[0].weight)
    assert torch.equal(other.head.weight, head)


def test_a_submodule_is_filled_by_its_key(model, path):
    tk.load_into(body := net().body, path, key="body")
    assert torch.equal(body[0].weight, model.body[0].weight)


def test_a_selection_sees_through_wrappers(path):
    tk.save(nn.DataParallel(net()).state_dict(), path)
    assert len(tk.load_into(nn.DataParallel(net()), path, exclude="head").skipped_keys) == 2
    assert list(tk.load_state_dict(path, key="head")) == ["weight", "bias"]


def test_a_selection_respects_ties(path):
    tied = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    tied[1].weight = tied[0].weight
    tk.save({"0.weight": torch.eye(2)}, path)
    with pytest.raises(tk.MismatchError, match="tied"):
        tk.load_into(tied, path, exclude="1")
    tk.load_into(tied, path, include="1")
    assert torch.equal(tied[1].weight, torch.eye(2))


@pytest.mark.parametrize("name", ["log_ent_coef", "log_std", "log_var"])
def test_a_learned_number_is_not_taken_for_a_metric(name):
    data = saved({"policy": net().state_dict(), "variables": {name: torch.zeros(1)}})
    with pytest.raises(tk.FormatError, match="several sets"):
        tk.load_state_dict(io.BytesIO(data))


def test_the_command_says_what_it_skipped(model, path, tmp_path):
    options = ["--weights", "--exclude", "body", "--rename-keys", "head.=fc."]
    report = command_json("convert", path, tmp_path / "out.pt", *options)
    assert "body.0.weight" in report["skipped"]
    assert list(torch.load(tmp_path / "out.pt")) == ["fc.weight", "fc.bias"]


CUBE = torch.arange(210.0).reshape(7, 5, 6).permute(1, 2, 0)
BOUND = st.none() | st.integers(-9, 9)
ITEM = st.one_of(
    st.integers(-5, 4),
    st.builds(slice, BOUND, BOUND, st.none() | st.integers(1, 4)),
    st.none(),
)


@settings(max_examples=300, deadline=None)
@given(st.lists(ITEM, max_size=2), st.just(...) | st.lists(st.integers(-5, 4)), st.integers(0, 2))
def test_a_slice_is_what_indexing_gives(items, other, place):
    index = (*items[:place], other, *items[place:])
    for data in (saved({"w": CUBE}, torch.save), saved({"w": CUBE}, format="safetensors")):
        assert torch.equal(tk.open(io.BytesIO(data)).slice("w")[index], CUBE[index])


@pytest.mark.parametrize("index", [5, (0, 0, 0, 0), True, [0.5], slice(None, None, -1)])
def test_a_bad_index_is_refused(index):
    with pytest.raises((IndexError, TypeError, ValueError)):
        tk.open(io.BytesIO(saved({"w": CUBE}))).slice("w")[index]


def bytes_read():
    return int(pathlib.Path("/proc/self/io").read_text().split()[1])


@pytest.fixture(scope="module")
def table():
    return torch.arange(16 * MIB, dtype=torch.int32).reshape(4096, -1)


@pytest.mark.parametrize("name", ["table.pt", "table.safetensors"])
def test_rows_cost_their_blocks_alone_and_are_verified(name, table, tmp_path):
    file = tmp_path / name
    tk.save({"w": table}, file)
    flip_bit(file, file.stat().st_size // 2)
    rows = tk.open(file).slice("w")
    before = bytes_read()
    assert torch.equal(rows[100:103], table[100:103]) and bytes_read() - before < 12 * MIB
    assert torch.equal(rows[[4095, 0]], table[[4095, 0]])
    with pytest.raises(tk.CorruptError):
        rows[2040:2056]


@pytest.mark.parametrize("write", [tk.save, safetensors.torch.save_file])
def test_rows_from_a_bucket(write, table, s3, url, tmp_path):
    write({"w": table}, tmp_path / "table")
    s3.fs.put(str(tmp_path / "table"), url)
    with Proxy(s3.port) as proxy:
        options = s3.options | {"endpoint_url": proxy.endpoint}
        rows = tk.open(url, storage_options=options).slice("w")[2000:2003]
        assert torch.equal(rows, table[2000:2003]) and 0 < proxy.downloaded < 12 * MIB
