"""Web servers, which count requests, refuse HEAD and ask for patience."""

import contextlib
import functools
import http.server
import json
import os
import threading
import time
import traceback
import uuid

import pytest
import torch
from torch import nn

import tensorkeep as tk
import zoo
from support import MIB


def weights(count=5):
    generator = torch.Generator().manual_seed(0)
    return {f"w{i}": torch.rand(1500, 1000, generator=generator) for i in range(count)}


class Plain(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass


class Ranged(Plain):
    def do_GET(self):
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        with open(self.translate_path(self.path), "rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(first)
            data = file.read(last + 1 - first)
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {first}-{first + len(data) - 1}/{size}")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)
        return len(data)


@contextlib.contextmanager
def web_server(handler, folder):
    serve = functools.partial(handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), serve) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.parametrize("handler", [Plain, Ranged])
def test_web_servers_with_and_without_ranges(handler, path):
    tk.save(weights(), path)
    with web_server(handler, path.parent) as host:
        zoo.assert_same(weights(), tk.load(f"http://{host}/{path.name}?download=1"))


@pytest.mark.parametrize("name", ["missing.pt", "value.pt"])
def test_errors_do_not_show_a_urls_secrets(path, name):
    path.write_text("<html>")
    secret = uuid.uuid4().hex
    with web_server(Plain, path.parent) as host, pytest.raises((OSError, tk.Error)) as caught:
        tk.load(f"http://me:{secret}@{host}/{name}?token={secret}")
    assert f"{host}/{name}" in str(caught.value)
    assert secret not in "".join(traceback.format_exception(caught.value))


def test_an_outage_is_outlasted_or_reported_as_such(path):
    tk.save(weights(), path)

    class Flaky(Ranged):
        failures = 0

        def handle_one_request(self):
            Flaky.failures -= 1
            super().handle_one_request()

        def parse_request(self):
            return super().parse_request() and (Flaky.failures < 0 or self.send_error(503))

    with web_server(Flaky, path.parent) as host:
        with tk.open(f"http://{host}/{path.name}") as file:
            Flaky.failures = 5
            assert torch.equal(file["w1"], weights()["w1"])
        Flaky.failures = 1000
        with pytest.raises(OSError, match="503") as caught:
            tk.load(f"http://{host}/{path.name}")
        assert not isinstance(caught.value, FileNotFoundError)


def hub_of(path, sent):
    """Serves one file under any name, and adds the size of each answer to `sent`."""

    class Hub(Ranged):
        def translate_path(self, _):
            return path

        def do_HEAD(self):
            self.send_error(403)

        def do_GET(self):
            if not self.path.startswith("/api/"):
                return sent.append(super().do_GET())
            entry = {"type": "file", "path": path.name, "size": path.stat().st_size, "oid": "0"}
            body = json.dumps([entry] if "/tree/" in self.path else {"id": "org/m"}).encode()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body)
            sent.append(0)

    return Hub


@pytest.mark.parametrize("scheme", ["http", "hf"])
@pytest.mark.parametrize("name", ["model.pt", "model.safetensors"])
def test_few_requests_fetch_each_byte_once(tmp_path, scheme, name):
    value, path, sent = weights(40), tmp_path / name, []
    tk.save(value, path)
    module = nn.ParameterDict({key: torch.empty_like(tensor) for key, tensor in value.items()})
    with web_server(hub_of(path, sent), tmp_path) as host:
        if scheme == "hf":
            options = {"endpoint": f"http://{host}", "token": False}
            tk.load_into(module, f"hf://org/m/{name}", storage_options=options)
        else:
            tk.load_into(module, f"http://{host}/{name}?X-Amz-Signature=x")
    assert all(torch.equal(module[key], tensor) for key, tensor in value.items())
    print(len(sent), "requests")
    assert len(sent) < path.stat().st_size / (5 * MIB)
    assert sum(sent) <= path.stat().st_size


def test_the_server_says_how_long_to_wait(path):
    tk.save([1], path)

    class Busy(Ranged):
        wait, times = "2", []

        def do_GET(self):
            self.times.append(time.monotonic())
            if len(self.times) == 2:
                return super().do_GET()
            self.send_response(429)
            self.send_header("Retry-After", self.wait)
            self.end_headers()

    with web_server(Busy, path.parent) as host:
        assert tk.load(f"http://{host}/{path.name}") == [1]
        assert Busy.times[1] - Busy.times[0] >= 2
        Busy.wait = "86400"
        with pytest.raises(OSError, match="asks to wait 86400 s"):
            tk.load(f"http://{host}/{path.name}")


def test_a_repository_is_a_folder(tmp_path):
    tk.save(weights(1), path := tmp_path / "model.safetensors")
    with web_server(hub_of(path, []), tmp_path) as host:
        options = {"endpoint": f"http://{host}", "token": False}
        for url in ("hf://org/m", "hf://org/m/", "hf://org/m@main"):
            zoo.assert_same(weights(1), tk.load(url, storage_options=options))


def test_a_server_that_caps_its_ranges(path):
    class Capped(Ranged):
        def do_GET(self):
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            self.headers.replace_header("Range", f"bytes={first}-{min(last, first + MIB)}")
            super().do_GET()

    tk.save(weights(), path)
    with web_server(Capped, path.parent) as host:
        zoo.assert_same(weights(), tk.load(f"http://{host}/{path.name}"))
