"""A GAN that can be stopped or killed at any moment, and goes on bit for bit: gan.py FILE STEPS."""

from __future__ import annotations

import os
import signal
import sys
import threading

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torchdata.stateful_dataloader import StatefulDataLoader

import tensorkeep as tk

SAVE_EVERY = 5
path, steps = sys.argv[1], int(sys.argv[2])
device = "cuda" if torch.cuda.is_available() else "cpu"

torch.manual_seed(0)
samples = torch.utils.data.TensorDataset(torch.randn(224, 2) * 0.1 + 1)
loader = StatefulDataLoader(samples, batch_size=32, shuffle=True)
generator = nn.Sequential(nn.Linear(8, 256), nn.ReLU(), nn.Linear(256, 2)).to(device)
critic = nn.Sequential(nn.Linear(2, 256), nn.Dropout(), nn.ReLU(), nn.Linear(256, 1)).to(device)
ema = AveragedModel(generator, multi_avg_fn=get_ema_multi_avg_fn(0.99))
optimizers = [torch.optim.Adam(model.parameters()) for model in (generator, critic)]
scaler = torch.amp.GradScaler(device, growth_interval=7)
noise = torch.Generator(device).manual_seed(1)

state = {
    "critic": critic,
    "ema": ema,
    "optimizers": optimizers,
    "scaler": scaler,
    "loader": loader,
    "noise": noise,
}
step = tk.restore(path, generator, state=state).step if os.path.exists(path) else 0

# A handler may run in the middle of a step, so it only asks for a stop.
stop = threading.Event()
signal.signal(signal.SIGTERM, lambda *_: stop.set())


def descend(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)


def train(real: torch.Tensor) -> None:
    with torch.autocast(device):
        fake = generator(torch.randn(len(real), 8, generator=noise, device=device))
        loss = nn.functional.softplus(critic(fake.detach()) - critic(real)).mean()
    descend(optimizers[1], loss)
    with torch.autocast(device):
        loss = nn.functional.softplus(-critic(fake)).mean()
    descend(optimizers[0], loss)
    scaler.update()
    ema.update_parameters(generator)


while step < steps:
    for (real,) in loader:
        train(real.to(device))
        step += 1
        is_stopping = stop.is_set()
        if is_stopping or step % SAVE_EVERY == 0:
            tk.save(tk.Checkpoint(generator, state=state, step=step), path, background=True)
            print(f"saving step {step}", flush=True)
        if is_stopping:
            sys.exit(128 + signal.SIGTERM)  # Python finishes the save first.
        if step == steps:
            break
print(tk.digest([ema.state_dict(), critic.state_dict(), scaler.state_dict()]))
