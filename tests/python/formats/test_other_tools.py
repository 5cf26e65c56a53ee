"""Files of NumPy, PEFT and other tools, and checkpoints that have been packed or unpacked."""

import io
import json
import pickle
import struct
import tarfile
import zipfile

import joblib
import numpy as np
import peft
import pytest
import safetensors.numpy
import torch
import transformers
from torch import nn

import tensorkeep as tk
import zoo
from support import Reduces, flip_bit, loaded, record_offset, rezip, run_python, saved

GRID = np.arange(24, dtype="f4").reshape(2, 3, 4)
ARRAYS = {
    "c": GRID,
    "fortran": np.asfortranarray(GRID),
    "strided": GRID[:, ::2, ::-1],
    "big": GRID.astype(">i2"),
    "scalar": np.array(True),
    "empty": np.ones((0, 3), "c8"),
}
WEIGHTS = nn.Linear(2, 3).state_dict()


def assert_arrays(found):
    assert list(found) == list(ARRAYS)
    for name, array in ARRAYS.items():
        assert type(found[name]) is np.ndarray and found[name].flags.writeable
        np.testing.assert_array_equal(found[name], array.astype(array.dtype.name), strict=True)


@pytest.mark.parametrize(
    "write",
    [
        lambda file: np.savez(file, **ARRAYS),
        lambda file: np.savez_compressed(file, **ARRAYS),
        lambda file: pickle.dump(ARRAYS, file, 2),
        lambda file: pickle.dump(ARRAYS, file, 5),
        lambda file: torch.save(ARRAYS, file),
        lambda file: tk.save(ARRAYS, file),
        lambda file: tk.save(ARRAYS, file, format="safetensors"),
    ],
)
def test_arrays_load_and_count_as_weights(write, path):
    with open(path, "wb") as file:
        write(file)
    assert_arrays(tk.load(path))
    assert tk.digest(tk.load(path)) == tk.digest(ARRAYS) and tk.verify(path)
    assert tk.load_state_dict(path)["strided"].tolist() == ARRAYS["strided"].tolist()
    assert tk.open(path).slice("fortran")[1, :, 2].tolist() == GRID[1, :, 2].tolist()


def test_stock_readers_get_the_arrays(tmp_path):
    assert_arrays(torch.load(io.BytesIO(saved(ARRAYS)), weights_only=False))
    tk.save(ARRAYS, tmp_path / "a.safetensors")
    found = safetensors.numpy.load_file(tmp_path / "a.safetensors")
    assert_arrays({name: found[name].copy() for name in ARRAYS})


def test_one_array_needs_no_torch(tmp_path):
    np.save(tmp_path / "a.npy", GRID.T)
    script = """
        import sys
        sys.modules["torch"] = None
        import tensorkeep as tk
        print(tk.load(sys.argv[1]).tolist())
    """
    assert run_python(script, tmp_path / "a.npy") == str(GRID.T.tolist())


def test_an_npz_is_verified_and_its_pickles_are_not_run(tmp_path):
    file = tmp_path / "a.npz"
    np.savez(file, w=GRID, names=np.array(["a", "bc"]))
    assert tk.load(file)["names"].tolist() == ["a", "bc"]
    flip_bit(file, record_offset(file, "w.npy") + 140)
    with pytest.raises(tk.CorruptError):
        tk.load(file)
    np.savez(file, w=GRID, code=np.array([Reduces(print, ("run",))]))
    with pytest.raises(tk.UntrustedError, match="print"):
        tk.load(file)
    assert list(tk.open(file)) == ["w"]


def pack(path, members, kind):
    if kind.startswith("zip"):
        method = zipfile.ZIP_DEFLATED if kind == "zip deflated" else zipfile.ZIP_STORED
        with zipfile.ZipFile(path, "w", method) as archive:
            for name, content in members.items():
                archive.writestr(name, content)
        return
    with tarfile.open(path, "w:gz" if kind == "tgz" else "w") as tar:
        for name, content in members.items():
            entry = tarfile.TarInfo(f"./{name}")
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))


@pytest.mark.parametrize("kind", ["zip", "zip deflated", "tar", "tgz"])
def test_checkpoints_inside_an_archive(kind, path):
    policy, optimizer = saved(WEIGHTS, torch.save), zoo.CASES["checkpoint/adamw"]()
    pack(path, {"model_config.yaml": b"a: 1", "model_weights.ckpt": policy}, kind)
    zoo.assert_same(WEIGHTS, tk.load(path))

    members = {"data": b"{}", "policy.pth": policy, "policy.optimizer.pth": saved(optimizer)}
    pack(path, members | {"pytorch_variables.pth": saved({})}, kind)
    zoo.assert_same(optimizer, tk.load(path)["policy.optimizer"])
    zoo.assert_same(WEIGHTS, tk.load_state_dict(path))
    assert tk.verify(path)


def test_an_unzipped_checkpoint(tmp_path):
    zipfile.ZipFile(io.BytesIO(saved(WEIGHTS, torch.save))).extractall(tmp_path)
    for folder in (tmp_path, tmp_path / "archive"):
        zoo.assert_same(WEIGHTS, tk.load(folder))


def test_a_peft_folder_fills_the_model_that_it_came_from(tmp_path):
    def adapted(seed):
        torch.manual_seed(0)
        base = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
        torch.manual_seed(seed)
        config = peft.LoraConfig(
            target_modules=["0"], modules_to_save=["1"], init_lora_weights=False
        )
        return peft.get_peft_model(base, config)

    tuned, fresh, inputs = adapted(1), adapted(2), torch.rand(3, 4)
    nn.init.normal_(tuned.base_model.model[1].modules_to_save["default"].weight)
    tuned.save_pretrained(tmp_path)
    assert tk.load_into(fresh, tmp_path, strict=False).unexpected_keys == []
    assert torch.equal(fresh(inputs), tuned(inputs))


def safetensors_with_a_new_dtype():
    entries = {
        "new": {"dtype": "F3_FUTURE", "shape": [8], "data_offsets": [0, 4]},
        "old": {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]},
    }
    header = json.dumps(entries).encode()
    return struct.pack("<Q", len(header)) + header + struct.pack("<2f", 0, 1)


def torch_file_with_a_new_dtype():
    data = saved({"new": torch.ones(8, dtype=torch.uint16), "old": torch.ones(1)}, torch.save)
    return rezip(data, lambda name, content: content.replace(b"\nuint16\n", b"\nfuture\n"))


@pytest.mark.parametrize("make", [safetensors_with_a_new_dtype, torch_file_with_a_new_dtype])
def test_an_unknown_dtype_costs_that_tensor_alone(make, path):
    path.write_bytes(make())
    file = tk.open(path)
    assert file["old"] == 1 and "future" in file.info("new").dtype.lower()
    assert list(tk.load_state_dict(path, exclude="new")) == ["old"] and tk.verify(path)
    for read in (
        tk.load,
        tk.load_state_dict,
        lambda _: file["new"],
        lambda _: file.slice("new")[0],
    ):
        with pytest.raises(tk.FormatError, match=r"(?i)future"):
            read(path)
    with pytest.raises(tk.Error, match=r"(?i)future"):
        tk.convert(path, path.with_suffix(".safetensors"))


@pytest.mark.parametrize("compress", [0, 3, "lzma"])
def test_joblib_is_named(compress, path):
    joblib.dump({"mean": GRID}, path, compress)
    with pytest.raises(tk.FormatError, match=r"joblib|compressed"):
        tk.open(path)


class OwnAttributes(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


def test_a_dict_that_is_its_own_attributes():
    back = loaded(saved(OwnAttributes(gain=2), torch.save), trusted=[OwnAttributes])
    back["added"] = 3
    assert (back.gain, back.added) == (2, 3)


def test_a_parameter_of_torch_0_3():
    old = Reduces(nn.Parameter, (torch.ones(2),), (False, False, None))
    back = loaded(saved(old, torch.save))
    assert type(back) is nn.Parameter and not back.requires_grad


@pytest.mark.parametrize("dtype", [torch.uint1, torch.uint4, torch.int3, torch.int7])
def test_sub_byte_dtypes(dtype):
    data = saved(torch.arange(3, dtype=torch.uint8).view(dtype))
    for back in (loaded(data), torch.load(io.BytesIO(data))):
        assert back.dtype == dtype and back.view(torch.uint8).tolist() == [0, 1, 2]


def test_structured_arrays_and_tensors_inside_numpys_files(tmp_path):
    fields = [("größe", ">i2"), ("pair", "f4", (2,)), ("inner", [("text", "U2")])]
    records = np.ones(2, np.dtype(fields, align=True))
    np.savez(tmp_path / "a.npz", records=records, long=np.ones(2, "g"), held={"w": torch.ones(2)})
    back = tk.load(tmp_path / "a.npz")
    np.testing.assert_array_equal(back["records"], records, strict=True)
    assert back["long"].dtype == "g" and back["held"].item()["w"].tolist() == [1, 1]


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_an_archives_checkpoints_are_known_by_their_content(kind, path):
    members = {"data.pkl": pickle.dumps(["words"]), "ema.pt": saved(WEIGHTS), "step-5": saved(2)}
    pack(path, {f"run/{name}": content for name, content in members.items()}, kind)
    assert list(tk.load(path)) == ["run/ema", "run/step-5"]


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_a_verification_covers_what_a_load_leaves_in_an_archive(kind, path):
    moments = torch.rand(9)
    model = {"config.json": b"{}", "model.safetensors": saved(WEIGHTS, format="safetensors")}
    pack(path, model | {"optimizer.pt": saved(moments)}, kind)
    assert tk.verify(path)
    flip_bit(path, path.read_bytes().index(moments.numpy().tobytes()))
    assert tk.verify(path).damage[0]["names"][0].endswith("optimizer.pt")
    zoo.assert_same(WEIGHTS, tk.load(path))


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(target_modules=["c_fc"], use_dora=True, fan_in_fan_out=True),
        peft.LoraConfig(target_modules=["c_fc"], trainable_token_indices=[1], fan_in_fan_out=True),
        peft.IA3Config(target_modules=["c_fc"], feedforward_modules=[], fan_in_fan_out=True),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
    ids=["dora", "tokens", "ia3", "prompt"],
)
def test_other_kinds_of_adapter(config, tmp_path):
    def adapted():
        torch.manual_seed(0)
        sizes = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=9)
        return peft.get_peft_model(transformers.GPT2LMHeadModel(sizes), config).eval()

    tuned, fresh, tokens = adapted(), adapted(), torch.tensor([[1, 2]])
    for parameter in filter(lambda p: p.requires_grad, tuned.parameters()):
        nn.init.normal_(parameter)
    tuned.save_pretrained(tmp_path)
    assert tk.load_into(fresh, tmp_path, strict=False).unexpected_keys == []
    assert torch.equal(fresh(tokens).logits, tuned(tokens).logits)
    with pytest.raises(OSError, match="adapter_model"):
        tk.save(WEIGHTS, tmp_path, max_shard_size="1GB")
