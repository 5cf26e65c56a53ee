"""`imports=` finds classes in the packages that it names, and changes nothing else."""

import importlib
import sys
import uuid

import pytest
import torch

import tensorkeep as tk
import tensorkeep.dcp
from support import loaded, run_python, saved

LAYERS = """
import dataclasses
from torch import nn

class Net(nn.Linear): pass
class Plain: pass

@dataclasses.dataclass
class Settings:
    width: int
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    name = f"models_{uuid.uuid4().hex}"
    for folder in (tmp_path / name, tmp_path / f"{name}_other"):
        folder.mkdir()
        (folder / "layers.py").write_text(LAYERS)
        (folder / "__main__.py").write_text("raise SystemExit('it ran')")
        (folder / "broken.py").write_text("import a_missing_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    return name


def from_elsewhere(package, make):
    """What `make` returns, once this process has forgotten the package."""
    result = make(importlib.import_module(f"{package}.layers"))
    del sys.modules[f"{package}.layers"], sys.modules[package]
    return result


def test_the_error_ends_with_the_argument_that_would_do(package):
    data = from_elsewhere(package, lambda layers: saved([layers.Net(1, 1), layers.Settings(3)]))
    with pytest.raises(tk.UntrustedError) as refused:
        loaded(data)
    assert str(refused.value).endswith(f"imports=['{package}']") and package not in sys.modules
    net, settings = loaded(data, imports=[package])
    assert type(net).__name__ == "Net" and settings.width == 3


def test_nothing_more_is_rebuilt(package):
    data = from_elsewhere(package, lambda layers: saved(layers.Plain()))
    with pytest.raises(tk.UntrustedError, match="weights_only"):
        loaded(data, imports=[package], weights_only=True)
    assert package not in sys.modules
    with pytest.raises(tk.UntrustedError, match="trusted="):
        loaded(data, imports=[package])


@pytest.mark.parametrize("module", [".__main__", "_other.layers", "..layers"])
def test_nothing_else_is_imported(package, module):
    with pytest.raises(tk.UntrustedError):
        loaded(f"c{package}{module}\nNet\n.".encode(), imports=[package])
    assert not [name for name in sys.modules if name.startswith(package)]


def test_a_failed_import_says_why(package):
    with pytest.raises(tk.UntrustedError, match="a_missing_dependency"):
        loaded(f"c{package}.broken\nNet\n.".encode(), imports=[package])


@pytest.mark.parametrize("imports", ["transformers", True, [""], ["__main__"], [torch]])
def test_it_takes_a_list_of_names(imports):
    with pytest.raises(TypeError, match="names of packages"):
        loaded(saved(1), imports=imports)


@pytest.mark.filterwarnings("ignore")
def test_a_distributed_checkpoint(package, tmp_path):
    def save(layers):
        tensorkeep.dcp.save({"settings": layers.Settings(3)}, checkpoint_id=tmp_path / "dcp")

    from_elsewhere(package, save)
    state = {"settings": None}
    tensorkeep.dcp.load(state, checkpoint_id=tmp_path / "dcp", imports=[package])
    assert state["settings"].width == 3


def test_the_error_fits_on_a_screen():
    names = [f"cp{i % 50}.layers\nNet{i}\n" for i in range(500)]
    with pytest.raises(tk.UntrustedError) as refused:
        loaded(f"({''.join(names)}l.".encode())
    assert len(str(refused.value).splitlines()) < 20 and len(refused.value.names) == 500


def test_a_transformer_in_a_new_process(path):
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 12, "num_hidden_layers": 1, "intermediate_size": 8, "vocab_size": 9}
    model = BertModel(BertConfig(**sizes)).eval()
    tk.save(model, path)
    script = """
        import sys, torch, tensorkeep as tk
        model = tk.load(sys.argv[1], imports=["transformers"])
        print(model(torch.tensor([[1, 2]])).last_hidden_state.tolist())
    """
    assert run_python(script, path) == str(model(torch.tensor([[1, 2]])).last_hidden_state.tolist())
