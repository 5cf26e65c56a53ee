"""What a release stored opens, whole, in this one."""

import shutil

import mlflow
import pytest
import torch
from torch import nn

import samples
import tensorkeep as tk
import tensorkeep.dcp
import tensorkeep.mlflow
import zoo
from support import HERE, command_output

pytestmark = pytest.mark.filterwarnings("ignore")

SUFFIXES = pytest.mark.parametrize("suffix", ["pt", "safetensors"])


@pytest.fixture(params=["0.1.0"])
def release(request, tmp_path):
    return shutil.copytree(HERE.parent / "fixtures" / request.param, tmp_path / "release")


def assert_is_the_layer(weights):
    zoo.assert_same(dict(samples.layer().state_dict()), dict(weights))


def test_all_is_intact(release):
    assert command_output("verify", release) == f"{release}: intact\n"


@SUFFIXES
def test_a_value(release, suffix):
    value = tk.load(release / f"mixture.{suffix}")
    zoo.assert_same(samples.mixture(), value)
    assert tk.open(release / f"mixture.{suffix}").metadata["by"] == "samples"
    for first, second, *_ in (value["arrays"], value["buffers"]):
        first[0] = 1
        assert second[0] == 0


@SUFFIXES
def test_a_checkpoint(release, suffix):
    checkpoint = tk.load(release / f"checkpoint.{suffix}")
    module = checkpoint.build(nn.Linear)
    optimizer = torch.optim.SGD(module.parameters())
    checkpoint.restore(optimizer=optimizer)
    assert_is_the_layer(module.state_dict())
    zoo.assert_same(samples.trained_optimizer(samples.layer()).state_dict(), optimizer.state_dict())
    assert checkpoint.step == 9


def test_a_module_and_its_shards(release):
    assert_is_the_layer(tk.load(release / "module.pt").state_dict())
    assert_is_the_layer(tk.load_state_dict(release / "shards"))


def test_a_store_goes_on(release):
    with tk.Store(release / "store") as store:
        assert store.best("loss") == 1
        store.save(2, samples.history(2))
        for step in range(3):
            zoo.assert_same(samples.history(step), store.load(step))


def test_a_distributed_checkpoint(release):
    state = {"model": nn.Linear(**samples.SIZES), "step": 0}
    tensorkeep.dcp.load(state, checkpoint_id=release / "distributed")
    assert_is_the_layer(state["model"].state_dict())
    assert state["step"] == 9


def test_mlflow_models(release):
    assert_is_the_layer(tensorkeep.mlflow.load_state_dict(str(release / "mlflow-state-dict")))
    for name in ("mlflow", "mlflow-init"):
        module = tensorkeep.mlflow.load_model(str(release / name), cls=nn.Linear)
        assert_is_the_layer(module.state_dict())
        served = mlflow.pyfunc.load_model(str(release / name)).predict(torch.ones(1, 4).numpy())
        assert torch.equal(torch.as_tensor(served), module(torch.ones(1, 4)))
