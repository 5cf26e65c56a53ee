"""What is particular to Flyte 2."""

import asyncio
import pathlib

import cloudpickle
import flyte
import pytest
import torch
from flyte.types import TypeEngine, TypeTransformerFailedError
from flyteidl2.core.literals_pb2 import Binary, Literal, Primitive, Scalar
from torch import Tensor, nn

import tensorkeep as tk
import zoo
from engines import Flyte2
from support import run_python
from tensorkeep.flyte2 import load_checkpoint, report, save_checkpoint


@pytest.fixture
def engine(tmp_path, monkeypatch):
    return Flyte2(tmp_path, monkeypatch)


def test_a_retry_resumes(engine):
    started_at = []

    def train() -> int:
        checkpoint = load_checkpoint()
        started_at.append(checkpoint.step if checkpoint else 0)
        if len(started_at) == 1:
            save_checkpoint(tk.Checkpoint(nn.Linear(1, 1), step=5))
        if len(started_at) < 3:
            raise RuntimeError("preempted")
        return checkpoint.step

    assert engine.run(train, retries=2) == 5
    assert started_at == [0, 5, 5]


def test_report(engine):
    def describe() -> str:
        report({"<script>": torch.ones(2, 3)})
        return flyte.ctx().output_path

    page = pathlib.Path(engine.run(describe, report=True), "report.html").read_text()
    assert "&lt;script" in page and "float32" in page


@pytest.mark.parametrize("cls", [Tensor, nn.Module, tk.Checkpoint, tk.StateDict])
def test_types_are_guessed(cls):
    assert TypeEngine.guess_python_type(TypeEngine.to_literal_type(cls)) is cls


def test_values_that_an_earlier_run_pickled_load():
    model = nn.Linear(2, 2)
    literal = Literal(scalar=Scalar(binary=Binary(value=cloudpickle.dumps(model))))
    zoo.assert_same(model, asyncio.run(TypeEngine.to_python_value(literal, nn.Module)))


def test_another_literal_is_refused():
    literal = Literal(scalar=Scalar(primitive=Primitive(integer=1)))
    with pytest.raises(TypeTransformerFailedError, match="expected the blob of a PyTorch Tensor"):
        asyncio.run(TypeEngine.to_python_value(literal, Tensor))


def test_blobs_on_s3_leave_no_copies(s3, tmp_path):
    script = """
        import dataclasses, flyte, flyte.storage, torch, tensorkeep as tk
        from tensorkeep.flyte2 import load_checkpoint, save_checkpoint
        env = flyte.TaskEnvironment("s3")

        @dataclasses.dataclass
        class Batch:
            values: torch.Tensor

        @env.task
        async def total(batch: Batch, model: torch.nn.Module) -> float:
            assert load_checkpoint() is None
            save_checkpoint(tk.Checkpoint(model, step=2))
            return model(batch.values).sum().item() * load_checkpoint().step

        @env.task
        async def main() -> float:
            return await total(Batch(torch.tensor([-1.0, 3.0])), torch.nn.ReLU())

        flyte.init(storage=flyte.storage.S3.auto())
        options = {"raw_data_path": "s3://bucket/flyte2"}
        print(flyte.with_runcontext(mode="local", **options).run(main).outputs()[0])
    """
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    output = run_python(script, TMPDIR=str(scratch), HOME=str(tmp_path), **s3.environment)
    assert output.endswith("6.0")
    assert len(s3.fs.glob("bucket/flyte2/*.pt")) == 2
    assert [path for path in scratch.rglob("*") if path.is_file()] == []
