"""The weights of what torch.export.save writes, in each of its layouts."""

import io
import json
import zipfile

import pytest
import torch
from torch import nn
from torch.export.pt2_archive._package import package_pt2

import tensorkeep as tk
import zoo
from support import command_output, flip_bit, loaded, rezip, run_command, saved


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)
        self.last.weight = self.first.weight
        self.register_buffer("view", torch.arange(12.0).bfloat16().reshape(3, 4).t()[1:])
        self.register_buffer("empty", torch.empty(0, 3))
        self.register_buffer("shift", torch.rand(4), persistent=False)

    def forward(self, x):
        return self.last(self.norm(self.first(x))) + self.shift + self.view.sum()


def exported(model):
    return torch.export.export(model.eval(), (torch.ones(2, 4),))


def zipped(records):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in records.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def in_layout(layout, model):
    weights = saved(model.state_dict(), torch.save)
    constants = saved({"shift": model.shift}, torch.save)
    if layout == "current":
        return saved(exported(model), torch.export.save)
    if layout == "2.8":
        parts = {"data/weights/model.pt": weights, "data/constants/model.pt": constants}
        records = {"archive_format": "pt2", "models/model.json": "{}", **parts}
        return zipped({f"m/{name}": content for name, content in records.items()})
    return zipped(
        {
            "serialized_exported_program.json": "{}",
            f"serialized_state_dict.{layout}": weights,
            f"serialized_constants.{layout}": constants,
        }
    )


def assert_same_weights(model, weights):
    expected = dict(model.state_dict())
    assert weights.keys() == expected.keys()
    assert all(torch.equal(weights[name], value) for name, value in expected.items())


@pytest.mark.parametrize("layout", ["json", "pt", "2.8", "current"])
def test_every_reading_call_and_the_command(layout, tmp_path):
    model, path = Net(), tmp_path / "model.pt2"
    path.write_bytes(in_layout(layout, model))
    for weights in (tk.load(path), tk.load_state_dict(path), tk.load(path, mmap=True)):
        assert_same_weights(model, weights)
        assert weights["last.weight"].data_ptr() == weights["first.weight"].data_ptr()
    tk.load_into(fresh := Net(), path)
    assert_same_weights(model, fresh.state_dict())
    assert torch.equal(tk.open(path)["constants.shift"], model.shift)

    assert "exported program" in command_output("show", path)
    assert "intact" in command_output("verify", tmp_path)
    command_output("convert", path, tmp_path / "weights.safetensors")
    assert_same_weights(model, tk.load_state_dict(tmp_path / "weights.safetensors"))
    assert "another suffix" in run_command("convert", path, path).stderr

    damaged = path.read_bytes().index(model.first.bias.detach().numpy().tobytes())
    flip_bit(path, damaged)
    with pytest.raises(tk.CorruptError, match="checksum"):
        tk.load(path)
    assert "first.bias" in run_command("verify", path).stdout


@pytest.mark.parametrize(
    "name",
    [
        "uint8",
        "int8",
        "int16",
        "int32",
        "int64",
        "float16",
        "float64",
        "complex64",
        "complex128",
        "bool",
        "uint16",
        "uint32",
        "uint64",
        "float8_e4m3fn",
        "float8_e5m2",
        "float8_e4m3fnuz",
        "float8_e5m2fnuz",
        "float8_e8m0fnu",
    ],
)
def test_dtypes(name):
    model = nn.Identity()
    model.register_buffer("kept", torch.arange(1, 4).to(getattr(torch, name)))
    zoo.assert_same(model.kept, loaded(saved(exported(model), torch.export.save))["kept"])


def test_several_programs_go_by_name(tmp_path):
    models, path = {"encoder": Net(), "decoder": Net()}, tmp_path / "both.pt2"
    package_pt2(path, exported_programs={name: exported(m) for name, m in models.items()})
    with pytest.raises(tk.FormatError, match="'encoder', 'decoder'"):
        tk.load_state_dict(path)
    assert_same_weights(models["decoder"], tk.load_state_dict(path, key="decoder"))


def test_a_weight_without_bytes_is_not_made_up():
    data = saved(exported(nn.Linear(4, 1, bias=False)), torch.export.save)
    emptied = rezip(data, lambda name, content: b"" if name.endswith("weight_0") else content)
    assert loaded(emptied)["weight"].is_meta


@pytest.mark.parametrize(
    "change",
    [
        lambda entry: entry.pop("path_name"),
        lambda entry: entry.update(path_name="absent"),
        lambda entry: entry["tensor_meta"].update(sizes=[{"as_int": 9}, {"as_int": 9}]),
        lambda entry: entry["tensor_meta"].update(strides=[{"as_int": 1e300}]),
        lambda entry: entry.update(use_pickle=True),
    ],
)
def test_a_wrong_description_is_an_error(change):
    def edit(name, content):
        if not name.endswith("weights_config.json"):
            return content
        change((config := json.loads(content))["config"]["weight"])
        return json.dumps(config)

    with pytest.raises((tk.CorruptError, tk.FormatError)):
        loaded(rezip(saved(exported(nn.Linear(4, 1)), torch.export.save), edit))
