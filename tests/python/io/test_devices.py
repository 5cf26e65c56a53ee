"""Where tensors go, and the path through memory that the core cannot address."""

import contextlib
import re
import threading

import pytest
import torch
from torch import nn

import tensorkeep as tk
import zoo
from support import MIB, loaded, needs_cuda, peak_growth, rezip, saved
from tensorkeep._torch import _devices, _staging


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


@pytest.mark.filterwarnings("ignore")
def test_memory_that_is_not_addressable(path, monkeypatch):
    monkeypatch.setattr(_devices, "is_host", lambda device: False)
    names = ["views", "strided_slice", "empty", "zero_dim", "dtype_bits16", "sparse_csr"]
    value = [zoo.CASES[f"tensor/{name}"]() for name in names]
    value += [torch.randn(3 * MIB + 1), torch.randn(2000, 2000)[::2, ::3].t()]
    tk.save(value, path)
    with torch.inference_mode():
        result = tk.load(path)
    zoo.assert_same(value, result)
    zoo.assert_same(value, torch.load(path))

    source, target = nn.Linear(2000, 1000), nn.Linear(2000, 1000)
    tk.save(source.state_dict(), path)
    tk.load_into(target, path)
    zoo.assert_same(source, target)


def test_staging_overlaps_transfers_in_a_few_buffers(path, monkeypatch):
    all_busy, active, most = threading.Event(), set(), []

    def make_stream():
        @contextlib.contextmanager
        def copy_stream():
            assert copy_stream not in active
            active.add(copy_stream)
            most.append(len(active))
            if len(active) == _staging.SLOTS:
                all_busy.set()
            assert all_busy.wait(30)
            yield
            active.remove(copy_stream)

        return copy_stream

    ring = _staging.Ring(make_stream, pinned=False)
    monkeypatch.setattr(_devices, "is_host", lambda device: False)
    monkeypatch.setattr(_devices, "ring_for", lambda device: ring)
    tensor = torch.rand(64 * MIB)
    assert peak_growth(lambda: tk.save(tensor, path)) < 64 * MIB
    assert max(most) == _staging.SLOTS and len(most) >= 64
    assert torch.equal(tk.load(path), tensor)


def test_a_failed_transfer_frees_its_slot():
    ring = _staging.Ring(lambda: contextlib.nullcontext, pinned=False)
    out = memoryview(bytearray(2 * _staging.SLOT_BYTES + 5))
    for _ in range(_staging.SLOTS + 1):
        with pytest.raises(RuntimeError):
            ring.download(torch.zeros(2, dtype=torch.uint8), out)
    source = torch.randint(256, (len(out),), dtype=torch.uint8)
    ring.download(source, out)
    assert out == source.numpy().tobytes()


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
