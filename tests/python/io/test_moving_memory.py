"""A save is right, or an error, whatever another thread does to a tensor's memory."""

import signal
import subprocess
import threading

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import tensorkeep as tk
from support import MIB, Meddling, loaded, python_command, run_python

MOVES = {
    "share_memory_": lambda tensor: tensor.share_memory_(),
    "resize_": lambda tensor: tensor.resize_(2 * len(tensor)).resize_(len(tensor) // 2),
    "the storage's resize_": lambda tensor: tensor.untyped_storage().resize_(2 * tensor.nbytes),
}


@pytest.mark.parametrize("format", ["torch", "safetensors"])
@pytest.mark.parametrize("move", MOVES)
def test_memory_that_moves_is_followed(move, format):
    tensors = [torch.rand(size) for size in (10 * MIB, 10 * MIB, 25_000, 10)]
    expected = [tensor.clone() for tensor in tensors]

    def meddle():
        for tensor in tensors:
            MOVES[move](tensor)
            torch.full_like(tensor, -1)  # It may get the memory that was freed.

    file = Meddling(meddle)
    tk.save(tensors, file, format=format)
    assert all(map(torch.equal, loaded(file.getvalue()), expected))


@pytest.mark.parametrize("size", [0, 64])
def test_memory_that_is_freed_is_an_error(size):
    tensor = torch.rand(10 * MIB)
    with pytest.raises(tk.UnsavableError, match="freed or cut short"):
        tk.save(tensor, Meddling(lambda: tensor.untyped_storage().resize_(size)))


@pytest.mark.parametrize("target", ["value.pt", "value.safetensors", "store", "digest"])
def test_memory_that_is_unmapped_in_the_middle_of_a_copy(target, tmp_path):
    tensor = torch.rand(12 * MIB)
    value, expected = tensor.view(3072, -1).t(), tensor.clone().view(3072, -1).t()
    done = threading.Event()

    def keep_moving():
        alias = tensor.view(-1)
        while not done.is_set():
            alias.resize_(len(alias) + 1024)

    mover = threading.Thread(target=keep_moving)
    mover.start()
    try:
        for step in range(5):
            if target == "digest":
                assert tk.digest(value) == tk.digest(expected)
                continue
            if target == "store":
                tk.Store(tmp_path / target).save(step, value, background=step % 2)
            else:
                tk.save(value, tmp_path / target)
            assert torch.equal(tk.load(tmp_path / target), expected)
    finally:
        done.set()
        mover.join()


def test_a_tensor_mapped_from_a_truncated_file_leaves_the_old_file(path, tmp_path):
    script = """
        import os, sys, torch, tensorkeep as tk
        source, target = sys.argv[1:]
        torch.save(torch.ones(1 << 20), source)
        mapped = torch.load(source, mmap=True)
        os.truncate(source, 0)
        try:
            tk.save(mapped, target)
        except tk.UnsavableError as error:
            print(error)
    """
    tk.save("old", path)
    assert "truncated" in run_python(script, tmp_path / "source", path)
    assert tk.load(path) == "old"


def test_a_crash_elsewhere_still_reaches_its_handler():
    script = """
        import ctypes, faulthandler, io, torch, tensorkeep as tk
        class Crashing(io.BytesIO):
            def write(self, data):
                ctypes.string_at(8, 1)
        faulthandler.enable()
        tk.save(torch.ones(2), Crashing())
    """
    result = subprocess.run(python_command(script), capture_output=True, text=True, timeout=120)
    assert result.returncode == -signal.SIGSEGV and "Fatal Python error" in result.stderr


def test_fake_tensors_are_refused(path):
    tk.save(nn.Linear(2, 2).state_dict(), path)
    real, mode = nn.Linear(2, 2).half(), FakeTensorMode(allow_non_fake_inputs=True)
    with mode:
        fake = nn.Linear(2, 2)
        for load in (tk.load, tk.load_state_dict, lambda file: tk.load_into(real, file)):
            with pytest.raises(ValueError, match="FakeTensorMode"):
                load(path)
    with pytest.raises(tk.UnsavableError, match="'weight': it is a fake tensor"):
        tk.save(fake, path)
    with pytest.raises(tk.MismatchError, match="fake tensors"):
        tk.load_into(fake, path)
