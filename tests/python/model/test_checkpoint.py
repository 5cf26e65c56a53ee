"""tk.Checkpoint and tk.digest."""

import argparse
import copy
import dataclasses
import io
import typing

import pytest
import torch
from torch import nn

import tensorkeep as tk
import zoo
from support import loaded, run_python, saved


class Settings(typing.NamedTuple):
    in_features: int
    out_features: int


@dataclasses.dataclass(frozen=True, slots=True)
class Config:
    in_features: int
    out_features: int


def round_trip(checkpoint, **options):
    return loaded(saved(checkpoint), **options)


def step(model, optimizer):
    model(torch.ones(2)).sum().backward()
    optimizer.step()


TRAINING = """
    import random, sys, numpy, torch, tensorkeep as tk
    from torch import nn

    resume, stop, out = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    seed = 1 if resume else 0
    torch.manual_seed(seed), random.seed(seed), numpy.random.seed(seed)
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.5), nn.Linear(16, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20)
    start = 0
    if resume:
        checkpoint = tk.load(resume, cls=tk.Checkpoint)
        checkpoint.restore(module=model, optimizer=optimizer, scheduler=scheduler)
        start = checkpoint.step
    for _ in range(start, stop):
        batch = torch.randn(4, 8) * random.gauss(1, 0.1) + numpy.random.randn()
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        scheduler.step()
    tk.save(tk.Checkpoint(module=model, optimizer=optimizer, scheduler=scheduler, step=stop), out)
"""


def test_resumed_training_matches_bit_for_bit(tmp_path):
    run_python(TRAINING, "", 20, tmp_path / "unbroken.pt")
    run_python(TRAINING, "", 7, tmp_path / "stopped.pt")
    run_python(TRAINING, tmp_path / "stopped.pt", 20, tmp_path / "resumed.pt")
    zoo.assert_same(torch.load(tmp_path / "unbroken.pt"), torch.load(tmp_path / "resumed.pt"))


@pytest.mark.parametrize(
    "hyperparameters",
    [
        {"in_features": 2, "out_features": 3},
        Settings(2, 3),
        Config(2, 3),
        argparse.Namespace(in_features=2, out_features=3),
    ],
    ids=lambda value: type(value).__name__,
)
def test_hyperparameters(hyperparameters):
    model = nn.Linear(2, 3)
    data = saved(tk.Checkpoint(module=model, hyperparameters=hyperparameters))
    checkpoint = loaded(saved(loaded(data)))
    zoo.assert_same(hyperparameters, checkpoint.hyperparameters)
    assert checkpoint["in_features"] == 2
    assert checkpoint.module_type == "torch.nn.modules.linear.Linear"
    zoo.assert_same(model, checkpoint.build(nn.Linear))

    plain = torch.load(io.BytesIO(data), weights_only=True)
    assert list(plain) == ["module_state_dict", "in_features", "out_features", "__tensorkeep__"]


def test_hyperparameters_are_a_dict_without_their_class(monkeypatch):
    data = saved(tk.Checkpoint(hyperparameters=Config(2, 3)))
    monkeypatch.delitem(globals(), "Config")
    checkpoint = loaded(data)
    assert checkpoint.hyperparameters == {"in_features": 2, "out_features": 3}
    assert saved(checkpoint) == data


def test_awkward_names_and_falsy_values():
    names = {
        "module_state_dict": 1,
        "optimizer_state_dict": 2,
        "epoch": 3,
        "step": 4,
        "__tensorkeep__": 5,
    }
    checkpoint = round_trip(tk.Checkpoint(nn.Sequential(), names, epoch=0, loss=0.0))
    assert checkpoint.hyperparameters == names
    assert checkpoint["module_state_dict"] == {} and "optimizer_state_dict" not in checkpoint
    assert (checkpoint.epoch, checkpoint["epoch"], checkpoint.loss) == (0, 0, 0.0)
    assert (checkpoint.step, checkpoint["step"]) == (None, 4)
    checkpoint.restore(nn.Sequential())
    assert tk.load_state_dict(io.BytesIO(saved(checkpoint))) == {}


def test_edits_made_with_torch_are_kept():
    plain = torch.load(io.BytesIO(saved(tk.Checkpoint(hyperparameters={"lr": 1}, epoch=1))))
    checkpoint = loaded(saved(plain | {"lr": 2, "epoch": 2, "note": "x"}, torch.save))
    assert (checkpoint.hyperparameters, checkpoint.epoch) == ({"lr": 2}, 2)
    assert round_trip(checkpoint)["note"] == "x"


@pytest.mark.parametrize("change", ["step", "data", "forward"])
def test_a_stale_checkpoint_is_not_saved(change):
    model = nn.Sequential(nn.Linear(2, 2), nn.Unflatten(0, (2, 1)), nn.BatchNorm1d(1))
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    checkpoint = tk.Checkpoint(model, optimizer=optimizer)
    snapshot, before = checkpoint.snapshot(), tk.digest(checkpoint)
    if change == "step":
        step(model, optimizer)
    elif change == "data":
        model[0].weight.data -= 1
    else:
        model(torch.ones(2))
    with pytest.raises(tk.UnsavableError, match=r"changed.*snapshot"):
        saved(checkpoint)
    assert tk.digest(round_trip(snapshot)) == before


def test_a_snapshot_keeps_ties():
    model = zoo.TiedModel()
    checkpoint = tk.Checkpoint(model, loss=model.head.weight.sum())
    for duplicate in (checkpoint.snapshot(), copy.deepcopy(checkpoint)):
        zoo.assert_same(dict(checkpoint), dict(duplicate))
        assert duplicate["module_state_dict"]["steps"].data_ptr() != model.steps.data_ptr()


def test_restoring_shares_no_memory():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    step(model, optimizer)
    checkpoint = round_trip(tk.Checkpoint(model, optimizer=optimizer))
    before = tk.digest(checkpoint)
    checkpoint.restore(nn.DataParallel(model).cpu(), optimizer)
    step(model, optimizer)
    assert tk.digest(checkpoint) == before


def test_restoring_what_is_not_there_changes_nothing():
    model, other = nn.Linear(2, 2), nn.Linear(2, 2)
    before = tk.digest(other)
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(tk.MismatchError, match="no optimizer"):
        tk.Checkpoint(model).restore(other, optimizer)
    with pytest.raises(tk.MismatchError, match="parameter groups"):
        tk.Checkpoint(model, optimizer=optimizer).restore(other, torch.optim.SGD([other.bias]))
    assert tk.digest(other) == before


def test_when_the_generators_are_restored(monkeypatch):
    checkpoint = round_trip(tk.Checkpoint())
    expected = torch.rand(1)
    checkpoint.restore(rng=False)
    assert torch.rand(1) != expected
    with monkeypatch.context() as patch:
        patch.setattr("tensorkeep._torch._rng.rank", lambda: 1)
        checkpoint.restore(rng=True)
    assert torch.rand(1) != expected
    checkpoint.restore(rng=True)
    assert torch.rand(1) == expected


def test_a_checkpoint_inside_another_value():
    assert round_trip({"best": [tk.Checkpoint(epoch=2)]})["best"][0].epoch == 2


def test_a_later_version_is_refused():
    with pytest.raises(tk.FormatError, match=r"version 3.*Upgrade"):
        round_trip({"__tensorkeep__": {"version": 3}})


class TestDigest:
    def test_equal_content(self):
        base = torch.randn(1500, 1500, dtype=torch.complex64)
        assert tk.digest(base.t()) == tk.digest(base.t().contiguous())
        assert tk.digest(base.conj()) == tk.digest(base.conj().resolve_conj())
        assert tk.digest(base.conj().imag) == tk.digest(-base.imag)
        assert tk.digest(base[0].expand(3, -1)) == tk.digest(base[0].repeat(3, 1))
        assert tk.digest([base, base]) == tk.digest([base, base.clone()])
        weights = zoo.CASES["checkpoint/state_dict"]()
        assert tk.digest(weights) == tk.digest(dict(weights))

    def test_different_content(self):
        zeros = torch.zeros(4)
        values = [zeros, zeros.view(2, 2), zeros.view(torch.int32), -zeros, nn.Parameter(zeros)]
        values += [[zeros], (zeros,), {"a": zeros}, {"b": zeros}, 0, 0.0, False, "", b"", None]
        values += [{"a": 1, "b": 2}, {"b": 2, "a": 1}, nn.ReLU(), nn.ReLU().eval(), nn.Tanh()]
        assert len({tk.digest(value) for value in values}) == len(values)

    def test_the_random_state_is_left_out(self):
        first = tk.Checkpoint(epoch=1)
        torch.rand(1)
        assert (
            tk.digest(first)
            == tk.digest(tk.Checkpoint(epoch=1))
            != tk.digest(tk.Checkpoint(epoch=2))
        )

    def test_it_is_the_same_in_every_process_and_release(self):
        script = """
            import torch, tensorkeep as tk
            print(tk.digest({"w": torch.arange(3 << 20), "tags": set("abcdef"), "lr": 0.5}))
        """
        for seed in "12":
            assert run_python(script, PYTHONHASHSEED=seed) == "64a7b2123a7453735afe15a6d0b28032"


def test_a_checkpoint_inside_another_value_keeps_its_cpu_state(path):
    module = torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(module.parameters())
    module(torch.ones(2)).sum().backward()
    optimizer.step()
    tk.save({"inner": tk.Checkpoint(module, optimizer=optimizer)}, path)
    state = tk.load(path, "meta")["inner"]["optimizer_state_dict"]["state"][0]
    assert state["exp_avg"].is_meta and state["step"].item() == 1
