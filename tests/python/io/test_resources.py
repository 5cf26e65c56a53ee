"""How much memory and how many threads a save or load takes."""

import io
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import tensorkeep as tk
from support import MIB, peak_growth

VIEWS = {
    "contiguous": lambda base: base,
    "transposed": lambda base: base.t(),
    "with gaps": lambda base: base[:, ::2],
    "conjugated": lambda base: base.view(torch.complex64).conj(),
}


@pytest.mark.parametrize("name", ["value.pt", "value.safetensors"])
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.long
def test_extra_memory(view, name, tmp_path):
    tensor, path, results = VIEWS[view](torch.rand(8192, 16384)), tmp_path / name, []
    saving = peak_growth(lambda: tk.save(tensor, path))
    loading = peak_growth(lambda: results.append(tk.load(path))) - tensor.nbytes
    print(f"{view} {name}: {saving / MIB:.0f} MiB to save, {loading / MIB:.0f} MiB to load")
    assert max(saving, loading) < 64 * MIB
    assert torch.equal(results[0], tensor)


class Files(torch.utils.data.Dataset):
    def __init__(self, path):
        self.path = path

    def __len__(self):
        return 4

    def __getitem__(self, index):
        own = self.path.with_suffix(f".{index}")
        tk.save(tk.load(self.path), own)
        return tk.load(own)[index].item()


def test_forked_workers_save_and_load(path):
    tk.save(torch.arange(5 * MIB), path)
    tk.load(path)
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    loader = torch.utils.data.DataLoader(Files(path), **options)
    assert [item.item() for item in loader] == [0, 1, 2, 3]


def test_a_cold_file_is_read_from_the_disk_once(path):
    def bytes_from_disk():
        return int(re.search(r"^read_bytes: (\d+)", Path("/proc/self/io").read_text(), re.M)[1])

    model = torch.nn.Linear(8192, 4096)
    tk.save(model.state_dict(), path)
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before = bytes_from_disk()
    with ThreadPoolExecutor(4) as ranks:
        for _ in ranks.map(lambda _: tk.load(path), range(4)):
            tk.load_into(model, path)
    assert bytes_from_disk() - before < 1.3 * path.stat().st_size


def test_a_bytes_io_is_an_ordinary_one_after_a_save():
    stream = io.BytesIO()
    tk.save(torch.arange(3 * MIB), stream)
    tk.save("second", stream)
    stream.seek(0)
    with tk.open(stream) as file:
        assert tk.load(stream) == "second"
        stream.seek(0)
        stream.truncate()
        assert torch.equal(file[""], torch.arange(3 * MIB))
