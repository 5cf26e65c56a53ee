"""tensorkeep.lightning, under a real Trainer."""

import pathlib

import lightning
import pytest
import torch
from torch import nn

import zoo
from stores import noise
from tensorkeep.lightning import CheckpointIO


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


@pytest.mark.filterwarnings("ignore")
def test_a_lightning_trainer_resumes(tmp_path):
    def fit(name, epochs, start=None):
        torch.manual_seed(0)
        model = Regression()
        options = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu"}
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
    zoo.assert_same(unbroken.state_dict(), Regression.load_from_checkpoint(last).state_dict())
    assert b".tensorkeep/checksums" in pathlib.Path(last).read_bytes()
