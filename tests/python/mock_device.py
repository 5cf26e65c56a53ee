"""Adds the device "mock" to this process's torch, for good. Its source has the details."""

import ctypes
import pathlib
import subprocess
import types

import torch

from support import ROOT

SOURCE = ROOT / "tests" / "consumer" / "mock_device.cpp"
LIBRARY = ROOT / "build" / f"mock_device-{torch.__version__}.so"


class Counters(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            *("downloads", "downloaded_bytes", "uploads", "from_other_threads"),
            *("bytes_in_use", "capacity"),
        )
    )

    def reset(self):
        self.downloads = self.downloaded_bytes = self.uploads = self.from_other_threads = 0
        self.capacity = 0


def install():
    if not LIBRARY.exists() or LIBRARY.stat().st_mtime < SOURCE.stat().st_mtime:
        folder = pathlib.Path(torch.__file__).parent
        options = ["-std=c++20", "-shared", "-fPIC", f"-I{folder}/include", f"-L{folder}/lib"]
        LIBRARY.parent.mkdir(exist_ok=True)
        subprocess.run(["c++", *options, SOURCE, "-lc10", "-ltorch_cpu", "-o", LIBRARY], check=True)
    library = ctypes.CDLL(str(LIBRARY))
    backend = types.ModuleType("torch.mock")
    vars(backend).update(
        is_available=lambda: True, device_count=lambda: 1, current_device=lambda: 0
    )
    torch.utils.rename_privateuse1_backend("mock")
    torch._register_device_module("mock", backend)
    return Counters.in_dll(library, "counters")
