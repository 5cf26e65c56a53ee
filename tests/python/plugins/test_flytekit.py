"""What is particular to flytekit: its own blobs, its import order and its container entry point."""

import copy
import dataclasses
import pathlib
import textwrap

import flytekit
import pytest
import torch
from flytekit.core.type_engine import TypeEngine, TypeTransformerFailedError
from flytekit.extras import pytorch as stock
from flytekit.extras.pytorch import PyTorchCheckpoint
from torch import Tensor, nn

import tensorkeep as tk
import zoo
from engines import Flytekit, hand_over
from support import run_python
from test_flyte import ClassSettings, Net, TupleSettings, trained

CONTEXT = flytekit.FlyteContext.current_context()


@dataclasses.dataclass
class Result:
    scores: Tensor


@pytest.fixture
def engine(tmp_path, monkeypatch):
    return Flytekit(tmp_path, monkeypatch)


def to_literal(value, cls, transformer=None):
    transformer = transformer or TypeEngine.get_transformer(cls)
    return transformer.to_literal(CONTEXT, value, cls, transformer.get_literal_type(cls))


@pytest.mark.parametrize(
    "settings",
    [{"module_state_dict": 1, "lr": 0.1}, TupleSettings(2, 0.1), ClassSettings(2, 0.1)],
    ids=type,
)
def test_flytekits_own_checkpoint(engine, settings):
    model, optimizer = trained()

    def train() -> PyTorchCheckpoint:
        return PyTorchCheckpoint(model, settings, optimizer)

    def again(checkpoint: PyTorchCheckpoint) -> PyTorchCheckpoint:
        return checkpoint

    checkpoint = engine.run(train, again)
    zoo.assert_same(model.state_dict(), checkpoint["module_state_dict"])
    zoo.assert_same(optimizer.state_dict(), checkpoint["optimizer_state_dict"])
    assert checkpoint.hyperparameters == settings


def test_an_empty_module_in_flytekits_checkpoint(engine):
    sent = PyTorchCheckpoint(nn.Sequential(), {"lr": 1})
    assert hand_over(engine, sent, PyTorchCheckpoint)["module_state_dict"] == {}


@pytest.mark.parametrize(
    ("cls", "transformer", "make"),
    [
        (Tensor, stock.PyTorchTensorTransformer(), lambda: torch.rand(3)),
        (nn.Module, stock.PyTorchModuleTransformer(), Net),
    ],
)
def test_stock_blobs_go_both_ways(cls, transformer, make, monkeypatch):
    value, ours = make(), TypeEngine.get_transformer(cls)
    assert type(ours) is not type(transformer)
    assert (ours.name, ours.get_literal_type(cls)) == (
        transformer.name,
        transformer.get_literal_type(cls),
    )
    zoo.assert_same(value, ours.to_python_value(CONTEXT, to_literal(value, cls, transformer), cls))
    if cls is nn.Module:
        monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    zoo.assert_same(value, transformer.to_python_value(CONTEXT, to_literal(value, cls), cls))


def test_stock_checkpoints_go_both_ways():
    model, optimizer = trained()
    transformer = stock.PyTorchCheckpointTransformer()
    sent = PyTorchCheckpoint(model, {"channels": 2}, optimizer)
    theirs = to_literal(sent, PyTorchCheckpoint, transformer)
    checkpoint = TypeEngine.to_python_value(CONTEXT, theirs, tk.Checkpoint)
    assert checkpoint.hyperparameters == {"channels": 2}
    zoo.assert_same(model.state_dict(), checkpoint.build(Net).state_dict())

    expected = transformer.to_python_value(CONTEXT, theirs, PyTorchCheckpoint)
    found = transformer.to_python_value(CONTEXT, to_literal(checkpoint, tk.Checkpoint), dict)
    zoo.assert_same(expected, {key: found[key] for key in expected})


def test_a_gpu_tasks_output_opens_here(monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
    literal = to_literal(torch.ones(2), Tensor, stock.PyTorchTensorTransformer())
    assert b"cuda:7" in pathlib.Path(literal.scalar.blob.uri).read_bytes()
    assert TypeEngine.to_python_value(CONTEXT, literal, Tensor).tolist() == [1, 1]


def test_a_field_of_an_output():
    @flytekit.task
    def score() -> Result:
        return Result(torch.ones(3))

    @flytekit.task
    def total(scores: Tensor) -> float:
        return scores.sum().item()

    @flytekit.workflow
    def pipeline() -> float:
        return total(scores=score().scores)

    assert pipeline() == 3
    assert TypeEngine.to_literal_type(Result).metadata["properties"]["scores"]["type"] == "object"


def test_workflow_inputs_and_constants():
    weights = nn.Linear(2, 2).state_dict()

    @flytekit.task
    def count(weights: tk.StateDict, model: nn.Module) -> int:
        return len(weights) + len(model.state_dict())

    @flytekit.workflow
    def pipeline(weights: tk.StateDict) -> int:
        return count(weights=weights, model=Net())

    assert pipeline(weights=weights) == 6


@pytest.mark.parametrize("cls", [Tensor, nn.Module, tk.Checkpoint, tk.StateDict])
def test_types_are_guessed(cls):
    assert TypeEngine.guess_python_type(TypeEngine.to_literal_type(cls)) is cls


def test_another_literal_is_refused():
    with pytest.raises(TypeTransformerFailedError, match="expected the blob of a PyTorch Tensor"):
        TypeEngine.to_python_value(CONTEXT, to_literal([1], list[int]), Tensor)


def test_deck():
    @flytekit.task(enable_deck=True)
    def make() -> nn.Module:
        return nn.ModuleDict({"<b>head": nn.Linear(3, 7)})

    make()
    (deck,) = (deck for deck in flytekit.current_context().decks if deck.name == "Output")
    assert "&lt;b" in deck.html and "[7, 3]" in deck.html and "<b>head" not in deck.html


@pytest.mark.parametrize(
    "imports",
    [
        "import tensorkeep.flyte, flytekit, torch",
        "import torch, flytekit.extras.pytorch, tensorkeep.flyte",
        "import flytekit, torch; flytekit.core.type_engine.TypeEngine.to_literal_type(int)\n"
        "import tensorkeep.flyte",
    ],
)
def test_any_import_order_even_while_the_models_module_is_importing(imports, tmp_path):
    source = """
        class Model(torch.nn.Module): pass

        @flytekit.task
        def make(n: int) -> Model: return Model()

        print(type(make(n=1)).__name__)
    """
    (tmp_path / "eager.py").write_text(imports + textwrap.dedent(source))
    assert run_python("import eager", PYTHONPATH=str(tmp_path)) == "Model"


def test_a_consumer_of_flytekits_checkpoint_gets_a_dict(engine, path):
    model, optimizer = trained()
    sent = PyTorchCheckpoint(model, ClassSettings(2, 0.1), optimizer)
    received = hand_over(engine, sent, PyTorchCheckpoint)
    assert isinstance(received, dict) and isinstance(received, tk.Checkpoint)
    assert (
        received.hyperparameters == copy.deepcopy(received).hyperparameters == sent.hyperparameters
    )
    torch.save(received, path)
    assert torch.load(path).keys() == received.keys()

    del received["optimizer_state_dict"]
    received.update(lr=0.5, note="tuned")
    again = hand_over(engine, received, PyTorchCheckpoint)
    assert again.keys() == {"module_state_dict", "channels", "lr", "note"} and again["lr"] == 0.5
    again.restore(fresh := Net())
    zoo.assert_same(model.state_dict(), fresh.state_dict())


def test_the_deck_has_no_private_flags():
    model = nn.Linear(300, 7)
    model.weight._is_initialized, model.ranks = True, {"default": {"deep": 4}}
    html = TypeEngine.to_html(CONTEXT, model, nn.Module)
    assert "[7, 300]" in html and "_is_initialized" not in html and "ranks" not in html
    html = TypeEngine.to_html(CONTEXT, tk.Checkpoint(model, step=314), tk.Checkpoint)
    assert "314" in html and "rng.torch" not in html and "hyperparameters_type" not in html
