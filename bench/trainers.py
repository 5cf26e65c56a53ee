"""How long a save makes Trainer and Lightning pause, and what a run sends to MLflow."""

from __future__ import annotations

import shutil
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import lightning
import mlflow
import torch
import training
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from measure import PREPARE, Row, Timing, prepare_memory

import tensorkeep as tk
import tensorkeep.lightning
import tensorkeep.mlflow
import tensorkeep.transformers

sys.path.append(str(Path(__file__).parent.parent / "tests" / "python"))

from proxy import Proxy
from servers import mlflow_server

MODEL = "openai-community/gpt2"
TOKENS = list(range(16))


def record_pauses(owner: Any, method: str) -> list[float]:
    """Of each call that saves. The save before has landed by then, as in a real run."""
    call, pauses = getattr(owner, method), []

    def timed_call(*args: Any, **kwargs: Any) -> None:
        tk.wait()
        prepare_memory(PREPARE)
        start = time.perf_counter()
        call(*args, **kwargs)
        pauses.append(time.perf_counter() - start)

    setattr(owner, method, timed_call)
    return pauses


def trainer_pauses(cls: Any, folder: Path, saves: int, **options: Any) -> list[float]:
    arguments = transformers.TrainingArguments(
        folder, max_steps=saves, save_steps=1, save_total_limit=2, use_cpu=True, disable_tqdm=True
    )
    trainer = cls(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL),
        arguments,
        train_dataset=[{"input_ids": TOKENS, "labels": TOKENS}],
        processing_class=transformers.AutoTokenizer.from_pretrained(MODEL, pad_token="!"),
        **options,
    )
    pauses = record_pauses(trainer, "_save_checkpoint")
    trainer.train()
    return pauses


class Language(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).train()

    def training_step(self, tokens: torch.Tensor) -> Any:
        return self.model(tokens, labels=tokens).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), fused=True)


def lightning_pauses(callback: Any, saves: int, plugin: Any = None) -> list[float]:
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        max_epochs=saves, accelerator="cpu", callbacks=[callback], plugins=plugin, **quiet
    )
    pauses = record_pauses(callback, "on_train_epoch_end")
    trainer.fit(Language(), torch.utils.data.DataLoader(torch.tensor([TOKENS])))
    return pauses


def compare(title: str, folder: Path, contenders: dict[str, Callable[[], list[float]]]) -> Row:
    timings = {}
    for name, run_once in contenders.items():
        later = run_once()[1:]
        timings[name] = Timing(statistics.median(later), min(later), max(later))
        shutil.rmtree(folder)
    return Row(f"{title}: the pause from the second save on, GPT-2 with AdamW", timings)


def report_mlflow(folder: Path) -> None:
    files, sizes, plain = training.histories(folder.parent / "training").tuning, [], 0
    with mlflow_server(folder.resolve()) as url, Proxy(int(url.rpartition(":")[2])) as proxy:
        proxy.cut = lambda direction, data: direction == "up" and sizes.append(len(data))
        mlflow.set_tracking_uri(proxy.endpoint)
        with mlflow.start_run():
            for step, file in enumerate(files):
                weights = {name: t.bfloat16() for name, t in tk.load(file)["model"].items()}
                plain += sum(tensor.nbytes for tensor in weights.values())
                tk.mlflow.log_checkpoint(weights, step).result()
    print(f"MLflow: ten bf16 checkpoints send {sum(sizes) / plain:.3f} of their plain size")


def run(folder: Path, runs: int) -> Iterator[Row]:
    out, saves, ours = folder / "run", runs + 1, tk.transformers.Trainer
    trainers = {
        "tensorkeep": lambda: trainer_pauses(ours, out, saves),
        "tensorkeep, store": lambda: trainer_pauses(ours, out, saves, store=out / "store"),
        "stock": lambda: trainer_pauses(transformers.Trainer, out, saves),
    }
    yield compare("Trainer", out, trainers)
    plugin = tk.lightning.CheckpointIO(background=True)
    callbacks = {
        "tensorkeep": lambda: lightning_pauses(ModelCheckpoint(out), saves, plugin),
        "tensorkeep, store": lambda: lightning_pauses(tk.lightning.StoreCheckpoint(out), saves),
        "stock": lambda: lightning_pauses(ModelCheckpoint(out), saves),
    }
    yield compare("Lightning", out, callbacks)
    report_mlflow(folder)
