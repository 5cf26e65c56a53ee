"""Weights are never hostage to code."""

import collections
import contextlib
import io
import sys
import types

import cloudpickle
import pytest
import torch
from torch import nn

import tensorkeep as tk
import zoo
from support import MIB, flip_bit, loaded, peak_growth, record_offset, saved

SOURCE = """
from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(2, 2)
"""


@contextlib.contextmanager
def package(name):
    parent = name.partition(".")[0]
    sys.modules[parent] = types.ModuleType(parent)
    module = sys.modules[name] = types.ModuleType(name)
    exec(SOURCE, vars(module))
    yield module
    del sys.modules[name], sys.modules[parent]


def mlp(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
    model(torch.randn(3, 4))
    return model


def file_of(value, save=tk.save, **options):
    return io.BytesIO(saved(value, save, **options))


def assert_same_weights(expected, actual):
    zoo.assert_same(dict(expected.state_dict()), dict(actual.state_dict()))


class TestMovedClasses:
    @pytest.fixture
    def old(self):
        with package("old.models") as module:
            model = module.Net()
            return model, saved(model, torch.save)

    def test_the_error_says_what_to_do(self, old):
        with pytest.raises(tk.UntrustedError, match=r"rename=.*imports=\['old'\]") as refused:
            loaded(old[1])
        assert refused.value.names == ["old.models.Net"]

    def test_the_weights_come_out(self, old):
        zoo.assert_same(dict(old[0].state_dict()), dict(tk.load_state_dict(io.BytesIO(old[1]))))

    def test_rename(self, old):
        with package("new.models") as new:
            for options in (
                {"rename": {"old.models.Net": new.Net}},
                {"rename": {"old.models.Net": "new.models.Net"}},
                {"rename": {"old": "new"}},
                {"rename": {"old.models": new}},
                {"cls": new.Net},
            ):
                model = loaded(old[1], **options)
                assert type(model) is new.Net
                assert_same_weights(old[0], model)

    def test_a_rename_trusts_nothing(self, old):
        with pytest.raises(tk.UntrustedError, match="CustomState"):
            loaded(old[1], rename={"old.models.Net": zoo.CustomState})

    def test_cls_is_checked(self):
        assert isinstance(loaded(saved(mlp()[0]), cls=nn.Module), nn.Linear)
        with pytest.raises(tk.MismatchError, match=r"holds a .*Sequential, not a .*Linear"):
            loaded(saved(mlp()), cls=nn.Linear)

    def test_a_class_stored_by_value(self):
        class Local(zoo.TiedModel):
            def forward(self, x):
                return x

        model = Local()
        data = saved(model, torch.save, pickle_module=cloudpickle)
        zoo.assert_same(dict(model.state_dict()), dict(tk.load_state_dict(io.BytesIO(data))))
        with pytest.raises(tk.UntrustedError, match=r"test_modules\.Local is not in"):
            loaded(data)
        assert type(loaded(data, cls=Local)) is Local


class TestLoadStateDict:
    @pytest.mark.parametrize(
        "layout",
        [
            lambda weights: weights,
            lambda weights: {"model": weights, "optimizer": zoo.CASES["checkpoint/adamw"]()},
            lambda weights: {"state_dict": weights, "metrics": {"loss": torch.tensor(1.0)}},
            lambda weights: {"net": weights, "rng": torch.get_rng_state(), "args": zoo.CustomState},
            lambda weights: {"run": {"student": weights}, "best": weights},
            lambda weights: [weights, zoo.CASES["checkpoint/sgd"](), 3],
            lambda weights: {**weights, "epoch": 3},
            lambda weights: {"model": mlp(), "criterion": nn.MSELoss()},
            lambda weights: tk.Checkpoint(weights, extra={"ema": mlp(1).state_dict()}),
        ],
    )
    def test_layouts(self, layout):
        weights = mlp().state_dict()
        zoo.assert_same(dict(weights), dict(tk.load_state_dict(file_of(layout(weights)))))

    @pytest.mark.filterwarnings("ignore")
    def test_lightning(self):
        checkpoint = zoo.CASES["checkpoint/lightning"]()
        zoo.assert_same(checkpoint["state_dict"], tk.load_state_dict(file_of(checkpoint)))

    @pytest.mark.filterwarnings("ignore")
    def test_a_quantized_state_dict_is_whole(self):
        weights = zoo.CASES["checkpoint/state_dict_quantized"]()
        zoo.assert_same(weights, tk.load_state_dict(file_of(weights)))

    def test_several_candidates(self):
        value = {"model": mlp(), "avg": {"ema.0": mlp(1).state_dict()}}
        with pytest.raises(tk.FormatError, match=r"'model', 'avg\.ema\.0'.*key="):
            tk.load_state_dict(file_of(value))
        for key, expected in [("avg.ema.0", mlp(1)), ("avg", mlp(1)), ("model.2", mlp()[2])]:
            weights = tk.load_state_dict(file_of(value), key=key)
            zoo.assert_same(dict(expected.state_dict()), dict(weights))
        with pytest.raises(tk.FormatError, match=r"nothing under the key 'ema'.*'model'"):
            tk.load_state_dict(file_of(value), key="ema")

    @pytest.mark.parametrize("value", [torch.ones(2), {"epoch": 1}, [1]])
    def test_none(self, value):
        with pytest.raises(tk.FormatError, match="not a state dict or a module"):
            tk.load_state_dict(file_of(value))

    def test_a_module_with_a_custom_state_is_not_passed_over(self):
        with pytest.raises(tk.FormatError, match=r"'model\.0' \(zoo\.CustomState\)"):
            tk.load_state_dict(file_of({"model": nn.Sequential(zoo.CustomState())}))


class Stateful(nn.Linear):
    def __init__(self, note=None):
        super().__init__(2, 2)
        self.note = note

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]
        self.total = self.weight.sum().item()


class TestLoadInto:
    @pytest.mark.parametrize("save", [tk.save, torch.save], ids=["ours", "torch"])
    @pytest.mark.parametrize("whole", [False, True])
    def test_in_place(self, save, whole):
        source, target = mlp(), mlp(1)
        addresses = [tensor.data_ptr() for tensor in target.state_dict().values()]
        version = target[0].weight._version
        result = tk.load_into(target, file_of(source if whole else source.state_dict(), save))
        assert result == ([], [])
        assert_same_weights(source, target)
        assert addresses == [tensor.data_ptr() for tensor in target.state_dict().values()]
        assert target[0].weight._version > version

    def test_wrappers(self):
        def inner(model):
            model[0] = torch.compile(model[0], backend="eager")
            return model

        wrappers = [
            lambda m: m,
            nn.DataParallel,
            inner,
            lambda m: torch.compile(nn.DataParallel(m), backend="eager"),
        ]
        for wrap_source in wrappers:
            for wrap_target in wrappers:
                target = mlp(1)
                layers = nn.Sequential(*target)
                tk.load_into(wrap_target(target), file_of(wrap_source(mlp()).state_dict()))
                assert_same_weights(mlp(), layers.cpu())  # DataParallel moves it to any GPU.

    def test_a_submodule_that_is_really_called_module(self):
        def make():
            return zoo.Holder(module=zoo.Holder())

        source, target = make(), make()
        tk.load_into(target, file_of(nn.DataParallel(source).state_dict()))
        assert_same_weights(source.cpu(), target)

    def test_other_dtypes_and_strides(self):
        source = nn.Conv2d(64, 300, 9)
        for convert in (
            lambda model: model.to(torch.bfloat16),
            lambda model: model.to(torch.double, memory_format=torch.channels_last),
            lambda model: model.to(memory_format=torch.channels_last),
        ):
            expected, target = convert(nn.Conv2d(64, 300, 9)), convert(nn.Conv2d(64, 300, 9))
            expected.load_state_dict(source.state_dict())
            tk.load_into(target, file_of(source.state_dict()))
            assert_same_weights(expected, target)

    def test_a_tie_needs_one_key(self):
        source, target = zoo.TiedModel(), zoo.TiedModel()
        weights = {k: v for k, v in source.state_dict().items() if k != "head.weight"}
        tk.load_into(target, file_of(weights))
        assert_same_weights(source, target)

    def test_a_mismatch_lists_everything_and_changes_nothing(self):
        def make(name, width):
            return nn.ModuleDict({name: nn.Linear(4, 4), "head": nn.Linear(4, width)})

        target = make("encoder", 3)
        before = tk.digest(target)
        with pytest.raises(tk.MismatchError) as mismatch:
            tk.load_into(target, file_of(make("backbone", 2).state_dict()))
        assert mismatch.value.missing == ["encoder.weight", "encoder.bias"]
        assert mismatch.value.unexpected == ["backbone.weight", "backbone.bias"]
        assert mismatch.value.misshapen == ["head.weight", "head.bias"]
        assert "'head.bias' is [2] in the file and [3] in the module" in str(mismatch.value)
        assert "Was 'backbone' renamed to 'encoder'?" in str(mismatch.value)
        assert tk.digest(target) == before

    def test_not_strict(self):
        weights = {"0.weight": torch.ones(8, 4), "other": torch.ones(1)}
        target = mlp()
        missing, unexpected = tk.load_into(target, file_of(weights), strict=False)
        assert target[0].weight.eq(1).all()
        assert (missing, unexpected) == tuple(mlp().load_state_dict(weights, strict=False))
        with pytest.raises(tk.MismatchError, match="misshapen"):
            tk.load_into(target, file_of({"0.weight": torch.ones(1)}), strict=False)

    def test_damage_changes_nothing(self, path):
        tk.save(mlp().state_dict(), path)
        flip_bit(path, record_offset(path, "data/8"))
        target = mlp(1)
        with pytest.raises(tk.CorruptError, match=r"'2\.bias'"):
            tk.load_into(target, path)
        assert_same_weights(mlp(1), target)

    def test_a_late_failure_says_that_the_module_is_partly_written(self):
        target = nn.Linear(1024, 1024, bias=False)

        class Failing(io.BytesIO):
            large_reads = 0

            def read(self, size):
                self.large_reads += size > MIB
                if self.large_reads == 2:
                    raise OSError(5, "Input/output error")
                return super().read(size)

        with pytest.raises(OSError, match="partly written"):
            tk.load_into(target, Failing(saved(target.state_dict())))

    def test_a_module_on_the_meta_device(self):
        source = nn.ModuleDict({"mlp": mlp(), "rnn": nn.LSTM(2, 2)})
        with torch.device("meta"):
            target = nn.ModuleDict({"mlp": mlp(), "rnn": nn.LSTM(2, 2)})
        tk.load_into(target, file_of(source.state_dict()))
        assert_same_weights(source, target)
        assert torch.equal(target["rnn"](torch.ones(1, 2))[0], source["rnn"](torch.ones(1, 2))[0])

    def test_nothing_may_stay_on_the_meta_device(self):
        with torch.device("meta"):
            target = zoo.TiedModel()
        with pytest.raises(tk.MismatchError, match=r"cache.*meta"):
            tk.load_into(target, file_of(zoo.TiedModel().state_dict()))
        assert target.embed.weight.is_meta

    def test_extra_state_sees_the_new_weights(self):
        source, target = Stateful("kept"), Stateful()
        tk.load_into(target, file_of(source.state_dict()))
        assert (target.note, target.total) == ("kept", source.weight.sum().item())

    def test_hooks_may_rename_and_transform(self):
        def upgrade(module, state, prefix, *rest):
            if prefix + "kernel" in state:
                state[prefix + "weight"] = state.pop(prefix + "kernel").t()
            state[prefix + "bias"] = state[prefix + "bias"] * 2

        def make():
            model = mlp(1)
            model[0].register_load_state_dict_pre_hook(upgrade)
            model.register_load_state_dict_post_hook(
                lambda module, keys: module[2].bias.data.add_(1) is None or None
            )
            return model

        old = mlp().state_dict()
        old["0.kernel"] = old.pop("0.weight").t()
        for weights in (mlp().state_dict(), old):
            expected, target = make(), make()
            expected.load_state_dict(weights)
            tk.load_into(target, file_of(weights))
            assert_same_weights(expected, target)

    def test_a_hooked_module_is_put_back_after_a_mismatch(self):
        target = mlp(1)
        target.register_load_state_dict_pre_hook(lambda *args: None)
        with pytest.raises(tk.MismatchError, match="stray"):
            tk.load_into(target, file_of({**mlp().state_dict(), "stray": torch.ones(1)}))
        assert_same_weights(mlp(1), target)

    def test_versions_decide_about_old_batch_norms(self):
        weights = nn.DataParallel(mlp()).state_dict()
        del weights["module.1.num_batches_tracked"]
        tk.load_into(mlp(1), file_of(collections.OrderedDict(weights)))
        with pytest.raises(tk.MismatchError, match="num_batches_tracked"):
            tk.load_into(mlp(1), file_of(weights))

    @pytest.mark.filterwarnings("ignore")
    @pytest.mark.parametrize(
        "name", ["dynamic_quantized", "spectral_norm", "weight_norm", "pruned"]
    )
    def test_modules_that_load_in_their_own_way(self, name):
        source, target = zoo.CASES[f"module/{name}"](), zoo.CASES[f"module/{name}"]()
        for parameter in target.parameters():
            parameter.data.zero_()
        tk.load_into(target, file_of(source.state_dict()))
        assert_same_weights(source, target)

    def test_a_lazy_module(self):
        source, target = nn.Linear(3, 2), nn.LazyLinear(2)
        tk.load_into(target, file_of(source.state_dict()))
        assert_same_weights(source, target)

    def test_a_gibibyte_takes_no_second_copy(self, path):
        model = nn.Sequential(
            *(nn.Linear(8192, 8192, bias=False) for _ in range(4)), nn.BatchNorm1d(2)
        )
        tk.save(model.state_dict(), path)
        before = tk.digest(model)
        model[3].weight.data.zero_()
        growth = peak_growth(lambda: tk.load_into(model, path))
        print(f"load_into of 1 GiB raised peak memory by {growth / MIB:.0f} MiB")
        assert growth < 64 * MIB
        assert tk.digest(model) == before
