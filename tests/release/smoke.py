"""What an installed tensorkeep must do in an empty folder, with or without torch."""

import collections
import importlib.util
import json
import pathlib
import subprocess
import sys

import tensorkeep as tk

assert pathlib.Path(tk.__file__).is_relative_to(sys.prefix) and "torch" not in sys.modules
command = pathlib.Path(sys.executable).with_name("tensorkeep")

value = collections.OrderedDict(step=3, names=["a", "é\udc80"], data=bytes(range(256)) * 99)
tk.save(value, "plain.pt")
tk.Store("run").save(1, value)
assert tk.load("plain.pt") == tk.load("run") == value
# The command hands a URL over to Python, which here may lack fsspec.
refused = subprocess.run([command, "show", "memory://absent"], capture_output=True, text=True)
assert refused.returncode == 2 and "cannot be run" not in refused.stderr

subprocess.run([command, "convert", sys.argv[1], "merged.safetensors"], check=True)
shown = json.loads(subprocess.check_output([command, "show", "merged.safetensors", "--json"]))
assert len(shown["tensors"]) == 1

if importlib.util.find_spec("torch"):
    assert tk.load("merged.safetensors")["model"]["w"].sum() == 276
else:
    try:
        tk.load("merged.safetensors")
        raise AssertionError("a tensor loaded without torch")
    except ModuleNotFoundError as error:
        assert "install torch" in str(error)
