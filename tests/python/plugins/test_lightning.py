"""tensorkeep.lightning, under a real Trainer."""

import os
import pathlib
import threading

import lightning
import omegaconf
import pytest
import pytorch_lightning
import torch
from torch import nn

import tensorkeep as tk
import zoo
from stores import noise
from support import DEVICE, Reduces, flip_bit
from tensorkeep import _core
from tensorkeep.lightning import CheckpointIO, StoreCheckpoint, load_from_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore")
HOSTS = pytest.mark.parametrize("host", [lightning.pytorch, pytorch_lightning], ids=["new", "old"])


class Regression(lightning.LightningModule):
    def __init__(self, lr=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.linear = nn.Linear(2, 1)

    def training_step(self, batch):
        return self.linear(batch).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def test_a_lightning_trainer_resumes(tmp_path):
    def fit(name, epochs, start=None):
        torch.manual_seed(0)
        model = Regression()
        options = {"logger": False, "enable_progress_bar": False, "accelerator": DEVICE}
        trainer = lightning.Trainer(
            max_epochs=epochs, default_root_dir=tmp_path / name, plugins=[CheckpointIO()], **options
        )
        batches = torch.utils.data.DataLoader(noise(0, 24).reshape(12, 2), 4)
        trainer.fit(model, batches, ckpt_path=start)
        return model, trainer.checkpoint_callback.best_model_path

    unbroken, _ = fit("a", 4)
    _, halfway = fit("b", 2)
    resumed, last = fit("b", 4, halfway)
    zoo.assert_same(unbroken.state_dict(), resumed.state_dict())
    # A Trainer leaves its model on the CPU, but a checkpoint loads onto the device that saved it.
    loaded = Regression.load_from_checkpoint(last).cpu()
    zoo.assert_same(unbroken.state_dict(), loaded.state_dict())
    assert b".tensorkeep/checksums" in pathlib.Path(last).read_bytes()


def module_of(host):
    class Scored(host.LightningModule):
        def __init__(self, cfg=None):
            super().__init__()
            self.save_hyperparameters(*[cfg] if isinstance(cfg, omegaconf.DictConfig) else [])
            self.linear = nn.Linear(2, 1)

        def forward(self, batch):
            return self.linear(batch)

        def training_step(self, batch):
            self.log("score", [5.0, 1.0, 4.0, 2.0, 6.0, 7.0][self.current_epoch])
            return self.linear(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.1)

    return Scored


def fitted(host, folder, epochs, ckpt_path=None, cfg=None, **options):
    torch.manual_seed(0)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = host.Trainer(
        max_epochs=epochs, default_root_dir=folder, accelerator=DEVICE, **quiet | options
    )
    batches = torch.utils.data.DataLoader(noise(0, 16).reshape(8, 2), 4)
    trainer.fit(module_of(host)(cfg), batches, ckpt_path=ckpt_path)
    return trainer


def assert_same_weights(a, b):
    zoo.assert_same(dict(a.state_dict()), dict(b.state_dict()))


@HOSTS
def test_background_saves_leave_the_stock_files(host, tmp_path, monkeypatch):
    def run(name, **options):
        rules = {"monitor": "score", "save_top_k": 2, "save_last": True}
        callback = host.callbacks.ModelCheckpoint(tmp_path / name, **rules)
        return fitted(host, tmp_path, 4, callbacks=[callback], **options)

    write, threads = _core.write, set()
    monkeypatch.setattr(
        _core, "write", lambda *a: (threads.add(threading.current_thread()), write(*a))
    )
    run("stock")
    trainer = run("ours", plugins=[CheckpointIO(background=True)])
    assert threads and threading.current_thread() not in threads
    assert sorted(os.listdir(tmp_path / "ours")) == sorted(os.listdir(tmp_path / "stock"))
    for file in (tmp_path / "stock").iterdir():
        stock, ours = (torch.load(tmp_path / name / file.name) for name in ("stock", "ours"))
        [rules] = ours.pop("callbacks").values()
        [stock_rules] = stock.pop("callbacks").values()
        assert rules["last_model_path"] == stock_rules["last_model_path"].replace(
            "/stock/", "/ours/"
        )
        zoo.assert_same(stock, ours)
    trainer.save_checkpoint(tmp_path / "own.ckpt")
    assert threading.current_thread() in threads


def test_loggers_that_upload_the_file_find_it(tmp_path, server, monkeypatch):
    import mlflow

    host, write = lightning.pytorch, _core.write
    monkeypatch.setattr(_core, "write", lambda *a: (threading.Event().wait(0.3), write(*a)))
    logger = host.loggers.MLFlowLogger(tracking_uri=server, log_model="all")
    fitted(host, tmp_path, 2, logger=logger, plugins=[CheckpointIO(background=True)])
    assert len(mlflow.artifacts.list_artifacts(run_id=logger.run_id)) == 2

    mlflow.pytorch.autolog(log_models=False, checkpoint_monitor="score")
    try:
        with mlflow.start_run() as run:
            fitted(host, tmp_path, 2, plugins=[CheckpointIO(background=True)])
    finally:
        mlflow.pytorch.autolog(disable=True)
    name = f"runs:/{run.info.run_id}/checkpoints/latest_checkpoint.pth"
    assert tk.load(mlflow.artifacts.download_artifacts(name))["epoch"] == 1


@HOSTS
def test_a_store_keeps_the_best_and_the_latest_and_resumes(host, tmp_path):
    def run(epochs, ckpt_path="last"):
        callback = StoreCheckpoint(tmp_path / "run", monitor="score", save_top_k=2)
        return fitted(host, tmp_path, epochs, ckpt_path, callbacks=[callback])

    assert run(3).checkpoint_callback.store.steps() == [4, 6]
    resumed = run(6)
    callback = resumed.checkpoint_callback
    assert callback.store.metrics() == {4: {"score": 1}, 8: {"score": 2}, 12: {"score": 7}}
    assert_same_weights(fitted(host, tmp_path, 6).model, resumed.model)
    best = load_from_checkpoint(module_of(host), callback.best_model_path).cpu()
    assert_same_weights(fitted(host, tmp_path, 2).model, best)
    resumed.predict(dataloaders=[], ckpt_path="best")
    assert_same_weights(resumed.model, best)
    with pytest.raises(FileExistsError, match="ckpt_path"):
        run(1, None)


def test_a_store_loses_no_step_to_a_move_or_to_other_rules(tmp_path):
    def run(name, epochs, ckpt_path="last", **rules):
        callback = StoreCheckpoint(tmp_path / name, **rules)
        fitted(lightning.pytorch, tmp_path, epochs, ckpt_path, callbacks=[callback])
        return callback.store.steps()

    assert run("run", 3, monitor="score") == [4, 6]
    (tmp_path / "run").rename(tmp_path / "moved")
    assert run("moved", 4, monitor="score") == [4, 8]
    assert run("moved", 5, f"{tmp_path}/moved@latest") == [4, 8, 10]
    other = fitted(lightning.pytorch, tmp_path, 1).checkpoint_callback.best_model_path
    with pytest.raises(FileExistsError, match="holds a run"):
        run("moved", 6, other)
    callbacks = [StoreCheckpoint(tmp_path / "two", monitor=name) for name in (None, "score")]
    with pytest.raises(ValueError, match="each other's steps"):
        fitted(lightning.pytorch, tmp_path, 1, callbacks=callbacks)


@pytest.mark.parametrize("where", ["file", "store"])
def test_a_run_with_hydras_hyperparameters_resumes(tmp_path, where):
    def run(epochs):
        options = {"callbacks": [StoreCheckpoint(tmp_path / "run")]}
        if where == "file":
            callback = host.callbacks.ModelCheckpoint(tmp_path, save_last=True)
            options = {"callbacks": [callback], "plugins": [CheckpointIO()]}
        return fitted(host, tmp_path, epochs, "last", cfg, **options)

    host = lightning.pytorch
    cfg = omegaconf.OmegaConf.create({"lr": 0.1, "net": {"_target_": "a.B", "rate": "${lr}"}})
    run(1)
    trainer = run(2)
    loaded = load_from_checkpoint(module_of(host), trainer.checkpoint_callback.last_model_path)
    assert trainer.global_step == 4 and loaded.hparams.net.rate == 0.1


class Settings:
    pass


def test_what_could_not_be_resumed_is_reported_at_the_first_save(tmp_path):
    def options(**trust):
        yield {"plugins": [CheckpointIO(**trust)]}
        yield {"callbacks": [StoreCheckpoint(tmp_path / "run", **trust)]}

    for option in options():
        with pytest.raises(tk.UntrustedError, match="Settings"):
            fitted(lightning.pytorch, tmp_path, 1, cfg=Settings(), **option)
    for option in options(trusted=[Settings]):
        fitted(lightning.pytorch, tmp_path, 1, cfg=Settings(), **option)


@HOSTS
def test_load_from_checkpoint_verifies_and_runs_no_code(host, tmp_path):
    trainer, cls = fitted(host, tmp_path, 1), module_of(host)
    path = pathlib.Path(trainer.checkpoint_callback.best_model_path)
    loaded = load_from_checkpoint(cls, path, cfg=3)
    assert loaded.hparams.cfg == 3
    assert loaded.device.type == cls.load_from_checkpoint(path).device.type == DEVICE
    assert_same_weights(trainer.model, loaded.cpu())
    checkpoint = torch.load(path)
    flip_bit(path, path.read_bytes().index(trainer.model.linear.weight.detach().numpy().tobytes()))
    with pytest.raises(tk.CorruptError):
        load_from_checkpoint(cls, path)
    for entry in (
        {"extra": Reduces(os.mkdir, (str(tmp_path / "ran"),))},
        {"hparams_type": nn.Identity},
    ):
        torch.save(checkpoint | entry, path)
        with pytest.raises(tk.UntrustedError):
            load_from_checkpoint(cls, path)
    assert not (tmp_path / "ran").exists()
