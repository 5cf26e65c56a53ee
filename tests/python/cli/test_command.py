"""The tensorkeep command."""

import html.parser
import math
import os
import pty
import subprocess

import numpy as np
import pytest
import torch
from torch import nn

import tensorkeep as tk
import zoo
from support import (
    COMMAND,
    MIB,
    command_json,
    command_output,
    command_peak,
    flip_bit,
    record_offset,
    run_command,
)


@pytest.fixture
def other(tmp_path):
    return tmp_path / "other.safetensors"


def test_show(path):
    weight = torch.ones(300, 4, dtype=torch.bfloat16)
    tk.save(
        {"epoch": 3, "model": {"w": weight, "tied": weight.detach()}, "lr": np.float64(0.5)}, path
    )
    assert command_output("show", path).splitlines()[:9] == [
        "dict, 3 items",
        "├─ epoch  3",
        "├─ model  dict, 2 items",
        "│  ├─ w  bfloat16 [300, 4]  cpu  2.4 kB",
        "│  └─ tied  bfloat16 [300, 4]  cpu  2.4 kB  (same as 'model.w')",
        "└─ lr  numpy.float64(0.5)",
        "",
        "dtype     tensors  elements    size",
        "bfloat16        1     1,200  2.4 kB",
    ]


def test_repeated_layers_fold(path):
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(11)), nn.Linear(2, 3))
    shuffled = sorted(model.state_dict().items(), key=lambda item: tk.digest(item[0]))
    for value in (model, dict(shuffled)):
        tk.save(value, path)
        output = command_output("show", path)
        assert "0..10 ×11" in output and output.count("weight") == 2  # noqa: RUF001
        assert command_output("show", path, "--all").count("weight") == 12


def test_show_as_json(path):
    tk.save({"net": nn.Linear(2, 3), "lr": 0.1}, path, metadata={"run": "a"})
    shown = command_json("show", path)
    assert shown["names"] == ["torch.nn.modules.linear.Linear"] and shown["metadata"] == {
        "run": "a"
    }
    assert [(t["name"], t["shape"]) for t in shown["tensors"]] == [
        ("net.weight", [3, 2]),
        ("net.bias", [3]),
    ]
    assert shown["dtypes"] == {"float32": {"tensors": 2, "elements": 9, "bytes": 36}}
    assert {"name": "lr", "value": 0.1} in shown["values"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.zeros(25_000_000),
        lambda: np.zeros(25_000_000, np.float32),
        lambda: [torch.zeros(25_000) for _ in range(1000)],
        lambda: {str(i): f"{i:010000}" for i in range(10_000)},
        lambda: torch.zeros(25_000_000)[:4],
    ],
    ids=["tensor", "array", "tensors", "text", "view"],
)
def test_sizes_name_the_baggage_first(make, path):
    model = nn.Sequential(nn.Linear(350, 350), nn.ReLU())
    model[1].baggage = make()
    torch.save(model, path)
    size, unit, _, place = command_output("show", path, "--sizes").splitlines()[1].split()[:4]
    assert (round(float(size)), unit, place) == (100, "MB", "1.baggage")


def test_sizes_add_up(path):
    big = torch.zeros(10_000)
    torch.save({"a": big[:100], "b": big[50:150], "text": "x" * 5000}, path)
    sizes = command_json("show", path)["sizes"]
    assert (sizes["tensor_bytes"], sizes["unused_bytes"]) == (600, 39_400)
    assert sizes["other_bytes"] == pytest.approx(5000, rel=0.02)


@pytest.mark.filterwarnings("ignore")
def test_every_report_on_every_value(path, other):
    for name in zoo.CASES:
        if "torchvision" not in name and "timm" not in name:
            torch.save(zoo.CASES[name](), path)
            command_output("show", path, "--html")
            assert command_json("show", path, "--stats")["checksums"]
            command_output("convert", path, other)
            assert command_output("diff", path, other) == "No differences.\n", name


def test_names_stay_text(path, other):
    name = '\x1b[2J\u202e\n<script>"&'
    tk.save({name: torch.ones(99), "v": name}, path, metadata={name: name})
    tk.save({}, other)
    runs = [["show", path, *flag.split()] for flag in ("", "--sizes --stats", "--json", "--html")]
    runs.append(["diff", path, other])
    outputs = [run_command(*arguments).stdout for arguments in runs]
    flip_bit(path, record_offset(path, "data/0"))
    for output in [*outputs, run_command("verify", path).stdout]:
        assert "[2J" in output and not set(output) & set("\x1b\u202e")


def test_the_page_is_self_contained(path, tmp_path):
    tk.save({'"><img src=x>': torch.tensor([0, 1, math.nan])}, path)
    command_output("show", path, "--html", tmp_path / "page.html")
    page, tags = (tmp_path / "page.html").read_text(), []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(page)
    assert {"svg", "table"} <= {tag for tag, _ in tags} and ("tr", {"class": "bad"}) in tags
    assert not any(tag in ("img", "script", "link") or "src" in given for tag, given in tags)
    assert command_output("show", "--html", path) == page
    assert run_command("show", "--html", path, tmp_path / "page.html").returncode == 2


def test_verify(path):
    shared = torch.ones(9)
    tk.save({"a": shared, "b": torch.ones(9), "c": torch.ones(9), "tied": shared}, path)
    assert command_output("verify", path) == f"{path}: intact\n"
    for record in ("data/0", "version"):
        flip_bit(path, record_offset(path, record))
    flip_bit(path, path.read_bytes().index(b"archive/data/2"))
    assert run_command("verify", path).returncode == 1
    names = [damage["names"] for damage in command_json("verify", path)["damage"]]
    assert names == [["a", "tied"], ["c"], ["archive/version"]]
    flip_bit(path, record_offset(path, "data.pkl") + 9)
    assert command_json("verify", path)["damaged"]


def test_verify_takes_several_names_and_goes_on_past_a_bad_one(path, other, tmp_path):
    for name in (path, other):
        tk.save(torch.ones(9), name)
    assert command_output("verify", path, other) == "all: intact\n"
    assert run_command("verify", path, tmp_path / "missing.pt").returncode == 2
    flip_bit(path, record_offset(path, "data/0"))
    files = command_json("verify", tmp_path / "missing.pt", path, other)["files"]
    assert [file["status"] for file in files] == ["not checked", "damaged", "intact"]


def test_repair_of_a_file_points_to_salvage(path):
    tk.save(torch.ones(9), path)
    result = run_command("repair", path)
    assert result.returncode == 2 and "convert --salvage" in result.stderr


def test_verify_without_checksums(path):
    torch.save(torch.ones(2), path, _use_new_zipfile_serialization=False)
    assert "no checksums" in command_output("verify", path)
    assert command_json("verify", path) == {"damaged": False, "checksums": False, "damage": []}


def test_diff(path, other):
    same = {"same": torch.tensor([1, math.nan]), "text": "x" * 300}
    before = {"gone": torch.ones(1), "w": torch.ones(2, 2), "big": torch.tensor(2**60), "lr": 0.1}
    after = {"w": torch.ones(4), "big": torch.tensor(2**60 + 1), "lr": 0.2, "new": [1, 2]}
    tk.save(same | before | {"b": torch.tensor([3.0, 4.0]), "a": np.zeros(2)}, path)
    tk.save(after | same | {"b": torch.tensor([3.0, 4.5]), "a": np.ones(2)}, other)
    result = run_command("diff", path, other)
    assert result.returncode == 1
    assert result.stdout.splitlines() == [
        "removed   gone  float32 [1]",
        "reshaped  w  float32 [2, 2] -> float32 [4]",
        "changed   big  int64 []: 1 of 1 differ, by at most 0, relative norm 0",
        "changed   lr  0.1 -> 0.2",
        "changed   b  float32 [2]: 1 of 2 differ, by at most 0.5, relative norm 0.1",
        "changed   a  float64 [2] ndarray: 2 of 2 differ, by at most 1, relative norm inf",
        "added     new  [1, 2]",
        "",
        "1 added, 1 removed, 1 reshaped, 4 changed",
    ]


def test_diff_of_weights_alone(path, other):
    model = nn.Linear(2, 2)
    tk.save(model, path)
    tk.save(tk.Checkpoint(model, epoch=1), other)
    assert not command_json("diff", path, other)["same"]
    assert command_json("diff", path, other, "--weights") == {"same": True, "differences": []}


def test_convert_selects_strips_and_casts(path, other):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
    model[2].weight = model[0].weight
    tk.save(
        {"model": nn.Linear(1, 1).state_dict(), "ema": nn.DataParallel(model).state_dict()}, path
    )
    assert "'model', 'ema'" in run_command("convert", path, other, "--weights").stderr
    command_output(
        "convert", path, other, "--key", "ema", "--strip-prefix", "module.", "--dtype", "float16"
    )
    found, expected = tk.load(other), model.half().state_dict()
    zoo.assert_same(dict(expected), dict(found))
    assert found._metadata == expected._metadata


def test_a_cast_leaves_counters_and_scales(path, other):
    state = {0: {"step": torch.tensor(1001.0), "exp_avg": torch.ones(2)}}
    quantized = torch.quantize_per_channel(
        torch.ones(2), torch.rand(2), torch.zeros(2).long(), 0, torch.qint8
    )
    tk.save({"optimizer": {"state": state, "param_groups": []}, "q": quantized}, path)
    command_output("convert", path, other, "--dtype", "bf16")
    found = tk.load(other)
    zoo.assert_same(quantized, found["q"])
    state[0]["exp_avg"] = state[0]["exp_avg"].bfloat16()
    zoo.assert_same(state, found["optimizer"]["state"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--strip-prefix x.", "no top-level key in it"),
        ("--strip-prefix a.", "two of its keys"),
        ("--key absent", "nothing under"),
        ("--dtype int8", "must be one of"),
        ("--max-shard-size 1kB", "--weights"),
    ],
)
def test_convert_refuses(options, message, path, other):
    tk.save({"a.w": torch.ones(1), "w": {"nested": torch.ones(1)}}, path)
    result = run_command("convert", path, other, *options.split())
    assert result.returncode == 2 and message in result.stderr and not other.exists()


def test_convert_in_place_and_through_pipes(path):
    tk.save({"w": torch.ones(3)}, path)
    command_output("convert", path, path, "--dtype", "half")
    command = [COMMAND, "convert", "/dev/stdin", "/dev/stdout", "--format", "safetensors"]
    path.write_bytes(subprocess.run(command, input=path.read_bytes(), capture_output=True).stdout)
    assert tk.load(path)["w"].dtype == torch.half


def test_exit_codes(path):
    missing = run_command("show", path)
    assert (missing.returncode, missing.stdout) == (2, "")
    assert f"{path}: No such file" in missing.stderr
    tk.save(1, path)
    path.write_bytes(path.read_bytes()[:-9])
    assert run_command("show", path).returncode == 1
    assert run_command("frobnicate").returncode == 2


@pytest.mark.parametrize("command", ["show", "verify", "diff", "convert"])
def test_help_has_examples(command):
    assert f"Examples:\n  tensorkeep {command} " in command_output(command, "--help")


def test_a_closed_pipe_is_quiet(path):
    tk.save({f"{i}x": i for i in range(50_000)}, path)
    script = f"trap '' PIPE; '{COMMAND}' show '{path}' | head -1"
    result = subprocess.run(script, shell=True, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("dict, 50000 items\n", "")


def on_a_terminal(*arguments, **environment):
    ours, theirs = pty.openpty()
    process = subprocess.Popen([COMMAND, *arguments], stdout=theirs, stderr=theirs, env=environment)
    os.close(theirs)
    output = b""
    with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):
        while True:
            output += terminal.read(1 << 16)
    process.wait()
    return output


def test_colour_and_progress_only_on_a_terminal(path):
    torch.save({"w": torch.zeros(256 * MIB, dtype=torch.uint8).view(torch.float8_e5m2)}, path)
    assert b"\x1b[2m" in on_a_terminal("show", path)
    assert b"\x1b" not in on_a_terminal("show", path, NO_COLOR="1")
    slow = "average", *[path] * 8, "-o", path.with_name("mean.pt")
    assert b"\r[#" in on_a_terminal(*slow, TENSORKEEP_THREADS="1")
    plain = run_command(*slow)
    assert "\x1b" not in plain.stdout and plain.stderr == ""


@pytest.mark.long
def test_memory_is_bounded_on_a_large_file(path, other):
    # Pages of zeros that are only read take no memory.
    def zeros(count):
        return torch.from_numpy(np.zeros(count, np.float32))

    tk.save({f"w{i}": zeros(750_000) for i in range(999)} | {"big": zeros(500_000_000)}, path)
    for arguments in (["verify", path], ["convert", path, other], ["diff", path, other]):
        peak = command_peak(*arguments)
        print(f"{arguments[0]} of 5 GB peaks at {peak / MIB:.0f} MiB")
        assert peak < 256 * MIB
    assert other.stat().st_size > 4.99e9
