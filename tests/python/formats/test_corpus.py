"""Files that other people saved. They are kept outside the project."""

import hashlib
import json

import pytest
import torch

import tensorkeep as tk
import zoo
from support import CORPUS, run_command

pytestmark = [
    pytest.mark.skipif(not CORPUS.is_dir(), reason=f"the corpus is not at {CORPUS}"),
    pytest.mark.filterwarnings("ignore"),
]

INDEX = json.loads((CORPUS / "index.json").read_text()) if CORPUS.is_dir() else {}
FOREIGN = [name for name, entry in INDEX.items() if entry["kind"] == "not a checkpoint"]
READABLE = [name for name in INDEX if name not in FOREIGN]


def fingerprint(tensor):
    values = tensor.int_repr() if tensor.is_quantized else tensor
    data = values.reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)
    digest = hashlib.sha256(data.numpy().tobytes()).hexdigest()[:16]
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)} {digest}"


@pytest.mark.parametrize("name", READABLE)
def test_open_finds_every_tensor(name):
    with tk.open(CORPUS / name) as tensors:
        found = {fingerprint(tensor) for tensor in tensors.values()}
    assert found >= set(INDEX[name]["tensors"])
    for options in ([], ["--sizes", "--stats"], ["--json"], ["--html"]):
        assert run_command("show", CORPUS / name, *options).returncode == 0
    assert run_command("verify", CORPUS / name).returncode == 0


@pytest.mark.parametrize("name", READABLE)
def test_conversion_keeps_every_tensor(name, tmp_path):
    out = tmp_path / "out.safetensors"
    result = run_command("convert", CORPUS / name, out)
    if "TorchScript" in result.stderr:
        return
    assert result.returncode == 0, result.stderr
    with tk.open(out) as tensors:
        assert {fingerprint(t) for t in tensors.values()} >= set(INDEX[name]["tensors"])
    assert run_command("diff", CORPUS / name, out).stdout == "No differences.\n"


@pytest.mark.parametrize("name", READABLE)
def test_load_agrees_with_torch_or_keeps_the_tensors(name, path):
    value = tk.load(CORPUS / name, unknown="keep")
    tk.save(value, path)
    assert run_command("diff", CORPUS / name, path).stdout == "No differences.\n"
    with tk.open(path) as tensors:
        assert {fingerprint(t) for t in tensors.values()} >= set(INDEX[name]["tensors"])
    try:
        expected = torch.load(CORPUS / name, map_location="cpu", weights_only=True)
    except Exception:
        return
    zoo.assert_same(expected, tk.load(CORPUS / name, "cpu"))


@pytest.mark.parametrize("name", FOREIGN)
def test_other_files_are_refused(name):
    with pytest.raises(tk.FormatError, match=r"not a checkpoint|empty|does not read"):
        tk.open(CORPUS / name)


@pytest.mark.parametrize(
    "name",
    ["skorch-dev__skorch/net_cuda.pt", "akamaster__pytorch_resnet_cifar10/resnet20-12fca82f.th"],
)
def test_cuda_files_load_on_whatever_there_is(name):
    assert "cuda:0" in run_command("show", CORPUS / name).stdout
    expected = "cuda" if torch.cuda.is_available() else "cpu"
    assert {t.device.type for t in tk.load_state_dict(CORPUS / name).values()} == {expected}


def test_lightning_checkpoints_give_their_weights():
    names = [name for name in READABLE if name.endswith(".ckpt")]
    assert names
    for name in names:
        weights = tk.load_state_dict(CORPUS / name, "cpu")
        with tk.open(CORPUS / name) as tensors:
            assert weights and all(f"state_dict.{key}" in tensors for key in weights)


def test_whole_module_without_its_class():
    file = CORPUS / "dima-dolotin__epigenetic-clock-mlp/model.pth"
    with pytest.raises(tk.UntrustedError) as refused:
        tk.load(file)
    assert refused.value.names == ["model.EpigeneModel"]
    found = {fingerprint(tensor) for tensor in tk.load_state_dict(file).values()}
    assert found == set(INDEX["dima-dolotin__epigenetic-clock-mlp/model.pth"]["tensors"])
