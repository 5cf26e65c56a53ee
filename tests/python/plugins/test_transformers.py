"""tensorkeep.transformers, against the stock Trainer."""

import os
import subprocess
import sys
import threading

import peft
import pytest
import torch
import transformers

import tensorkeep as tk
import zoo
from servers import free_ports
from support import DEVICE, child_environment, command_output, flip_bit, run_command
from tensorkeep import _core
from tensorkeep.transformers import Trainer, TrainerMixin

pytestmark = pytest.mark.filterwarnings("ignore")
DATA = [{"input_ids": [1 + i, 2, 3 + i], "labels": [1 + i, 2, 3 + i]} for i in range(12)]
FILE_LIST = ".tensorkeep-files.json"
WHERE = pytest.mark.parametrize("where", ["folders", "store"])


def gpt2():
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=32, n_positions=8)
    return transformers.GPT2LMHeadModel(config)


def lora():
    return peft.get_peft_model(gpt2(), peft.LoraConfig(r=2, task_type="CAUSAL_LM"))


def mixtral():
    """Its experts are saved under other keys than it has."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 32}
    config = transformers.MixtralConfig(num_attention_heads=2, num_key_value_heads=2, **sizes)
    return transformers.MixtralForCausalLM(config)


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(32, 4)

    def forward(self, input_ids, labels):
        return {"loss": self.table(input_ids).square().mean()}


def trainer(folder, make=gpt2, cls=Trainer, where="folders", options=None, **arguments):
    transformers.set_seed(0)
    arguments = {"max_steps": 6, "save_steps": 2, "per_device_train_batch_size": 2} | arguments
    kind = transformers.Seq2SeqTrainingArguments
    settings = kind(
        folder, use_cpu=DEVICE == "cpu", learning_rate=0.01, logging_steps=2, **arguments
    )
    options = (options or {}) | ({"store": f"{folder}-store"} if where == "store" else {})
    return cls(make(), settings, train_dataset=DATA, eval_dataset=DATA, **options)


def trained(*args, resume=None, **options):
    result = trainer(*args, **options)
    result.train(resume_from_checkpoint=resume)
    return result


class Stop(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step == 4


def assert_same_weights(a, b):
    zoo.assert_same(dict(a.model.state_dict()), dict(b.model.state_dict()))


def test_its_folders_are_the_stock_ones_with_checksums(tmp_path):
    stock, ours = trained(tmp_path / "stock", cls=transformers.Trainer), trained(tmp_path / "ours")
    assert sorted(os.listdir(tmp_path / "ours")) == sorted(os.listdir(tmp_path / "stock"))
    folder = tmp_path / "ours" / "checkpoint-4"
    assert set(os.listdir(folder)) == {FILE_LIST, *os.listdir(tmp_path / "stock" / "checkpoint-4")}
    assert tk.verify(folder / "model.safetensors").checksums
    assert_same_weights(
        stock, trained(tmp_path / "a", cls=transformers.Trainer, resume=str(folder))
    )
    assert_same_weights(stock, trained(tmp_path / "b", resume=tmp_path / "stock" / "checkpoint-4"))
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours" / "checkpoint-6")
    zoo.assert_same(dict(ours.model.state_dict()), dict(loaded.state_dict()))


@WHERE
@pytest.mark.parametrize("make", [gpt2, lora, mixtral, Plain])
@pytest.mark.long
def test_it_resumes_if_there_is_anything_to_resume_from(tmp_path, make, where):
    trained(tmp_path / "run", make, where=where, resume="auto", options={"callbacks": [Stop()]})
    resumed = trained(tmp_path / "run", make, where=where, resume="auto")
    assert_same_weights(trained(tmp_path / "unbroken", make, transformers.Trainer), resumed)
    assert resumed._initial_global_step == 4


def test_a_step_of_its_store_exports_as_a_folder(tmp_path):
    ours = trained(tmp_path / "run", where="store")
    assert not os.listdir(tmp_path / "run") and "loss" in ours.store.metrics()[4]
    command_output("export", ours.store.path(4), folder := tmp_path / "checkpoint-4")
    assert_same_weights(ours, trained(tmp_path / "a", cls=transformers.Trainer, resume=str(folder)))
    assert (folder / FILE_LIST).exists() and tk.verify(folder)
    assert_same_weights(ours, trained(tmp_path / "b", resume=ours.store.path(2)))
    assert_same_weights(ours, trained(tmp_path / "run", where="store", resume=4))
    for resume in (None, folder):
        with pytest.raises(FileExistsError, match="auto"):
            trained(tmp_path / "run", where="store", resume=resume)


def test_a_run_in_folders_goes_on_in_a_store(tmp_path):
    trained(tmp_path / "run", options={"callbacks": [Stop()]})
    assert trained(tmp_path / "run", where="store", resume="auto").store.steps() == [6]


@WHERE
@pytest.mark.parametrize("make", [gpt2, lora])
@pytest.mark.long
def test_the_limit_spares_the_best_which_is_loaded_at_the_end(tmp_path, where, make):
    # The highest loss counts as the best, so that it is the first.
    best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    best |= {"greater_is_better": True, "save_total_limit": 2, "max_steps": 8}
    stock = trained(tmp_path / "stock", make, transformers.Trainer, **best)
    trained(tmp_path / "run", make, where=where, options={"callbacks": [Stop()]}, **best)
    ours = trained(tmp_path / "run", make, where=where, resume=True, **best)
    assert_same_weights(stock, ours)
    assert ours._place().steps() == [2, 8]
    assert ours.state.best_model_checkpoint == ours._place().name_of(2)
    elsewhere = trained(
        tmp_path / "new",
        make,
        where=where,
        resume=ours._place().name_of(8),
        **best | {"max_steps": 10},
    )
    assert_same_weights(stock, elsewhere)


def test_training_goes_on_and_an_old_folder_stays_until_the_new_is_safe(tmp_path, monkeypatch):
    write, has_gone_on, seen = _core.write_folder, threading.Event(), []

    class Watch(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 4:
                seen.append([path.name for path in tmp_path.glob("checkpoint-*")])
                has_gone_on.set()

    def write_late(*arguments):
        assert not list(tmp_path.glob("checkpoint-*")) or has_gone_on.wait(20)
        write(*arguments)

    monkeypatch.setattr(_core, "write_folder", write_late)
    trained(tmp_path, save_total_limit=1, options={"callbacks": [Watch()]})
    assert seen == [["checkpoint-2"]] and os.listdir(tmp_path) == ["checkpoint-6"]


def test_a_callback_finds_the_folder_in_on_save(tmp_path):
    class Upload(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            found.append((tmp_path / f"checkpoint-{state.global_step}" / "optimizer.pt").exists())

    found = []
    trained(tmp_path, options={"callbacks": [Upload()]})
    assert found == [True] * 3


def test_a_failed_save_fails_the_training(tmp_path, monkeypatch):
    def fail(*arguments):
        raise OSError("the disk is full")

    monkeypatch.setattr(_core, "write_folder", fail)
    with pytest.raises(OSError, match="disk is full"):
        trained(tmp_path, max_steps=2)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    "name", ["model.safetensors", "optimizer.pt", "trainer_state.json", FILE_LIST]
)
def test_a_flipped_bit_is_an_error(tmp_path, name):
    trained(tmp_path, max_steps=2)
    file = tmp_path / "checkpoint-2" / name
    flip_bit(file, file.stat().st_size // 2)
    with pytest.raises(tk.CorruptError, match=name):
        trained(tmp_path, resume="auto")
    assert run_command("import", file.parent, tmp_path / "store").returncode == 1


def test_a_lost_file_is_an_error_until_the_list_is_deleted(tmp_path):
    trained(tmp_path, max_steps=2)
    (tmp_path / "checkpoint-2" / "optimizer.pt").unlink()
    with pytest.raises(tk.CorruptError, match=f"optimizer.pt.*removed.*delete {FILE_LIST}"):
        trained(tmp_path, resume="auto")
    assert run_command("import", tmp_path / "checkpoint-2", tmp_path / "store").returncode == 1
    (tmp_path / "checkpoint-2" / FILE_LIST).unlink()
    assert trained(tmp_path, resume="auto")._initial_global_step == 2


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.pt"])
def test_a_file_of_another_step_is_an_error(tmp_path, name):
    trained(tmp_path, max_steps=4)
    (tmp_path / "checkpoint-2" / name).replace(tmp_path / "checkpoint-4" / name)
    with pytest.raises(tk.CorruptError, match=f"checkpoint-4: {name}: it has changed"):
        trained(tmp_path, resume="auto")


def test_a_run_that_dies_in_a_callback_resumes(tmp_path):
    class Dies(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            (tmp_path / "checkpoint-2" / "generation_config.json").write_text("{}")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        trained(tmp_path, options={"callbacks": [Dies()]})
    assert trained(tmp_path, resume="auto")._initial_global_step == 2


def test_the_model_may_be_saved_into_a_checkpoint_again(tmp_path):
    trained(tmp_path, max_steps=2).save_model(str(tmp_path / "checkpoint-2"))
    assert tk.verify(tmp_path / "checkpoint-2")


def test_a_subclass_may_add_to_the_folder(tmp_path):
    class Mine(Trainer):
        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            torch.save(1, tmp_path / f"checkpoint-{self.state.global_step}" / "more.pt")

    trained(tmp_path, cls=Mine, max_steps=2)
    assert "more.pt" in (tmp_path / "checkpoint-2" / FILE_LIST).read_text()


def test_another_adapter_and_another_tying_are_refused(tmp_path):
    def other_adapter():
        return peft.get_peft_model(gpt2(), peft.LoraConfig(r=2, target_modules=["c_fc"]))

    def untied():
        model = gpt2()
        model.lm_head.weight = torch.nn.Parameter(torch.rand_like(model.lm_head.weight))
        return model

    for saved, resumed, words in [(lora, other_adapter, "it lacks.*c_fc"), (untied, gpt2, "ties")]:
        trained(folder := tmp_path / saved.__name__, saved, max_steps=2)
        with pytest.raises(tk.MismatchError, match=words):
            trained(folder, resumed, resume="auto")


def test_a_callback_may_change_the_folders(tmp_path):
    class Tidy(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            (tmp_path / f"checkpoint-{state.global_step}" / "generation_config.json").write_text(
                "{}"
            )
            (tmp_path / f"checkpoint-{state.global_step - 2}" / "optimizer.pt").unlink(True)

    best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    result = trained(tmp_path, options={"callbacks": [Tidy()]}, greater_is_better=True, **best)
    assert result.state.best_global_step == 2 and tk.verify(tmp_path / "checkpoint-6")


def test_a_trainable_weight_that_the_checkpoint_lacks_is_an_error(tmp_path):
    def with_more(requires_grad):
        model = gpt2()
        model.more = torch.nn.Parameter(torch.ones(1), requires_grad)
        return model

    trained(tmp_path, max_steps=2)
    with pytest.raises(tk.MismatchError, match="more"):
        trained(tmp_path, lambda: with_more(True), resume="auto")
    assert trained(tmp_path, lambda: with_more(False), resume="auto")._initial_global_step == 2


def test_half_a_stock_folder_is_passed_over_and_another_model_is_refused(tmp_path):
    trained(tmp_path, max_steps=4)
    (tmp_path / "checkpoint-4" / "trainer_state.json").unlink()
    for resume in ("auto", tmp_path / "checkpoint-4"):
        with pytest.raises(tk.CorruptError, match=r"trainer_state\.json"):
            trained(tmp_path, resume=resume)
    (tmp_path / "checkpoint-4" / FILE_LIST).unlink()
    assert trained(tmp_path, resume="auto")._initial_global_step == 2
    with pytest.raises(tk.MismatchError, match="not those of this model"):
        trained(tmp_path, Plain, resume="auto")


class Note:
    pass


def test_what_could_not_be_resumed_is_reported_at_the_first_save(tmp_path):
    def start(**options):
        result = trainer(tmp_path, options=options)
        result.create_optimizer()
        result.optimizer.param_groups[0]["note"] = Note()
        return result

    with pytest.raises(tk.UntrustedError, match="Note"):
        start().train()
    start(trusted=[Note]).train()
    with pytest.raises(tk.UntrustedError, match="Note"):
        start().train("auto")
    start(trusted=[Note]).train("auto")


def test_the_mixin_and_modes_that_are_refused(tmp_path):
    class Mine(TrainerMixin, transformers.Seq2SeqTrainer):
        pass

    assert trained(tmp_path / "run", cls=Mine, where="store").store.steps() == [2, 4, 6]
    with pytest.raises(ValueError, match="save_on_each_node"):
        trainer(tmp_path, save_on_each_node=True)
    with pytest.raises(ValueError, match="save_only_model"):
        trained(tmp_path, save_only_model=True, resume="auto")


@pytest.mark.long
def test_two_ranks_resume(tmp_path):
    (script := tmp_path / "job.py").write_text("""
import os, sys, transformers
from test_transformers import Stop, assert_same_weights, trained

options = {"ddp_backend": "gloo", "ddp_find_unused_parameters": False}
unbroken = trained(f"{sys.argv[1]}/stock", cls=transformers.Trainer, **options)
for where in ("folders", "store"):
    folder = f"{sys.argv[1]}/{where}"
    trained(folder, where=where, options={"callbacks": [Stop()]}, **options)
    resumed = trained(folder, where=where, resume="auto", **options)
    assert resumed.args.world_size == 2 and resumed._initial_global_step == 4
    assert_same_weights(unbroken, resumed)
os._exit(0)
""")
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_ports(1)[0]}", script, tmp_path]
    environment = child_environment(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stderr[-6000:]
    assert (tmp_path / "folders" / "checkpoint-4" / "rng_state_1.pth").exists()
