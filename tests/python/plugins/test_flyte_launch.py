"""Starting Flyte runs as users do: in a new process, remotely, and as a map."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from flytekit import FlyteContext
from flytekit.core.type_engine import TypeEngine
from flytekit.interaction.click_types import FlyteLiteralConverter
from torch import nn

import tensorkeep as tk
import tensorkeep.flyte
from containers import Flyte2Cluster, FlytekitCluster
from support import run_python


def run_in(folder, source, *command, succeeds=True, **variables):
    (folder / "flow.py").write_text(source)
    programs = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    environment = os.environ | {"HOME": str(folder), "PATH": programs} | variables
    result = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=180
    )
    assert (result.returncode == 0) == succeeds, result.stdout + result.stderr
    return result.stdout if succeeds else result.stdout + result.stderr


TAKES_EVERYTHING = """
import dataclasses, torch, tensorkeep as tk

@dataclasses.dataclass
class Batch:
    values: torch.Tensor

@task
def total(
    x: torch.Tensor,
    model: torch.nn.Linear,
    start: tk.Checkpoint,
    weights: tk.StateDict,
    more: list[torch.Tensor],
    batch: Batch,
    maybe: torch.Tensor | None = None,
) -> int:
    parts = [x, model.in_features, start.step, weights["w"], *more, batch.values, maybe]
    return int(sum(parts))
"""


@pytest.mark.parametrize(
    ("engine", "command"),
    [(FlytekitCluster, ["pyflyte", "run"]), (Flyte2Cluster, ["flyte", "run", "--local"])],
)
def test_the_commands_take_paths_and_urls(engine, command, s3, url, tmp_path):
    tk.save(torch.tensor(1), tmp_path / "one.pt")
    tk.save(nn.Linear(20, 1), tmp_path / "model.pt")
    tk.save(tk.Checkpoint(nn.Linear(1, 1), step=300), url, storage_options=s3.options)
    tk.save({"w": torch.tensor(4000)}, tmp_path / "weights.safetensors")
    arguments = [
        *(*command, "flow.py", "total", "--model", "model.pt", "--start", url),
        *("--weights", "weights.safetensors", "--more", '["one.pt", "one.pt"]'),
        *("--batch", '{"values": "one.pt"}', "--maybe", "one.pt", "--x"),
    ]
    source = engine.header + TAKES_EVERYTHING
    assert "4325" in run_in(tmp_path, source, *arguments, "one.pt", **s3.environment)
    refusal = run_in(tmp_path, source, *arguments, "model.pt", succeeds=False, **s3.environment)
    assert "model.pt" in refusal and "torch.Tensor" in refusal, refusal
    arguments[arguments.index("--maybe") + 1] = "absent.pt"
    refusal = run_in(tmp_path, source, *arguments, "one.pt", succeeds=False, **s3.environment)
    assert "absent.pt" in refusal and "Errno" in refusal, refusal


def test_a_remote_run_passes_a_url_on_with_the_version_of_its_file():
    annotation, url = torch.Tensor | nn.Module, "memory://bucket/start.pt"
    context, literal_type = FlyteContext.current_context(), TypeEngine.to_literal_type(annotation)
    converter = FlyteLiteralConverter(context, literal_type, annotation, is_remote=True)
    command = SimpleNamespace(obj=SimpleNamespace(is_remote=True))

    def launch():
        return converter.convert(command, None, converter.click_type.convert(url, None, command))

    assert launch() != launch()  # There is no such file, as far as this machine can see.
    tk.save(torch.tensor(1), url)
    first = launch()
    assert first == launch() and first.scalar.union.value.scalar.blob.uri.startswith(f"{url}#")
    tk.save(torch.tensor(2), url)
    assert launch() != first
    assert TypeEngine.to_python_value(context, launch(), annotation) == 2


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
