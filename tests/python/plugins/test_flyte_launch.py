"""Starting Flyte runs as users do: in a new process, remotely, and as a map."""

import os
import subprocess
import sys

from torch import nn

import tensorkeep as tk
from support import run_python


def run_in(folder, source, *command):
    (folder / "flow.py").write_text(source)
    programs = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    environment = os.environ | {"HOME": str(folder), "PATH": programs}
    result = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=180
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_a_file_in_a_union_stays_a_file(tmp_path):
    tk.save(nn.Linear(1, 1), tmp_path / "model.pt")
    source = """
import tensorkeep.flyte
from flytekit import task
from flytekit.types.file import FlyteFile
from torch import nn

@task
def make() -> nn.Module | FlyteFile:
    return FlyteFile("model.pt")

print(type(make()).__name__)
"""
    assert run_in(tmp_path, source, sys.executable, "flow.py").split()[-1] == "FlyteFile"


def test_each_element_of_a_local_map_has_its_own_checkpoint(tmp_path):
    source = """
import torch, tensorkeep as tk
from flytekit import map_task, task, workflow
from tensorkeep.flyte import load_checkpoint, save_checkpoint

@task
def train(steps: int) -> int:
    assert load_checkpoint() is None
    save_checkpoint(tk.Checkpoint(torch.nn.Linear(1, 1), step=steps))
    return load_checkpoint().step

@workflow
def sweep() -> list[int]:
    return map_task(train)(steps=[4, 5, 6])

print(sweep())
"""
    assert "[4, 5, 6]" in run_in(tmp_path, source, sys.executable, "flow.py")


def test_the_annotations_package_is_imported(path):
    from transformers import BertConfig, BertModel

    tk.save(BertModel(BertConfig(hidden_size=12, num_hidden_layers=1, vocab_size=9)), path)
    script = """
        import sys, tensorkeep.flyte
        from flytekit import FlyteContext
        from flytekit.core.type_engine import TypeEngine
        from flytekit.models.literals import Blob, BlobMetadata, Literal, Scalar
        from transformers import PreTrainedModel

        kind = BlobMetadata(TypeEngine.to_literal_type(PreTrainedModel).blob)
        literal = Literal(scalar=Scalar(blob=Blob(kind, sys.argv[1])))
        model = TypeEngine.to_python_value(FlyteContext.current_context(), literal, PreTrainedModel)
        print(type(model).__name__)
    """
    assert run_python(script, path) == "BertModel"


def test_inputs_of_a_remote_run_are_uploaded_without_blocking_the_loop():
    script = """
        import dataclasses, faulthandler, flyte, flyte.remote._data, torch, tensorkeep as tk
        import tensorkeep.flyte2
        from flyte.syncify import syncify
        from flyte.types import TypeEngine

        @dataclasses.dataclass
        class Inputs:
            x: torch.Tensor

        async def upload(config, file, **options):
            print(tk.load(file).item())
            return "md5", "s3://bucket/input"

        @syncify
        async def convert(value):
            kind = type(value)
            return await TypeEngine.to_literal(value, kind, TypeEngine.to_literal_type(kind))

        flyte.remote._data._upload_single_file = upload
        flyte.remote._data.ensure_client = flyte.remote._data.get_init_config = lambda: None
        faulthandler.dump_traceback_later(60, exit=True)
        convert(torch.tensor(1))
        convert(Inputs(torch.tensor(2)))
    """
    assert run_python(script).split() == ["1", "2"]
