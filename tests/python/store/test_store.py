"""tk.Store, and the commands for stores."""

import math
import multiprocessing
import shutil
import subprocess

import pytest
import torch
from torch import nn

import tensorkeep as tk
import zoo
from stores import filled, newest_pack, noise, size_of, state
from support import (
    child_environment,
    command_json,
    command_output,
    python_command,
    run_command,
    run_python,
)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("background", [False, True])
def test_every_value_is_kept(folder, background):
    names = [name for name in zoo.CASES if name.startswith(("tensor/", "data/"))]
    with tk.Store(folder) as store:
        for step, name in enumerate([*names, "module/lstm", "checkpoint/adamw"]):
            value = zoo.CASES[name]()
            store.save(step, value, background=background)
            zoo.assert_same(value, store.load())


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.half, torch.bfloat16, torch.float, torch.double]
)
def test_differences_are_lossless_for_any_bits(folder, dtype):
    store, bits = tk.Store(folder), torch.randint(256, (1_000_008,), dtype=torch.uint8)
    versions = []
    for step in range(4):
        bits = bits.clone()
        bits[torch.randint(len(bits), (2000,))] += 129
        store.save(step, bits.view(dtype))
        versions.append(bits)
    assert all(torch.equal(store.load(i).view(torch.uint8), v) for i, v in enumerate(versions))
    assert size_of(folder) < 2 * len(bits)


def test_repeats_cost_nothing_and_small_changes_little(folder):
    store = filled(folder, range(3))
    store.save(3, {"renamed": state(0)["w"], "twice": state(0)["w"]})
    stored = [step["stored_bytes"] for step in command_json("log", folder)["steps"]]
    plain = state(0)["w"].nbytes
    assert stored[0] < 2 * 0.69 * plain and stored[1] < 0.4 * plain and stored[3] == 3 * 4096
    assert len(list(folder.glob("packs/*"))) == 4


def test_a_step_needs_few_packs_however_long_the_run(folder):
    store, rows = tk.Store(folder), torch.zeros(100, 65536)
    for step in range(100):
        rows[step] = noise(step, 65536)
        store.save(step, rows)
    script = """
        import resource, sys, tensorkeep as tk
        resource.setrlimit(resource.RLIMIT_NOFILE, (190, 190))
        print(tk.digest(tk.load(sys.argv[1])))
    """
    assert run_python(script, folder) == tk.digest(rows)


def test_other_calls_take_a_step(folder):
    store, model = tk.Store(folder), nn.Linear(3, 3)
    store.save(7, tk.Checkpoint(model, epoch=2))
    store.save(8, {})
    fresh = nn.Linear(3, 3)
    tk.load_into(fresh, store.path(7))
    zoo.assert_same(model, fresh)
    assert store.load(7, "meta", cls=tk.Checkpoint).epoch == 2
    assert torch.equal(tk.open(f"{folder}@7")["module_state_dict.bias"], model.bias)


def test_absent_and_existing_steps(folder):
    store = tk.Store(folder)
    with pytest.raises(FileNotFoundError, match="no steps"):
        store.load()
    store.save(0, "first")
    with pytest.raises(FileNotFoundError, match="no such step"):
        store.load(1)
    for background in (False, True):
        with pytest.raises(FileExistsError, match="overwrite"):
            store.save(0, "second", background=background)
    with pytest.raises(ValueError, match="negative"):
        store.save(-1, "second")
    with pytest.raises(tk.UnsavableError):
        store.save(0, lambda: 0, overwrite=True)
    assert store.load() == "first"


def test_a_run_that_rolled_back_goes_on(folder):
    store = filled(folder, [100, 200, 300], keep_last=2)
    store.save(250, "again")
    assert store.steps() == [250, 300] and store.load() == "again"
    store.save(300, "later", overwrite=True)
    assert store.steps() == [250, 300] and tk.Store(folder).load() == "later"


def test_opening_makes_nothing(folder):
    store = tk.Store(folder, keep_last=1)
    assert (store.steps(), store.metrics(), store.best("loss")) == ([], {}, None)
    assert store.discard_after(0) == []
    with pytest.raises(tk.UnsavableError):
        store.save(0, lambda: 0)
    with pytest.raises(FileNotFoundError):
        store.annotate(0, {"loss": 1})
    assert not folder.exists()


def test_a_store_hides_no_model(folder):
    folder.mkdir()
    tk.save({"w": noise(0)}, folder / "model.safetensors")
    store = filled(folder, [3])
    assert torch.equal(tk.load(folder)["w"], noise(0))
    assert store.load()["step"] == tk.load(store.path())["step"] == 3
    (folder / "model.safetensors").rename(folder / "export.safetensors")
    with pytest.raises(tk.FormatError, match=r"both a store and 'export.safetensors'.*@latest"):
        tk.load(folder)


def test_a_store_that_is_deleted_and_made_anew_is_not_taken_for_the_old(folder):
    old = filled(folder, [0, 1])
    shutil.rmtree(folder)
    filled(folder, [5, 6])
    old.save(7, state(7))
    assert old.steps() == [5, 6, 7] and command_output("verify", folder).endswith("intact\n")


def test_retention_spares_higher_steps_until_they_are_discarded(folder):
    store = filled(folder, [100, 200, 300], keep_last=3)
    store = tk.Store(folder, keep_last=1)
    store.save(150, "rolled back")
    assert store.steps() == [150, 200, 300]
    assert command_json("prune", folder, "--keep-last", 1)["removed"] == []
    assert store.discard_after(150) == [200, 300]
    assert store.steps() == [150] and len(list(folder.glob("packs/*"))) == 1


def test_a_late_metric(folder):
    store = tk.Store(folder, keep_last=2, keep_best=("accuracy", "max", 1))
    store.save(1, 1, {"loss": 0.5, "accuracy": 0})
    store.save(2, 2, {"accuracy": 0.5})
    store.annotate(1, {"accuracy": torch.tensor(0.75)})
    assert store.metrics()[1] == {"loss": 0.5, "accuracy": 0.75} and store.load() == 2
    store.save(3, 3)
    store.save(4, 4)
    assert store.steps() == [1, 3, 4]


def test_retention(folder):
    store = tk.Store(folder, keep_last=2, keep_best=("loss", "min", 2))
    for step, loss in enumerate([3, torch.tensor(1.0, requires_grad=True), math.nan, 2, 1, 5, 6]):
        store.save(step, state(step), {"loss": loss})
    assert store.steps() == [1, 4, 5, 6]
    assert (store.best("loss"), store.best("loss", "max"), store.best("other")) == (1, 6, None)
    assert store.metrics()[5] == {"loss": 5}
    for step in store.steps():
        zoo.assert_same(state(step), store.load(step))


def test_keep_best_alone_keeps_the_latest_and_waits_for_its_metric(folder):
    store = filled(folder, range(3), keep_best=("accuracy", "max", 1))
    assert store.steps() == [0, 1, 2]
    for step, accuracy in {3: 0.9, 4: 0.5, 5: math.nan}.items():
        store.save(step, step, {"accuracy": accuracy})
    assert store.steps() == [3, 5] and store.best("accuracy") == 3


@pytest.mark.parametrize("keep", [1, 2, 3])
@pytest.mark.parametrize("drift", [0.002, 0.05, 1])
def test_after_pruning_it_is_no_larger_than_plain_files(folder, keep, drift):
    def value(step):
        changing = state(step, torch.float, drift)["w"]
        return {"w": changing, "fresh": noise(10 + step, 9000).view(torch.int32) * 48271}

    store = tk.Store(folder)
    for step in range(5):
        store.save(step, value(step))
    plain = keep * sum(tensor.nbytes for tensor in value(0).values())
    with_parity = plain * 1.04 + 100_000
    assert command_json("prune", folder, "--keep-last", keep)["bytes_after"] < with_parity
    store = tk.Store(folder, keep_last=keep)
    for step in range(5, 9):
        store.save(step, value(step))
        assert size_of(folder) < with_parity
    for step in store.steps():
        zoo.assert_same(value(step), store.load(step))


def test_a_step_that_is_being_read_outlives_pruning(folder):
    store = tk.Store(folder, keep_last=1)
    store.save(0, {"w": noise(0)})
    pack = newest_pack(folder)
    with tk.open(folder) as reader:
        store.save(1, {"w": noise(1)})
        assert store.steps() == [1] and not pack.exists()
        assert torch.equal(reader["w"], noise(0))
    assert torch.equal(store.load()["w"], noise(1))


def test_training_may_go_on_during_a_background_save(folder):
    weights = torch.zeros(5_000_000)
    with tk.Store(folder) as store:
        for step in range(4):
            store.save(step, tk.Checkpoint(extra=weights), background=True)
            weights += 1
    assert [store.load(step).extra.unique().item() for step in range(4)] == [0, 1, 2, 3]


def test_a_background_failure_surfaces_once(folder):
    store = tk.Store(folder)
    folder.mkdir()
    (folder / "packs").write_text("in the way")
    store.save(0, 0, background=True)
    with pytest.raises(OSError, match="packs"):
        store.steps()
    assert store.steps() == []


def test_exit_finishes_the_write_or_reports_it(folder):
    script = """
        import multiprocessing, sys, torch, tensorkeep as tk
        def save(step):
            global store
            store = tk.Store(sys.argv[1])
            store.save(step, torch.rand(20_000_000), background=True)
        worker = multiprocessing.get_context("fork").Process(target=save, args=[1])
        worker.start()
        worker.join()
        save(2)
    """
    run_python(script, folder)
    assert tk.Store(folder).steps() == [1, 2]
    shutil.rmtree(folder)
    folder.mkdir()
    (folder / "packs").write_text("in the way")
    result = subprocess.run(python_command(script, folder), capture_output=True, text=True)
    assert "packs" in result.stderr


def test_a_fork_during_a_background_save(folder):
    store = tk.Store(folder)
    store.save(0, torch.rand(20_000_000), background=True)
    child = multiprocessing.get_context("fork").Process(target=store.save, args=(1, "child"))
    child.start()
    child.join(60)
    assert child.exitcode == 0 and store.steps() == [0, 1]


def test_processes_save_load_and_prune_at_once(folder):
    script = """
        import sys, tensorkeep as tk, zoo
        from stores import state
        rank = int(sys.argv[2])
        store = tk.Store(sys.argv[1], keep_last=2 + rank)
        print(flush=True)
        sys.stdin.read()
        for step in range(rank, 150, 3):
            store.save(step, state(step, drift=0.02))
            latest = store.load()
            zoo.assert_same(state(latest["step"], drift=0.02), latest)
    """
    options = {"env": child_environment(), "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    processes = [
        subprocess.Popen(python_command(script, folder, rank), **options) for rank in range(3)
    ]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert command_output("verify", folder).endswith("intact\n")


def test_commands(folder, tmp_path):
    store = tk.Store(folder)
    for step in range(3):
        store.save(step, state(step), {"loss\x1b": 1 / (step + 1), "acc": -step})
    assert command_output("log", folder).splitlines()[2].split()[-1] == r"loss\x1b=0.5"
    assert "bfloat16 [300000]" in command_output("show", f"{folder}@1")
    changed = command_json("diff", f"{folder}@0", folder)["differences"]
    assert [difference["name"] for difference in changed] == ["w", "step"]
    for name in ("out.pt", "out.safetensors"):
        command_output("export", f"{folder}@1", tmp_path / name)
        tk.save(state(1), tmp_path / f"plain-{name}")
        assert (tmp_path / name).read_bytes() == (tmp_path / f"plain-{name}").read_bytes()

    options = ["prune", folder, "--keep-best", "acc,max,1"]
    assert command_json(*options, "--dry-run")["removed"] == [1] and store.steps() == [0, 1, 2]
    assert command_output(*options).startswith("Removed 1 step (1), and kept 2 steps (0, 2)")
    for arguments in (
        ["log", tmp_path],
        ["verify", f"{folder}@1"],
        ["prune", folder, "--keep-last", 0],
    ):
        assert run_command(*arguments).returncode == 2


def test_a_signal_handler_may_save_a_last_step(folder):
    script = """
        import signal, sys, torch, tensorkeep as tk
        store = tk.Store(sys.argv[1])
        value = torch.rand(1 << 26)
        signal.signal(signal.SIGALRM, lambda *_: store.save(1, "last"))
        signal.setitimer(signal.ITIMER_REAL, 0.03)
        store.save(0, value)
        print(store.steps())
    """
    assert run_python(script, folder) == "[0, 1]"
