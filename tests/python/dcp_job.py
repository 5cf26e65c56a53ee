"""A small FSDP2 job for torchrun: dcp_job.py ACTION CHECKPOINT REFERENCE STORAGE_OPTIONS."""

import json
import os
import signal
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as stock
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import tensorkeep as tk
import tensorkeep.dcp
from tensorkeep._torch._borrow import map_tensors

DEVICE = os.environ.get("JOB_DEVICE", "cpu")


class Job:
    def __init__(self, seed):
        torch.manual_seed(seed)
        mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
        # Some of four ranks get an uneven share, and some get none.
        self.model = nn.Sequential(nn.Linear(33, 1001), nn.LayerNorm(1001), nn.Linear(1001, 2))
        fully_shard(self.model, mesh=mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01 * (1 + seed))
        self.columns = distribute_tensor(torch.rand(50, 30, 3), mesh, [Shard(1)])
        self.steps = 0

    def train(self):
        self.model(torch.rand(4, 33, device=DEVICE)).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps += 1

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {
            "model": model,
            "optimizer": optimizer,
            "columns": self.columns,
            "steps": self.steps,
        }

    def load_state_dict(self, state):
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )
        self.steps = state["steps"]

    def whole(self):
        return map_tensors(
            self.state_dict(), lambda t: t.full_tensor() if isinstance(t, DTensor) else t.clone()
        )


class Dying(tk.dcp.StorageWriter):
    def write_data(self, plan, planner):
        if dist.get_rank() != 2:
            written = super().write_data(plan, planner)
        dist.barrier()
        if dist.get_rank() == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return written


def save(checkpoint, reference, options):
    job = Job(0)
    job.train()
    tk.dcp.save({"job": job}, checkpoint_id=checkpoint, storage_options=options)
    job.train()
    whole = job.whole()
    if dist.get_rank() == 0:
        tk.save(whole, reference)
    stock.save({"job": job}, checkpoint_id=f"{reference}.stock")
    future = tk.dcp.async_save({"job": job}, checkpoint_id=checkpoint, storage_options=options)
    job.train()
    future.result()


def die(checkpoint, reference, options):
    tk.dcp.save({"job": Job(5)}, storage_writer=Dying(checkpoint, storage_options=options))


def resume(checkpoint, reference, options):
    for folder in (checkpoint, f"{reference}.stock"):
        job = Job(1)
        tk.dcp.load({"job": job}, checkpoint_id=folder, storage_options=options)
        assert tk.digest(job.whole()) == tk.digest(tk.load(reference))
        job.train()
        assert job.steps == 3


def save_steps(folder, reference, options):
    job, store = Job(0), tk.Store(folder, keep_last=2, storage_options=options)
    for step in (1, 2):
        job.train()
        tk.dcp.save({"job": job}, store=store, step=step, metrics={"loss": 1 / step})
    job.train()
    whole = job.whole()
    if dist.get_rank() == 0:
        tk.save(whole, reference)
    future = tk.dcp.async_save({"job": job}, store=store, step=3)
    job.train()
    future.result()


def resume_step(folder, reference, options):
    job, store = Job(1), tk.Store(folder, keep_last=2, storage_options=options)
    tk.dcp.load({"job": job}, store=store)
    assert tk.digest(job.whole()) == tk.digest(tk.load(reference))
    job.train()
    tk.dcp.save({"job": job}, store=store, step=job.steps)


if __name__ == "__main__":
    action, checkpoint, reference, options = sys.argv[1:]
    dist.init_process_group("gloo" if DEVICE == "cpu" else "cpu:gloo,cuda:nccl")
    globals()[action](checkpoint, reference, json.loads(options))
    dist.destroy_process_group()
    # Gloo's threads may still hold a tensor, and abort if they free it while Python shuts down.
    os._exit(0)
