"""The weights of a checkpoint come back whole, or the error says what there is to choose from."""

import argparse
import collections
import io
import pickle
import random
import re
import types

import dill
import numpy as np
import pytest
import torch
from torch import nn

import tensorkeep as tk
import zoo
from support import run_command, saved

pytestmark = pytest.mark.filterwarnings("ignore")


def net():
    return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 2))


def weights_of(value, **options):
    return tk.load_state_dict(io.BytesIO(saved(value, torch.save)), **options)


def refusal(value, **options):
    with pytest.raises(tk.FormatError) as refused:
        weights_of(value, **options)
    return str(refused.value)


def trained_optimizer(model):
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(2, 4)).sum().backward()
    optimizer.step()
    return optimizer


def random_states():
    cuda = torch.zeros(16, dtype=torch.uint8)
    python, numpy = random.getstate(), np.random.get_state()
    return {"python": python, "numpy": numpy, "cpu": torch.get_rng_state(), "cuda": [cuda]}


class Agent:
    def __init__(self, **attributes):
        vars(self).update(attributes)


ORDINARY = {
    "tutorial": lambda m, o: {
        "model_state_dict": m.state_dict(),
        "optimizer_state_dict": o.state_dict(),
        "loss": torch.ones((), requires_grad=True),
        "best_prec1": torch.tensor(0.9),
        "train_losses": [torch.tensor(1.0), torch.tensor(0.5)],
        "history": {"val_acc": np.ones(7)},
        "mAP": torch.tensor(0.4),
        "learning_rate": torch.tensor(0.1),
    },
    "objects": lambda m, o: {
        "model": m,
        "optimizer": o,
        "scheduler": torch.optim.lr_scheduler.StepLR(o, 1),
        "generators": [torch.Generator(), np.random.default_rng()],
    },
    "yolo": lambda m, o: {
        "best_fitness": np.array([0.5]),
        "model": None,
        "ema": m,
        "optimizer": o.state_dict(),
        "train_args": {"lr0": 0.1},
        "train_metrics": {"metrics/mAP50(B)": np.float64(0.4)},
    },
    "fairseq": lambda m, o: {
        "args": argparse.Namespace(mean=torch.zeros(3)),
        "model": m.state_dict(),
        "criterion": None,
        "optimizer_history": [{"lr_scheduler_state": {"best": torch.tensor(1.0)}}],
        "extra_state": {"metrics": {"default": [(0, "loss", {"sum": torch.tensor(2.0)})]}},
        "last_optimizer_state": o.state_dict(),
    },
    "lightning": lambda m, o: {
        "state_dict": m.state_dict(),
        "callbacks": {"StochasticWeightAveraging": {"average_model_state": net().state_dict()}},
        "optimizer_states": [o.state_dict()],
        "hyper_parameters": {"backbone": net(), "class_weights": torch.ones(2)},
    },
    "mmengine": lambda m, o: {
        "meta": {"dataset_meta": {"palette": np.zeros((20, 3), "u1")}},
        "message_hub": {"log_scalars": {"train/loss": Agent(_log_history=np.ones(9))}},
        "state_dict": m.state_dict(),
    },
    "random states": lambda m, o: {"net": m.state_dict(), "misc": random_states()},
    "a part beside the whole": lambda m, o: {"classifier": m[2], "state_dict": m.state_dict()},
    "deep": lambda m, o: {"a": {"b": [{"c": {"d": {"e": m.state_dict()}}}]}},
    "merged with the optimizer": lambda m, o: {**o.state_dict(), "model": m.state_dict()},
    "a learner": lambda m, o: Agent(model=m, opt=o),
    "a counter among the weights": lambda m, o: {**m.state_dict(), "epoch": 3},
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_checkpoints_need_no_key(name):
    model = net()
    value = ORDINARY[name](model, trained_optimizer(model))
    zoo.assert_same(dict(model.state_dict()), dict(weights_of(value)))


def with_attribute(value, **attributes):
    vars(value).update(attributes)
    return value


@pytest.mark.parametrize(
    "beside, key",
    [
        ({"pos_embed": torch.ones(3)}, "pos_embed"),
        ({"logit_scale": torch.tensor(2.6)}, "logit_scale"),
        ({"tau": torch.tensor(0.1)}, "tau"),
        ({"loss": {"queue": torch.ones(4, 8), "ptr": torch.zeros(1)}}, "loss"),
        ({"loss": nn.Parameter(torch.tensor(1.0))}, "loss"),
        ({"prototypes": np.ones((2, 2))}, "prototypes"),
        ({"experts": {0: torch.ones(2, 2)}}, "experts.0"),
        ({"heads": [torch.ones(2, 2)]}, "heads.0"),
        ({"agent": Agent(policy=net())}, "agent.policy"),
        ({"args": types.SimpleNamespace(table=torch.ones(2, 2))}, "args.table"),
        ({"optimized_model": net().state_dict()}, "optimized_model"),
        ({"optimizer": net().state_dict()}, "optimizer"),
        ({"opt": dict(net().state_dict())}, "opt"),
        ({"noise_scheduler": dict(net().state_dict())}, "noise_scheduler"),
        ({"loss": {"log_vars": torch.ones(3)}}, "loss"),
        ({"run": {"state": {}, "param_groups": [], "ema": net().state_dict()}}, "run.ema"),
    ],
)
def test_nothing_is_passed_over(beside, key):
    value = {"model": net().state_dict(), **beside}
    assert {"model", key} <= set(re.findall("'(.*?)'", refusal(value)))
    assert len(weights_of(value, key="model")) == 9
    assert len(weights_of(value, key="")) == 9 + len(weights_of(value, key=key))


def test_a_key_joins_what_is_under_it():
    words = nn.Embedding(10, 4).state_dict()
    language_model = {"embedding": {"words": words}, "encoder": nn.Linear(4, 4), "head": words}
    value = {"args": argparse.Namespace(), "model": {"language_model": language_model}}
    assert "key='model.language_model'" in refusal(value)
    weights = weights_of(value, key="model.language_model")
    assert list(weights) == [
        "embedding.words.weight",
        "encoder.weight",
        "encoder.bias",
        "head.weight",
    ]


def test_numpy_entries_with_the_names_of_other_things():
    params = {"dense": {"kernel": np.ones((2, 2))}, "score": np.ones(2)}
    assert set(weights_of({"params": params}, key="params")) == {"dense.kernel", "score"}
    weights = weights_of({"w": np.ones(2), "logit_scale": np.float32(2), "epoch": np.int64(1)})
    assert list(weights) == ["w", "logit_scale"] and weights["logit_scale"].item() == 2


def test_weights_that_a_state_dict_would_miss():
    model = with_attribute(nn.Linear(2, 2), extras=[nn.Linear(2, 2)], cache=torch.ones(2))
    assert "'extras.0'" in refusal(model)
    assert list(weights_of(model, key="")) == ["weight", "bias"]
    codes = with_attribute(torch.ones(2, dtype=torch.uint8), state=Agent(absmax=torch.ones(2)))
    assert "'w.state.absmax'" in refusal({"w": codes})


@pytest.mark.parametrize(
    "value",
    [
        random_states(),
        {"cpu": torch.get_rng_state(), "cuda": torch.zeros(16, dtype=torch.uint8)},
        {"epoch": 1, "rng_state": torch.get_rng_state()},
        trained_optimizer(net()).state_dict(),
    ],
)
def test_other_state_is_not_taken_for_weights(value):
    assert "holds none" in refusal(value)


def test_a_slice_table_is_not_taken_for_weights():
    dataset = (Agent(x=torch.ones(9, 2)), {"x": torch.tensor([0, 4, 9])})
    assert "several sets" in refusal(dataset)


def test_placeholders_are_refused():
    state = nn.Linear(4, 3).state_dict() | {"weight": torch.empty(0)}
    assert "ZeRO-3" in refusal({"module": state}, key="module")
    assert "ZeRO-3" in refusal({"module": {"w": torch.empty(0)}, "param_shapes": []})
    assert len(weights_of(nn.BatchNorm1d(0))) == 5


def test_torchscript_gives_its_weights_unless_they_are_in_its_code():
    def weights_in(module):
        return tk.load_state_dict(io.BytesIO(saved(module, torch.jit.save)))

    model = net().eval()
    for script in (torch.jit.script(model), torch.jit.trace(model, torch.ones(2, 4))):
        zoo.assert_same(dict(model.state_dict()), dict(weights_in(script)))
        with pytest.raises(tk.FormatError, match="frozen"):
            weights_in(torch.jit.freeze(script))
    quantized = torch.ao.quantization.quantize_dynamic(model)
    with pytest.raises(tk.FormatError, match="packed"):
        weights_in(torch.jit.script(quantized))


def test_arrays_become_tensors(tmp_path):
    grid = np.arange(6, dtype="f4").reshape(2, 3)
    arrays = {"c": grid, "fortran": grid.T, "big": grid.astype(">f4"), "t": torch.ones(1)}
    expected = {"c": torch.tensor(grid), "fortran": torch.tensor(grid.T), "big": torch.tensor(grid)}
    weights = weights_of({"model": arrays})
    assert list(weights) == list(arrays)
    assert all(torch.equal(weights[name], tensor) for name, tensor in expected.items())

    source, out = tmp_path / "zoo.pkl", tmp_path / "out.safetensors"
    source.write_bytes(pickle.dumps({"model": {"fc.weight": grid}, "author": "x"}, protocol=5))
    assert run_command("convert", source, out, "--dtype", "fp16").returncode == 0
    assert tk.load(out)["model"]["fc.weight"].dtype == np.float16
    assert run_command("convert", source, out, "--weights").returncode == 0
    assert torch.equal(tk.load(out)["fc.weight"], expected["c"])


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_module_saved_through_dill(protocol):
    class Local(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.activation = net(), lambda x: x
            self.register_buffer("cache", torch.ones(3), persistent=False)

    model = Local()
    data = saved({"model": model}, torch.save, pickle_module=dill, pickle_protocol=protocol)
    zoo.assert_same(dict(model.state_dict()), dict(tk.load_state_dict(io.BytesIO(data))))


class Layouts:
    """Random checkpoints, in which each weight is filled with a number of its own."""

    NAMES = (
        "model",
        "state_dict",
        "net",
        "ema",
        "encoder",
        "head",
        "trunk",
        "queue",
        "extra",
        0,
        1,
    )

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.weights = set()

    def weight(self, kinds=("tensor", "parameter", "array")):
        number = len(self.weights) + 1
        self.weights.add(number)
        tensor = torch.full(self.random.choice([(), (1,), (3,), (2, 2)]), float(number))
        forms = {"tensor": tensor, "parameter": nn.Parameter(tensor), "array": tensor.numpy()}
        return forms[self.random.choice(kinds)]

    def module(self, depth):
        module = nn.Module()
        module.weight = self.weight(["parameter"])
        module.register_buffer("steps", self.weight(["tensor"]))
        if depth and self.random.random() < 0.5:
            module.child = self.module(depth - 1)
        if depth and self.random.random() < 0.1:
            module.unregistered = [self.module(0)]
        return module

    def state_dict(self, depth):
        module = self.module(0)
        module.child = self.module(0)
        return self.random.choice([dict, lambda state: state])(module.state_dict())

    def bookkeeping(self):
        """Its tensors are filled with -1."""
        other = torch.full((2, 2), -1.0)
        choices = {
            "optimizer": {"state": {0: {"exp_avg": other}}, "param_groups": []},
            "lr_scheduler": {"base_lrs": [other]},
            "callbacks": {"Checkpoint": {"best": other}},
            "rng_state": {"cuda": other.to(torch.int8)},
            "epoch": 3,
        }
        return {name: choices[name] for name in self.random.sample(list(choices), 2)}

    def container(self, depth):
        names = self.random.sample(self.NAMES, self.random.choice([1, 1, 1, 2, 3]))
        members = {name: self.value(depth - 1) for name in names}
        attributes = {str(name): value for name, value in members.items()}
        return self.random.choice(
            [
                members,
                members | self.bookkeeping(),
                collections.OrderedDict(members | self.bookkeeping()),
                list(members.values()),
                argparse.Namespace(**attributes),
                Agent(**attributes),
            ]
        )

    def value(self, depth):
        makers = [self.module, self.state_dict, lambda _: self.weight()]
        return self.random.choice(makers + [self.container] * 2 * depth)(depth)


def test_random_layouts_come_back_complete_or_are_refused():
    def numbers(weights):
        return {int(tensor.flatten()[0]) for tensor in weights.values()}

    outcomes = collections.Counter()
    for seed in range(1500):
        layouts = Layouts(seed)
        data = saved(layouts.container(layouts.random.randint(1, 6)), torch.save)
        try:
            found = numbers(tk.load_state_dict(io.BytesIO(data)))
            outcomes["complete"] += 1
        except tk.FormatError as error:
            outcomes["refused"] += 1
            *keys, offered = re.findall("'(.*?)'", str(error))
            assert all(tk.load_state_dict(io.BytesIO(data), key=key) for key in keys), seed
            if "would leave out" in str(error):
                continue
            found = numbers(tk.load_state_dict(io.BytesIO(data), key=offered))
        assert found == layouts.weights, seed
    assert min(outcomes["complete"], outcomes["refused"]) > 200, outcomes


def test_autograd_notices_that_load_into_has_changed_a_weight(path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    tk.save(model.state_dict(), path)
    loss = model(torch.ones(2)).sum()
    tk.load_into(model, path)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
