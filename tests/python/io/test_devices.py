"""Where tensors go. on_device.py has the path through memory that the core cannot address."""

import io
import pathlib
import re
import subprocess
import sys

import pytest
import torch
from torch import nn

import tensorkeep as tk
import zoo
from support import HERE, MIB, child_environment, loaded, rezip, saved


def saved_on(device, value):
    """The bytes that torch would write if `value` were on `device`."""
    tag = b"X" + len(device).to_bytes(4, "little") + device.encode()

    def retag(name, content):
        return content.replace(b"X\x03\0\0\0cpu", tag) if name.endswith(".pkl") else content

    return rezip(saved(value, torch.save), retag)


@pytest.mark.parametrize("device", ["cuda:63", "mps", "npu:0"])
def test_a_missing_device_means_the_cpu(device):
    model = zoo.CASES["module/mlp"]()
    zoo.assert_same(model, loaded(saved_on(device, model)))


def test_map_location():
    value = zoo.CASES["tensor/views"]()
    data = saved_on("cuda:63", value)
    for where in ("cpu", torch.device("cpu"), {"cuda:63": "cpu"}, lambda storage, tag: storage):
        zoo.assert_same(value, loaded(data, where))
    zoo.assert_same(value, loaded(data, lambda storage, tag: None))
    for where in ("meta", {"cuda:63": "meta"}, {torch.device("cuda:63"): torch.device("meta")}):
        assert all(tensor.is_meta for tensor in loaded(data, where).values())
    assert loaded(data, "auto")["base"].is_cuda == torch.cuda.is_available()
    with pytest.raises(RuntimeError, match="cuda:62"):
        loaded(data, "cuda:62")


def test_a_callable_sees_each_filled_storage_once():
    seen = []

    def double(storage, tag):
        values = torch.empty(0).set_(storage)
        seen.append((values.tolist(), tag))
        return (values * 2).untyped_storage()

    base = torch.tensor([1.0, 2.0])
    result = loaded(saved_on("cuda:63", [base, base[1:]]), double)
    assert seen == [([1.0, 2.0], "cuda:63")]
    assert [tensor.tolist() for tensor in result] == [[2.0, 4.0], [4.0]]


def test_a_checkpoint_keeps_on_the_cpu_what_torch_needs_there():
    checkpoint = loaded(saved(tk.Checkpoint(optimizer=zoo.CASES["checkpoint/adamw"]())), "meta")
    state = checkpoint["optimizer_state_dict"]["state"][0]
    assert state["exp_avg"].is_meta and state["step"].item() == 1
    checkpoint.restore()


def test_on_a_mock_device():
    """In a process of its own, since torch cannot forget a device."""
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        HERE / "io" / "on_device.py",
    ]
    result = subprocess.run(command, env=child_environment(), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_an_rnn_keeps_its_flat_buffer():
    model = nn.LSTM(8, 8, 2, bias=False)
    flat, start = torch.rand(1152), 0  # As cuDNN lays it out, with room for biases.
    for weight in model.parameters():
        weight.data = flat[start : start + weight.numel()].view_as(weight)
        start += weight.numel()
    for back in (loaded(saved(model)), torch.load(io.BytesIO(saved(model)), weights_only=False)):
        assert {p.untyped_storage().nbytes() for p in back.parameters()} == {flat.nbytes}
        assert len({p.untyped_storage().data_ptr() for p in back.parameters()}) == 1


def test_a_load_hook_costs_no_second_copy(path):
    def anonymous():
        status = pathlib.Path("/proc/self/status").read_text()
        return int(re.search(r"RssAnon:\s*(\d+)", status)[1]) * 1024

    source, target, seen = nn.Linear(4096, 4096), nn.Linear(4096, 4096), []
    target._register_load_state_dict_pre_hook(lambda *_: seen.append(anonymous()))
    tk.save(source.state_dict(), path)
    before = anonymous()
    tk.load_into(target, path)
    assert seen[0] - before < 16 * MIB and torch.equal(target.weight, source.weight)


@pytest.mark.parametrize("kind", ["xpu", "mps"])
def test_the_random_states_of_other_accelerators(kind, monkeypatch):
    engine, calls = torch.Generator(), []
    backend = getattr(torch, kind)
    monkeypatch.setattr(backend, "set_rng_state", lambda state, device=0: engine.set_state(state))
    if kind == "mps":
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
        monkeypatch.setattr(backend, "get_rng_state", engine.get_state)
    else:
        monkeypatch.setattr(backend, "is_initialized", lambda: True)
        monkeypatch.setattr(backend, "device_count", lambda: 1)
        monkeypatch.setattr(backend, "init", lambda: calls.append("init"))
        monkeypatch.setattr(backend, "get_rng_state_all", lambda: [engine.get_state()])
    data, expected = saved(tk.Checkpoint()), torch.rand(2, generator=engine)
    loaded(data).restore(rng=True)
    assert torch.equal(torch.rand(2, generator=engine), expected)
    assert calls == (["init"] if kind == "xpu" else [])
