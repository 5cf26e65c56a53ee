"""Stores that earlier releases wrote, and ones that later releases will."""

import shutil

import pytest

import tensorkeep as tk
import zoo
from stores import files_of, fixture_value, fixture_value_2
from support import HERE, command_json, command_output, flip_bit, run_command

METRICS = {0: {"loss": 1.0}, 1: {"loss": 0.5}, 2: {"loss": 0.25}}


@pytest.fixture
def old(folder):
    return shutil.copytree(HERE.parent / "fixtures" / "store-v1", folder)


@pytest.mark.parametrize(("version", "value"), [(1, fixture_value), (2, fixture_value_2)])
def test_it_opens_and_takes_further_steps(folder, version, value):
    shutil.copytree(HERE.parent / "fixtures" / f"store-v{version}", folder)
    before, store = files_of(folder), tk.Store(folder)
    assert store.metrics() == METRICS and command_output("verify", folder).endswith("intact\n")
    zoo.assert_same(value(2), store.load())
    command_output("prune", folder)
    assert files_of(folder) == before

    store.save(3, value(3))
    store.annotate(0, {"late": 1})
    for step in range(4):
        zoo.assert_same(value(step), tk.Store(folder).load(step))
    assert (folder / "tensorkeep-store").read_text() == "tensorkeep-store 2\n"
    assert command_output("verify", folder).endswith("intact\n")


def test_retention_frees_the_files_of_version_1(old):
    store = tk.Store(old, keep_last=2)
    store.save(3, fixture_value(3))
    zoo.assert_same(fixture_value(2), store.load(2))
    store.save(4, fixture_value(4))
    assert not [*old.glob("steps/*.step"), *old.glob("packs/" + "?" * 16 + ".pack")]


def test_a_copy_gives_old_steps_parity(old, tmp_path):
    assert command_json("copy", old, tmp_path / "new")["copied"] == [0, 1, 2]
    assert command_json("copy", old, tmp_path / "new")["present"] == [0, 1, 2]
    assert tk.Store(tmp_path / "new").metrics() == METRICS
    zoo.assert_same(fixture_value(1), tk.Store(tmp_path / "new").load(1))


def test_damage_to_version_1_is_not_hidden(old):
    flip_bit(max(old.glob("steps/*")), 40)
    store = tk.Store(old)
    with pytest.raises(tk.CorruptError, match="newest good step is 1"):
        store.load()
    with pytest.raises(tk.CorruptError, match="step 2"):
        store.metrics()
    assert run_command("prune", old, "--keep-last", 1).returncode == 1
    store.save(2, fixture_value(2), overwrite=True)
    assert command_output("verify", old).endswith("intact\n")


def test_half_a_copy_of_version_1(old):
    shutil.rmtree(old / "steps")
    before = files_of(old)
    assert run_command("verify", old).returncode == run_command("prune", old).returncode == 1
    assert files_of(old) == before


def test_a_later_version_is_refused(old):
    (old / "tensorkeep-store").write_text("tensorkeep-store 3\n")
    with pytest.raises(tk.FormatError, match="upgrade"):
        tk.Store(old).save(9, 9)
