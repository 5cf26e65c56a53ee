"""A layer cannot include one above it, and the command sees only public headers."""

import shlex
import subprocess

import pytest

from support import ROOT, unavailable

BUILD = ROOT / "build" / "wheel"


def include(target, header):
    if not BUILD.exists():
        unavailable("needs the library: run `make install`")
    ninja = (BUILD / "build.ninja").read_text()
    rule = ninja[ninja.index(f"CMakeFiles/tensorkeep_{target}.dir/") :]
    folders = shlex.split(rule.split("INCLUDES = ")[1].partition("\n")[0])
    command = ["c++", "-std=c++20", "-E", "-xc++", "-", *folders]
    return subprocess.run(command, input=f'#include "{header}"', text=True, capture_output=True)


@pytest.mark.parametrize(
    "target, below, above",
    [
        ("value", "base/limits.hpp", "io/mover.hpp"),
        ("io", "tensorkeep/storage.hpp", "tensorkeep/file.hpp"),
        ("model", "formats/registry.hpp", "tensorkeep/store.hpp"),
        ("commands", "tensorkeep/store.hpp", "base/limits.hpp"),
    ],
)
def test_an_upward_include_fails(target, below, above):
    assert include(target, below).returncode == 0
    assert above in include(target, above).stderr
