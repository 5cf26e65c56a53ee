"""Past a stated limit, a refusal needs little memory. Each runs under a cap of 1 GiB."""

import io
import pickle
import resource
import subprocess
import zipfile

import pytest
import torch

from support import COMMAND, MIB, rezip, saved


def with_pickle(content, compression=zipfile.ZIP_STORED):
    return rezip(saved(0), lambda name, old: content if name.endswith(".pkl") else old, compression)


def doubled(value, times):
    for _ in range(times):
        value = [value, value]
    return value


def many_views():
    base = torch.zeros(MIB)
    return saved([base.view(-1) for _ in range(10_000)])


def huge_record():
    """A directory that claims 5 GB for a deflated pickle."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("archive/data.pkl", bytes(60 * MIB))
        entry = archive.infolist()[0]
        entry.compress_type, entry.file_size = zipfile.ZIP_DEFLATED, 5 * 10**9
    return buffer.getvalue()


LONG_TEXT = b"\x80\x04X" + (4000).to_bytes(4, "little") + b"k" * 4000 + b"\x94"
CASES = {
    "nesting": (lambda: b"\x80\x02" + b"]" * 100_000 + b"a" * 99_999 + b".", "convert"),
    "instructions": (lambda: b"\x80\x02(" + b"]" * 101_000_000 + b"l.", "show"),
    "deflated instructions": (
        lambda: with_pickle(b"\x80\x02(" + b"]" * 101_000_000 + b"l.", zipfile.ZIP_DEFLATED),
        "show",
    ),
    "inflation": (lambda: with_pickle(bytes(200 * MIB), zipfile.ZIP_DEFLATED), "show"),
    "record size": (huge_record, "show"),
    "repeated key": (lambda: LONG_TEXT + b"0}" + b"h\0Ns" * 200_000 + b".", "show"),
    "repeated name": (
        lambda: LONG_TEXT + b"\x8c\x01x\x94" + b"h\0h\1\x930" * 200_000 + b".",
        "show",
    ),
    "repeated copy": (
        lambda: (
            pickle.dumps(bytes(MIB), 3)[:-1]
            + b"cbuiltins\nbytes\nq\1"
            + b"h\1h\0\x85R0" * 9999
            + b"."
        ),
        "show",
    ),
    "shared references": (lambda: saved(doubled([torch.ones(1)], 60)), "convert"),
    "zero strides": (lambda: saved(torch.ones(1).expand(10**6, 10**6)), "convert"),
    "zero strides in statistics": (lambda: saved(torch.ones(1).expand(10**15)), "stats"),
    "zero strides in a diff": (lambda: saved(torch.ones(1).expand(10**15)), "diff"),
    "overlapping views": (many_views, "stats"),
    "header": (lambda: (101 * MIB).to_bytes(8, "little") + b"{" + b" " * (101 * MIB), "show"),
    "index": (lambda: b"{" + b" " * (101 * MIB), "show"),
}


def refusal(path, action):
    arguments = {
        "show": ["show", path],
        "stats": ["show", "--stats", path],
        "diff": ["diff", path, path],
        "convert": ["convert", path, path.with_suffix(".safetensors")],
    }[action]

    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))

    return subprocess.run([COMMAND, *arguments], preexec_fn=cap, capture_output=True, text=True)


@pytest.mark.parametrize("name", CASES)
def test_a_file_past_a_limit_is_refused(name, path):
    make, action = CASES[name]
    path.write_bytes(make())
    result = refusal(path, action)
    assert result.returncode == 2 and any(
        words in result.stderr for words in ("limit", "too large", "nested more")
    ), result.stderr
    assert [file.name for file in path.parent.iterdir()] == [path.name]


def test_a_long_pickle_within_the_limit_is_read(path):
    path.write_bytes(pickle.dumps([1.5] * 1_100_000 + [bytes(101_000_000)], 4))
    assert refusal(path, "show").returncode == 0
