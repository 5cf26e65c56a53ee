"""Saves that return once the values are copied."""

import io
import multiprocessing
import pickle
import queue
import subprocess
import threading

import fsspec
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as stock_dcp

import tensorkeep as tk
import tensorkeep.dcp
import zoo
from support import MIB, child_environment, peak_growth, python_command, run_python, saved


@pytest.fixture(autouse=True)
def nothing_left_over():
    yield
    tk.wait(free_memory=True)


@pytest.fixture
def gate(monkeypatch):
    """Until it is set, no file of memory:// is opened."""
    event, driver = threading.Event(), type(fsspec.filesystem("memory"))
    real = driver._open

    def held_open(*args, **kwargs):
        assert event.wait(30)
        return real(*args, **kwargs)

    monkeypatch.setattr(driver, "_open", held_open)
    yield event
    event.set()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["torch", "safetensors"])
def test_the_bytes_are_those_of_any_save(format, path):
    for name in (name for name in zoo.CASES if name.startswith(("tensor/", "data/"))):
        value = zoo.CASES[name]()
        assert tk.save(value, path, format=format, background=True).result() is None
        assert path.read_bytes() == saved(value, format=format), name


def test_training_goes_on_while_the_write_waits(gate):
    value = {"w": torch.zeros(3), "array": np.zeros(3), "history": [1]}
    future = tk.save(value, "memory://run/a.pt", background=True)
    value["w"] += 1
    value["array"] += 1
    value["history"].append(2)
    assert not future.done() and not future.cancel()
    gate.set()
    zoo.assert_same(
        {"w": torch.zeros(3), "array": np.zeros(3), "history": [1]}, tk.load("memory://run/a.pt")
    )


def test_saves_land_in_order_and_every_reader_waits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights = {name: torch.zeros(4 * MIB) for name in "ab"}
    readers = [
        lambda: tk.load(tmp_path / "model"),
        lambda: tk.open("./model/model.safetensors.index.json"),
        lambda: tk.load_state_dict(f"file://{tmp_path}/model/"),
        lambda: tk.average(["model"]),
    ]
    for step, read in enumerate(readers):
        for value in (-1, step):
            weights["b"].fill_(value)
            tk.save(weights, "model", max_shard_size="20MB", background=True)
        assert read()["b"].unique().tolist() == [step]
    tk.save(weights, "a.pt", background=True)
    tk.save("newer", "a.pt")
    assert tk.load("a.pt") == "newer"


def test_a_bucket(s3, url):
    tk.save(torch.ones(4 * MIB), url, storage_options=s3.options, background=True)
    assert tk.load(url, storage_options=s3.options).all()


def test_one_copy_is_reused_until_it_is_released(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKEEP_THREADS", "2")  # Each has buffers of its own.
    value, store = torch.rand(64 * MIB), tk.Store(tmp_path / "run")
    tk.save(value, tmp_path / "first.pt", background=True)

    def save_more():
        tk.save(value, tmp_path / "second.pt", background=True)
        store.save(0, value, background=True, overwrite=True)
        tk.save(value, tmp_path / "third.pt", background=True).result()

    assert peak_growth(save_more) < value.nbytes / 2
    tk.wait(free_memory=True)
    assert peak_growth(save_more) > value.nbytes * 0.9


def test_a_failure_that_was_seen_is_not_raised_again(path, tmp_path):
    future = tk.save(1, tmp_path / "missing" / "a.pt", background=True)
    assert isinstance(future.exception(), FileNotFoundError)
    assert tk.save(2, path, background=True).result() is None


@pytest.mark.parametrize("background", [False, True])
def test_the_next_save_raises_an_unseen_failure_and_still_saves(background, path, tmp_path):
    done = threading.Event()
    tk.save(1, tmp_path / "missing" / "a.pt", background=True).add_done_callback(
        lambda _: done.set()
    )
    assert done.wait(30)
    with pytest.raises(FileNotFoundError, match="missing"):
        tk.save(2, path, background=background)
    assert tk.load(path) == 2


def test_a_load_does_not_take_the_old_file_for_the_new(path):
    tk.save("old", path)
    tk.save("new", path, pickle, 2, False, metadata={"legacy files": "have none"}, background=True)
    with pytest.raises(tk.UnsavableError):
        tk.load(path)
    assert tk.load(path) == "old"


def test_what_is_refused_at_once(path):
    with pytest.raises(tk.UnsavableError, match="'lock'"):
        tk.save({"lock": threading.Lock()}, path, background=True)
    with pytest.raises(TypeError, match="path"):
        tk.save(1, io.BytesIO(), background=True)


JOB = """
    import atexit, multiprocessing, sys, tensorkeep as tk
    def save():
        tk.save(bytes(50 << 20), sys.argv[2], background=True)
    if __name__ == "__main__":
        atexit.register(print, "other handlers ran")
        if sys.argv[1] == "main":
            save()
        elif sys.argv[1] == "atexit":
            atexit.register(save)
        else:
            worker = multiprocessing.get_context("fork").Process(target=save)
            worker.start()
            worker.join()
            sys.exit(worker.exitcode)
"""


@pytest.mark.parametrize("place", ["main", "atexit", "worker"])
def test_an_exit_finishes_the_write_or_fails(place, path, tmp_path):
    run_python(JOB, place, path)
    assert len(tk.load(path)) == 50 * MIB
    command = python_command(JOB, place, tmp_path / "missing" / "a.pt")
    result = subprocess.run(command, env=child_environment(), capture_output=True, text=True)
    assert result.returncode == 1 and "missing" in result.stderr
    assert "other handlers ran" in result.stdout


def test_a_forked_worker_saves_by_itself(path, gate):
    ones = torch.ones(MIB)

    def save():
        tk.save(ones, path, background=True)

    tk.save(torch.zeros(MIB), "memory://run/b.pt", background=True)
    worker = multiprocessing.get_context("fork").Process(target=save)
    worker.start()
    worker.join(60)
    gate.set()
    assert worker.exitcode == 0 and tk.load(path).all() and not tk.load("memory://run/b.pt").any()


def test_a_callback_may_read_the_file(path):
    found = queue.SimpleQueue()
    tk.save(torch.ones(8 * MIB), path, background=True).add_done_callback(
        lambda _: found.put(len(tk.load(path)))
    )
    assert found.get(timeout=30) == 8 * MIB


def test_a_later_save_to_another_name_lands_later(tmp_path):
    tk.save(torch.ones(16 * MIB), tmp_path / "step.pt", background=True)
    tk.save("step.pt", tmp_path / "latest.pt")
    assert (tmp_path / "step.pt").exists()


@pytest.mark.parametrize("background", [False, True])
def test_a_save_that_interrupts_another_stays(background, path):
    class Interrupted:
        def __reduce__(self):  # As a signal handler would.
            tk.save("newer", path, background=background)
            return str, ("older",)

    tk.save(Interrupted(), path, background=True)
    assert tk.load(path) == "newer"


@pytest.mark.filterwarnings("ignore")
def test_dcps_own_load_waits_through_our_reader(gate):
    folder, found = "memory://run/step", {"w": torch.zeros(2)}
    tensorkeep.dcp.async_save({"w": torch.ones(2)}, checkpoint_id=folder)
    threading.Timer(0.5, gate.set).start()
    stock_dcp.load(found, storage_reader=tensorkeep.dcp.StorageReader(folder))
    assert found["w"].all()
