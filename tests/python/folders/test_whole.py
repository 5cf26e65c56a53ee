"""A part is never passed off as the whole: of a model, of a folder or of a file."""

import io
import json
import os
import pickle
import zipfile

import pytest
import safetensors.torch
import torch

import tensorkeep as tk
import tensorkeep.dcp
from support import command_json, command_output, flip_bit, record_offset, rezip, run_command, saved


def legacy_save(value, file):
    torch.save(value, file, _use_new_zipfile_serialization=False)


SAVERS = {
    "ours": tk.save,
    "torch": torch.save,
    "safetensors": lambda value, file: tk.save(value, file, format="safetensors"),
    "legacy": legacy_save,
    "pickle": pickle.dump,
}


def status_of(path):
    return run_command("verify", path).returncode


def statuses(folder):
    files = command_json("verify", folder)["files"]
    return {os.path.relpath(entry["file"], folder): entry["status"] for entry in files}


@pytest.fixture
def sharded(tmp_path):
    tk.save({f"w{i}": torch.ones(250) for i in range(9)}, tmp_path / "all.pt")
    command_output("convert", tmp_path / "all.pt", f"{tmp_path}/model/", "--max-shard-size", 3000)
    return tmp_path / "model"


@pytest.mark.parametrize("kept", [[1], [2], [1, 3]])
def test_some_shards_are_not_the_model(sharded, kept):
    for number in {1, 2, 3} - set(kept):
        (sharded / f"model-0000{number}-of-00003.safetensors").unlink()
    assert status_of(sharded) == 1
    (sharded / "model.safetensors.index.json").unlink()
    with pytest.raises(tk.CorruptError, match="lacks the shard"):
        tk.load_state_dict(sharded)
    assert status_of(sharded) == 1
    assert len(tk.load(sharded / f"model-0000{kept[0]}-of-00003.safetensors")) == 3


def test_the_only_shard_is_the_model(tmp_path):
    tk.save({"w": torch.ones(1)}, tmp_path / "model-00001-of-00001.safetensors")
    assert list(tk.load(tmp_path)) == ["w"]
    assert status_of(tmp_path) == 0


def test_an_empty_index_is_not_a_model(sharded):
    (sharded / "model.safetensors.index.json").write_text('{"weight_map": {}}')
    with pytest.raises(tk.CorruptError, match="no weights"):
        tk.load(sharded)


def test_old_weights_in_a_folder_never_hide_new_ones(sharded, path):
    tk.save({"w": torch.zeros(1)}, path)
    refused = run_command("convert", path, sharded, "--format", "torch")
    assert refused.returncode == 2 and "other weights" in refused.stderr
    command_output("convert", path, sharded)
    assert os.listdir(sharded) == ["model.safetensors"]
    command_output("convert", path, sharded, "--format", "torch")
    assert sorted(os.listdir(sharded)) == ["model.safetensors", "pytorch_model.bin"]


def test_an_index_that_has_lost_a_shard(sharded):
    file = sharded / "model.safetensors.index.json"
    index = json.loads(file.read_text())
    index["weight_map"] = {k: v for k, v in index["weight_map"].items() if "00003-of" not in v}
    file.write_text(json.dumps(index))
    with pytest.raises(tk.CorruptError, match="'w6', which none of its shards has"):
        tk.load(sharded)
    assert statuses(sharded)[file.name] == "damaged"


@pytest.fixture
def run(tmp_path, sharded):
    folder = tmp_path / "run"
    folder.mkdir()
    sharded.rename(folder / "checkpoint-1")
    for name in ("optimizer.pt", "training_args.bin", "rng_state.pth", "snapshot"):
        torch.save({"m": torch.ones(999)}, folder / "checkpoint-1" / name)
    (folder / "config.json").write_text("{}")
    with zipfile.ZipFile(folder / "code.zip", "w") as archive:
        archive.writestr("train.py", "")
    (folder / "latest").symlink_to(".")
    with tk.Store(folder / "store") as store:
        store.save(0, {"w": torch.rand(999)})
    tensorkeep.dcp.save({"w": torch.ones(999)}, checkpoint_id=folder / "dcp")
    return folder


@pytest.mark.filterwarnings("ignore")
class TestFolders:
    def test_every_checkpoint_is_listed(self, run):
        assert command_output("verify", run) == f"{run}: intact\n"
        files = "model.safetensors.index.json optimizer.pt training_args.bin rng_state.pth snapshot"
        assert set(statuses(run)) == {"store", "dcp", *(f"checkpoint-1/{f}" for f in files.split())}

    @pytest.mark.parametrize("size", [0, 100, -1])
    def test_any_file_that_is_cut_short_is_damage(self, run, size):
        files = [*(run / "checkpoint-1").iterdir(), *(run / "dcp").iterdir()]
        for file in files:
            data = file.read_bytes()
            # Nothing says what an empty file with no suffix was, and JSON needs no last line break.
            if (file.name, size) in [("snapshot", 0), ("model.safetensors.index.json", -1)]:
                continue
            file.write_bytes(data[:size])
            result = run_command("verify", run)
            assert result.returncode != 0 and "intact" not in result.stdout, file
            file.write_bytes(data)

    def test_damage_names_its_file(self, run):
        file = run / "checkpoint-1" / "optimizer.pt"
        flip_bit(file, record_offset(file, "data/0"))
        (damage,) = command_json("verify", run)["damage"]
        assert (damage["file"], damage["names"]) == (str(file), ["m"])
        assert run_command("verify", run).stdout.endswith(f"{run}: 1 of 7 damaged\n")

    def test_what_cannot_be_checked_is_not_intact(self, run):
        safetensors.torch.save_file({"w": torch.ones(1)}, run / "stock.safetensors")
        assert "intact" not in command_output("verify", run)
        (run / "tokens.bin").write_bytes(bytes(range(9, 99)))
        assert status_of(run) == 2
        found = statuses(run)
        assert (found["stock.safetensors"], found["tokens.bin"]) == ("no checksums", "not checked")

    def test_a_pickle_of_another_kind_is_not_damage(self, run):
        # As joblib writes an array: raw bytes in the middle of the pickle.
        (run / "scaler.pkl").write_bytes(pickle.dumps([1])[:-1] + bytes(24) + b".")
        assert statuses(run)["scaler.pkl"] == "not checked"

    def test_files_beside_a_store_s_own(self, run):
        (run / "store" / "best.pt").write_bytes(saved({"w": torch.ones(9)})[:700])
        (run / "epoch_2.tar").touch()
        found = statuses(run)
        assert found["store"] == "intact"
        assert found["store/best.pt"] == found["epoch_2.tar"] == "damaged"

    def test_a_store_without_its_marker_is_damage(self, run):
        (run / "store" / "tensorkeep-store").unlink()
        assert statuses(run)["store"] == "damaged"

    def test_a_link_to_nothing_is_damage(self, run):
        (run / "model.safetensors").symlink_to("missing")
        assert statuses(run)["model.safetensors"] == "damaged"


def appended(save):
    return [saved({"w": torch.full((40_000,), float(i))}, save) for i in range(3)]


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
class TestAppendedSaves:
    def test_an_open_file_gives_each_in_turn(self, save, path):
        path.write_bytes(b"".join(appended(save)))
        with open(path, "rb") as file:
            for stream in (file, io.BytesIO(path.read_bytes())):
                assert [tk.load(stream)["w"][0] for _ in range(3)] == [0, 1, 2]
                assert not stream.read()
        assert status_of(path) == 0
        with pytest.raises(tk.FormatError, match="several saves"):
            tk.load(path)

    def test_each_is_verified(self, save, path):
        first, middle, last = appended(save)
        for broken in (bytes(len(middle)), middle[:-9], middle[9:]):
            path.write_bytes(first + broken + last)
            assert status_of(path) == 1
        path.write_bytes(first + middle[:50])
        assert status_of(path) == 1

    def test_padding_loads_but_is_not_intact(self, save, path):
        path.write_bytes(appended(save)[1] + bytes(100))
        assert tk.load(path)["w"][0] == 1
        assert status_of(path) == 1


def test_a_flipped_bit_in_the_middle_save_is_found(path):
    saves = appended(tk.save)
    path.write_bytes(b"".join(saves))
    flip_bit(path, len(saves[0]) + 9000)
    (damage,) = command_json("verify", path)["damage"]
    assert damage["names"] == ["w"] and f"from byte {len(saves[0])} on" in damage["cause"]


@pytest.mark.parametrize("name", ["ours", "torch", "safetensors"])
def test_no_byte_goes_unchecked(name, tmp_path):
    data = saved({"w": torch.arange(4.0), "step": 3}, SAVERS[name])
    for offset in range(len(data)):
        damaged = bytearray(data)
        damaged[offset] ^= 1 << offset % 8
        (tmp_path / f"{offset}.pt").write_bytes(damaged)
    found = statuses(tmp_path)
    assert len(found) == len(data)
    assert [name for name, status in found.items() if status in ("intact", "no checksums")] == []


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_other_writers_zips_are_intact(compression, path):
    data = saved({"w": torch.arange(4.0), "none": torch.ones(0)}, torch.save)
    path.write_bytes(rezip(data, compression=compression))
    assert status_of(path) == 0
    path.write_bytes(data)
    with zipfile.ZipFile(path, "a", compression) as archive:
        archive.writestr("archive/notes", "text")
        archive.comment = b"a comment"
    assert status_of(path) == 0
    with zipfile.ZipFile(path, "a", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("archive/more", "text")
    assert "compression method" in run_command("verify", path).stderr


def test_bytes_that_no_tensor_uses_are_checked(path):
    data = rezip(saved(torch.ones(4)), lambda name, old: old * 2 if "data/" in name else old)
    path.write_bytes(data)
    flip_bit(path, record_offset(path, "data/0") + 20)
    assert status_of(path) == 1
    header = json.dumps({"w": {"dtype": "U8", "shape": [1], "data_offsets": [4, 5]}}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(5))
    assert "4 bytes between its tensors" in run_command("verify", path).stdout
