"""Damage to a store: what parity mends, what it cannot, and stores that are half there."""

import os
import random
import shutil

import pytest

import tensorkeep as tk
import zoo
from stores import files_of, filled, newest_pack, state, wipe
from support import command_json, command_output, flip_bit, run_command

HARMS = {
    "bit": lambda path, at: flip_bit(path, at, at % 8),
    "sector": lambda path, at: wipe(path, at - at % 4096),
    "unaligned": wipe,
    "end": lambda path, at: os.truncate(path, max(0, path.stat().st_size - 4096)),
}


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("seed", range(3))
def test_damage_to_every_file_at_once_costs_no_step(folder, harm, seed):
    filled(folder, range(4)).annotate(2, {"loss": 0.5})
    whole = {path: path.read_bytes() for path in files_of(folder)}
    for path, content in whole.items():
        if content:
            HARMS[harm](path, random.Random(seed).randrange(len(content)) if seed else 0)
    damaged = {str(p.relative_to(folder)) for p in whole if p.read_bytes() != whole[p]}

    store = tk.Store(folder)
    assert store.metrics()[2] == {"loss": 0.5}
    for step in range(4):
        zoo.assert_same(state(step), store.load(step))
    result = run_command("verify", folder)
    assert result.returncode == 1 and result.stdout.count("costs no step") == len(damaged)
    assert set(command_json("repair", folder)["repaired"]) == damaged
    assert {path: path.read_bytes() for path in files_of(folder)} == whole
    assert command_output("repair", folder) == "Nothing needs repair\n"


def test_verify_names_exactly_the_steps_that_fail_to_load(folder):
    store, reached = filled(folder, range(4)), set()
    for pack in sorted(folder.glob("packs/*")):
        content = pack.read_bytes()
        for offset in range(0, len(content), len(content) // 4):
            wipe(pack, offset, 6 * 4096)
            failing = []
            for step in store.steps():
                try:
                    zoo.assert_same(state(step), store.load(step))
                except tk.CorruptError:
                    failing.append([f"step {step}"])
            named = [damage["names"] for damage in command_json("verify", folder)["damage"]]
            assert list(filter(None, named)) == failing
            assert len(command_json("repair", folder)["lost"]) == len(failing)
            reached.add(len(failing))
            pack.write_bytes(content)
    assert {1, 4} <= reached


@pytest.mark.parametrize("harm", [os.unlink, lambda pack: wipe(pack, 0, 20_000)])
def test_pruning_refuses_if_live_data_is_lost(folder, harm):
    store = filled(folder, range(3))
    harm(newest_pack(folder))
    before = files_of(folder)
    result = run_command("prune", folder, "--keep-last", 1)
    assert result.returncode == 1 and "step 2 is damaged" in result.stderr
    assert files_of(folder) == before
    with pytest.raises(tk.CorruptError, match="newest good step is 1"):
        store.load()
    store.save(2, state(2), overwrite=True)
    assert command_output("verify", folder).endswith("intact\n")


def test_an_error_of_retention_says_that_the_step_is_saved(folder):
    store = filled(folder, range(3), keep_last=3)
    newest_pack(folder).unlink()
    with pytest.raises(tk.CorruptError, match="step 3 is saved: pruning is refused"):
        store.save(3, state(3))
    assert store.steps() == [0, 1, 2, 3]


def test_a_new_step_does_not_inherit_damage(folder):
    store = filled(folder, [0])
    pack = newest_pack(folder)
    for offset in range(99, pack.stat().st_size - 30_000, 10_000):
        flip_bit(pack, offset)
    store.save(1, state(1))
    zoo.assert_same(state(1), store.load())


def test_an_index_beyond_repair_is_not_passed_over(folder):
    filled(folder, range(3))
    index = max(folder.glob("steps/*.index"))
    wipe(index, 0, 1 << 20)
    with pytest.raises(tk.CorruptError, match=f"{index.name}.*delete it and.*to go back"):
        tk.Store(folder).steps()
    index.unlink()
    index.with_suffix(".witness").unlink()
    zoo.assert_same(state(1), tk.load(folder))


def test_the_loss_of_the_newest_index_is_noticed(folder):
    store = filled(folder, range(3))
    (witness,) = folder.glob("steps/*.witness")
    witness.with_suffix(".index").unlink()
    before = files_of(folder)
    for use in (store.load, store.steps, lambda: store.save(3, 0), lambda: tk.load(folder)):
        with pytest.raises(tk.CorruptError, match=f"index is missing.*delete steps/{witness.name}"):
            use()
    assert tk.verify(folder).damaged and run_command("prune", folder).returncode == 1
    assert files_of(folder) == before
    witness.unlink()
    zoo.assert_same(state(1), tk.load(folder))


@pytest.mark.parametrize(
    "lacking", ["steps", "packs", "*[34].index", "*1-*.pack", "tensorkeep-store"]
)
def test_half_a_copy_is_not_intact_and_is_not_pruned(folder, tmp_path, lacking):
    filled(folder, range(3))
    copy = shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns(lacking))
    before = files_of(copy)
    assert run_command("verify", copy).returncode != 0
    assert run_command("prune", copy, "--keep-last", 1).returncode != 0
    assert files_of(copy) == before


def test_what_a_killed_save_left_goes_once_it_is_old(folder):
    filled(folder, range(2))
    born, nonce, _ = newest_pack(folder).name.split("-")
    recent = folder / "packs" / f"{born}-{nonce[:8]}00000000-0.pack"
    old = folder / "packs" / f"{1:010}-{int(nonce[:8], 16) - 7 * 3600:08x}00000000-0.pack"
    for path in (recent, old, folder / "packs" / "notes.txt"):
        path.write_text("x")
    before = set(folder.glob("packs/*"))
    command_output("prune", folder)
    assert before - set(folder.glob("packs/*")) == {old}
