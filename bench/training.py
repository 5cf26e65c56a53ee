"""Real fine-tuning runs, whose checkpoints the store's benchmark keeps."""

from __future__ import annotations

import pydoc_data.topics
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

import tensorkeep as tk

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH, TOKENS = 4, 32


class Histories(NamedTuple):
    tuning: list[Path]  # Ten of the fp32 model and its AdamW state, 100 steps apart at 2e-5.
    dense: list[Path]  # Then twenty of the bf16 weights, one step apart at 1e-6.


def histories(folder: Path) -> Histories:
    """The training is done once, and kept."""
    files = Histories(
        [folder / f"tune-{i}.pt" for i in range(10)],
        [folder / f"dense-{i:02}.pt" for i in range(20)],
    )
    if not files.dense[-1].exists():
        folder.mkdir(exist_ok=True)
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # So that every machine makes the same weights.
        _train(files)
        torch.set_num_threads(threads)
    return files


def _train(files: Histories) -> None:
    """Masked language modelling on Python's reference manual. Every weight gets a gradient."""
    torch.manual_seed(0)
    model = transformers.AutoModel.from_pretrained(MODEL, add_pooling_layer=False).train()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, model_max_length=10**9)
    text = torch.tensor(tokenizer(" ".join(pydoc_data.topics.topics.values()))["input_ids"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)

    def train(steps: int) -> None:
        for _ in range(steps):
            tokens = text[torch.randint(len(text) - TOKENS, (BATCH, 1)) + torch.arange(TOKENS)]
            masked = torch.rand(tokens.shape) < 0.15
            hidden = model(tokens.masked_fill(masked, tokenizer.mask_token_id))[0][masked]
            scores = hidden @ model.get_input_embeddings().weight.T
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(scores, tokens[masked]).backward()
            optimizer.step()

    for file in files.tuning:
        train(100)
        tk.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
    optimizer.param_groups[0]["lr"] = 1e-6
    for file in files.dense:
        train(1)
        tk.save({name: tensor.bfloat16() for name, tensor in model.state_dict().items()}, file)
