"""What only a real GPU can show. on_device.py has the tests that a mock device can run too."""

import re

import pytest
import torch
from torch import nn

import tensorkeep as tk
import zoo
from support import MIB, loaded, saved

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def test_round_trip(path):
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


def test_a_save_waits_for_the_current_stream(path):
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.zeros(8 * MIB, device="cuda")
        torch.cuda._sleep(10**9)
        tk.save(tensor.add_(1), path)
    assert tk.load(path, "cpu").all()


def test_training_moves_to_the_gpu(path):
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
def test_the_zoo(format):
    # torch cannot compare packed integers on a GPU, or map a strided nested tensor to one.
    for name in filter(re.compile("tensor/(?!nested_strided|.*quint[24])").match, zoo.CASES):
        value = loaded(saved(zoo.CASES[name]()), "cuda")
        zoo.assert_same(value, loaded(saved(value, format=format)))


def test_an_lstm_that_cudnn_has_flattened(path):
    model, target = (nn.LSTM(8, 16, 2, bidirectional=True).cuda() for _ in range(2))
    inputs = torch.randn(5, 3, 8, device="cuda")
    tk.save(model, path)
    tk.load_into(target, path)
    for copy in (tk.load(path), target):
        assert torch.equal(copy(inputs)[0], model(inputs)[0])


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"capturable": True}], ids=str)
def test_a_resumed_run_takes_the_same_steps(options, path):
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


def test_a_background_save_has_the_values_of_its_step(tmp_path):
    weight = torch.zeros(5000, 5000, device="cuda")
    with tk.Store(tmp_path) as store:
        for step in range(3):
            store.save(step, weight, background=True)
            weight.add_(1)
        assert all(store.load(step).eq(step).all() for step in range(3))
