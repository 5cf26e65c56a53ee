"""The recipes of docs/training.md end as if they had never been stopped."""

import signal
import subprocess
import sys

import pytest

import tensorkeep as tk
from support import ROOT, child_environment

pytestmark = pytest.mark.long

# The ranks meet in a file, since torchrun would listen on every interface.
RANK = f"""
import os, runpy, time, torch.distributed as dist
rank, meeting = int(os.environ["RANK"]), os.environ["MEETING"]
dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=2)
runpy.run_path({str(ROOT / "examples" / "accelerated.py")!r})
time.sleep(1)  # gloo aborts now and then if Python exits just after a collective.
"""


def start(*command, **environment):
    options = {"stdout": subprocess.PIPE, "text": True, "env": child_environment(**environment)}
    return subprocess.Popen([sys.executable, *map(str, command)], **options)


def last_line(process):
    lines = process.communicate(timeout=200)[0].splitlines()
    assert process.returncode == 0
    return lines[-1]


def test_a_gan_that_is_stopped_and_killed(path, tmp_path):
    script, steps = ROOT / "examples" / "gan.py", 1500
    expected = last_line(start(script, tmp_path / "undisturbed.pt", steps))
    reached = 0
    # An epoch has 7 steps, so the kill at a multiple of 35 may go back to the end of one.
    for how, saves in [(signal.SIGKILL, 8), (signal.SIGTERM, 3), (signal.SIGKILL, 2)]:
        process = start(script, path, steps)
        for _ in range(saves):
            process.stdout.readline()
        process.send_signal(how)
        said = process.communicate()[0]
        assert reached < (reached := tk.load(path).step) < steps
        if how == signal.SIGTERM:
            assert process.returncode == 143 and said.endswith(f"saving step {reached}\n")
    assert last_line(start(script, path, steps)) == expected


def test_a_gan_that_resumes_at_the_end_of_an_epoch(path, tmp_path):
    script = ROOT / "examples" / "gan.py"
    last_line(start(script, path, 35))
    assert last_line(start(script, path, 50)) == last_line(start(script, tmp_path / "whole.pt", 50))


def test_two_processes_under_accelerate(path, tmp_path):
    def run(file, steps):
        shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
        shared |= {"MEETING": f"file://{file}.{steps}", "GLOO_SOCKET_IFNAME": "lo"}
        first, second = (
            start("-c", RANK, file, steps, RANK=r, LOCAL_RANK=r, ACCELERATE_USE_CPU="1", **shared)
            for r in "01"
        )
        digest = last_line(first)
        second.communicate(timeout=60)
        assert second.returncode == 0
        return digest

    run(path, 13)
    assert tk.load(path).step == 10 and len(tk.load(path).extra) == 2
    assert run(path, 22) == run(tmp_path / "whole.pt", 22)
