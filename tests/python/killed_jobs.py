"""Fine-tunes that are killed in the middle of saves: killed_jobs.py HOST FOLDER KILLS [STORE].

It leaves the digests of the weights after an unbroken run and after the killed one. Each life is a
fork, which spares it the imports. With a store, each starts on an empty disk.
"""

import functools
import os
import random
import shutil
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import lightning
import torch
import transformers

import tensorkeep as tk
import tensorkeep.lightning
import tensorkeep.transformers
from tensorkeep._io import _background


def new_model():
    transformers.set_seed(0)
    name = "sentence-transformers/all-MiniLM-L6-v2"
    return transformers.AutoModelForSequenceClassification.from_pretrained(name).train()


def examples(count):
    return [{"input_ids": [101, 2000 + i, 3000 + i, 102], "labels": i % 2} for i in range(count)]


def with_trainer(folder, steps, store, saves):
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=2,
        save_strategy="steps" if saves else "no",
        save_steps=1,
        save_total_limit=2,
        use_cpu=True,
        disable_tqdm=True,
    )
    model = new_model()
    trainer = tk.transformers.Trainer(model, arguments, train_dataset=examples(14), store=store)
    trainer.train(resume_from_checkpoint="auto")
    return model


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = new_model()

    def training_step(self, batch):
        torch.manual_seed(self.global_step)  # Lightning's checkpoints have no random states.
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 2e-5)


def with_lightning(folder, steps, store, saves):
    options = {"enable_checkpointing": saves}
    if store:
        options["callbacks"] = [tk.lightning.StoreCheckpoint(store)]
    elif saves:
        options["callbacks"] = [lightning.pytorch.callbacks.ModelCheckpoint(folder, save_last=True)]
        options["plugins"] = [tk.lightning.CheckpointIO(background=True)]
    trainer = lightning.Trainer(
        max_epochs=steps, logger=False, enable_progress_bar=False, accelerator="cpu", **options
    )
    batches = torch.utils.data.DataLoader(
        examples(2), 2, collate_fn=transformers.default_data_collator
    )
    trainer.fit(model := Classifier(), batches, ckpt_path="last")
    return model


def die_in_second_save(fraction):
    """That far into it, by how long the first took. If it is done by then, sooner in the next."""
    start, seconds = _background.start, []

    def die_unless_done():
        if not all(save.done() for save in _background._saves):
            os.kill(os.getpid(), signal.SIGKILL)

    def start_and_time(*arguments):
        save, began = start(*arguments), time.monotonic()
        if seconds:
            threading.Timer(fraction * seconds[0] / len(seconds) ** 2, die_unless_done).start()
        save.add_done_callback(lambda _: seconds.append(time.monotonic() - began))
        return save

    _background.start = start_and_time


def in_fork(action):
    if (child := os.fork()) == 0:
        try:
            action()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def main(host, folder, kills, store=None):
    train, folder, kills = globals()[f"with_{host}"], Path(folder), int(kills)
    steps, chance = 2 * kills + 3, random.Random(0)
    torch.set_num_threads(1)

    def run(name, store, saves, fraction=None):
        if fraction is not None:
            die_in_second_save(fraction)
        digest = tk.digest(dict(train(folder / name, steps, store, saves).state_dict()))
        (folder / f"{name}.digest").write_text(digest)

    assert in_fork(lambda: run("unbroken", None, False)) == 0
    for _ in range(kills):
        life = functools.partial(run, "killed", store, True, chance.random())
        assert in_fork(life) == -signal.SIGKILL
        if store:
            shutil.rmtree(folder / "killed", ignore_errors=True)
    assert in_fork(lambda: run("killed", store, True)) == 0


if __name__ == "__main__":
    main(*sys.argv[1:])
