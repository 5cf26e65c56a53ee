"""Checkpoints of more than one module, and restoring them."""

import copy
import dataclasses
import io
import random

import numpy as np
import peft
import pytest
import torch
import transformers
from torch import nn, optim
from torchdata.stateful_dataloader import StatefulDataLoader

import tensorkeep as tk
import zoo
from support import MIB, flip_bit, loaded, peak_growth, pretrained, saved


def restore_loaded(data, *args, **options):
    loaded(data).restore(*args, **options)


def restore_from_file(data, *args, **options):
    tk.restore(io.BytesIO(data), *args, **options)


BOTH_WAYS = pytest.mark.parametrize("restore", [restore_loaded, restore_from_file])


def trained(cls=optim.Adam, width=2):
    model = nn.Linear(width, 2)
    optimizer = cls(model.parameters(), lr=0.1)
    model(torch.ones(width)).sum().backward()
    optimizer.step()
    return model, optimizer


def run(seed):
    torch.manual_seed(seed)
    critics = [trained(), trained()]
    return {
        "critics": [model for model, _ in critics],
        "optimizers": {index: optimizer for index, (_, optimizer) in enumerate(critics)},
        "scaler": torch.amp.GradScaler("cpu", init_scale=2 + seed),
        "alpha": nn.Parameter(torch.rand(())),
        "noise": torch.Generator().manual_seed(seed),
        "python": random.Random(seed),
        "legacy": np.random.RandomState(seed),
        "numpy": [
            np.random.Generator(getattr(np.random, name)(seed))
            for name in ("PCG64", "Philox", "SFC64", "MT19937")
        ],
    }


def observe(state):
    return [
        [model.weight.tolist() for model in state["critics"]],
        tk.digest([optimizer.state_dict() for optimizer in state["optimizers"].values()]),
        state["scaler"].get_scale(),
        state["alpha"].item(),
        torch.rand((), generator=state["noise"]).item(),
        [generator.random() for generator in (state["python"], state["legacy"], *state["numpy"])],
    ]


@BOTH_WAYS
def test_any_state_comes_back(restore):
    first, second = run(1), run(2)
    data = saved(tk.Checkpoint(state=first))
    restore(data, state=second)
    assert observe(second) == observe(first)
    assert torch.load(io.BytesIO(data))["state"].keys() == first.keys()


@pytest.mark.parametrize(
    "arguments",
    [
        {"module": [nn.ReLU()]},
        {"module": {"a": nn.ReLU()}},
        {"optimizer": (trained()[1],)},
        {"state": {"step": 3}},
        {"state": {"loader": torch.utils.data.DataLoader([1])}},
        {"state": [nn.ReLU()]},
        {"module": {"w": torch.ones(1)}, "trainable_only": True},
    ],
)
def test_what_cannot_be_restored_fails_at_once(arguments):
    with pytest.raises(TypeError):
        tk.Checkpoint(**arguments)


@BOTH_WAYS
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            {"optimizers": dict.fromkeys([0, 1], trained(optim.SGD)[1])},
            "Adam was saved, but this is SGD",
        ),
        ({"optimizers": dict.fromkeys([0, 1], trained(optim.AdamW)[1])}, "AdamW"),
        ({"optimizers": dict.fromkeys([0, 1], trained(width=3)[1])}, "parameter 0"),
        ({"optimizers": {}}, "to restore"),
        ({"alpha": torch.zeros((), dtype=torch.half)}, "float16"),
        ({"optimizers": [trained()[1]] * 3}, r"no state\['optimizers'\]\[2\]"),
        ({"critics": [nn.Linear(2, 2)]}, "1 items"),
        ({"critics": [nn.Linear(2, 2), nn.Linear(3, 2)]}, "misshapen"),
        ({"numpy": [np.random.default_rng()] * 4}, "refuses"),
        ({"python": torch.Generator()}, "refuses"),
        ({"other": nn.ReLU()}, "no state"),
    ],
)
def test_nothing_changes_unless_everything_fits(change, words, restore):
    data, state = saved(tk.Checkpoint(state=run(1))), run(2)
    with pytest.raises(tk.MismatchError, match=words):
        restore(data, state=state | change)
    assert observe(state) == observe(run(2))


def test_the_kind_of_an_optimizer_that_was_saved_as_a_dict():
    checkpoint = tk.Checkpoint(optimizer=trained(optim.SGD)[1].state_dict())
    with pytest.raises(tk.MismatchError, match="another kind"):
        checkpoint.restore(optimizer=trained()[1])


@BOTH_WAYS
def test_the_random_state_goes_with_the_optimizer(restore):
    model, optimizer = trained()
    data, expected = saved(tk.Checkpoint(model, None, optimizer)), torch.rand(2)
    for arguments, rng, is_restored in [
        ((model,), None, False),
        ((model,), True, True),
        ((model, optimizer), None, True),
        ((model, optimizer), False, False),
    ]:
        restore(data, *arguments, rng=rng)
        assert torch.equal(torch.rand(2), expected) == is_restored


@BOTH_WAYS
@pytest.mark.parametrize("cls", [nn.Linear, nn.GRU])
def test_the_optimizer_of_a_meta_module_trains_it(cls, restore):
    source, module = cls(2, 2), cls(2, 2, device="meta")
    optimizer = optim.SGD(module.parameters(), 0.1)
    restore(
        saved(tk.Checkpoint(source, None, optim.SGD(source.parameters(), 0.1))), module, optimizer
    )
    zoo.assert_same(source.state_dict(), module.state_dict())
    module(torch.ones(1, 2))[0].sum().backward()
    optimizer.step()
    assert not torch.equal(next(module.parameters()), next(source.parameters()))


def test_a_restore_from_a_file_holds_nothing_twice(path):
    def start():
        model = nn.Sequential(*(nn.Linear(4096, 2048) for _ in range(2)))
        return model, optim.Adam(model.parameters())

    model, optimizer = start()
    model[0](torch.ones(4096)).add(model[1](torch.ones(4096))).sum().backward()
    optimizer.step()
    tk.save(tk.Checkpoint(model, {"width": 4}, optimizer, step=7), path)
    target, rest = start(), []
    assert peak_growth(lambda: rest.append(tk.restore(path, *target))) < 2.8 * 64 * MIB
    assert dict(rest[0]) == {"step": 7, "width": 4}
    zoo.assert_same(optimizer.state_dict(), target[1].state_dict())

    flip_bit(path, path.stat().st_size * 2 // 3)
    untouched = start()
    before = copy.deepcopy(untouched[0].state_dict())
    with pytest.raises(tk.CorruptError):
        tk.restore(path, *untouched)
    zoo.assert_same(before, untouched[0].state_dict())
    tk.restore(path, untouched[0])


@BOTH_WAYS
def test_trainable_only_needs_the_same_base(restore):
    def adapted():
        base = pretrained(transformers.AutoModel, "sentence-transformers/all-MiniLM-L6-v2")
        config = peft.LoraConfig(target_modules=["query"], init_lora_weights=False)
        return peft.get_peft_model(base, config)

    tuned, other = adapted(), adapted()
    data = saved(tk.Checkpoint(nn.DataParallel(tuned), trainable_only=True))
    assert len(data) < 200_000
    restore(data, other)
    assert tk.digest(other.state_dict()) == tk.digest(tuned.state_dict())
    other.base_model.model.pooler.dense.weight.data[5, 5] += 1
    with pytest.raises(tk.MismatchError, match="same base"):
        restore(data, other)


def test_trainable_only_keeps_all_that_may_have_changed():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2).requires_grad_(False))
    optimizer = optim.Adam(model.parameters())
    model(torch.rand(3, 2)).sum().backward()
    optimizer.step()
    ema = copy.deepcopy(model.requires_grad_(False))
    checkpoint = tk.Checkpoint(model, None, optimizer, state={"ema": ema}, trainable_only=True)
    assert model.state_dict().keys() - checkpoint["module_state_dict"].keys() == {
        "1.weight",
        "1.bias",
    }
    assert checkpoint["state"]["ema"].keys() == ema.state_dict().keys()
    model[1].weight += 1
    tk.Checkpoint(model, trainable_only=True).restore(model)
    later = tk.Checkpoint(model, None, optimizer, trainable_only=True)
    with pytest.raises(tk.MismatchError, match="same base"):
        later.restore(ema)


class Shifted(nn.Linear):
    def __init__(self, width):
        super().__init__(width, width)
        self.register_buffer("shift", torch.ones(width), persistent=False)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_build_keeps_dtypes_and_leaves_other_settings_out(dtype):
    model = Shifted(2).to(dtype)
    built = loaded(saved(tk.Checkpoint(model, {"width": 2, "lr": 0.1}))).build(Shifted)
    assert built.shift.dtype == built.weight.dtype == dtype and torch.equal(
        built.weight, model.weight
    )


@dataclasses.dataclass
class Holder:
    inner: object


@pytest.mark.parametrize(
    "wrap", [lambda model: model, Holder, lambda model: [Holder(model.weight)]]
)
def test_tensors_inside_extra_are_never_saved_as_they_are_later(wrap):
    model = nn.Linear(2, 2)
    checkpoint = tk.Checkpoint(extra=wrap(model))
    model.weight.data += 1
    with pytest.raises(tk.UnsavableError, match="changed"):
        saved(checkpoint)


def test_other_values_inside_extra_are_those_of_its_moment():
    extra = Holder({"array": np.zeros(2), "count": 1})
    checkpoint = tk.Checkpoint(extra=extra)
    extra.inner["array"] += 1
    extra.inner["count"] += 1
    zoo.assert_same({"array": np.zeros(2), "count": 1}, loaded(saved(checkpoint)).extra.inner)


def test_a_fused_step_of_a_few_rows_is_noticed():
    model = nn.Embedding(50_000, 8)
    optimizer = optim.Adam(model.parameters(), fused=True)
    model(torch.tensor([17])).sum().backward()
    checkpoint = tk.Checkpoint(model)
    optimizer.step()
    with pytest.raises(tk.UnsavableError, match="changed"):
        saved(checkpoint)


def test_the_optimizer_of_a_meta_module_is_not_restored_without_it():
    checkpoint = tk.Checkpoint(optimizer=trained()[1])
    with pytest.raises(tk.MismatchError, match="meta"):
        checkpoint.restore(optimizer=optim.Adam(nn.Linear(2, 2, device="meta").parameters()))


def test_build_with_settings_that_go_whole_or_are_passed_on():
    class Configured(nn.Module):
        def __init__(self, args=None):
            super().__init__()
            self.args = args

    assert tk.Checkpoint(Configured(), Holder(3)).build(Configured).args == Holder(3)
    sizes = {"input_size": 2, "hidden_size": 3}
    assert tk.Checkpoint(nn.LSTM(**sizes), sizes | {"lr": 1}).build(nn.LSTM).hidden_size == 3


def test_a_loader_is_restored_without_a_draw_from_the_global_generator():
    checkpoint = tk.Checkpoint(state={"loader": StatefulDataLoader(range(9))})
    before = torch.get_rng_state()
    checkpoint.restore(state={"loader": StatefulDataLoader(range(9))})
    with pytest.raises(tk.MismatchError, match="loader"):
        checkpoint.restore(state={"loader": StatefulDataLoader(range(9), num_workers=1)})
    assert torch.equal(before, torch.get_rng_state())


def test_a_tensor_that_a_hook_keeps_does_not_depend_on_the_file(path):
    def adopt(module, state, prefix, *_):
        module.weight.data = state[f"{prefix}weight"]

    source, target = nn.Linear(99, 99), nn.Linear(99, 99)
    target.register_load_state_dict_pre_hook(adopt)
    tk.save(source.state_dict(), path)
    tk.load_into(target, path)
    path.write_bytes(bytes(path.stat().st_size))
    assert torch.equal(target.weight, source.weight)


@pytest.mark.parametrize("kind", ["Adadelta", "Adagrad", "Adamax", "AdamW", "NAdam", "RMSprop"])
def test_an_optimizer_that_has_lost_part_of_its_state_is_refused(kind):
    model = nn.Linear(2, 2)
    optimizer = getattr(optim, kind)(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    checkpoint = loaded(saved(tk.Checkpoint(model, optimizer=optimizer)))
    checkpoint.restore(model, optimizer)
    name, _ = checkpoint["optimizer_state_dict"]["state"][1].popitem()
    with pytest.raises(tk.MismatchError, match=f"has no {name}"):
        checkpoint.restore(model, optimizer)
