"""The global random generators, as plain data and tensors."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch

from tensorkeep import _core
from tensorkeep._errors import CorruptError
from tensorkeep._trust._recipe import expect, expect_plain

_LAZY_DEVICES = ("cuda", "xpu")


def rank() -> int:
    distributed = torch.distributed
    return (
        distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else 0
    )


def capture() -> dict[str, Any]:
    version, words, gauss = random.getstate()
    state = {
        "rank": rank(),
        "python": (version, torch.tensor(words, device="cpu"), gauss),
        "torch": torch.get_rng_state(),
    }
    for kind in _LAZY_DEVICES:
        # A generator that has not been started has no state worth keeping.
        if (backend := getattr(torch, kind)).is_initialized():
            state[kind] = backend.get_rng_state_all()
    if torch.backends.mps.is_available():
        state["mps"] = torch.mps.get_rng_state()
    if numpy_random := sys.modules.get("numpy.random"):
        legacy = numpy_random.get_state(legacy=False)
        if legacy["bit_generator"] == "MT19937":
            key = torch.tensor(legacy["state"]["key"].tolist(), device="cpu")
            state["numpy"] = (key, legacy["state"]["pos"], legacy["has_gauss"], legacy["gauss"])
    return state


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """What the block draws from torch's generator on the CPU, as a loader does, does not count."""
    before = torch.get_rng_state()
    try:
        yield
    finally:
        torch.set_rng_state(before)


def check(state: Any) -> None:
    """Raise CorruptError unless `restore` can take all of `state`. It changes nothing."""
    try:
        expect(expect_plain(expect(state, dict), torch.Tensor)["rank"], int)
        version, words, gauss = state["python"]
        random.Random().setstate((version, tuple(words.tolist()), gauss))
        torch.Generator().set_state(state["torch"].cpu())
        for engine in (*state.get("cuda", []), *state.get("xpu", []), state.get("mps", words)):
            expect(engine, torch.Tensor)
        if "numpy" in state:
            key, position, _, _ = state["numpy"]
            if expect(key, torch.Tensor).shape != (624,) or not 0 <= expect(position, int) <= 624:
                raise ValueError("the position of NumPy's generator is outside its state")
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        cause = _core.printable(str(error))
        raise CorruptError(
            f"the checkpoint's random state is malformed ({cause})", remedy="Pass rng=False"
        ) from error


def restore(state: dict[str, Any]) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    torch.set_rng_state(state["torch"].cpu())
    for kind in _LAZY_DEVICES:
        backend = getattr(torch, kind)
        engines = state[kind][: backend.device_count()] if kind in state else []
        for device, engine in enumerate(engines):
            backend.init()  # When it starts, it applies the last seed over any state.
            backend.set_rng_state(engine.cpu(), device)
    if "mps" in state and torch.backends.mps.is_available():
        torch.mps.set_rng_state(state["mps"].cpu())
    if "numpy" in state and "numpy" in sys.modules:
        import numpy.random

        key, position, has_gauss, gauss = state["numpy"]
        numpy.random.set_state(("MT19937", key.tolist(), position, has_gauss, gauss))
