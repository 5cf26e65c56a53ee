"""The kinds of file that people have."""

import argparse
import collections
import datetime
import gzip
import io
import os
import pathlib
import pickle
import tarfile
import threading
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

import tensorkeep as tk
import zoo
from support import MIB, Reduces, loaded, rezip, run_python, saved

LEGACY = {"_use_new_zipfile_serialization": False}


def sample():
    return {"w": torch.arange(12.0).reshape(3, 4).t(), "n": torch.arange(5, dtype=torch.int16)}


def test_values_found_next_to_weights():
    value = {"lr": np.float64(0.1), "args": argparse.Namespace(x=1), "out": pathlib.Path("runs")}
    data = saved(value, torch.save)
    zoo.assert_same(value, loaded(data))
    numpy1 = rezip(data, lambda _, content: content.replace(b"numpy._core", b"numpy.core"))
    assert b"numpy.core" in numpy1
    zoo.assert_same(value, loaded(numpy1))


@pytest.mark.parametrize(
    "value",
    [
        np.array(["2024-02-29"], dtype="M8[D]"),
        np.array([1], dtype="m8[5s]"),
        np.zeros(2, dtype=[("a", "i1"), ("b", "f8", (2,)), ("c", "O")]),
        np.zeros(2, dtype=np.dtype([("a", "i1"), ("b", "f8")], align=True)),
        np.rec.array([(1, 2.0)], dtype=[("a", "i4"), ("b", "f4")]),
        np.array([b"ab"]),
        np.array(3.0),
        np.empty((0, 3)),
        np.zeros((2, 3, 4)).transpose(1, 0, 2),
        np.str_(""),
        np.str_("é"),
        np.datetime64("2024-02-29"),
        np.complex64(1j),
        np.dtype("f2"),
        np.float32,
    ],
    ids=repr,
)
@pytest.mark.parametrize("protocol", [2, 5])
def test_numpy_values(value, protocol):
    data = pickle.dumps(value, protocol)
    zoo.assert_same(pickle.loads(data), loaded(data))


def test_a_windows_path_loads_as_a_pure_one():
    data = pickle.dumps(pathlib.PureWindowsPath("C:/runs"), 2).replace(b"PureWin", b"Win")
    assert loaded(data) == pathlib.PureWindowsPath("C:/runs")


def test_python2_strings():
    assert loaded(b"\x80\x02U\x03abc.") == "abc"
    assert loaded(b"\x80\x02U\x02\xc3\xa9.") == "é"
    assert loaded(b"\x80\x02U\x02\xff\x00.") == b"\xff\x00"
    assert loaded(b"S'a\\n\\'\\x41'\np0\n.") == "a\n'A"
    ordered = b"ccollections\nOrderedDict\n((l(lS'b'\naI1\naa(lS'a'\naL2L\naatR."
    assert loaded(ordered) == collections.OrderedDict(b=1, a=2)
    date = b"\x80\x02cdatetime\ndate\nU\x04\x07\xe8\x02\x1d\x85R."
    assert loaded(date) == datetime.date(2024, 2, 29)


def test_tensors_and_parameters_from_before_torch_0_4():
    storage = torch.arange(4.0)._typed_storage()
    tensor = Reduces(torch.FloatTensor, (), (storage, 1, (3,), (1,)))
    parameter = Reduces(nn.Parameter, (), (tensor, None, None, True, False))
    result = loaded(saved(parameter, torch.save, **LEGACY))
    zoo.assert_same(nn.Parameter(torch.tensor([1.0, 2.0, 3.0])), result)


def test_deflated_records(path):
    value = sample() | {"large": torch.arange(3 * MIB, dtype=torch.int32)}
    path.write_bytes(rezip(saved(value), compression=zipfile.ZIP_DEFLATED))
    zoo.assert_same(value, tk.load(path))
    zoo.assert_same(value, tk.load(path, mmap=True))


@pytest.mark.parametrize("dtype", ["int16", "float32", "float64", "complex64", "uint32", "uint8"])
def test_big_endian_files(dtype):
    values = np.arange(1, 7).astype(dtype)

    def as_big_endian(name, content):
        if name.endswith("data/0"):
            return values.byteswap().tobytes()
        return b"big" if name.endswith("byteorder") else content

    tensor = torch.from_numpy(values)
    zoo.assert_same(tensor, loaded(rezip(saved(tensor, torch.save), as_big_endian)))


def test_a_zip_that_was_unpacked_and_packed_again():
    repacked = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(saved(sample()))) as old, zipfile.ZipFile(repacked, "w") as new:
        new.comment = b"packed by hand"
        new.writestr("__MACOSX/archive/._data.pkl", "")
        new.mkdir("archive")
        for name in reversed(old.namelist()):
            new.writestr(name, old.read(name))
    zoo.assert_same(sample(), loaded(repacked.getvalue()))


def test_a_file_saved_without_crcs():
    torch.serialization.set_crc32_options(False)
    try:
        data = saved(sample(), torch.save)
    finally:
        torch.serialization.set_crc32_options(True)
    zoo.assert_same(sample(), loaded(data))


@pytest.mark.filterwarnings("ignore")
def test_torchscript(path):
    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.Sequential(nn.BatchNorm2d(2))).eval()
    torch.jit.script(model).save(path)
    zoo.assert_same(dict(model.state_dict()), dict(tk.load_state_dict(path)))
    with tk.open(path) as tensors:
        assert list(tensors) == list(model.state_dict())
    with pytest.raises(tk.FormatError, match="TorchScript"):
        tk.load(path)

    linear = nn.Linear(3, 2).eval()
    torch.jit.freeze(torch.jit.script(linear)).save(path)
    with tk.open(path) as tensors:
        assert any(torch.equal(linear.bias, tensor) for tensor in tensors.values())


def tar_archive():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for name in ("sys_info", "pickle", "tensors", "storages"):
            archive.addfile(tarfile.TarInfo(name))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "explanation"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS"),
        (b"\n<!DOCTYPE html><html>404</html>", "HTML"),
        (b"Entry not found", "not a checkpoint"),
        (b'{"error": "not found"}', "not a checkpoint"),
        (bytes(4096), "zeros"),
        (gzip.compress(b"x", mtime=0), "gzip"),
        (tar_archive(), "tar format of torch from before 2017"),
        (b"GGUF\3\0\0\0" + bytes(16), "GGUF"),
        (b"\x89HDF\r\n\x1a\n" + bytes(16), "HDF5"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_checkpoint_is_named(path, content, explanation):
    path.write_bytes(content)
    with pytest.raises(tk.FormatError, match=explanation) as refused:
        tk.load(path)
    assert str(refused.value).startswith(str(path))


def test_content_decides_not_the_suffix(tmp_path):
    torch.save(sample(), tmp_path / "model.safetensors")
    zoo.assert_same(sample(), tk.load(tmp_path / "model.safetensors"))


def test_operating_system_errors_stay_what_they_are(tmp_path):
    with pytest.raises(FileNotFoundError) as missing:
        tk.load(tmp_path / "absent.pt")
    assert missing.value.filename == str(tmp_path / "absent.pt")
    with pytest.raises(IsADirectoryError):
        tk.load(tmp_path)


def test_file_objects_are_read_from_where_they_stand():
    stream = io.BytesIO(
        b"head" + saved(1, torch.save, **LEGACY) + saved(sample(), torch.save, **LEGACY) + saved(3)
    )
    stream.seek(4)
    assert tk.load(stream) == 1
    zoo.assert_same(sample(), tk.load(stream))
    assert tk.load(stream) == 3


def test_compressing_file_objects(path):
    with gzip.open(path, "wb") as file:
        tk.save(sample(), file)
    with gzip.open(path) as file:
        zoo.assert_same(sample(), tk.load(file))


@pytest.mark.parametrize("as_object", [True, False])
def test_pipes(path, as_object):
    value = {"large": torch.arange(2 * MIB)}
    os.mkfifo(path)
    writer = threading.Thread(target=tk.save, args=(value, path))
    writer.start()
    if as_object:
        with open(path, "rb", buffering=0) as pipe:
            result = tk.load(pipe)
    else:
        result = tk.load(path)
    writer.join()
    zoo.assert_same(value, result)


def test_text_mode_is_explained(path):
    with open(path, "w+") as file:
        with pytest.raises(TypeError, match="'wb'"):
            tk.save(1, file)
        with pytest.raises(TypeError, match="'rb'"):
            tk.load(file)


def test_tensors_come_back_ordinary(path):
    tk.save({"a": torch.ones(MIB), "b": torch.ones(3)}, path)
    result = tk.load(path)
    assert result["a"].untyped_storage().nbytes() == 4 * MIB
    assert result["a"].resize_(2 * MIB)[MIB - 1] == 1
    assert result["b"].share_memory_().is_shared()


def test_a_default_device_does_not_leak_in(path):
    tk.save(zoo.CASES["tensor/views"](), path)
    with torch.device("meta"):
        result = tk.load(path)
    zoo.assert_same(zoo.CASES["tensor/views"](), result)


def test_mapped_tensors_are_mapped_and_private(path):
    tk.save({"w": torch.ones(MIB)}, path)
    mapped = tk.load(path, mmap=True)["w"]
    assert str(path) in pathlib.Path("/proc/self/maps").read_text()
    mapped.zero_()
    assert tk.load(path)["w"].all()


def test_unsorted_sparse_indices_as_scipy_leaves_them():
    tensor = torch.sparse_csr_tensor([0, 2], [2, 0], [1.0, 2.0], (1, 3), check_invariants=False)
    zoo.assert_same(tensor, loaded(saved(tensor, torch.save)))


class TestOpen:
    def test_names(self, path):
        weight = torch.ones(2)
        shared = {"w": weight}
        tk.save({"a": shared, "b": shared, "list": [weight], 3: weight, "3": weight, "n": 1}, path)
        with tk.open(path) as tensors:
            assert list(tensors) == ["a.w", "b.w", "list.0", "3", "3#2"]
            assert "n" not in tensors
            with pytest.raises(KeyError):
                tensors["n"]
        with pytest.raises(ValueError, match="closed"):
            tensors["a.w"]

    def test_a_module_has_its_state_dict_names(self, path):
        model = zoo.CASES["module/tied"]()
        torch.save(model, path)
        with tk.open(path) as tensors:
            assert set(tensors) == {*model.state_dict(), "cache"}
            zoo.assert_same(model.head.weight.detach(), tensors["head.weight"])

    def test_only_what_is_asked_for_is_read(self):
        class Counting(io.BytesIO):
            count = 0

            def read(self, size):
                self.count += size
                return super().read(size)

        base = torch.arange(16.0 * MIB)
        file = Counting(saved({"all": base, "part": base[5 * MIB : 5 * MIB + 10]}))
        with tk.open(file) as tensors:
            assert torch.equal(tensors["part"], base[5 * MIB : 5 * MIB + 10])
        assert file.count < 5 * MIB

    def test_a_replaced_file_is_still_read_whole(self, path):
        tk.save({"w": torch.ones(3)}, path)
        with tk.open(path) as tensors:
            tk.save({"w": torch.zeros(3)}, path)
            assert tensors["w"].all()


def test_without_torch(path):
    tk.save({"w": torch.ones(1)}, path)
    script = """
        import io, sys
        import tensorkeep as tk
        assert "torch" not in sys.modules and "numpy" not in sys.modules
        sys.modules["torch"] = None
        buffer = io.BytesIO()
        tk.save({"a": [1, 2j]}, buffer)
        buffer.seek(0)
        print(tk.load(buffer), list(tk.open(sys.argv[1])))
        try:
            tk.load(sys.argv[1])
        except ImportError as error:
            print(error)
    """
    assert run_python(script, path).splitlines() == [
        "{'a': [1, 2j]} ['w']",
        "the file holds tensors, so install torch",
    ]
