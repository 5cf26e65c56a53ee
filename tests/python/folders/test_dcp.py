"""Distributed checkpoints: under torchrun, in one process, and from the command."""

import dataclasses
import io
import itertools
import json
import os
import pickle
import random
import time
import uuid
import zlib

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as stock
from torch.testing._internal.two_tensor import TwoTensor

import tensorkeep as tk
from servers import torchrun
from support import (
    HERE,
    MIB,
    Reduces,
    command_json,
    command_output,
    command_peak,
    flip_bit,
    run_command,
    run_python,
)
from tensorkeep import _core, dcp
from tensorkeep._graph._reduce import capture
from tensorkeep._io import _files
from tensorkeep._torch._borrow import map_tensors

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is", "ignore:Detected an existing"
)
WRITERS = pytest.mark.parametrize("writer", [dcp, stock], ids=["ours", "stock"])


@pytest.mark.parametrize("where", ["local", "s3"])
@pytest.mark.long
def test_four_ranks_save_one_dies_and_fewer_resume(where, tmp_path, request):
    checkpoint, options, files = tmp_path / "checkpoint", None, os.listdir
    if where == "s3":
        s3 = request.getfixturevalue("s3")
        checkpoint, options, files = f"s3://bucket/{uuid.uuid4().hex}", s3.options, s3.fs.ls
    reference = tmp_path / "reference.pt"
    result = torchrun(4, "save", checkpoint, reference, options)
    assert result.returncode == 0, result.stderr
    assert len(files(checkpoint)) == 1 + 4
    assert "SIGKILL" in torchrun(4, "die", checkpoint, reference, options).stderr
    assert len(files(checkpoint)) == 1 + 4 + 3
    for ranks in (2, 1):
        result = torchrun(ranks, "resume", checkpoint, reference, options)
        assert result.returncode == 0, result.stderr

    for folder in [f"{reference}.stock"] + [checkpoint] * (where == "local"):
        assert command_json("show", folder)["shards"] == 4
        assert "intact" in command_output("verify", folder)
        command_output("convert", folder, tmp_path / "merged.pt", "--key", "job")
        assert tk.digest(torch.load(tmp_path / "merged.pt")) == tk.digest(tk.load(reference))
        assert list(tk.load_state_dict(folder, key="job.model"))[:2] == ["0.weight", "0.bias"]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "checkpoint"


def state(seed=0):
    torch.manual_seed(seed)
    model = {
        "w": torch.rand(300, 40),
        "turned": torch.rand(5, 7).T,
        "half": torch.rand(9).bfloat16(),
    }
    model |= {"empty": torch.rand(0, 3), "scalar": torch.rand(()), "a@0": torch.rand(4)[::2]}
    return {"model": model, "groups": [{"lr": 0.1 + seed, "betas": (0.9, seed)}], "step": seed}


def restored(folder, template=None, **options):
    template = state(1) if template is None else template
    dcp.load(template, checkpoint_id=folder, **options)
    return template


def assert_equal(expected, actual):
    assert tk.digest(expected) == tk.digest(actual)


def shard_in(folder):
    (shard,) = (file for file in folder.iterdir() if file.name != ".metadata")
    return shard


@WRITERS
def test_a_state_returns_in_place_or_merged(writer, folder):
    writer.save(state(), checkpoint_id=folder)
    assert_equal(state(), restored(folder))
    assert_equal(state(), tk.load(folder))
    assert list(tk.load(folder)["model"]) == list(state()["model"])
    doubled = restored(folder, map_tensors(state(1), torch.Tensor.double))
    assert_equal(map_tensors(state(), torch.Tensor.double), doubled)


@WRITERS
def test_a_checkpoint_loads_from_a_url(writer, folder):
    import fsspec

    writer.save(state(), checkpoint_id=folder)
    url = f"memory://{uuid.uuid4().hex}"
    fsspec.filesystem("memory").put(str(folder), url, recursive=True)
    assert_equal(state(), restored(url))
    dcp.save(state(2), checkpoint_id=url)
    assert_equal(state(2), tk.load(url))
    assert len(fsspec.filesystem("memory").ls(url)) == 2


def test_the_files_are_safetensors_and_json(folder):
    dcp.save(state(), checkpoint_id=folder)
    assert torch.equal(
        safetensors.torch.load_file(shard_in(folder))["model.w@0,0"], state()["model"]["w"]
    )
    assert json.loads((folder / ".metadata").read_text())["tensorkeep_dcp"] == 1


def test_a_version_1_checkpoint_opens():
    expected = {"model": {"w": torch.arange(24.0).reshape(4, 6)}, "groups": [{"lr": 0.5}]}
    assert_equal(expected, tk.load(HERE.parent / "fixtures" / "dcp-v1"))


@WRITERS
def test_saving_over_a_checkpoint_replaces_it_and_nothing_else(writer, folder):
    writer.save(state(), checkpoint_id=folder)
    (folder / "notes.safetensors").write_text("mine")
    with pytest.raises(tk.UnsavableError, match="meta"):
        dcp.save({"w": torch.empty(2, device="meta")}, checkpoint_id=folder)
    assert_equal(state(), restored(folder))
    dcp.save(state(2), checkpoint_id=folder)
    assert_equal(state(2), restored(folder))
    assert len(os.listdir(folder)) == 3 and (folder / "notes.safetensors").read_text() == "mine"


@pytest.mark.parametrize("moment", ["prepare_global_plan", "write_data"])
def test_two_jobs_that_overlap_leave_one_whole_checkpoint(moment, folder):
    def overtaken(self, *arguments):
        result = getattr(dcp.StorageWriter, moment)(self, *arguments)
        dcp.save(state(3), checkpoint_id=folder)
        return result

    dcp.save(state(), checkpoint_id=folder)
    writer = type("Overtaken", (dcp.StorageWriter,), {moment: overtaken})(folder)
    if moment == "write_data":
        with pytest.raises(tk.UnsavableError, match="no other job"):
            dcp.save(state(2), storage_writer=writer)
    else:
        dcp.save(state(2), storage_writer=writer)
    assert_equal(state(3 if moment == "write_data" else 2), restored(folder))


def test_a_commit_removes_no_shard_that_another_job_may_commit(folder):
    class Stalled(dcp.StorageWriter):
        def finish(self, metadata, results):
            self.resume = lambda: dcp.StorageWriter.finish(self, metadata, results)

    dcp.save(state(), checkpoint_id=folder)
    committed = set(os.listdir(folder))
    dcp.save(state(2), storage_writer=(first := Stalled(folder)))
    dcp.save(state(3), storage_writer=(second := Stalled(folder)))
    # The first job's shard is gone before the second can commit, and not at some moment after.
    assert len(set(os.listdir(folder)) - committed) == 1
    with pytest.raises(tk.UnsavableError, match="no other job"):
        first.resume()
    assert_equal(state(), restored(folder))
    second.resume()
    assert_equal(state(3), restored(folder))


def test_the_shards_of_a_job_that_is_committing_are_left_for_an_hour(folder):
    dcp.save(state(), checkpoint_id=folder)
    (shard := folder / f"shard-00000-{0:016}.safetensors").touch()
    (intent := folder / f".committing-{int(time.time())}-0").write_text(shard.name)
    dcp.save(state(2), checkpoint_id=folder)
    assert shard.exists()
    intent.rename(folder / f".committing-{int(time.time()) - 4000}-0")
    dcp.save(state(3), checkpoint_id=folder)
    assert len(os.listdir(folder)) == 2
    assert_equal(state(3), restored(folder))


@pytest.mark.long
def test_two_jobs_that_race_and_are_killed_leave_a_checkpoint(folder):
    script = """
        import contextlib, os, random, signal, sys, time, warnings, torch, tensorkeep as tk
        from tensorkeep import dcp

        warnings.simplefilter("ignore")
        folder, value = sys.argv[1], {"w": torch.arange(9)}
        dcp.save(value, checkpoint_id=folder)

        def start():
            if job := os.fork():
                return job
            while True:
                with contextlib.suppress(tk.UnsavableError):
                    dcp.save(value, checkpoint_id=folder)

        for _ in range(300):
            jobs = [start(), start()]
            time.sleep(random.uniform(0.01, 0.08))
            for job in jobs:
                os.kill(job, signal.SIGKILL)
            assert all(os.waitpid(job, 0)[1] == signal.SIGKILL for job in jobs)
            assert torch.equal(tk.load(folder)["w"], value["w"])
        print("whole")
    """
    assert run_python(script, folder) == "whole"


def test_nothing_is_committed_without_its_shards(folder, tmp_path):
    class Elsewhere(dcp.StorageWriter):
        def write_data(self, plan, planner):
            return dcp.StorageWriter(tmp_path / "other").write_data(plan, planner)

    dcp.save(state(), checkpoint_id=folder)
    with pytest.raises(tk.UnsavableError, match="one shared folder"):
        dcp.save(state(2), storage_writer=Elsewhere(folder))
    assert_equal(state(), restored(folder))
    for load in (restored, tk.load):
        with pytest.raises(FileNotFoundError, match="no save into it has finished"):
            load(tmp_path / "other")
    with pytest.raises(FileNotFoundError, match="there is no checkpoint"):
        restored(tmp_path / "nowhere")


def test_asynchronous_saves_take_a_snapshot_and_go_in_order(folder):
    value = state()
    futures = []
    for _ in range(3):
        futures.append(dcp.async_save(value, checkpoint_id=folder))
        value["model"]["w"] += 1
    assert torch.equal(restored(folder)["model"]["w"], state()["model"]["w"] + 1 + 1)
    assert all("step" in future.result().state_dict_metadata for future in futures)
    with pytest.raises(OSError):
        dcp.async_save(value, checkpoint_id=folder / ".metadata").result()


@WRITERS
@pytest.mark.parametrize("through_stock_load", [False, True])
def test_values_run_no_code(writer, through_stock_load, folder, tmp_path):
    writer.save({"value": Reduces(os.mkdir, (str(tmp_path / "ran"),))}, checkpoint_id=folder)
    with pytest.raises((tk.UntrustedError, stock.CheckpointException), match="mkdir"):
        load = stock.load if through_stock_load else dcp.load
        load({"value": None}, storage_reader=dcp.StorageReader(folder))
    assert not (tmp_path / "ran").exists()
    restored(folder, {"value": None}, trusted=[os.mkdir])
    assert (tmp_path / "ran").exists()


def test_stock_metadata_runs_no_code(folder, tmp_path):
    folder.mkdir()
    (folder / ".metadata").write_bytes(pickle.dumps(Reduces(os.mkdir, (str(tmp_path / "ran"),))))
    with pytest.raises(tk.FormatError):
        restored(folder)
    assert not (tmp_path / "ran").exists()


@WRITERS
def test_tensor_subclasses_return_whole(writer, folder):
    writer.save({"pair": TwoTensor(torch.ones(3), torch.arange(3.0))}, checkpoint_id=folder)
    pair = restored(folder, {"pair": TwoTensor(torch.zeros(3), torch.zeros(3))})["pair"]
    assert pair.a.tolist() == [1, 1, 1] and pair.b.tolist() == [0, 1, 2]


def test_a_planner_that_lends_one_buffer(folder):
    class Negating(dcp.LoadPlanner):
        buffer = torch.empty(3)

        def resolve_tensor(self, read_item):
            return self.buffer

        def commit_tensor(self, read_item, tensor):
            self.state_dict[read_item.dest_index.fqn].copy_(-tensor)

    dcp.save({"a": torch.ones(3), "b": torch.arange(3.0)}, checkpoint_id=folder)
    back = restored(folder, {"a": torch.zeros(3), "b": torch.zeros(3)}, planner=Negating())
    assert back["a"].tolist() == [-1, -1, -1] and back["b"].tolist() == [0, -1, -2]


@WRITERS
def test_damage_names_the_tensor_and_the_shard(writer, folder):
    writer.save(state(), checkpoint_id=folder)
    shard = shard_in(folder)
    flip_bit(shard, shard.read_bytes().index(state()["model"]["w"].numpy().tobytes()) + 99)
    with pytest.raises(tk.CorruptError, match=f"'model.w': shard '{shard.name}'"):
        restored(folder)
    result = run_command("verify", folder)
    assert result.returncode == 1 and "'model.w'" in result.stdout
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=shard.name):
        restored(folder)


def write_grid(folder, tensor, cuts):
    """What ranks would write if they held the cells of a grid, with one shard for each."""
    address, chunks = _files.resolve(folder), []
    for rank, cell in enumerate(itertools.product(*(itertools.pairwise(edges) for edges in cuts))):
        offsets, part = [low for low, _ in cell], tensor[tuple(slice(*side) for side in cell)]
        shard = _core.write_shard(address, rank, [_core.PiecePlace("t", offsets)], capture([part]))
        chunks.append(_core.Chunk(shard, offsets, part.shape))
    dtype = str(tensor.dtype).removeprefix("torch.")
    _core.commit_shards(address, [_core.Item("t", (), dtype, tensor.shape, chunks)], [])


@pytest.mark.parametrize("seed", range(25))
def test_any_grid_of_chunks_merges(seed, folder, path):
    chance = random.Random(seed)
    shape = [chance.randint(1, 60) for _ in range(chance.randint(1, 4))]
    tensor = torch.randint(100, shape).to(
        chance.choice([torch.uint8, torch.half, torch.complex128])
    )
    write_grid(
        folder, tensor, [sorted({0, size, *chance.choices(range(size), k=2)}) for size in shape]
    )
    command_output("convert", folder, path)
    assert torch.equal(torch.load(path)["t"], tensor)
    assert torch.equal(restored(folder, {"t": torch.zeros_like(tensor)})["t"], tensor)


def test_convert_merges_in_bounded_memory(folder, tmp_path):
    tensor = torch.rand(10_000, 10_000)
    write_grid(folder, tensor, [[0, 3333, 10_000], [0, 1, 5000, 10_000]])
    assert command_peak("convert", folder, tmp_path / "one.safetensors") < 128 * MIB
    assert torch.equal(safetensors.torch.load_file(tmp_path / "one.safetensors")["t"], tensor)


def rewrite(folder, change):
    catalog = json.loads((folder / ".metadata").read_text())
    change(catalog)
    rest = json.dumps({"files": catalog["files"], "items": catalog["items"]})[1:]
    start = (
        f'{{"tensorkeep_dcp":{catalog["tensorkeep_dcp"]},"crc":"{zlib.crc32(rest.encode()):08x}",'
    )
    (folder / ".metadata").write_text(start + rest)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c.update(tensorkeep_dcp=2), "newer tensorkeep"),
        (lambda c: c.update(files=["../outside", "b"]), "outside its folder"),
        (lambda c: c.update(files=c["files"][::-1]), "not what the metadata says"),
        (lambda c: c["items"][0].update(chunks=[0, 0, 2]), "leave part of it out"),
        (lambda c: c["items"][0].update(chunks=[0, 0, 2, 0, 0, 2]), "overlap"),
        (lambda c: c["items"][0].update(chunks=[0, 0, 2, 1, 2, 3]), "lies outside"),
        (lambda c: c["items"][0].update(chunks=[0, 0, 2, 2, 2, 2]), "malformed"),
        (lambda c: c["items"][0].update(shape=[2**62]), "impossible shape"),
        (lambda c: c["items"][0].update(dtype="int32"), "not what the metadata says"),
        (lambda c: c["items"][0].update(path=["t", 2**40]), "past the limit"),
        (lambda c: c["items"].append(c["items"][0]), "twice"),
    ],
)
def test_metadata_is_checked(folder, change, message):
    write_grid(folder, torch.rand(4), [[0, 2, 4]])
    rewrite(folder, change)
    with pytest.raises(tk.Error, match=message):
        tk.load(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"relative_path": "/etc/hostname"}, "outside its folder"),
        ({"offset": 0}, "same bytes"),
        ({"transform_descriptors": ["stream.zstd/1"]}, "stream extension"),
    ],
)
def test_stock_metadata_is_checked(folder, change, message):
    stock.save(state(), checkpoint_id=folder)
    metadata = stock.FileSystemReader(folder).read_metadata()
    metadata.storage_data = {
        k: dataclasses.replace(v, **change) for k, v in metadata.storage_data.items()
    }
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(tk.Error, match=message):
        restored(folder)


@WRITERS
def test_a_planner_may_cast(writer, folder):
    class Halving(stock.DefaultSavePlanner):
        def transform_object(self, write_item, value):
            return value.bfloat16()

    writer.save({"w": torch.arange(4.0)}, checkpoint_id=folder, planner=Halving())
    assert restored(folder, {"w": torch.zeros(4)})["w"].tolist() == [0, 1, 2, 3]
    assert tk.load(folder)["w"].dtype == torch.bfloat16


def test_data_that_does_not_fit_the_plan_is_refused(folder):
    class Cutting(stock.DefaultSavePlanner):
        def transform_object(self, write_item, value):
            return value[:1]

    with pytest.raises(tk.UnsavableError, match="does not fit its plan"):
        dcp.save({"w": torch.arange(4.0)}, checkpoint_id=folder, planner=Cutting())


@WRITERS
def test_a_stream_is_a_value(writer, folder):
    writer.save({"losses": io.BytesIO(b"abc")}, checkpoint_id=folder)
    assert restored(folder, {"losses": io.BytesIO()})["losses"].read() == b"abc"


def test_a_failure_that_nobody_saw_is_raised_next(folder, path):
    path.touch()
    dcp.async_save(state(), checkpoint_id=path)
    with pytest.raises(OSError):
        dcp.save(state(), checkpoint_id=folder)
    dcp.save(state(), checkpoint_id=folder)
    assert_equal(state(), restored(folder))


def test_a_normal_exit_finishes_an_upload(s3):
    script = """
        import json, sys, torch
        from tensorkeep import dcp
        url, options = sys.argv[1], json.loads(sys.argv[2])
        dcp.async_save({"w": torch.ones(1 << 23)}, checkpoint_id=url, storage_options=options)
    """
    url = f"s3://bucket/{uuid.uuid4().hex}"
    run_python(script, url, json.dumps(s3.options))
    assert len(s3.fs.ls(url)) == 2 and s3.fs.exists(f"{url}/.metadata")


def test_options_are_never_ignored(folder):
    with pytest.raises(TypeError, match="pass trusted"):
        restored(folder, trusted=[print], planner=dcp.LoadPlanner())
    with pytest.raises(TypeError, match="verify"):
        restored(folder, verify=False, storage_reader=dcp.StorageReader())
