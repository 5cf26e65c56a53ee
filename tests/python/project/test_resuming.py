"""The recipes of docs/training.md end as if they had never been stopped."""

import signal
import subprocess
import sys

import tensorkeep as tk
from servers import free_ports
from support import ROOT, child_environment

# gloo aborts now and then if Python exits just after a collective, with or without tensorkeep.
LINGERING = f"""
import runpy, time
runpy.run_path({str(ROOT / "examples" / "accelerated.py")!r})
time.sleep(1)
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
        place = ["--master-addr=127.0.0.1", f"--master-port={free_ports(1)[0]}"]
        launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", *place]
        launch += ["--no-python", sys.executable, "-c", LINGERING]
        return last_line(
            start(*launch, file, steps, ACCELERATE_USE_CPU="1", GLOO_SOCKET_IFNAME="lo")
        )

    run(path, 13)
    assert tk.load(path).step == 10
    assert run(path, 22) == run(tmp_path / "whole.pt", 22)
