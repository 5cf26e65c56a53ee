"""How much memory and how many threads a save or load takes."""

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
