"""Distributed checkpoints as the steps of a store."""

import pytest
import torch

import tensorkeep as tk
import zoo
from servers import torchrun
from stores import filled, state
from support import command_json
from tensorkeep import dcp
from tensorkeep._dcp._step_writer import StepWriter

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def loaded(**options):
    target = {key: torch.zeros_like(t) if key != "step" else 0 for key, t in state(0).items()}
    dcp.load(target, **options)
    return target


@pytest.mark.parametrize("where", ["local", "s3"])
@pytest.mark.long
def test_four_ranks_save_and_two_resume(where, folder, tmp_path, request):
    options, reference = None, tmp_path / "reference.pt"
    if where == "s3":
        folder, options = request.getfixturevalue("url"), request.getfixturevalue("s3").options
    store = tk.Store(folder, storage_options=options)
    result = torchrun(4, "save_steps", folder, reference, options)
    assert result.returncode == 0, result.stderr
    assert store.metrics() == {2: {"loss": 0.5}, 3: {}}
    result = torchrun(2, "resume_step", folder, reference, options)
    assert result.returncode == 0, result.stderr
    assert store.steps() == [3, 4] and not tk.verify(folder, storage_options=options).damaged
    zoo.assert_same(dict(tk.load(reference)["model"]), store.load(3)["job"]["model"])


def test_later_steps_are_differences(folder):
    store = tk.Store(folder)
    for step in range(3):
        dcp.save(state(step), store=store, step=step)
    first, *later = (step["stored_bytes"] for step in command_json("log", folder)["steps"])
    assert max(later) < first / 5
    zoo.assert_same(state(1), loaded(store=store, step=1))
    zoo.assert_same(state(2), loaded(checkpoint_id=folder))


def test_a_save_whose_base_is_pruned_meanwhile_is_made_again(folder, monkeypatch):
    store, commit = tk.Store(folder), StepWriter._commit
    dcp.save(state(0), store=store, step=0)
    monkeypatch.setattr(StepWriter, "_commit", lambda *a: (store.discard_after(-1), commit(*a)))
    dcp.save(state(1), store=store, step=1)
    zoo.assert_same(state(1), loaded(store=store))
    assert len(list(folder.glob("packs/*"))) == 2


def test_slips(folder):
    store = tk.Store(folder)
    with pytest.raises(FileNotFoundError, match="no steps"):
        loaded(store=store)
    filled(folder, [0])
    with pytest.raises(tk.FormatError, match="not a distributed checkpoint"):
        loaded(store=store)
    with pytest.raises(FileExistsError):
        dcp.save(state(0), store=store, step=0)
    for name in (folder, store.path(7)):
        with pytest.raises(OSError, match="pass store="):
            dcp.save(state(0), checkpoint_id=name)
    for options in ({"store": store}, {"step": 1}, {"store": folder, "step": 1}):
        with pytest.raises(TypeError):
            dcp.save(state(0), **options)
