"""Stores on an S3 server, and on the other drivers."""

import contextlib
import os
import pickle
import random
import subprocess
import sys
import threading
import time
import uuid

import pytest
import torch

import tensorkeep as tk
import zoo
from clouds import cloud
from proxy import Proxy
from stores import filled, noise, state, walk
from support import child_environment, python_command
from tensorkeep._io import _files

KILLS = int(os.environ.get("TENSORKEEP_KILLS", "25"))


@pytest.fixture
def proxy(s3):
    with Proxy(s3.port) as running:
        running.options = s3.options | {"endpoint_url": running.endpoint}
        yield running


def command(s3, *args):
    arguments = [sys.executable, "-m", "tensorkeep", *map(str, args)]
    environment = child_environment(**s3.environment)
    return subprocess.run(arguments, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("driver", ["s3", "gcs", "az", "memory"])
def test_a_store_in_a_bucket(driver, request):
    if driver == "s3":
        url, options = request.getfixturevalue("url"), request.getfixturevalue("s3").options
        return check_store(url, options)
    if driver == "memory":
        return check_store(f"memory://{uuid.uuid4().hex}", None)
    with cloud(driver) as options:
        check_store(f"{driver}://bucket/{uuid.uuid4().hex}", options)


def check_store(url, options):
    store = tk.Store(url, keep_last=3, storage_options=options)
    assert store.steps() == []
    values = [{"w": w.bfloat16(), "full": noise(i, 900_000)} for i, w in enumerate(walk(5, 1e-4))]
    for step, value in enumerate(values):
        store.save(step, value, {"loss": -step}, background=step % 2 == 1)
    other = pickle.loads(pickle.dumps(store))
    assert other.steps() == [2, 3, 4] and other.best("loss") == 4
    for step in other.steps():
        zoo.assert_same(values[step], other.load(step))
    zoo.assert_same(values[4], tk.load(url, storage_options=options))
    zoo.assert_same(values[3], tk.load(store.path(3), storage_options=options))
    assert not tk.verify(url, storage_options=options).damaged


def test_a_place_that_cannot_create_exclusively_is_refused(tmp_path):
    with pytest.raises(OSError, match="only if it is absent"):
        tk.Store(f"dir://run::file://{tmp_path}").save(0, 0)
    assert not list(tmp_path.iterdir())


def test_the_server_lets_one_of_racing_creates_win(s3, url):
    """Some versions do not, and then the test of kills would prove nothing."""

    def create(name, results):
        sink = _files.resolve(name, s3.options).create(if_absent=True)
        sink.write_all(bytes(12_288))
        barrier.wait()
        with contextlib.suppress(FileExistsError):
            sink.commit()
            results.append(name)

    barrier, results = threading.Barrier(3), []
    for name in (f"{url}-{number}" for number in range(3)):
        threads = [threading.Thread(target=create, args=(name, results)) for _ in range(3)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert len(results) == len(set(results)) == 3


@pytest.mark.parametrize("keep_last", [None, 3])
def test_a_running_writer_downloads_nothing(url, proxy, keep_last):
    frozen = noise(0, 2_000_000)
    values = [{"w": w.bfloat16(), "frozen": frozen} for w in walk(12, 2e-4, 2_000_000)]
    tk.Store(url, storage_options=proxy.options).save(0, values[0])
    store = tk.Store(url, keep_last=keep_last, storage_options=proxy.options)
    store.save(1, values[1])
    requests = []
    proxy.cut = lambda direction, data: direction == "up" and requests.append(data[:200])
    for step in range(2, 12):
        store.save(step, values[step])
    assert not [line for line in requests if line.startswith(b"GET") and b"list-type" not in line]
    proxy.downloaded = 0
    assert len(tk.Store(url, storage_options=proxy.options).metrics()) == (keep_last or 12)
    assert proxy.downloaded < 30_000
    zoo.assert_same(values[11], store.load())
    assert proxy.downloaded < 1.5 * sum(tensor.nbytes for tensor in values[0].values())


def test_a_writer_does_not_build_on_what_has_expired(s3, url):
    store = filled(url, [0, 1], storage_options=s3.options)
    s3.fs.rm(min(s3.fs.ls(f"{url}/packs")))
    store.save(2, state(2))
    zoo.assert_same(state(2), store.load())


def test_a_reader_follows_data_that_pruning_moves_and_hears_of_a_removal(s3, url):
    store = tk.Store(url, storage_options=s3.options)
    for step in range(3):
        store.save(step, {"frozen": noise(9), "w": noise(step, 3_000_000)})
    with (
        tk.open(store.path(0), storage_options=s3.options) as removed,
        tk.open(store.path(2), storage_options=s3.options) as kept,
    ):
        first = min(s3.fs.ls(f"{url}/packs"))
        assert command(s3, "prune", url, "--keep-last", 1).returncode == 0
        assert not s3.fs.exists(first) and torch.equal(kept["frozen"], noise(9))
        with pytest.raises(FileNotFoundError, match="removed"):
            removed["w"]


def test_commands_take_a_bucket(s3, url, tmp_path):
    tk.Store(tmp_path / "run").save(1, value := {"w": noise(0, 3_000_000)})
    assert "Copied 1 step" in command(s3, "copy", tmp_path / "run", url).stdout
    files = [name for name in s3.fs.find(url) if not name.endswith(".witness")]
    for name in files:
        s3.fs.pipe(name, bytes(19) + s3.fs.cat(name)[19:])
    zoo.assert_same(value, tk.load(url, storage_options=s3.options))
    assert command(s3, "verify", url).returncode == 1
    assert command(s3, "repair", url).stdout.count("Repaired") == len(files) > 5
    assert command(s3, "verify", url).returncode == 0


@pytest.mark.long
def test_four_processes_that_are_killed_and_cut_off_lose_no_committed_step(
    s3, url, proxy, tmp_path
):
    # Each worker forks its writers, which spares them the import of torch.
    script = """
        import os, sys, s3fs, torch, tensorkeep as tk
        from stores import state
        torch.set_num_threads(1)
        url, endpoint, worker, log = sys.argv[1:]
        for life in range(1000):
            if (writer := os.fork()) == 0:
                break
            if os.waitpid(writer, 0)[1] != 9:
                os.write(os.open(log, os.O_WRONLY | os.O_APPEND), b"failed 0\\n")
        log = os.open(log, os.O_WRONLY | os.O_APPEND)
        options = {"endpoint_url": endpoint}
        store = tk.Store(url, keep_last=2, keep_best=("pin", "min", 10**6), storage_options=options)
        store.steps()
        os.write(log, b"ready %d\\n" % os.getpid())
        while True:
            try:
                step = max(store.steps(), default=0) // 4 * 4 + 4 + int(worker)
                is_pinned = step // 4 % 4 == 0
                store.save(step, state(step, drift=0.0005), {"pin": 0} if is_pinned else {})
                os.write(log, b"%s %d\\n" % (b"pinned" if is_pinned else b"saved", step))
            except OSError as error:
                print(error, file=sys.stderr)
    """
    (log := tmp_path / "log").touch()
    chance = random.Random(0)
    proxy.cut = lambda direction, data: chance.random() < 0.004

    def logged(kind):
        return [int(line.split()[1]) for line in log.read_text().splitlines() if kind in line]

    workers = [
        subprocess.Popen(
            python_command(script, url, proxy.endpoint, worker, log),
            env=child_environment(),
            start_new_session=True,
        )
        for worker in range(4)
    ]
    killed = set()
    try:
        while len(killed) < KILLS and not logged("failed"):
            time.sleep(chance.uniform(0, 0.6))
            if len(alive := sorted(set(logged("ready")) - killed)) >= 3:
                killed.add(victim := chance.choice(alive))
                os.kill(victim, 9)
    finally:
        for worker in workers:
            os.killpg(worker.pid, 9)
            worker.wait()

    store = tk.Store(url, storage_options=s3.options)
    print(f"{len(logged('saved'))} saved, and {len(logged('pinned'))} pinned")
    assert not logged("failed") and len(logged("saved")) > KILLS / 2
    assert set(logged("pinned")) <= set(store.steps())
    assert max(store.steps()) >= max(logged("saved"))
    for step in store.steps():
        zoo.assert_same(state(step, drift=0.0005), store.load(step))
    assert not tk.verify(url, storage_options=s3.options).damaged
