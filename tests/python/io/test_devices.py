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
from support import HERE, MIB, child_environment, loaded, needs_cuda, rezip, saved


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


@needs_cuda
class TestCuda:
    def test_round_trip(self, path):
        base = torch.randn(3000, 3000, device="cuda")
        value = {
            "base": base,
            "view": base.t()[5:],
            "gaps": torch.randn(99, 99, device="cuda")[::2],
        }
        tk.save(value, path)
        zoo.assert_same(value, tk.load(path))
        zoo.assert_same(value, torch.load(path))
        assert not tk.load(path, "cpu")["base"].is_cuda
        assert tk.digest(value) == tk.digest(tk.load(path, "cpu"))

    def test_a_save_waits_for_the_current_stream(self, path):
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor = torch.zeros(8 * MIB, device="cuda")
            torch.cuda._sleep(10**9)
            tk.save(tensor.add_(1), path)
        assert tk.load(path, "cpu").all()

    def test_training_moves_to_the_gpu(self, path):
        model = nn.Linear(4, 4)
        optimizer = torch.optim.AdamW(model.parameters())
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        tk.save(tk.Checkpoint(model, optimizer=optimizer), path)

        moved = nn.Linear(4, 4).cuda()
        moved_optimizer = torch.optim.AdamW(moved.parameters())
        tk.load(path, "auto").restore(moved, moved_optimizer)
        state = moved_optimizer.state[moved.weight]
        assert state["exp_avg"].is_cuda and not state["step"].is_cuda
        tk.load_into(moved, path)
        assert torch.equal(moved.weight.cpu(), model.weight)

    @pytest.mark.filterwarnings("ignore")
    @pytest.mark.parametrize("format", ["torch", "safetensors"])
    def test_the_zoo(self, format):
        # torch cannot compare packed integers on a GPU, or map a strided nested tensor to one.
        for name in filter(re.compile("tensor/(?!nested_strided|.*quint[24])").match, zoo.CASES):
            value = loaded(saved(zoo.CASES[name]()), "cuda")
            zoo.assert_same(value, loaded(saved(value, format=format)))

    def test_an_lstm_that_cudnn_has_flattened(self, path):
        model, target = (nn.LSTM(8, 16, 2, bidirectional=True).cuda() for _ in range(2))
        inputs = torch.randn(5, 3, 8, device="cuda")
        tk.save(model, path)
        tk.load_into(target, path)
        for copy in (tk.load(path), target):
            assert torch.equal(copy(inputs)[0], model(inputs)[0])

    @pytest.mark.parametrize("options", [{}, {"fused": True}, {"capturable": True}], ids=str)
    def test_a_resumed_run_takes_the_same_steps(self, options, path):
        def start():
            model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.BatchNorm1d(8)).cuda()
            return model, torch.optim.AdamW(model.parameters(), **options)

        def train(model, optimizer):
            for _ in range(3):
                optimizer.zero_grad()
                model(torch.randn(4, 8, device="cuda")).pow(3).sum().backward()
                optimizer.step()

        first, second = start(), start()
        train(*first)
        tk.save(tk.Checkpoint(first[0], optimizer=first[1]), path)
        train(*first)
        tk.load(path).restore(*second)
        train(*second)
        zoo.assert_same(first[0].state_dict(), second[0].state_dict())

    def test_a_background_save_has_the_values_of_its_step(self, tmp_path):
        weight = torch.zeros(5000, 5000, device="cuda")
        with tk.Store(tmp_path) as store:
            for step in range(3):
                store.save(step, weight, background=True)
                weight.add_(1)
            assert all(store.load(step).eq(step).all() for step in range(3))
