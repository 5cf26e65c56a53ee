"""What docs/switching.md says of torch's keywords, settings and exceptions."""

import datetime
import io
import mmap
import os
import pickle
import struct
import tempfile
import types
import zipfile

import dill
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as stock_dcp
from torch import nn, serialization
from torch.utils.serialization import config

import tensorkeep as tk
import tensorkeep.dcp
import zoo
from support import Reduces, loaded, rezip, run_python, saved


class Settings:
    def __setstate__(self, state):
        self.__dict__.update(state, is_restored=True)


def settings():
    value = Settings()
    value.rate = 3
    return value


def test_the_legacy_format_is_written_on_request(path):
    base = torch.arange(6.0)
    value = {"view": base[2:], "base": base, "half": torch.ones(2).half(), "array": np.ones(2)}
    tk.save(value, path, pickle, 4, False)
    assert not zipfile.is_zipfile(path)
    for back in (torch.load(path, weights_only=False), tk.load(path)):
        zoo.assert_same(value, back)


def test_a_pickle_of_code_is_taken_unless_its_code_is_needed(tmp_path):
    data = saved(nn.Linear(1, 1), pickle_module=dill)
    assert type(loaded(data, None, dill)) is nn.Linear
    script = """
        import dill, sys, torch, tensorkeep as tk
        class Net(torch.nn.Linear): pass
        torch.save(Net(1, 1), sys.argv[1], pickle_module=dill)
        assert type(tk.load(sys.argv[1], pickle_module=dill)) is Net
        try:
            tk.save(Net(1, 1), sys.argv[1], pickle_module=dill)
        except tk.UnsavableError as error:
            print(error)
    """
    assert "would store the code of Net" in run_python(script, tmp_path / "net.pt")


def test_a_pickle_module_of_ones_own_is_refused():
    custom = types.SimpleNamespace(__name__="mine", Unpickler=pickle.Unpickler)
    with pytest.raises(ValueError, match="rename="):
        loaded(saved(1), pickle_module=custom)
    with pytest.raises(ValueError, match="pickle_module"):
        saved(1, pickle_module=custom)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["a", b"\xe9", "é"]),
        ({"encoding": "latin1"}, ["a", "é", "Ã©"]),
        ({"encoding": "bytes"}, [b"a", b"\xe9", b"\xc3\xa9"]),
        ({"encoding": "ascii", "errors": "ignore"}, ["a", "", ""]),
    ],
)
def test_the_encoding_of_python_2(options, expected):
    data = b"\x80\x02](U\x01aU\x01\xe9U\x02\xc3\xa9e."
    assert loaded(data, **options) == expected
    if options:
        assert pickle.loads(data, **options) == expected


def test_an_encoding_leaves_packed_data_alone():
    day = b"\x80\x02cdatetime\ndate\nU\x04\x07\xe1\x01\x02\x85R."
    assert str(loaded(day, encoding="latin1")) == "2017-01-02"


def test_safe_globals_are_trusted_while_they_last():
    data = saved({"model": {"w": torch.ones(1), "_extra_state": settings()}})
    with serialization.safe_globals([Settings]):
        assert loaded(data, weights_only=True)["model"]["_extra_state"].is_restored
        assert tk.load_state_dict(io.BytesIO(data))["_extra_state"].rate == 3
    with serialization.safe_globals([(types.SimpleNamespace, f"{__name__}.Settings")]):
        assert loaded(data)["model"]["_extra_state"] == types.SimpleNamespace(rate=3)
    with pytest.raises(tk.UntrustedError):
        loaded(data)


@pytest.mark.parametrize("value", [os.execv, Reduces(getattr, (nn.Linear, "__init__"))])
def test_safe_globals_do_not_open_every_door(value):
    with serialization.safe_globals([os.execv, getattr]), pytest.raises(tk.UntrustedError):
        loaded(saved(value, torch.save))


def test_the_environment_can_force_weights_only(monkeypatch):
    data = saved(nn.Linear(1, 1))
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "yes")
    with pytest.raises(tk.UntrustedError, match="TORCH_FORCE_WEIGHTS_ONLY_LOAD"):
        loaded(data, weights_only=False, trusted=[nn.Linear])
    assert list(tk.load_state_dict(io.BytesIO(data))) == ["weight", "bias"]


def test_the_default_byte_order_is_for_files_that_state_none():
    def as_big_endian(name, content):
        if name.endswith("byteorder"):
            return None
        return struct.pack(">2f", 1, 2) if name.endswith("data/0") else content

    stated = saved(torch.tensor([1.0, 2.0]), torch.save)
    with config.patch({"load.endianness": serialization.LoadEndianness.BIG}):
        assert loaded(rezip(stated, as_big_endian)).tolist() == loaded(stated).tolist() == [1, 2]


def test_settings_with_no_safe_meaning_are_refused(path):
    tk.save(torch.ones(1), path)
    with serialization.skip_data():
        for call in (lambda: tk.save(torch.zeros(1), path), lambda: tk.load(path)):
            with pytest.raises(ValueError, match="skip_data"):
                call()
    with serialization.set_default_mmap_options(mmap.MAP_SHARED):
        assert tk.load(path) == 1
        with pytest.raises(ValueError, match="MAP_SHARED"):
            tk.load(path, mmap=True)


@pytest.mark.parametrize(
    "data",
    [b"", b"no checkpoint", saved(torch.ones(99))[:-99], saved(settings())],
    ids=["empty", "foreign", "truncated", "untrusted"],
)
def test_a_handler_for_torchs_error_catches_ours(data):
    with pytest.raises((EOFError, RuntimeError, pickle.UnpicklingError)) as theirs:
        torch.load(io.BytesIO(data))
    with pytest.raises(theirs.type) as ours:
        loaded(data)
    assert isinstance(ours.value, tk.Error) and isinstance(ours.value, EOFError) == (not data)
    assert type(pickle.loads(pickle.dumps(ours.value))) is ours.type


@pytest.mark.filterwarnings("ignore")
def test_the_keywords_of_the_distributed_writer(tmp_path):
    def save(value, **options):
        writer = tensorkeep.dcp.FileSystemWriter(tmp_path, True, thread_count=4, **options)
        stock_dcp.save({"w": torch.full((2,), value)}, storage_writer=writer)

    save(1.0, overwrite=False)
    with pytest.raises(stock_dcp.CheckpointException, match="overwrite=False"):
        save(2.0, overwrite=False)
    with pytest.raises(ValueError, match="_extensions"):
        save(2.0, _extensions=[object()])
    assert tk.load(tmp_path)["w"].tolist() == [1, 1]


def test_a_temporary_file_that_is_open_gets_the_save():
    with tempfile.NamedTemporaryFile() as file:
        tk.save(torch.ones(1), file.name)
        assert torch.load(file) == 1


def test_a_repeated_hour_is_kept():
    moment = datetime.datetime(2023, 10, 29, 2, 30, fold=1)
    assert loaded(saved(moment)).fold == 1
