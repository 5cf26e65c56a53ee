"""Resuming a run of several processes under accelerate: accelerated.py FILE STEPS."""

from __future__ import annotations

import os
import sys

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object, set_seed
from torch import nn

import tensorkeep as tk

path, steps = sys.argv[1], int(sys.argv[2])
accelerator = Accelerator()

set_seed(0)
samples = torch.utils.data.TensorDataset(torch.randn(64, 4))
# With a generator of its own, starting an epoch draws nothing from the global one.
loader = torch.utils.data.DataLoader(samples, batch_size=4, generator=torch.Generator())
model = nn.Sequential(nn.Linear(4, 16), nn.Dropout(), nn.Linear(16, 4))
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4)
model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
state = {"scaler": accelerator.scaler} if accelerator.scaler else {}
set_seed(1, device_specific=True)

step = 0
if os.path.exists(path):
    rest = tk.restore(path, model, optimizer, scheduler, state=state, rng=False)
    rest.extra[accelerator.process_index].restore(rng=True)
    step = rest.step

while step < steps:
    loader.set_epoch(step // len(loader))
    for (batch,) in accelerator.skip_first_batches(loader, step % len(loader)):
        optimizer.zero_grad()
        accelerator.backward((model(batch) - batch).square().mean())
        optimizer.step()
        scheduler.step()
        step += 1
        if step % 5 == 0:
            # An empty Checkpoint holds the random states of its own process.
            ranks = gather_object([tk.Checkpoint()])
            if accelerator.is_main_process:
                parts = accelerator.unwrap_model(model), None, optimizer, scheduler
                checkpoint = tk.Checkpoint(*parts, state=state, step=step, extra=ranks)
                tk.save(checkpoint, path, background=True)
        if step == steps:
            break
accelerator.print(tk.digest(accelerator.unwrap_model(model).state_dict()))
accelerator.end_training()
