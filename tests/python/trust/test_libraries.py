"""Optimizers, schedulers, configurations and time zones, which need no trust."""

import dataclasses
import datetime
import enum
import inspect
import pathlib
import typing
import zoneinfo

import pytest
import pytz
import torch
from dateutil import tz
from omegaconf import OmegaConf
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers

import tensorkeep as tk
from support import Reduces, loaded, run_python, saved

pytestmark = pytest.mark.filterwarnings("ignore")

OPTIMIZERS = [
    cls
    for cls in vars(optim).values()
    if inspect.isclass(cls) and cls not in (optim.Optimizer, optim.LBFGS, optim.SparseAdam)
]
SCHEDULERS = {
    "one cycle": lambda o: schedulers.OneCycleLR(o, 0.1, 9),
    "cyclic": lambda o: schedulers.CyclicLR(o, 0.01, 0.1, 2),
    "exp range": lambda o: schedulers.CyclicLR(o, 0.01, 0.1, 2, mode="exp_range", gamma=0.5),
    "multi step": lambda o: schedulers.MultiStepLR(o, [2]),
    "chained": lambda o: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o), schedulers.CosineAnnealingLR(o, 5)], [2]
    ),
    "swa": lambda o: optim.swa_utils.SWALR(o, 0.5),
}


def train(model, optimizer, scheduler=None):
    optimizer.zero_grad()
    model(torch.ones(2)).square().sum().backward()
    optimizer.step()
    if scheduler:
        scheduler.step()
    return model.weight.tolist()


def assert_trains_alike(*parts):
    train(*parts)
    copies = loaded(saved(parts, torch.save))
    assert [train(*copies) for _ in range(3)] == [train(*parts) for _ in range(3)]


@pytest.mark.parametrize("cls", OPTIMIZERS)
def test_an_optimizer_goes_on_training(cls):
    model = nn.Linear(2, 2, bias=False)
    assert_trains_alike(model, cls(model.parameters(), lr=0.01))


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_goes_on(name):
    model = nn.Linear(2, 2)
    optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)
    assert_trains_alike(model, optimizer, SCHEDULERS[name](optimizer))


def test_what_older_versions_saved():
    model = nn.Linear(2, 2)
    optimizer = optim.Adam(model.parameters())
    scheduler = schedulers.OneCycleLR(optimizer, 0.1, 9)
    train(model, optimizer)
    optimizer.state[model.weight]["step"] = 1
    scheduler.anneal_func = Reduces(getattr, (scheduler, "_annealing_cos"))
    back = loaded(saved(scheduler, torch.save))
    assert back.anneal_func is schedulers.OneCycleLR._annealing_cos
    assert all(state["step"] == torch.ones(()) for state in back.optimizer.state.values())


def test_a_grad_scaler():
    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    scaler.scale(torch.ones(1))
    assert loaded(saved(scaler)).scale(torch.ones(1)) == 8


class Alarming(nn.Module):
    def __float__(self):
        raise SystemExit("it was run")

    __bool__ = __len__ = __float__


class Mine(optim.SGD):
    pass


@pytest.mark.parametrize("field", ["step", "fused", "state"])
def test_an_optimizer_runs_nothing_of_what_it_holds(field):
    weight = nn.Parameter(torch.ones(1))
    optimizer = optim.Adam([weight])
    optimizer.state[weight] = Alarming() if field == "state" else {"step": 1, field: Alarming()}
    optimizer.param_groups[0][field] = Alarming()
    with pytest.raises(tk.FormatError, match="Alarming"):
        loaded(saved(optimizer))


def test_a_subclass_of_an_optimizer_needs_trust():
    with pytest.raises(tk.UntrustedError, match="Mine"):
        loaded(saved(Mine(nn.Linear(1, 1).parameters())))


class Mode(enum.Enum):
    FAST = 1


@dataclasses.dataclass
class Schema:
    sizes: list[int] = dataclasses.field(default_factory=lambda: [1])
    rates: dict[str, float | None] = dataclasses.field(default_factory=lambda: {"a": None})
    pair: tuple[int, int] = (1, 2)
    either: int | str = 1
    anything: typing.Any = None
    mode: Mode = Mode.FAST
    folder: pathlib.Path = pathlib.Path("runs")


def test_a_structured_configuration_keeps_its_types():
    config = OmegaConf.structured(Schema)
    back = loaded(saved(config, torch.save))
    assert OmegaConf.to_object(back) == OmegaConf.to_object(config)
    with pytest.raises(ValueError, match="Integer"):
        back.sizes.append("text")


def test_a_configuration_loads_in_a_process_that_has_imported_nothing(path):
    config = {"lr": 0.1, "net": {"rates": ["${lr}"], "home": "${oc.env:NOT_SET,here}"}}
    torch.save({"hyper_parameters": OmegaConf.create(config)}, path)
    script = """
        import sys, tensorkeep as tk
        net = tk.load(sys.argv[1])["hyper_parameters"].net
        print(net.rates[0], net.home)
    """
    assert run_python(script, path) == "0.1 here"


@pytest.mark.parametrize("name", ["WANDB_API_KEY", "'WANDB_API_KEY'", "${name}"])
def test_a_file_cannot_pick_a_secret_from_the_environment(name, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "secret")
    monkeypatch.setenv("DATA_DIR", "/data")
    with pytest.raises(tk.UntrustedError, match="resolver"):
        loaded(saved(OmegaConf.create({"name": "WANDB_API_KEY", "note": f"${{oc.env:{name}}}"})))
    assert loaded(saved(OmegaConf.create({"data": "${oc.env:DATA_DIR}"}))).data == "/data"


@pytest.mark.parametrize("text", ["${eval:1}", "a ${oc.env:A,${ eval :1}}", "${${name}:1}"])
def test_a_resolver_that_could_run_its_text_needs_trust(text):
    data = saved(OmegaConf.create({"value": text}))
    with pytest.raises(tk.UntrustedError, match="resolver") as refused:
        loaded(data)
    assert OmegaConf.to_container(loaded(data, trusted=refused.value.names)) == {"value": text}


@pytest.mark.parametrize(
    "zone",
    [
        zoneinfo.ZoneInfo("Europe/Paris"),
        pytz.utc,
        pytz.timezone("Asia/Tokyo"),
        pytz.FixedOffset(90),
        tz.tzutc(),
        tz.tzoffset("ahead", 60),
        tz.tzlocal(),
        tz.gettz("America/New_York"),
    ],
    ids=repr,
)
def test_time_zones_are_data(zone):
    moment = datetime.datetime(2020, 7, 1, tzinfo=datetime.UTC).astimezone(zone)
    back = loaded(saved(moment, torch.save), weights_only=True)
    assert (back.isoformat(), back.tzname()) == (moment.isoformat(), moment.tzname())
    assert type(back.tzinfo) is type(moment.tzinfo)
