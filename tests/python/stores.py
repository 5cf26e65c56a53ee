"""Values for the tests of the store, and ways to look at one."""

import torch

import tensorkeep as tk


def noise(seed, count=300_000):
    return torch.randn(count, generator=torch.Generator().manual_seed(seed))


def state(step, dtype=torch.bfloat16, drift=0.002):
    """A frozen tensor, and one that moves a little at each step."""
    return {
        "frozen": noise(0).to(dtype),
        "w": (noise(1) + step * drift * noise(2)).to(dtype),
        "step": step,
    }


def walk(steps, rate, count=1_000_000):
    """Weights in float32 of which every one moves at each step."""
    weights = noise(0, count) * 0.05
    for step in range(steps):
        weights = weights + rate * noise(step + 1, count)
        yield weights


def filled(folder, steps, **options):
    store = tk.Store(folder, **options)
    for step in steps:
        store.save(step, state(step))
    return store


def files_of(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def size_of(folder):
    return sum(path.stat().st_size for path in files_of(folder))


def newest_pack(folder):
    return max((folder / "packs").iterdir())


def wipe(path, offset, count=4096):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(bytes(min(count, path.stat().st_size - offset)))


def fixture_value(step):
    """What tests/fixtures/store-v* hold. It uses no random generator, so it cannot drift."""
    ramp = torch.arange(3000)
    weights = (ramp * 7919 % 1009 - 504) / 64 + step * (ramp % 3) / 256
    mask = torch.arange(300_000) % 1000 == 0
    return {"half": weights.bfloat16(), "full": weights, "mask": mask, "ids": ramp, "step": step}


def fixture_value_2(step):
    """With more for version 2: a dense difference and a sparse one."""
    ramp = torch.arange(9000)
    weights = (ramp * 7919 % 9001 - 4500) / 999
    moved = weights + step * (ramp * 31 % 7 - 3) / 128
    nudged = weights + step * (ramp % 97 == 0) / 32
    return fixture_value(step) | {"dense": moved.bfloat16(), "sparse": nudged.half()}
