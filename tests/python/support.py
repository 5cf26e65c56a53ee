"""Helpers that several test modules share."""

import io
import json
import os
import pathlib
import struct
import subprocess
import sys
import textwrap
import zipfile

import pytest

import tensorkeep as tk

HERE = pathlib.Path(__file__).parent
ROOT = HERE.parent.parent
CORPUS = ROOT.parent / "shared" / "corpus"
BIN = pathlib.Path(sys.executable).parent
COMMAND = BIN / "tensorkeep"
MIB = 1 << 20
DEVICE = os.environ.get("TEST_DEVICE", "cpu")  # Where the trainers train.


def unavailable(reason):
    """Skip for a user, but fail in CI, where everything must run."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def pretrained(cls, name):
    try:
        return cls.from_pretrained(name).eval()
    except OSError as error:
        unavailable(f"cannot download {name}: {error}")


def saved(value, save=tk.save, **options):
    buffer = io.BytesIO()
    save(value, buffer, **options)
    return buffer.getvalue()


def loaded(data, *args, **options):
    return tk.load(io.BytesIO(data), *args, **options)


def python_command(script, *args):
    return [sys.executable, "-c", textwrap.dedent(script), *map(str, args)]


def child_environment(**extra):
    folders = sorted({str(test.parent) for test in HERE.glob("*/test_*.py")})
    paths = [str(HERE), *folders, *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | extra


def run_python(script, *args, **environment):
    """Run a script in a new process, which must succeed, and return what it printed."""
    result = subprocess.run(
        python_command(script, *args),
        env=child_environment(**environment),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def run_command(*args):
    return subprocess.run([COMMAND, *map(str, args)], capture_output=True, text=True)


def command_output(*args):
    result = run_command(*args)
    assert result.returncode == 0, result.stderr
    return result.stdout


def command_json(*args):
    return json.loads(run_command(*args, "--json").stdout)


def command_peak(*args):
    """The most memory that the command uses, in bytes."""
    script = """
        import resource, subprocess, sys
        subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
        print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
    """
    return int(run_python(script, COMMAND, *args))


def peak_growth(action):
    """How far `action` raises this process's resident memory above what it is now, in bytes."""

    def status(field):
        lines = pathlib.Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))

    pathlib.Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    action()
    return status("VmHWM") - before


def record_offset(path, suffix):
    """Where the data of the zip record whose name ends with `suffix` starts."""
    with zipfile.ZipFile(path) as archive, open(path, "rb") as file:
        (entry,) = (entry for entry in archive.infolist() if entry.filename.endswith(suffix))
        file.seek(entry.header_offset + 26)
        return entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))


def flip_bit(path, offset, bit=0):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1 << bit]))


def rezip(data, change=lambda name, content: content, compression=zipfile.ZIP_STORED):
    """The zip written again by Python's zipfile. `change` returns None to drop a record."""
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(result, "w", compression) as new:
        for name in old.namelist():
            if (content := change(name, old.read(name))) is not None:
                new.writestr(name, content)
    return result.getvalue()


class Reduces:
    """Pickles as whatever it is given."""

    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


class Meddling(io.BytesIO):
    """Calls `meddle` once the save has begun to write."""

    def __init__(self, meddle):
        super().__init__()
        self.meddle = meddle

    def write(self, data):
        if not self.tell():
            self.meddle()
        return super().write(data)
