"""The command's verbs as Python functions, and `average` in both."""

import json
import pickle

import pytest
import torch
import transformers
from torch import nn

import tensorkeep as tk
import zoo
from support import command_json, command_output, command_peak, flip_bit, record_offset

MIB = 1 << 20


def net(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    model[1].num_batches_tracked += seed
    return model


def test_results_have_the_fields_and_the_text_of_the_command(path, tmp_path):
    other = tmp_path / "other.pt"
    tk.save(net(0), path)
    tk.save(net(1), other)
    for result, words in [
        (tk.show(path), ["show", path]),
        (tk.show(path, stats=True), ["show", path, "--stats"]),
        (tk.verify(path), ["verify", path]),
        (tk.diff(path, path), ["diff", path, path]),
    ]:
        assert result == command_json(*words) == pickle.loads(pickle.dumps(result))
        assert f"{result!r}\n" == command_output(*words)
    changes = tk.diff(path, other, weights=True)
    assert (
        changes
        and changes.differences == command_json("diff", path, other, "--weights")["differences"]
    )
    assert not tk.diff(path, net(0))
    for selection in ({"include": "0.bias"}, {"exclude": ["1", "*.weight"]}):
        changes = tk.diff(path, other, weights=True, **selection)
        assert [change["name"] for change in changes.differences] == ["0.bias"]


def test_a_rule_of_diff_need_only_apply_to_one_side(path, tmp_path):
    tk.save({"w": torch.ones(1)}, path)
    tk.save({"m.w": torch.ones(1), "new": 1}, other := tmp_path / "other.pt")
    assert not tk.diff(path, other, exclude="new", rename_keys={"m.": ""})
    assert command_json("diff", other, path, "--exclude=new", "--rename-keys=m.=")["same"]
    with pytest.raises(tk.FormatError, match="either side"):
        tk.diff(path, other, exclude="typo")


def test_a_notebook_gets_no_markup_from_a_file():
    page = tk.show({"<script>": torch.ones(1)})._repr_html_()
    assert "&lt;script&gt;" in page and "<script" not in page


def test_a_verdict_is_false_for_damage(path):
    tk.save({"w": torch.ones(9)}, path)
    assert tk.verify(path)
    flip_bit(path, record_offset(path, "data/0"))
    assert not (verdict := tk.verify(path)) and verdict.damage[0]["names"] == ["w"]


def test_shards_replace_a_file_and_the_reverse(tmp_path):
    file = tmp_path / "model.safetensors"
    for seed, size in enumerate([None, "40B", 60, None]):
        tk.save(net(seed).state_dict(), file, max_shard_size=size)
        for name in (file, tmp_path):
            assert not tk.diff(name, net(seed).state_dict())


def test_a_converted_folder_is_still_a_model(tmp_path):
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=9)
    model, source, target = transformers.GPT2LMHeadModel(config), tmp_path / "a", tmp_path / "b"
    model.save_pretrained(source)
    (source / "tokenizer.json").write_text("{}")
    report = tk.convert(source, target, dtype=torch.bfloat16, max_shard_size="20kB")
    assert sorted(report.files) == sorted(map(str, target.iterdir()))
    assert json.loads((target / "tokenizer.json").read_text()) == {}
    back = transformers.AutoModelForCausalLM.from_pretrained(target)
    assert torch.equal(back.lm_head.weight, model.lm_head.weight.bfloat16())


def test_an_output_folder(tmp_path):
    source, weights = tmp_path / "Llama-3.2-1B", net(0).state_dict()
    tk.save(weights, source, max_shard_size=40)
    (source / "README.md").write_text("the model's")
    tk.convert(source, tmp_path / "Llama-3.2-half", dtype="half")
    assert (tmp_path / "Llama-3.2-half" / "README.md").exists()

    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(FileExistsError, match="README"):
        tk.convert(source, tmp_path)
    tk.Store(tmp_path / "run").save(0, 0)
    with pytest.raises(OSError, match="store"):
        tk.convert(source, tmp_path / "run")


def test_a_rule_of_an_average_may_be_for_one_input(path, tmp_path):
    tk.save({"module.w": torch.ones(1), "module.head": torch.ones(1)}, path)
    tk.save({"w": torch.zeros(1)}, tmp_path / "plain.pt")
    inputs = [path, tmp_path / "plain.pt"]
    assert tk.average(inputs, rename_keys={"module.": ""}, exclude="head") == {"w": 0.5}
    with pytest.raises(tk.FormatError, match="haed"):
        tk.average(inputs, exclude="haed")


def test_an_average_of_files_and_steps(tmp_path):
    models = [net(seed) for seed in range(3)]
    with tk.Store(tmp_path / "run") as store:
        store.save(5, {"model": models[0].state_dict(), "epoch": 5})
    tk.save(models[1], tmp_path / "module.pt")
    tk.save(models[2].state_dict(), tmp_path / "last.safetensors")
    inputs = [f"{tmp_path}/run@5", tmp_path / "module.pt", tmp_path / "last.safetensors"]

    mean = tk.average(inputs)
    assert torch.equal(mean["0.weight"], (sum(m[0].weight.double() for m in models) / 3).float())
    assert mean["1.num_batches_tracked"] == 2
    tk.average(inputs, tmp_path / "a.pt")
    command_output("average", *inputs, "-o", tmp_path / "b.safetensors")
    for name in ("a.pt", "b.safetensors"):
        zoo.assert_same(dict(mean), dict(tk.load(tmp_path / name)))


def test_an_average_is_summed_in_higher_precision(tmp_path):
    for index, value in enumerate([60000, 60000, 60000, 4]):
        tk.save({"w": torch.tensor([value], dtype=torch.half)}, tmp_path / f"{index}.pt")
    assert tk.average(sorted(tmp_path.iterdir()), dtype="float32")["w"].item() == 45001


@pytest.mark.parametrize("other", [{"w": torch.ones(3)}, {"v": torch.ones(2)}])
def test_an_average_needs_the_same_weights(other, path, tmp_path):
    tk.save({"w": torch.ones(2)}, path)
    tk.save(other, tmp_path / "other.pt")
    with pytest.raises(tk.MismatchError, match=r"other\.pt"):
        tk.average([path, tmp_path / "other.pt"], tmp_path / "mean.pt")
    assert not (tmp_path / "mean.pt").exists()


def test_an_average_streams(tmp_path):
    inputs = [tmp_path / f"{value}.pt" for value in range(5)]
    for value, file in enumerate(inputs):
        tk.save({"w": torch.full((32 * MIB,), float(value))}, file)
    assert command_peak("average", *inputs, "-o", tmp_path / "mean.pt") < 160 * MIB
    assert tk.load(tmp_path / "mean.pt")["w"].unique().tolist() == [2]
