"""Each task in a process of its own, through its engine's container entry point and S3."""

import json
import shutil

import mlflow
import pytest
import torch
import transformers

from containers import Flyte2Cluster, FlytekitCluster, start
from servers import model_server
from support import pretrained, unavailable

pytestmark = pytest.mark.long

ENGINES = pytest.mark.parametrize("engine", [FlytekitCluster, Flyte2Cluster])

SMALL = {
    "nets": """
        import torch

        class Doubler(torch.nn.Module):
            def forward(self, x):
                return 2 * x
    """,
    "producer": """
        import torch, nets, tensorkeep as tk

        @task
        def make() -> torch.nn.Module:
            return nets.Doubler()

        @task
        def use(o0: nets.Doubler) -> float:
            return o0(torch.tensor(21.0)).item()

        @task
        def attempt() -> int:
            if checkpoint := load_checkpoint():
                return checkpoint.step
            save_checkpoint(tk.Checkpoint(nets.Doubler(), step=5))
            return 0
    """,
    "stranger": """
        import torch

        @task
        def use(o0: torch.nn.Module) -> float:
            return o0(torch.tensor(21.0)).item()
    """,
}

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
TOKENS = [[101, 2054, 2003, 1037, 23435, 102], [101, 2019, 9140, 1997, 3616, 102]]
STORY = {
    "tuning": f"""
        import peft, torch, transformers

        @task
        def tune() -> peft.PeftModel:
            base = transformers.AutoModelForSequenceClassification.from_pretrained({MODEL!r})
            model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", r=4))
            optimizer = torch.optim.AdamW(model.parameters(), 0.01)
            for _ in range(3):
                model(torch.tensor({TOKENS}), labels=torch.tensor([1.0, 0.0])).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            torch.save(model.eval()(torch.tensor({TOKENS})).logits.detach(), "own.pt")
            return model
    """,
    "consumers": f"""
        import json, typing, torch

        Model = typing.Annotated[torch.nn.Module, Options(imports=["transformers", "peft"])]

        @task
        def evaluate(o0: Model) -> str:
            return json.dumps(o0(torch.tensor({TOKENS})).logits.tolist())

        @task
        def register(o0: Model) -> str:
            import mlflow, tensorkeep.mlflow

            with mlflow.start_run():
                info = tensorkeep.mlflow.log_model(
                    o0,
                    name="ranker",
                    input_example={{"input_ids": torch.tensor({TOKENS})}},
                    registered_model_name="ranker",
                )
            return f"models:/ranker/{{info.registered_model_version}}"
    """,
}


@ENGINES
def test_containers_hand_over_through_s3(engine, s3, tmp_path):
    cluster = start(engine, s3, tmp_path, SMALL)
    made = cluster.run("producer", "make")
    blob = cluster.output(made).blob
    assert blob.uri.startswith(f"{cluster.root}/raw/")
    assert blob.metadata.type.format == "PyTorchModule"
    assert cluster.output(cluster.run("producer", "use", made)).primitive.float_value == 42

    message = cluster.error(cluster.run("stranger", "use", made))
    assert "imports=['nets']" in message and f"{blob.uri}: it needs" in message
    assert cluster.leftovers() == []


@ENGINES
def test_a_checkpoint_survives_attempts_that_save_nothing_or_never_start(engine, s3, tmp_path):
    cluster = start(engine, s3, tmp_path, SMALL)

    def step_found(attempt, node=None):
        results = cluster.run("producer", "attempt", attempt=attempt, node=node)
        return cluster.output(results).primitive.integer

    assert [step_found(attempt) for attempt in (1, 2, 5)] == [0, 5, 5]
    assert step_found(2, node="another") == 0


@pytest.fixture(scope="module", params=[FlytekitCluster, Flyte2Cluster])
def story(request, s3, mlflow_url, tmp_path_factory):
    """The tuned model's own scores, those of the evaluating task, and the registered model."""
    folder = tmp_path_factory.mktemp("story")
    base = pretrained(transformers.AutoModelForSequenceClassification, MODEL)
    cluster = start(request.param, s3, folder, STORY, MLFLOW_TRACKING_URI=mlflow_url)
    tuned = cluster.run("tuning", "tune")
    scores, uri = (
        cluster.output(cluster.run("consumers", task, tuned)).primitive.string_value
        for task in ("evaluate", "register")
    )
    own = torch.load(folder / "own.pt")
    assert not torch.allclose(own, base(torch.tensor(TOKENS)).logits, atol=0.1)
    return own, torch.tensor(json.loads(scores)), uri


def test_a_pretrained_model_is_tuned_evaluated_and_registered(story, server):
    own, scores, uri = story
    torch.testing.assert_close(scores, own)
    predicted = mlflow.pyfunc.load_model(uri).predict({"input_ids": torch.tensor(TOKENS).numpy()})
    torch.testing.assert_close(torch.tensor(predicted["logits"]), own)
    with open(mlflow.pyfunc.get_model_dependencies(uri)) as file:
        required = {line.partition("==")[0] for line in file}
    assert {"peft", "torch", "transformers"} <= required and "tensorkeep" not in required


@pytest.mark.parametrize("story", [FlytekitCluster], indirect=True)
def test_it_is_served_where_tensorkeep_is_not_installed(story, server, tmp_path):
    if not shutil.which("pyenv"):
        unavailable("MLflow's default environment manager needs pyenv")
    own, _, uri = story
    environments = tmp_path / "environments"
    settings = {"MLFLOW_TRACKING_URI": server, "MLFLOW_ENV_ROOT": str(environments)}
    # Compiling every module of torch would take most of the time.
    with model_server(uri, tmp_path / "log", PIP_NO_COMPILE="0", PYTHONPATH="", **settings) as ask:
        torch.testing.assert_close(torch.tensor(ask(inputs={"input_ids": TOKENS})["logits"]), own)
    (origin,) = environments.glob("*/lib/*/site-packages/tensorkeep-*/direct_url.json")
    assert "/wheels/tensorkeep-" in origin.read_text()
