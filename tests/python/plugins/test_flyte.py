"""What both Flyte plugins do, in real local workflows."""

import contextlib
import dataclasses
import enum
import pathlib
import random
import re
import subprocess
import sys
import threading
import time
from collections import OrderedDict
from typing import Annotated, NamedTuple

import numpy as np
import pytest
import torch
from torch import Tensor, nn

import tensorkeep as tk
import zoo
from engines import Flyte2, Flytekit, hand_over
from support import ROOT, run_python
from tensorkeep import _core
from tensorkeep.flyte import Options


@pytest.fixture(params=[Flytekit, Flyte2])
def engine(request, tmp_path, monkeypatch):
    return request.param(tmp_path, monkeypatch)


class Net(nn.Module):
    def __init__(self, channels=2, lr=0.1):
        super().__init__()
        self.conv = nn.Conv2d(1, channels, 3)
        self.l1 = nn.Linear(channels, 2)

    def forward(self, images):
        return self.l1(self.conv(images).mean((2, 3)))


class Other(nn.Module):
    pass


class Stateful(nn.Module):
    def __setstate__(self, state):
        super().__setstate__(state)
        self.restored = True


class TupleSettings(NamedTuple):
    channels: int
    lr: float


@dataclasses.dataclass
class ClassSettings:
    channels: int
    lr: float


class Mode(enum.Enum):
    FAST = 1


@dataclasses.dataclass
class Bundle:
    name: str
    mean: Tensor
    model: Net
    history: list[Tensor]
    weights: tk.StateDict
    checkpoint: tk.Checkpoint
    either: Tensor | nn.Module
    spare: Tensor | None
    on_meta: Annotated[Tensor, Options(map_location="meta")]


def trained():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    model(torch.rand(2, 1, 5, 5)).sum().backward()
    optimizer.step()
    return model, optimizer


def tied():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
    model[2].weight = model[0].weight
    return model


def test_a_tensor_is_made_and_changed(engine):
    def make() -> Tensor:
        return torch.zeros(5, dtype=torch.int32)

    def change(tensor: Tensor) -> Tensor:
        tensor[0] = 7
        return tensor.resize_(4)

    zoo.assert_same(torch.tensor([7, 0, 0, 0], dtype=torch.int32), engine.run(make, change))


def test_a_task_returns_batch_norm(engine):
    def make() -> nn.Module:
        return nn.BatchNorm1d(3)

    zoo.assert_same(nn.BatchNorm1d(3), engine.run(make))


def test_a_task_returns_a_submodule(engine):
    model = Net()

    def make() -> Net:
        return model

    def head(model: Net) -> nn.Linear:
        return model.l1

    zoo.assert_same(model.l1, engine.run(make, head))


@pytest.mark.parametrize(
    "settings", [{"channels": 2, "lr": 0.1}, TupleSettings(2, 0.1), ClassSettings(2, 0.1)], ids=type
)
def test_a_checkpoint_is_loaded_and_returned_again(engine, settings):
    model, optimizer = trained()

    def train() -> tk.Checkpoint:
        return tk.Checkpoint(model, settings, optimizer, epoch=0, loss=0.5)

    def resume(checkpoint: tk.Checkpoint) -> tk.Checkpoint:
        fresh = Net()
        fresh_optimizer = torch.optim.SGD(fresh.parameters(), lr=1)
        fresh.load_state_dict(checkpoint["module_state_dict"])
        fresh_optimizer.load_state_dict(checkpoint["optimizer_state_dict"])
        zoo.assert_same(model.state_dict(), fresh.state_dict())
        zoo.assert_same(optimizer.state_dict(), fresh_optimizer.state_dict())
        return checkpoint

    checkpoint = engine.run(train, resume)
    zoo.assert_same(settings, checkpoint.hyperparameters)
    assert (checkpoint.epoch, checkpoint.loss, checkpoint["lr"]) == (0, 0.5, 0.1)
    zoo.assert_same(model.state_dict(), checkpoint.build(Net).state_dict())
    with pytest.raises(AttributeError, match=r"checkpoint\.build"):
        _ = checkpoint.module


def test_awkward_hyperparameters_and_an_empty_module(engine):
    settings = {
        "module_state_dict": 1,
        "optimizer_state_dict": 2,
        "path": pathlib.Path("data"),
        "mode": Mode.FAST,
        "scalar": np.float32(1),
        "array": np.arange(3),
        "dtype": torch.bfloat16,
    }
    sent = tk.Checkpoint(nn.Sequential(), settings, trained()[1])
    checkpoint = hand_over(engine, sent, tk.Checkpoint)
    zoo.assert_same(settings, checkpoint.hyperparameters)
    assert checkpoint["module_state_dict"] == {} and "state" in checkpoint["optimizer_state_dict"]
    alone = hand_over(engine, tk.Checkpoint(nn.Sequential()), tk.Checkpoint)
    assert alone["module_state_dict"] == {}


@pytest.mark.parametrize(
    ("annotation", "make"),
    [
        (nn.Parameter, lambda: nn.Parameter(torch.rand(2))),
        (nn.Module, nn.Sequential),
        (list[Tensor], lambda: [torch.rand(2), torch.rand(3)]),
        (dict[str, Net], lambda: {"a": Net()}),
        (dict[int, Tensor], lambda: {1: torch.rand(2)}),
        (nn.Module | None, Net),
        (nn.Module | None, lambda: None),
        (Tensor | int, lambda: 3),
        (Tensor | nn.Module, Net),
        (Tensor | nn.Module, lambda: torch.rand(2)),
        (Net | Other, Other),
        (tk.StateDict, lambda: trained()[1].state_dict()),
    ],
    ids=lambda value: re.sub(" at 0x\\w+", "", str(value)),
)
def test_annotations(engine, annotation, make):
    value = make()
    zoo.assert_same(value, hand_over(engine, value, annotation))


def test_a_state_dict_keeps_order_and_ties(engine):
    sent = tied().state_dict()
    weights = hand_over(engine, sent, tk.StateDict)
    assert type(weights) is OrderedDict and list(weights) == list(sent)
    assert weights["0.weight"].data_ptr() == weights["2.weight"].data_ptr()
    assert weights._metadata == sent._metadata


def test_dataclass_fields(engine, caplog):
    model, mean = Net(), torch.rand(2)
    parts = [mean, model, [mean + 1], model.state_dict(), tk.Checkpoint(model, step=4), model, None]
    bundle = hand_over(engine, Bundle("b", *parts, mean), Bundle)
    zoo.assert_same([mean, model, [mean + 1]], [bundle.mean, bundle.model, bundle.history])
    zoo.assert_same(model.state_dict(), bundle.weights)
    assert bundle.checkpoint.step == 4 and type(bundle.either) is Net and bundle.spare is None
    assert bundle.on_meta.is_meta


def test_a_wrong_output_is_refused(engine):
    with pytest.raises(Exception, match=r"expected a test_flyte\.Other, but got a test_flyte\.Net"):
        hand_over(engine, Net(), Other)
    with pytest.raises(Exception, match=r"expected a torch\.Tensor, but got a test_flyte\.Net"):
        hand_over(engine, Net(), Tensor)


@pytest.mark.parametrize("wanted", [Other, Tensor, tk.Checkpoint, tk.StateDict])
def test_a_wrong_input_is_refused(engine, wanted):
    with pytest.raises(
        Exception,
        match=rf"(?s)(test_flyte\.Net.*{wanted.__name__}|{wanted.__name__}.*test_flyte\.Net)",
    ):
        hand_over(engine, Net(), nn.Module, wanted)


def test_options(engine):
    on_meta = Annotated[nn.Module, Options(map_location="meta")]
    assert hand_over(engine, Net(), nn.Module, on_meta).l1.weight.is_meta
    trusting = Annotated[nn.Module, Options(trusted=[Stateful])]
    assert hand_over(engine, Stateful(), trusting).restored
    with pytest.raises(Exception, match="__setstate__ of its own"):
        hand_over(engine, Stateful(), nn.Module)


def test_a_small_view_travels_alone(engine):
    view = hand_over(engine, torch.rand(250_000)[:2], Tensor)
    assert view.untyped_storage().nbytes() == 8


def test_a_large_tensor_is_a_blob(engine):
    tensor = torch.rand(3_000_000)
    assert torch.equal(hand_over(engine, tensor, Tensor), tensor)


def test_a_task_that_seeds_random_does_not_overwrite_its_outputs(engine):
    class Reseeding(list):
        def __reduce__(self):
            random.seed(0)
            return list, ()

    def marked(value):
        tensor = torch.tensor([value])
        tensor.reseeds = Reseeding()
        return tensor

    annotation = list[Annotated[Tensor, Options(trusted=[list])]]
    received = hand_over(engine, [marked(n) for n in range(4)], annotation)
    assert [tensor.item() for tensor in received] == [0, 1, 2, 3]


def test_caching_goes_by_content(engine):
    values, runs = iter([1.0, 1.0, 2.0]), []

    def make() -> engine.hashed(Tensor):
        return torch.full((4,), next(values))

    def total(tensor: Tensor) -> float:
        runs.append(tensor[0].item())
        return tensor.sum().item()

    assert [engine.run(make, total, cached=[total]) for _ in range(3)] == [4.0, 4.0, 8.0]
    assert runs == [1.0, 2.0]


def test_a_checkpoint_is_seen_by_its_own_task_alone(engine):
    def first() -> int:
        assert engine.plugin.load_checkpoint() is None
        for step in (1, 2):
            engine.plugin.save_checkpoint(tk.Checkpoint(Net(), step=step))
        return engine.plugin.load_checkpoint().step

    def second(step: int) -> int:
        assert engine.plugin.load_checkpoint() is None
        return step

    assert engine.run(first, second) == 2


@pytest.mark.parametrize("fails", [False, True])
def test_a_task_ends_after_its_background_save(engine, monkeypatch, fails):
    write, events, has_gone_on = _core.write, [], threading.Event()

    def write_late(*arguments):
        assert has_gone_on.wait(20)
        time.sleep(0.2)
        if fails:
            raise OSError("the bucket is gone")
        write(*arguments)
        events.append("saved")

    def first() -> int:
        engine.plugin.save_checkpoint(tk.Checkpoint(Net(), step=1), background=True)
        has_gone_on.set()
        return 0

    def second(_: int) -> int:
        events.append("next task")
        return 0

    monkeypatch.setattr(_core, "write", write_late)
    with pytest.raises(Exception, match="bucket is gone") if fails else contextlib.nullcontext():
        engine.run(first, second)
    assert events == ([] if fails else ["saved", "next task"])


class Untrusted:
    pass


def test_a_checkpoint_that_could_not_be_resumed_is_reported_when_it_is_saved(engine):
    def task() -> int:
        plugin, checkpoint = engine.plugin, tk.Checkpoint(extra=Untrusted(), step=3)
        plugin.load_checkpoint()
        with pytest.raises(tk.UntrustedError, match="Untrusted"):
            plugin.save_checkpoint(checkpoint)
        options = plugin.Options(trusted=[Untrusted])
        plugin.load_checkpoint(options)
        plugin.save_checkpoint(checkpoint, background=True)
        return plugin.load_checkpoint(options).step

    assert engine.run(task) == 3


def test_the_examples_agree(tmp_path):
    lines = set()
    for name in ("with_flytekit.py", "with_flyte2.py"):
        command = [sys.executable, ROOT / "examples" / name]
        result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        lines.add(result.stdout.splitlines()[-1])
    (line,) = lines
    assert float(line.split()[5]) > 0.9


def test_installing_changes_neither_host():
    script = """
        import sys, flyte, flyte.types, flytekit
        flytekit.core.type_engine.TypeEngine.get_transformer(int)
        flyte.types.TypeEngine.get_transformer(int)
        print(sorted({"torch", "tensorkeep"} & sys.modules.keys()))
    """
    assert run_python(script) == "[]"
