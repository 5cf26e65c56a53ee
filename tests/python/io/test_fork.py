"""A file that was opened before a fork gives the right tensors in the workers, or an error."""

import contextlib
import gzip
import io
import tempfile
import zipfile

import pytest
import safetensors.torch
import torch

import tensorkeep as tk
from support import saved

COUNT = 100
# It has no checksums, so nothing would catch the wrong bytes.
CONTENT = safetensors.torch.save({f"t{i}": torch.full((5000,), float(i)) for i in range(COUNT)})


class Reads(torch.utils.data.Dataset):
    def __init__(self, tensors):
        self.tensors = tensors

    def __len__(self):
        return 20 * COUNT

    def __getitem__(self, index):
        try:
            tensor = self.tensors[f"t{index % COUNT}"]
        except tk.Error as error:
            return "refused" if "forked" in str(error) else str(error)
        return "right" if tensor.eq(index % COUNT).all() else "wrong"


def outcomes_in_workers(file):
    with tk.open(file) as tensors:
        options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
        batches = torch.utils.data.DataLoader(Reads(tensors), 50, **options)
        outcomes = {outcome for batch in batches for outcome in batch}
        assert tensors["t7"].eq(7).all()
    return outcomes


@pytest.mark.parametrize(
    "opener",
    [
        lambda path: open(path, "w+b"),  # noqa: SIM115
        lambda path: open(path, "w+b", buffering=0),  # noqa: SIM115
        lambda path: tempfile.NamedTemporaryFile(dir=path.parent),  # noqa: SIM115
        lambda path: io.BytesIO(),
    ],
    ids=["buffered", "raw", "temporary", "in memory"],
)
def test_a_plain_file_object_is_shared(opener, path):
    with opener(path) as file:
        file.write(b"a prefix" + CONTENT)
        file.seek(8)
        assert outcomes_in_workers(file) == {"right"}


def test_a_wrapper_around_a_shared_position_is_refused(path):
    path.write_bytes(gzip.compress(CONTENT, 1))
    with gzip.open(path) as file:
        assert outcomes_in_workers(file) == {"refused"}


def test_a_driver_with_one_open_archive_is_refused(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("inner", CONTENT)
    assert outcomes_in_workers(f"zip://inner::file://{path}") == {"refused"}


def test_a_file_object_may_be_closed_once_it_is_opened(path):
    path.write_bytes(saved({"w": torch.ones(2)}))
    with contextlib.ExitStack() as stack:
        tensors = tk.open(stack.enter_context(open(path, "rb")))
    assert tensors["w"].tolist() == [1, 1]
