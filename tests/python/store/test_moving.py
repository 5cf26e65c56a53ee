"""tensorkeep import and copy."""

import json
import os

import pytest
import torch
import torch.distributed.checkpoint as stock
import transformers

import tensorkeep as tk
import zoo
from stores import files_of, filled, size_of, state, wipe
from support import command_json, command_output, flip_bit, pretrained, run_command
from tensorkeep import dcp


def test_copy_sends_only_what_is_missing(folder, tmp_path):
    source, to = filled(folder, [1, 2, 3]), tmp_path / "copy"
    first = command_json("copy", f"{folder}@2", to)
    source.annotate(2, {"loss": 0.5})
    rest = command_json("copy", folder, to)
    assert (first["copied"], rest["copied"], rest["present"]) == ([2], [1, 3], [2])
    assert rest["bytes"] < first["bytes"] / 3
    assert list(tk.Store(to).metrics().items()) == list(source.metrics().items())
    for step in (1, 2, 3):
        zoo.assert_same(state(step), tk.load(f"{to}@{step}"))
    before = files_of(to)
    assert command_json("copy", folder, to)["bytes"] == 0 and files_of(to) == before


def test_an_older_step_does_not_become_the_latest(folder, tmp_path):
    filled(folder, [1])
    target = filled(tmp_path / "copy", [5])
    assert "latest step is still 5" in command_output("copy", folder, target.directory)
    assert target.load()["step"] == 5


@pytest.mark.parametrize("harm", [os.unlink, lambda pack: wipe(pack, 0, 60_000)])
def test_a_store_is_restored_from_its_copy(folder, tmp_path, harm):
    filled(folder, range(3))
    command_output("copy", folder, tmp_path / "copy")
    harm(min(folder.glob("packs/*")))
    if harm is os.unlink:
        assert "step 0 of" in run_command("copy", tmp_path / "copy", folder).stderr
    assert command_json("copy", tmp_path / "copy", folder, "--overwrite")["copied"] == [0, 1, 2]
    assert command_output("verify", folder).endswith("intact\n") and tk.load(folder)["step"] == 2


def test_import_takes_no_other_number_for_the_step(folder, tmp_path):
    names = ["step_500.pt", "step_2k.pt", "epoch=7-loss_step=0.25.ckpt"]
    for name in names:
        tk.save(name, tmp_path / name)
    report = command_json("import", *(tmp_path / name for name in names), folder)
    assert report["copied"] == [7, 500, 2000]


def test_copy_replaces_nothing_unasked(folder, tmp_path):
    filled(folder, [1, 2])
    target = tk.Store(tmp_path / "copy")
    target.save(2, "another")
    result = run_command("copy", folder, target.directory)
    assert result.returncode == 2 and "overwrite" in result.stderr and target.steps() == [2]
    command_output("copy", folder, target.directory, "--overwrite")
    zoo.assert_same(state(2), target.load())


@pytest.mark.parametrize(
    "pattern",
    ["ckpt_{}.pt", "epoch=3-step={}-loss=0.12.ckpt", "resnet50_{:06}.pth.tar", "{}.safetensors"],
)
def test_import_takes_files_in_the_order_of_their_steps(folder, tmp_path, pattern):
    (run := tmp_path / "run_7").mkdir()
    for step in (100, 20, 3):
        tk.save(state(step), run / pattern.format(step))
    tk.save(state(0), run / "last.ckpt")
    report = command_json("import", run, folder)
    assert (report["copied"], report["skipped"]) == ([3, 20, 100], [str(run / "last.ckpt")])
    assert size_of(folder) < 0.4 * size_of(run)
    zoo.assert_same(state(100), tk.load(folder))
    assert command_json("import", run, folder)["present"] == [3, 20, 100]


def test_import_refuses_what_is_unclear_or_damaged(folder, tmp_path):
    for name in ("a-1.pt", "b-1.pt", "a-2.pt", "best.pt"):
        tk.save(state(1), tmp_path / name)
    for names, cause in [
        (["a-1.pt", "b-1.pt", "run"], "so would"),
        (["best.pt", "run"], "step's number"),
        (["a-1.pt", "a-2.pt"], "must be a store"),
    ]:
        assert cause in run_command("import", *(tmp_path / name for name in names)).stderr
    assert not folder.exists()
    flip_bit(tmp_path / "a-2.pt", 100_000)
    result = run_command("import", tmp_path / "a-1.pt", tmp_path / "a-2.pt", folder)
    assert "a-2.pt: after saving 1 step" in result.stderr and tk.Store(folder).steps() == [1]


@pytest.mark.filterwarnings("ignore")
def test_a_trainer_resumes_from_a_folder_that_went_through_a_store(folder, tmp_path):
    def trainer(name):
        name_of_model = "sentence-transformers/all-MiniLM-L6-v2"
        transformers.set_seed(0)
        model = pretrained(transformers.AutoModelForSequenceClassification, name_of_model)
        model.bert.embeddings.requires_grad_(False)
        options = {"max_steps": 4, "save_steps": 2, "logging_steps": 2, "use_cpu": True}
        data = [{"input_ids": [101, 2000 + i, 102], "labels": i % 2} for i in range(32)]
        arguments = transformers.TrainingArguments(tmp_path / name, report_to=[], **options)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name_of_model)
        return transformers.Trainer(
            model, arguments, train_dataset=data, processing_class=tokenizer
        )

    unbroken = trainer("output")
    unbroken.train()
    assert command_json("import", tmp_path / "output", folder)["copied"] == [2, 4]
    store, original = tk.Store(folder), tmp_path / "output" / "checkpoint-2"
    log = json.loads((original / "trainer_state.json").read_text())["log_history"]
    assert store.metrics()[2]["loss"] == log[0]["loss"]
    assert tk.digest(tk.load_state_dict(store.path(2))) == tk.digest(tk.load_state_dict(original))

    command_output("export", store.path(2), exported := tmp_path / "checkpoint-2")
    names = [file.name for file in files_of(original)]
    assert [file.name for file in files_of(exported)] == [".tensorkeep-files.json", *names]
    for name in ("tokenizer.json", "config.json", "training_args.bin"):
        assert (exported / name).read_bytes() == (original / name).read_bytes()
    assert "not empty" in run_command("export", store.path(4), exported).stderr
    resumed = trainer("resumed")
    resumed.train(resume_from_checkpoint=str(exported))
    zoo.assert_same(unbroken.model.state_dict(), resumed.model.state_dict())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("writer", [dcp, stock])
def test_distributed_checkpoints_are_imported_and_copied_as_such(folder, tmp_path, writer):
    for step in (1, 2):
        writer.save(state(step), checkpoint_id=tmp_path / "output" / f"step-{step}")
    command_output("import", tmp_path / "output", folder)
    command_output("copy", folder, tmp_path / "copy")
    target = {key: torch.zeros_like(t) if key != "step" else 0 for key, t in state(0).items()}
    dcp.load(target, store=tk.Store(tmp_path / "copy"))
    zoo.assert_same(state(2), target)
