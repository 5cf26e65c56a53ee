"""fsspec URLs, against a real S3 server."""

import functools
import itertools
import json
import os
import pty
import re
import subprocess
import tarfile
import threading
import uuid

import fsspec
import pytest
import s3fs
import safetensors.torch
import torch
from torch import nn

import tensorkeep as tk
import zoo
from proxy import Proxy
from support import MIB, child_environment, command_output, python_command, run_python, saved
from tensorkeep import _core
from tensorkeep._io import _s3, _transfers

SUFFIXES = pytest.mark.parametrize("suffix", [".pt", ".safetensors"])


@pytest.fixture
def proxy(s3):
    with Proxy(s3.port) as proxy:
        once = {"retries": {"total_max_attempts": 1}}
        proxy.options = s3.options | {"endpoint_url": proxy.endpoint, "config_kwargs": once}
        yield proxy


def weights(seed=0, count=5):
    generator = torch.Generator().manual_seed(seed)
    large = {f"w{i}": torch.rand(1500, 1000, generator=generator) for i in range(count)}
    return large | {"bias": torch.rand(7, generator=generator)}


def unfinished_uploads(s3, url):
    uploads = s3.fs.list_multipart_uploads("bucket")
    return [upload for upload in uploads if upload["Key"].partition("/")[0] in url]


@SUFFIXES
@pytest.mark.parametrize("count", [0, 5])
def test_an_object_has_the_bytes_of_a_file(s3, url, suffix, count):
    value = weights(count=count)
    tk.save(value, url + suffix, storage_options=s3.options)
    assert s3.fs.cat(url + suffix) == saved(
        value, format="torch" if suffix == ".pt" else "safetensors"
    )
    zoo.assert_same(value, tk.load(url + suffix, storage_options=s3.options, mmap=True))
    assert not unfinished_uploads(s3, url)


def test_every_reader_takes_a_url(s3, url):
    model, other = nn.Linear(300, 200), nn.Linear(300, 200)
    tk.save(model, url, storage_options=s3.options)
    assert torch.equal(tk.load_state_dict(url, storage_options=s3.options)["bias"], model.bias)
    tk.load_into(other, url, storage_options=s3.options)
    assert torch.equal(other.weight, model.weight)
    with tk.open(url, storage_options=s3.options) as file:
        assert torch.equal(file["weight"], model.weight)


@pytest.mark.parametrize(
    "write", [saved, functools.partial(saved, _use_new_zipfile_serialization=False)]
)
def test_stock_files_load(s3, url, write):
    s3.fs.pipe(url, write(weights(), torch.save))
    zoo.assert_same(weights(), tk.load(url, storage_options=s3.options))


def test_a_folder_of_shards_loads(s3, url, path, tmp_path):
    tk.save(weights(), path)
    command_output("convert", path, tmp_path / "model", "--max-shard-size", "13MB")
    s3.fs.put(str(tmp_path / "model"), url, recursive=True)
    for name in (url, url + "/", url + "/model.safetensors.index.json"):
        zoo.assert_same(weights(), tk.load(name, storage_options=s3.options))


@SUFFIXES
@pytest.mark.long
def test_a_gibibyte_takes_little_extra_memory(s3, url, suffix):
    script = """
        import json, sys, s3fs, torch, tensorkeep as tk
        from support import peak_growth
        url, options = sys.argv[1], json.loads(sys.argv[2])
        torch.manual_seed(0)
        value, back = [torch.rand(1 << 21) for _ in range(128)], []
        if sys.argv[3] == "save":
            print(peak_growth(lambda: tk.save(value, url, storage_options=options)))
        else:
            load = lambda: back.extend(tk.load(url, storage_options=options))
            print(peak_growth(load) - (1 << 30))
            assert len(back) == 128 and all(map(torch.equal, value, back))
    """
    extra = [
        int(run_python(script, url + suffix, json.dumps(s3.options), action))
        for action in ("save", "load")
    ]
    print("extra MiB to save and to load:", [size // MIB for size in extra])
    assert max(extra) < 256 * MIB
    s3.fs.rm(url + suffix)


@pytest.mark.parametrize(
    "write",
    [
        saved,
        functools.partial(saved, format="safetensors"),
        functools.partial(saved, save=torch.save),
        safetensors.torch.save,
    ],
)
def test_open_fetches_only_what_is_asked_for(s3, url, proxy, write):
    value = weights() | {"middle": torch.rand(100)} | {"z": torch.rand(MIB)}
    s3.fs.pipe(url, data := write(value))
    with tk.open(url, storage_options=proxy.options) as file:
        assert torch.equal(file["middle"], value["middle"])
    print("share fetched:", proxy.downloaded / len(data))
    assert proxy.downloaded < 0.02 * len(data)


def test_reads_are_concurrent(s3, url, monkeypatch):
    tk.save(torch.zeros(8 * MIB), url + ".safetensors", storage_options=s3.options)
    fetch, together = _s3.S3Download._fetch, threading.Barrier(8, timeout=60)

    def meet(self, offset, out):
        if len(out) > MIB:
            together.wait()
        fetch(self, offset, out)

    monkeypatch.setattr(_s3.S3Download, "_fetch", meet)
    assert not tk.load(url + ".safetensors", storage_options=s3.options).any()


def cutting(direction, pieces):
    """Drops the connection at each of these large pieces, and counts them in `.cuts`."""
    numbers = itertools.count()

    def cut(way, data):
        is_cut = way == direction and len(data) > 16_000 and next(numbers) in pieces
        cut.cuts += is_cut
        return is_cut

    cut.cuts = 0
    return cut


def test_dropped_connections_are_retried(url, proxy):
    proxy.cut = cutting("up", (3, 40))
    tk.save(weights(), url, storage_options=proxy.options | {"config_kwargs": {}})
    assert proxy.cut.cuts == 2
    proxy.cut = cutting("down", (0, 20, 50))
    zoo.assert_same(weights(), tk.load(url, storage_options=proxy.options, verify=False))
    assert proxy.cut.cuts == 3


def test_a_download_that_keeps_failing_is_reported(s3, url, proxy, monkeypatch):
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    tk.save(weights(), url, storage_options=s3.options)
    proxy.cut = cutting("down", range(10, 10**9))
    with pytest.raises(OSError) as caught:
        tk.load(url, storage_options=proxy.options, verify=False)
    assert caught.value.filename == url


def test_a_failed_upload_is_aborted_and_leaves_the_old_object(s3, url, proxy, monkeypatch):
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    tk.save("old", url, storage_options=s3.options)
    proxy.cut = cutting("up", range(60, 10**9))
    with pytest.raises(OSError):
        tk.save(weights(), url, storage_options=proxy.options)
    assert tk.load(url, storage_options=s3.options) == "old" and not unfinished_uploads(s3, url)


@pytest.mark.parametrize("scheme", ["s3", "memory"])
def test_an_interrupted_upload_leaves_the_old_object(s3, url, scheme, monkeypatch):
    url, options = url.replace("s3", scheme, 1), s3.options if scheme == "s3" else {}
    tk.save("old", url, storage_options=options)
    writes, write = itertools.count(), _transfers.Upload.write

    def interrupt(self, data):
        if next(writes) == 4:
            raise KeyboardInterrupt
        write(self, data)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_transfers.Upload, "write", interrupt)
        tk.save(weights(), url, storage_options=options)
    assert tk.load(url, storage_options=options) == "old" and not unfinished_uploads(s3, url)
    fs = s3.fs if scheme == "s3" else fsspec.filesystem(scheme)
    assert len(fs.ls(url.rpartition("/")[0])) == 1


@pytest.mark.parametrize("scheme", ["s3", "memory"])
def test_an_object_replaced_while_it_is_read_is_an_error(s3, url, scheme):
    url, options = url.replace("s3", scheme, 1), s3.options if scheme == "s3" else {}
    tk.save(weights(0), url, storage_options=options)
    with tk.open(url, storage_options=options, verify=False) as file:
        assert torch.equal(file["w0"], weights(0)["w0"])
        tk.save(weights(1), url, storage_options=options)
        with pytest.raises(tk.CorruptError, match="replaced while"):
            file["w1"]


def test_a_damaged_object_is_an_error(s3, url):
    data = bytearray(saved(weights()))
    data[len(data) // 2] ^= 1
    s3.fs.pipe(url, bytes(data))
    with pytest.raises(tk.CorruptError, match=f"{url}: 'w2'"):
        tk.load(url, storage_options=s3.options)


@pytest.mark.parametrize("size", [1, 80 << 30, 1 << 40, 5 << 40])
def test_parts_stay_within_the_limits_of_s3(size):
    assert 5 * MIB <= _s3.part_size(size) <= 5 << 30 and size / _s3.part_size(size) <= 10_000


def test_what_is_missing_is_named(s3, url):
    with pytest.raises(FileNotFoundError, match=url):
        tk.load(url, storage_options=s3.options)
    with pytest.raises(ImportError, match="dropboxdrivefs"):
        tk.load("dropbox://model.pt")
    with pytest.raises(tk.UnsavableError, match="more than S3 takes"):
        _s3.part_size(1 << 50)


def test_every_request_says_that_the_requester_pays(url, proxy):
    requests = []

    def note(direction, data):
        if direction == "up" and re.match(rb"[A-Z]+ /bucket", data):
            requests.append(data.partition(b"\r\n\r\n")[0].lower())
        return False

    proxy.cut, options = note, proxy.options | {"requester_pays": True}
    for value in ("small", weights()):
        tk.save(value, url, storage_options=options)
        tk.load(url, storage_options=options)
    assert len(requests) > 8
    assert [request for request in requests if b"x-amz-request-payer" not in request] == []


def test_a_thread_that_outlives_the_main_one_saves(s3, url):
    script = """
        import json, sys, threading, torch, s3fs, tensorkeep as tk

        def save():
            threading.main_thread().join()
            tk.save(torch.ones(5 << 20), sys.argv[1], storage_options=json.loads(sys.argv[2]))

        threading.Thread(target=save).start()
    """
    by_name = s3.options | {"endpoint_url": s3.endpoint.replace("127.0.0.1", "localhost")}
    run_python(script, url, json.dumps(by_name))
    assert tk.load(url, storage_options=s3.options).sum() == 5 << 20


def test_a_file_url_is_a_path(path):
    tk.save([1], path.as_uri())
    assert torch.load(path) == tk.load(path.as_uri()) == [1]


def test_progress_shows_on_a_terminal_alone(s3, url, proxy):
    tk.save(weights(), url, storage_options=s3.options)
    proxy.rate = 4 * MIB
    script = """
        import json, sys, tensorkeep as tk
        tk.load(sys.argv[1], storage_options=json.loads(sys.argv[2]))
    """
    command = python_command(script, url, json.dumps(proxy.options))
    run = functools.partial(subprocess.run, command, env=child_environment(), check=True)
    assert run(stderr=subprocess.PIPE).stderr == b""
    screen, terminal = pty.openpty()
    run(stderr=terminal)
    shown = os.read(screen, 1 << 16)
    assert b"of 30.0 MB" in shown and shown.endswith(b"\r\x1b[K")
    os.close(screen), os.close(terminal)


@pytest.mark.parametrize(
    "url", ["ftp://me@corp:pa@ss@host/a", "ftp://host/a?key=x y@z", "ftp://u:p?w@host/a"]
)
def test_a_name_has_no_secrets(url):
    assert _core.without_secrets(url) == "ftp://host/a"


def test_a_driver_that_is_not_thread_safe(tmp_path):
    value = {f"w{i}": torch.rand(100_000) for i in range(40)}
    safetensors.torch.save_file(value, tmp_path / "m.safetensors")
    with tarfile.open(tmp_path / "m.tar", "w") as archive:
        archive.add(tmp_path / "m.safetensors", "m.safetensors")
    for _ in range(8):
        back = tk.load(f"tar://m.safetensors::{(tmp_path / 'm.tar').as_uri()}")
        assert all(torch.equal(back[name], tensor) for name, tensor in value.items())


@pytest.mark.parametrize("cache", ["", "simplecache::", "filecache::"])
def test_the_latest_save_is_what_loads(cache):
    url = f"{cache}memory://{uuid.uuid4().hex}/run[1]/value.pt"
    for step in range(2):
        tk.save(step, url)
        assert tk.load(url) == step


def test_a_save_whose_body_never_comes_leaves_the_old_object(s3, url):
    tk.save("old", url, storage_options=s3.options)
    with Proxy(s3.port) as proxy:
        proxy.cut = lambda direction, data: direction == "up" and data.startswith(b"PK")
        options = {
            "endpoint_url": proxy.endpoint,
            "config_kwargs": {"retries": {"max_attempts": 0}},
        }
        with pytest.raises(OSError):
            tk.save("new", url, storage_options=s3.options | options)
    assert tk.load(url, storage_options=s3.options) == "old"


@pytest.mark.parametrize("name", ["w.pt", "w.safetensors", "shards"])
def test_load_into_fetches_each_byte_once(name, s3, url, proxy):
    source, target = (nn.Sequential(*(nn.Linear(1500, 1500) for _ in range(3))) for _ in range(2))
    url += f"/{name}"
    size = "10MB" if name == "shards" else None
    tk.save(source.state_dict(), url, max_shard_size=size, storage_options=s3.options)
    tk.load_into(target, url, storage_options=proxy.options)
    assert tk.digest(target.state_dict()) == tk.digest(source.state_dict())
    assert proxy.downloaded < 1.1 * sum(weight.nbytes for weight in source.parameters())
