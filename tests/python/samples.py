"""One sample of all that a release stores. `python samples.py FOLDER`, with that release installed.

Each release's folder under tests/fixtures is written once, and never again.
"""

import argparse
import pathlib
import shutil
import subprocess
import sys

import numpy as np
import torch
from torch import nn

import tensorkeep as tk

SIZES = {"in_features": 4, "out_features": 3}


def counting(*shape):
    return torch.arange(torch.Size(shape).numel()).reshape(shape) / 8


def layer():
    result = nn.Linear(**SIZES)
    result.load_state_dict({"weight": counting(3, 4), "bias": 1 - counting(3)})
    return result


def mixture():
    base = counting(6, 4)
    return {
        "views": [base, base, base[2:].t()],
        "half": counting(5).bfloat16(),
        "sparse": torch.eye(3).to_sparse(),
        "settings": argparse.Namespace(rate=0.5, name="\u00e9"),
        # 0.1.0 stores the bytes of equal values once, and could not read so many copies back.
        "arrays": [np.zeros(500), np.zeros(500)],
        "buffers": [bytearray(4096) for _ in range(300)],
    }


def history(step):
    return {"trained": (counting(3000) + step).bfloat16(), "frozen": counting(300), "step": step}


def trained_optimizer(module):
    optimizer = torch.optim.SGD(module.parameters(), lr=0, momentum=0.5)
    module(torch.ones(4)).sum().backward()
    optimizer.step()
    return optimizer


def write(folder):
    import tensorkeep.dcp
    import tensorkeep.mlflow

    folder.mkdir()
    for suffix in ("pt", "safetensors"):
        tk.save(mixture(), folder / f"mixture.{suffix}", metadata={"by": "samples"})
        module = layer()
        checkpoint = tk.Checkpoint(module, SIZES, trained_optimizer(module), step=9)
        tk.save(checkpoint, folder / f"checkpoint.{suffix}")
    tk.save(layer(), folder / "module.pt")
    convert = ["convert", folder / "module.pt", f"{folder}/shards/", "--weights"]
    subprocess.run([shutil.which("tensorkeep"), *convert, "--max-shard-size", "48"], check=True)
    with tk.Store(folder / "store") as store:
        for step in range(2):
            store.save(step, history(step), {"loss": 1 - step})
    tensorkeep.dcp.save({"model": layer(), "step": 9}, checkpoint_id=folder / "distributed")
    for name, options in {"mlflow": {}, "mlflow-init": {"init_kwargs": SIZES}}.items():
        tensorkeep.mlflow.save_model(layer(), folder / name, pip_requirements=[], **options)
    tensorkeep.mlflow.save_state_dict(layer().state_dict(), folder / "mlflow-state-dict")


if __name__ == "__main__":
    write(pathlib.Path(sys.argv[1]))
