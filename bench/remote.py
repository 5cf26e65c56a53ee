"""Object storage against torch.load, and sharded checkpoints against DCP's own."""

from __future__ import annotations

import contextlib
import functools
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import fsspec
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as stock
from measure import GIB, Row, Timing, alternate, prepare_memory, set_cached, timed
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

import tensorkeep as tk
import tensorkeep.dcp

sys.path.append(str(Path(__file__).parent.parent / "tests" / "python"))

from proxy import Proxy
from servers import free_ports, s3_server

DELAY, RATE = 0.02, 50e6


def serve_proxy(port: int, parent: Connection) -> None:
    """In a process of its own, so that it does not share the contenders' interpreter lock."""
    with Proxy(port, DELAY, RATE) as proxy:
        parent.send(proxy.endpoint)
        parent.poll(None)


@contextlib.contextmanager
def distant_s3(folder: Path) -> Iterator[tuple[dict[str, str], dict[str, str]]]:
    """The storage options of a new server: as it is, and through the slow proxy."""
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    here, there = multiprocessing.Pipe()
    with s3_server(folder.resolve()) as server:
        spawn = multiprocessing.get_context("spawn")
        spawn.Process(target=serve_proxy, args=(server.port, there), daemon=True).start()
        yield server.options, server.options | {"endpoint_url": here.recv()}


def s3(folder: Path, runs: int) -> Iterator[Row]:
    import s3torchconnector
    from others import load_with_runai

    value = {f"w{i}": torch.rand(GIB // 4 // 128) for i in range(128)}
    zipped, flat = "s3://bucket/value.pt", "s3://bucket/value.safetensors"
    with distant_s3(folder) as (nearby, options):
        os.environ |= {
            "AWS_ACCESS_KEY_ID": options["key"],
            "AWS_SECRET_ACCESS_KEY": options["secret"],
            "AWS_ENDPOINT_URL": options["endpoint_url"],
            "AWS_REGION": "us-east-1",
            "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0",
        }
        by_path = s3torchconnector.S3ClientConfig(force_path_style=True)
        connector = s3torchconnector.S3Checkpoint("us-east-1", options["endpoint_url"], by_path)
        for url in (zipped, flat):
            tk.save(value, url, storage_options=nearby)

        def using(stream: Any, use: Callable[[Any], object]) -> object:
            with stream as file:
                return use(file)

        def compare(title: str, actions: dict[str, Callable[[], object]]) -> Row:
            trials = {name: functools.partial(timed, act, (), GIB) for name, act in actions.items()}
            return Row(f"s3: {title}, 20 ms away, at 50 MB/s a connection", alternate(trials, runs))

        loads = {
            "tensorkeep .pt": lambda: tk.load(zipped, storage_options=options),
            "tensorkeep .safetensors": lambda: tk.load(flat, storage_options=options),
            "torch, s3fs": lambda: using(fsspec.open(zipped, **options), torch.load),
            "torch, s3torchconnector": lambda: using(connector.reader(zipped), torch.load),
            "Run:ai": lambda: load_with_runai(flat),
        }
        yield compare("load 1 GiB", loads)
        save = functools.partial(torch.save, value)
        saves = {
            "tensorkeep .pt": lambda: tk.save(value, zipped, storage_options=options),
            "torch, s3torchconnector": lambda: using(connector.writer(zipped), save),
        }
        yield compare("save 1 GiB", saves)


def sharded(folder: Path, runs: int) -> Iterator[Row]:
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_ports(1)[0]}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    subprocess.run([*command, __file__, folder, str(runs)], env=environment, check=True)
    for title, timings in json.loads((folder / "rows.json").read_text()):
        yield Row(title, {name: Timing(*timing) for name, timing in timings.items()})


def one_rank(folder: Path, runs: int) -> Iterator[Row]:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    tools = {"tensorkeep": tk.dcp, "DCP": stock}

    def trial(name: str, state: Any, action: str) -> float:
        if dist.get_rank() == 0:
            if action == "save":
                shutil.rmtree(folder / name, ignore_errors=True)
            for file in (folder / name).glob("*"):
                set_cached(file, action == "cached load")
            prepare_memory(2 * GIB)
        dist.barrier()
        start = time.perf_counter()
        (tools[name].save if action == "save" else tools[name].load)(
            state, checkpoint_id=folder / name
        )
        return time.perf_counter() - start

    for title, count, rows in [
        ("1 GiB in 128 tensors", 128, 1024),
        ("2,000 small tensors", 2000, 1),
    ]:
        state = {
            f"w{i}": DTensor.from_local(torch.rand(rows, 1024), mesh, [Shard(0)])
            for i in range(count)
        }
        for action in ("save", "cached load", "uncached load"):
            trials = {name: functools.partial(trial, name, state, action) for name in tools}
            yield Row(f"sharded: {action}, {title}", alternate(trials, runs))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    rows = list(one_rank(Path(sys.argv[1]), int(sys.argv[2])))
    if dist.get_rank() == 0:
        Path(sys.argv[1], "rows.json").write_text(json.dumps(rows))
    dist.destroy_process_group()
