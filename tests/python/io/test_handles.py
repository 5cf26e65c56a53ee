"""Open files are bounded, handles reach spawned workers, and streams need not seek."""

import gzip
import io
import os
import pickle
import subprocess

import pytest
import torch

import tensorkeep as tk
from support import command_output, run_python, saved

FEW_FILES = """
    import resource, sys, torch, tensorkeep as tk
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
"""


def test_two_thousand_shards(path, tmp_path):
    tk.save({f"w{i}": torch.full((250,), float(i)) for i in range(2000)}, path)
    command_output("convert", path, f"{tmp_path}/model/", "--max-shard-size", 1000)
    script = "    print(sum(int(w[0]) for w in tk.load(sys.argv[1]).values()))"
    assert run_python(FEW_FILES + script, tmp_path / "model") == str(sum(range(2000)))


def test_three_thousand_mapped_results(path):
    tk.save(torch.ones(4), path)
    script = "    print(sum([tk.load(sys.argv[1], mmap=True) for _ in range(3000)]).tolist())"
    assert run_python(FEW_FILES + script, path) == str([3000.0] * 4)


def test_handles_past_the_bound_outlive_their_file(path):
    tk.save({"w": torch.ones(4)}, path)
    script = """
    files = [tk.open(sys.argv[1]) for _ in range(1500)]
    tk.save({"w": torch.zeros(9)}, sys.argv[1])
    print(sum(file["w"].sum().item() for file in files))
    """
    assert run_python(FEW_FILES + script, path) == "6000.0"


def test_spawned_workers_read_handles_and_stores(tmp_path):
    (tmp_path / "job.py").write_text("""
import multiprocessing, os, torch, tensorkeep as tk

def read(file, step, store):
    os.chdir("/")
    return file["w"].item(), step["w"].item(), store.load()["w"].item()

if __name__ == "__main__":
    os.chdir(os.path.dirname(__file__))
    tk.save({"w": torch.tensor(1)}, "m.pt")
    store = tk.Store("run")
    store.save(1, {"w": torch.tensor(2)})
    file, step = tk.open("m.pt"), tk.open("run")
    store.save(2, {"w": torch.tensor(3)})
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(read, (file, step, store)))
""")
    script = "import subprocess, sys; subprocess.run([sys.executable, sys.argv[1]], check=True)"
    assert run_python(script, tmp_path / "job.py") == "(1, 2, 3)"


def test_a_copy_of_a_handle_is_of_the_same_file(path):
    tk.save({"w": torch.ones(2)}, path)
    in_memory = tk.open(io.BytesIO(path.read_bytes()))
    assert pickle.loads(pickle.dumps(in_memory))["w"].all()
    data = pickle.dumps(tk.open(path))
    tk.save({"w": torch.zeros(2)}, path)
    with pytest.raises(tk.CorruptError, match="replaced"):
        pickle.loads(data)


class ReadOnly:
    def __init__(self, data):
        self.read = io.BytesIO(data).read


@pytest.mark.parametrize("format", ["torch", "safetensors"])
def test_streams_that_cannot_seek(format, path):
    value = torch.rand(100_000)
    path.write_bytes(data := saved({"w": value}, format=format))
    with subprocess.Popen(["cat", os.fspath(path)], stdout=subprocess.PIPE) as process:
        zipped = gzip.GzipFile(fileobj=ReadOnly(gzip.compress(data)), mode="rb")
        for stream in (process.stdout, ReadOnly(data), zipped):
            assert torch.equal(tk.load(stream)["w"], value)


def test_no_save_in_a_stream_is_passed_over():
    with pytest.raises(tk.FormatError, match="several saves, but cannot seek"):
        tk.load(ReadOnly(saved(1) + saved(2)))
