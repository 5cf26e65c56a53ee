"""The command takes the names that Python does, and advises in its own words."""

import os
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

import tensorkeep as tk
from proxy import Proxy
from support import COMMAND, command_output, flip_bit, record_offset, run_command

INTERFACES = {"command": [COMMAND], "module": [sys.executable, "-m", "tensorkeep"]}


def run(interface, endpoint, *args, **options):
    environment = os.environ | {"AWS_ENDPOINT_URL": endpoint}
    command = [*INTERFACES[interface], *map(str, args)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, **options)


@pytest.mark.parametrize("interface", INTERFACES)
def test_urls_are_read_and_written(s3, url, path, interface):
    def status(*args):
        return run(interface, s3.endpoint, *args, cwd=path.parent).returncode

    tk.save({f"w{i}": torch.rand(250) for i in range(3)}, path)
    assert status("convert", path, f"{url}/", "--max-shard-size", 2000) == 0
    assert len(s3.fs.ls(url)) == 3 and os.listdir(path.parent) == [path.name]
    assert status("diff", path, url) == status("verify", url) == 0
    s3.fs.rm(f"{url}/model-00002-of-00002.safetensors")
    assert status("verify", url) == 1
    assert status("show", f"{url}/missing.pt") == 2


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
@pytest.mark.long
def test_showing_a_gibibyte_fetches_little(s3, url, suffix):
    value = {f"w{i}": torch.zeros(1).expand(1 << 21).contiguous() for i in range(128)}
    tk.save(value, url + suffix, storage_options=s3.options)
    with Proxy(s3.port) as proxy:
        assert "128 tensors" in run("command", proxy.endpoint, "show", url + suffix).stdout
    s3.fs.rm(url + suffix)
    print("share fetched:", proxy.downloaded / (1 << 30))
    assert proxy.downloaded < 0.02 * (1 << 30)


def test_a_path_needs_no_python(path, tmp_path):
    alone = tmp_path / "tensorkeep"
    alone.write_bytes(COMMAND.read_bytes())
    alone.chmod(0o700)
    tk.save([1], path)
    assert subprocess.run([alone, "verify", path]).returncode == 0
    refused = subprocess.run([alone, "show", "s3://b/m.pt"], capture_output=True, text=True)
    assert refused.returncode == 2 and "s3://b/m.pt" in refused.stderr


def test_a_step_is_not_a_place_to_save(path, tmp_path):
    tk.save({"w": torch.ones(1)}, path)
    store = tk.Store(tmp_path / "run")
    store.save(1, {"w": torch.zeros(1)})
    with pytest.raises((tk.Error, OSError), match="step"):
        tk.save({}, store.path(1))
    assert run_command("convert", path, tmp_path / "run@8").returncode == 2
    assert not (tmp_path / "run@8").exists() and not tk.load(store.path(1))["w"].any()


def test_each_interface_gives_its_own_advice(path, tmp_path):
    tk.save({"model": nn.Linear(1, 1), "ema": nn.Linear(1, 1)}, path)
    said = run_command("convert", path, tmp_path / "out.pt", "--weights").stderr
    assert "--key" in said and "key=" not in said
    with pytest.raises(tk.FormatError) as caught:
        tk.load_state_dict(path)
    assert "key=" in caught.value.remedy and caught.value.cause in said


def test_errors_have_fields(path, tmp_path):
    tk.save({"a": torch.ones(250), "b": torch.ones(250)}, path)
    model = tmp_path / "model"
    command_output("convert", path, f"{model}/", "--format", "torch", "--max-shard-size", 1000)
    shard = next(model.glob("*00002-of*"))
    flip_bit(shard, record_offset(shard, "data/0"))
    with pytest.raises(tk.CorruptError) as caught:
        tk.load(model)
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert (error.file, error.place) == (str(model), "'b'")
        assert str(error) == str(caught.value) and "checksum" in error.cause
