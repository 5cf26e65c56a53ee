"""Every case of the zoo, through our files and torch's."""

import contextlib
import importlib.util
import io
import pickle

import pytest
import safetensors
import torch

import tensorkeep as tk
import zoo
from support import loaded, run_command, saved

pytestmark = pytest.mark.filterwarnings("ignore")

NEEDS_TRUST = {
    "module/compiled",
    "module/custom_state",
    "module/dynamic_quantized",
    "module/dynamic_quantized_lstm",
    "module/fx_graph",
    "module/hooks",
    "checkpoint/hf_training_arguments",
}
UNMAPPABLE = {"module/custom_state", "module/dynamic_quantized", "module/dynamic_quantized_lstm"}
VALUES = [name for name in zoo.CASES if name.startswith(("tensor/", "data/"))]
MODULES = [name for name in zoo.CASES if name.startswith("module/")]


def build(name):
    if ("torchvision" in name or "timm" in name) and not importlib.util.find_spec("timm"):
        pytest.skip("runs in the environment of `make test-vision`")
    return zoo.CASES[name]()


def load_trusting_only_if_listed(name, data):
    if name not in NEEDS_TRUST:
        return loaded(data)
    with pytest.raises(tk.UntrustedError) as refused:
        loaded(data)
    return loaded(data, trusted=refused.value.names)


@pytest.mark.parametrize("save", [tk.save, torch.save], ids=["ours", "torch"])
@pytest.mark.parametrize("name", zoo.CASES)
def test_we_load(name, save):
    value = build(name)
    zoo.assert_same(value, load_trusting_only_if_listed(name, saved(value, save)))


@pytest.mark.parametrize("name", zoo.CASES)
def test_as_safetensors(name, tmp_path):
    value, path = build(name), tmp_path / "value.safetensors"
    tk.save(value, path)
    assert path.read_bytes() == saved(value, format="safetensors")
    zoo.assert_same(value, load_trusting_only_if_listed(name, path.read_bytes()))
    assert run_command("verify", path).returncode == 0

    # Stock safetensors reads the right values under every name that it sees.
    with safetensors.safe_open(path, "pt") as stock, tk.open(path) as ours:
        assert stock.metadata()["format"] == "pt"
        for key in stock.keys():  # noqa: SIM118
            tensor = stock.get_tensor(key)
            if key in ours:
                assert tk.digest(tensor) == tk.digest(ours[key])


@pytest.mark.parametrize("name", zoo.CASES)
def test_torch_loads_ours(name, path):
    value = build(name)
    tk.save(value, path)
    zoo.assert_same(value, torch.load(path, weights_only=False))
    zoo.assert_same(value, torch.load(path, weights_only=False, mmap=True))
    try:
        torch.load(io.BytesIO(saved(value, torch.save)))
    except pickle.UnpicklingError:
        return
    zoo.assert_same(value, torch.load(path))


@pytest.mark.parametrize("name", [name for name in VALUES if name.startswith("tensor/")])
def test_torch_files_keep_their_exact_storages(name, path):
    value = build(name)
    torch.save(value, path)
    zoo.assert_same(value, tk.load(path), exact_storage=True)
    zoo.assert_same(value, tk.load(path, mmap=True), exact_storage=True)


@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("as_zip", [True, False], ids=["zip", "legacy"])
def test_every_protocol_and_container(protocol, as_zip):
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": as_zip}
    for name in [*VALUES, "module/mlp", "module/lstm", "module/lazy", "module/lightning"]:
        value = build(name)
        try:
            data = saved(value, torch.save, **options)
        except TypeError:  # Old protocols cannot pickle classes with slots.
            assert protocol == 1
            continue
        with note(name):
            zoo.assert_same(value, loaded(data))


@pytest.mark.parametrize("protocol", [0, 1, 2, 3, 4, 5])
def test_plain_pickles(protocol):
    names = [name for name in VALUES if name.startswith("data/")]
    for name in [*names, "tensor/transposed", "tensor/sparse_coo", "module/mlp"]:
        value = build(name)
        with note(name):
            zoo.assert_same(value, loaded(pickle.dumps(value, protocol)))


@pytest.mark.parametrize("name", zoo.CASES)
def test_untrusted_values_save_back_unchanged(name):
    value = build(name)
    data = saved(value)
    kept = loaded(data, unknown="keep", weights_only=True)
    zoo.assert_same(value, torch.load(io.BytesIO(saved(kept)), weights_only=False))


@pytest.mark.parametrize("name", VALUES)
def test_digest_survives_a_round_trip(name):
    value = build(name)
    if name == "tensor/untyped_storage":
        value = torch.TypedStorage(wrap_storage=value, dtype=torch.uint8)
    assert tk.digest(loaded(saved(value))) == tk.digest(value)


@pytest.mark.parametrize("save", [tk.save, torch.save], ids=["ours", "torch"])
@pytest.mark.parametrize("name", MODULES)
def test_state_dict_of_a_whole_module(name, save):
    module = build(name)
    file = io.BytesIO(saved(module, save))
    if name in UNMAPPABLE:
        with pytest.raises(tk.FormatError, match="only its class"):
            tk.load_state_dict(file)
    else:
        zoo.assert_same(dict(module.state_dict()), dict(tk.load_state_dict(file)))


@contextlib.contextmanager
def note(text):
    try:
        yield
    except Exception as error:
        error.add_note(text)
        raise
