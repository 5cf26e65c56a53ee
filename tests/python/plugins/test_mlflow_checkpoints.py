"""log_checkpoint and load_checkpoint, on a real tracking server."""

from concurrent.futures import ThreadPoolExecutor

import mlflow
import pytest
import torch
from torch import nn

import tensorkeep as tk
import tensorkeep.mlflow as flavor
import zoo
from stores import walk
from tensorkeep._mlflow import _artifacts
from tensorkeep._mlflow._checkpoints import open_store


def stored_bytes(run_id):
    files = mlflow.artifacts.list_artifacts(run_id=run_id, artifact_path="checkpoints/packs")
    return sum(file.file_size for file in files)


def test_steps_go_through_the_server_as_differences_and_retention_frees_them(server):
    values = [{"w": weights.bfloat16()} for weights in walk(10, 2e-4, 3_000_000)]
    with mlflow.start_run() as run:
        with pytest.raises(FileNotFoundError):
            flavor.load_checkpoint()
        for step, value in enumerate(values):
            flavor.log_checkpoint(value, step, {"loss": abs(step - 4)})
        zoo.assert_same(values[9], flavor.load_checkpoint())
    run_id, plain = run.info.run_id, values[0]["w"].nbytes
    assert stored_bytes(run_id) < 0.4 * 10 * plain
    assert len(mlflow.MlflowClient().get_metric_history(run_id, "loss")) == 10

    rules = {"keep_last": 1, "keep_best": ("loss", "min", 1)}
    flavor.log_checkpoint(values[0], 10, run_id=run_id, **rules).result()
    assert stored_bytes(run_id) < 2.1 * plain
    zoo.assert_same(values[4], flavor.load_checkpoint(run_id, ("loss", "min")))
    with pytest.raises(FileNotFoundError, match="no such step"):
        flavor.load_checkpoint(run_id, 9)


@pytest.mark.parametrize("where", ["server", "folder"])
def test_a_step_is_logged_as_a_model_and_registered(where, server, tmp_path):
    location = str(tmp_path) if where == "folder" else None
    experiment = mlflow.create_experiment(tmp_path.name, location)
    model, settings = nn.Linear(3, 2), {"in_features": 3, "out_features": 2}
    with mlflow.start_run(experiment_id=experiment):
        flavor.log_checkpoint(tk.Checkpoint(model, settings), 7)
        built = flavor.load_checkpoint(step=7).build(nn.Linear)
        flavor.log_model(
            built, name="net", step=7, registered_model_name=where, pip_requirements=[]
        )
    assert torch.equal(flavor.load_model(f"models:/{where}/1").weight, model.weight)


class Settings:
    pass


def test_what_could_not_be_resumed_is_reported_at_once(server):
    with mlflow.start_run():
        with pytest.raises(tk.UntrustedError, match="Settings"):
            flavor.log_checkpoint({"settings": Settings()}, 0)
        flavor.log_checkpoint({"settings": Settings()}, 0, trusted=[Settings])
        assert type(flavor.load_checkpoint(trusted=[Settings])["settings"]) is Settings


def test_a_refused_step_logs_no_metrics(server):
    with mlflow.start_run() as run:
        flavor.log_checkpoint({}, 0, {"loss": 1}).result()
        with pytest.raises(FileExistsError):
            flavor.log_checkpoint({}, 0, {"loss": 2})
    assert len(mlflow.MlflowClient().get_metric_history(run.info.run_id, "loss")) == 1


def test_writers_that_race_lose_no_step(server):
    with mlflow.start_run() as run:
        stores = [open_store(run.info.run_id, "checkpoints") for _ in range(3)]

    def log(writer):
        for step in range(writer, 9, 3):
            stores[writer].save(step, step)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(log, range(3)))
    assert [flavor.load_checkpoint(run.info.run_id, step) for step in range(9)] == list(range(9))


def test_the_claim_of_a_killed_writer_lapses(server, monkeypatch):
    monkeypatch.setattr(_artifacts, "_CLAIM_SECONDS", 0.5)
    with mlflow.start_run() as run:
        flavor.log_checkpoint(0, 0).result()
        mlflow.log_text("", "checkpoints/steps/0000000003.index.claim-0")
        flavor.log_checkpoint(1, 1)
        assert flavor.load_checkpoint() == 1
    left = mlflow.MlflowClient().list_artifacts(run.info.run_id, "checkpoints/steps")
    assert not [file.path for file in left if "claim" in file.path]
