"""safetensors files and sharded folders, ours and other people's."""

import io
import json
import struct

import pytest
import safetensors
import safetensors.torch as stock
import torch
import transformers
from torch import nn

import tensorkeep as tk
import zoo
from support import command_json, command_output, flip_bit, loaded, pretrained, run_command, saved


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


def with_header(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(shape=(1,), offsets=(0, 4), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def test_stock_reads_right_values(file):
    base, spectrum = torch.rand(4, 6), torch.rand(3, dtype=torch.complex64)
    flat = {
        "base": base,
        "transposed": base.t(),
        "row": base[1],
        "conj": spectrum.conj(),
        "broadcast": torch.rand(1, 3).expand(2, 3),
        "half": torch.rand(3).half(),
    }
    value = {"nested": flat, "tied": base, "epoch": 3}
    tk.save(value, file)
    zoo.assert_same(value, tk.load(file))
    found = stock.load_file(file)
    assert found.keys() == {f"nested.{key}" for key in flat}
    assert all(torch.equal(found[f"nested.{key}"], tensor) for key, tensor in flat.items())


def test_we_read_every_dtype_that_stock_writes(file):
    dtypes = [*stock._TYPES.values(), torch.float8_e8m0fnu, torch.float4_e2m1fn_x2]
    raw = torch.arange(32, dtype=torch.uint8).reshape(2, 16) % 2
    tensors = {str(dtype): raw.clone().view(dtype) for dtype in dtypes}
    tensors |= {"empty": torch.ones(0, 3), "scalar": torch.tensor(2.0)}
    stock.save_file(tensors, file)
    for options in ({}, {"mmap": True}):
        zoo.assert_same(
            dict(sorted(tensors.items())), dict(sorted(tk.load(file, **options).items()))
        )


def test_content_decides_and_format_overrides(tmp_path):
    value = {"w": torch.rand(2)}
    tk.save(value, tmp_path / "a.safetensors", format="torch")
    tk.save(value, tmp_path / "b.pt", format="safetensors")
    with open(tmp_path / "c.safetensors", "wb") as stream:
        tk.save(value, stream)
    zoo.assert_same(value, torch.load(io.BytesIO((tmp_path / "a.safetensors").read_bytes())))
    for name in ("b.pt", "c.safetensors"):
        zoo.assert_same(value, stock.load_file(tmp_path / name))
    for path in tmp_path.iterdir():
        zoo.assert_same(value, tk.load(path))
    with pytest.raises(ValueError, match="format"):
        tk.save(value, tmp_path / "d", format="pt")


def test_a_length_that_spells_a_pickle():
    header = json.dumps({"w": entry()}).encode().ljust(0x0280)
    assert list(loaded(with_header(header, bytes(4)))) == ["w"]


def test_awkward_keys(file):
    keys = [
        "__metadata__",
        "",
        "1",
        1,
        b"\xff",
        b"\xfe",
        "\ud800",
        'é"\n',
        "__tensorkeep__.structure",
    ]
    value = {key: torch.tensor(number) for number, key in enumerate(keys)}
    tk.save(value, file)
    zoo.assert_same(value, tk.load(file))
    assert sorted(tensor.item() for tensor in stock.load_file(file).values()) == list(range(9))


def test_more_other_data_than_a_header_holds(file):
    value = {"w": torch.ones(2), "blob": "x" * (60 << 20)}
    tk.save(value, file)
    zoo.assert_same(value, tk.load(file))
    assert torch.equal(stock.load_file(file)["w"], value["w"])


def test_metadata_survives_conversions(file, tmp_path):
    notes = {"author": "é\x1b", "format": "np"}
    stock.save_file({"w": torch.ones(2)}, file, notes)
    command_output("convert", file, tmp_path / "a.pt")
    assert list(torch.load(tmp_path / "a.pt")) == ["w"]
    command_output("convert", tmp_path / "a.pt", file, "--dtype", "bf16")
    with safetensors.safe_open(file, "pt") as opened:
        assert opened.metadata().items() >= notes.items()
    assert tk.open(file).metadata == notes
    with pytest.raises(tk.UnsavableError, match="reserved"):
        tk.save({}, file, metadata={"tensorkeep.header": ""})


def test_a_file_that_stock_has_rewritten_with_our_metadata(file):
    tk.save({"a": torch.ones(2), "b": torch.ones(3)}, file)
    with safetensors.safe_open(file, "pt") as opened:
        notes = opened.metadata()
    edited = {"b": torch.zeros(5)}
    stock.save_file(edited, file, notes)
    zoo.assert_same(edited, tk.load(file))
    assert "no checksums" in command_output("verify", file)


def test_every_flipped_bit_is_noticed():
    data = saved(nn.BatchNorm1d(2).state_dict(), format="safetensors")
    for bit in range(8 * len(data)):
        damaged = bytearray(data)
        damaged[bit // 8] ^= 1 << bit % 8
        with pytest.raises((tk.CorruptError, tk.FormatError)):
            loaded(damaged)


def test_damage_names_the_tensor(file):
    tk.save({"a": torch.ones(9), "b": torch.ones(9)}, file)
    flip_bit(file, file.stat().st_size - 1)
    with pytest.raises(tk.CorruptError, match="'b'"):
        tk.load(file)
    assert tk.open(file)["a"].sum() == 9 and tk.load(file, verify=False)["b"].sum() != 9
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(tk.CorruptError, match="truncated"):
        tk.load(file)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"a": entry(), "b": entry(offsets=(2, 6))}, "overlaps"),
        ({"a": entry(shape=(2,))}, "disagree"),
        ({"a": entry(shape=(2**62, 4, 1), offsets=(0, 0))}, "disagree"),
        ({"a": entry(shape=(-1,))}, "not a table"),
        ({"a": entry(shape=(4,), offsets=(0, 16))}, "truncated"),
        ({"a": entry(dtype="F6_E2M3")}, "F6_E2M3"),
        ({"a": {"dtype": "F32"}}, "does not describe a tensor"),
        ({"a": 1}, "not a table"),
        (b'{"a":%s,"a":%s}' % ((json.dumps(entry((0,), (0, 0))).encode(),) * 2), "twice"),
        (b'{"a":', "not JSON"),
    ],
)
def test_bad_headers(header, message):
    assert list(loaded(with_header({"a": entry() | {"new": [[1.5]]}}, bytes(8)))) == ["a"]
    with pytest.raises(tk.Error, match=message):
        loaded(with_header(header, bytes(8)))


def tied_weights():
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(12)), nn.BatchNorm1d(16))
    model[11].weight = model[0].weight
    return model.state_dict()


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_shards_read_as_one(name, path, tmp_path):
    weights, folder = tied_weights(), tmp_path / "out"
    folder.mkdir()
    tk.save(weights, path)
    *shards, index = command_json("convert", path, folder / name, "--max-shard-size", "2.5kB")[
        "files"
    ]
    assert len(shards) == 6 and index == f"{folder / name}.index.json"
    for source in (folder, index):
        zoo.assert_same(weights, tk.load(source))
    assert command_output("diff", path, folder) == "No differences.\n"


def test_sharding_again_leaves_only_the_new_files(path, tmp_path):
    folder = tmp_path / "out"
    for size in ("1GB", "3kB", "3kB", "5kB", "1GB"):
        weights = tied_weights()
        tk.save(weights, path)
        files = command_json("convert", path, folder, "--max-shard-size", size)["files"]
        assert sorted(files) == sorted(map(str, folder.iterdir()))
        zoo.assert_same(weights, tk.load(folder))


def test_a_failed_sharding_leaves_the_old_checkpoint(file, tmp_path):
    folder, old = tmp_path / "out", tied_weights()
    tk.save(old, file)
    command_output("convert", file, folder, "--max-shard-size", "3kB")
    before = sorted(folder.iterdir())
    tk.save(tied_weights(), file)
    flip_bit(file, file.stat().st_size - 1)
    assert run_command("convert", file, folder, "--max-shard-size", "3kB").returncode == 1
    assert sorted(folder.iterdir()) == before
    zoo.assert_same(old, tk.load(folder))


@pytest.mark.parametrize(
    ("shard", "error", "message"),
    [
        ("../model.safetensors", tk.FormatError, "outside its folder"),
        ("/dev/zero", tk.FormatError, "outside its folder"),
        ("absent.safetensors", FileNotFoundError, "absent"),
        ("other.safetensors", tk.CorruptError, "lacks 'w'"),
    ],
)
def test_bad_indices(shard, error, message, file, tmp_path):
    folder = tmp_path / "folder"
    folder.mkdir()
    tk.save({"w": torch.ones(1)}, file)
    tk.save({"v": torch.ones(1)}, folder / "other.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": shard}}))
    with pytest.raises(error, match=message):
        tk.load(folder)


@pytest.mark.parametrize("options", [[], ["--max-shard-size", "200MB"]], ids=["whole", "sharded"])
def test_transformers_loads_a_converted_gpt2(options, path, tmp_path):
    model = pretrained(transformers.GPT2LMHeadModel, "openai-community/gpt2").double().float()
    torch.save(model, path)
    model.config.save_pretrained(tmp_path / "out")
    command_output("convert", path, tmp_path / "out" / "model.safetensors", "--weights", *options)
    converted, info = type(model).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    tokens = torch.tensor([[464, 2068, 7586]])
    assert torch.equal(converted(tokens).logits, model(tokens).logits)


def test_a_folder_that_transformers_sharded(tmp_path):
    config = transformers.GPT2Config(n_layer=2, n_embd=8, n_head=1, vocab_size=50)
    model = transformers.GPT2LMHeadModel(config)
    model.save_pretrained(tmp_path, max_shard_size="3KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    fresh = transformers.GPT2LMHeadModel(config)
    tk.load_into(fresh, tmp_path)
    zoo.assert_same(model.state_dict(), fresh.state_dict())
