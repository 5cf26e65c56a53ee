"""Real models give identical outputs."""

import lightning
import pytest
import torch
import transformers

import tensorkeep as tk
from support import MIB, peak_growth, pretrained, run_command

TOKENS = torch.tensor([[464, 2068, 7586, 21831, 18045]])


@pytest.fixture(scope="module")
def gpt2():
    return pretrained(transformers.GPT2LMHeadModel, "openai-community/gpt2")


@torch.no_grad()
def logits(model):
    return model(TOKENS).logits


@pytest.mark.parametrize(
    ("save", "load"), [(tk.save, tk.load), (tk.save, torch.load), (torch.save, tk.load)]
)
def test_gpt2_state_dict(gpt2, path, save, load):
    save(gpt2.state_dict(), path)
    assert path.stat().st_size < 1.001 * sum(p.nbytes for p in gpt2.parameters())
    weights = load(path)
    assert weights["lm_head.weight"].data_ptr() == weights["transformer.wte.weight"].data_ptr()
    with torch.device("meta"):
        fresh = transformers.GPT2LMHeadModel(gpt2.config).eval()
    fresh.load_state_dict(weights, assign=True)
    assert torch.equal(logits(fresh), logits(gpt2))


def test_gpt2_whole(gpt2, path):
    tk.save(gpt2, path)
    model = tk.load(path, cls=transformers.GPT2LMHeadModel)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert torch.equal(logits(model), logits(gpt2))

    with torch.device("meta"):
        fresh = transformers.GPT2LMHeadModel(gpt2.config).eval()
    tk.load_into(fresh, path)
    assert fresh.lm_head.weight is fresh.transformer.wte.weight
    assert torch.equal(logits(fresh), logits(gpt2))


@pytest.mark.parametrize("save", [tk.save, torch.save], ids=["ours", "torch"])
def test_bert_whole(path, save):
    bert = pretrained(transformers.BertForMaskedLM, "google-bert/bert-base-uncased")
    save(bert, path)
    assert torch.equal(logits(tk.load(path)), logits(bert))


class Tuner(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, tokens):
        loss = self.model(tokens, labels=tokens).loss
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(
            parameter for parameter in self.parameters() if parameter.requires_grad
        )


def train_with_lightning(model, folder):
    best = lightning.pytorch.callbacks.ModelCheckpoint(folder, monitor="loss")
    options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", callbacks=[best], **options)
    trainer.fit(Tuner(model), torch.utils.data.DataLoader(TOKENS))
    return best.best_model_path, Tuner


def train_with_trainer(model, folder):
    arguments = transformers.TrainingArguments(folder, max_steps=1, use_cpu=True, report_to=[])
    examples = [{"input_ids": tokens, "labels": tokens} for tokens in TOKENS]
    transformers.Trainer(model, arguments, train_dataset=examples).train()
    return folder / "checkpoint-1", lambda model: model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("train", [train_with_lightning, train_with_trainer])
@pytest.mark.parametrize(
    ("cls", "name"),
    [
        (transformers.GPT2LMHeadModel, "openai-community/gpt2"),
        (transformers.BertForMaskedLM, "google-bert/bert-base-uncased"),
    ],
)
@pytest.mark.long
def test_a_trainer_s_checkpoint_needs_no_argument_and_no_second_copy(cls, name, train, tmp_path):
    # Made anew, or transformers would save BERT's layer norms under their old names.
    published = pretrained(cls, name)
    model = cls(published.config)
    model.load_state_dict(published.state_dict())
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.dim() == 1)
    checkpoint, wrap = train(model, tmp_path)
    assert run_command("verify", checkpoint).returncode == 0
    assert len(tk.load_state_dict(checkpoint)) >= len(list(model.parameters()))

    fresh = cls(model.config).eval()
    assert peak_growth(lambda: tk.load_into(wrap(fresh), checkpoint)) < 64 * MIB
    assert torch.equal(logits(fresh), logits(model.eval()))
