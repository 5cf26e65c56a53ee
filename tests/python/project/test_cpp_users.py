"""C++ programs, built against the installed package and the libtorch in the torch wheel."""

import copy
import pathlib
import re
import subprocess
import sys

import pytest
import torch
from torch import nn

import tensorkeep as tk
import zoo
from support import ROOT, flip_bit, record_offset, unavailable

pytestmark = pytest.mark.long

CMAKE = pathlib.Path(sys.executable).with_name("cmake")
PREFIX, BUILD = ROOT / "build" / "prefix", ROOT / "build" / "consumer"
PAGES = ["README.md", "docs/cpp.md"]


@pytest.fixture(scope="module", autouse=True)
def programs():
    if not (ROOT / "build" / "wheel").exists():
        unavailable("needs the library: run `make install`")
    (BUILD / "snippets").mkdir(parents=True, exist_ok=True)
    for page in map(ROOT.joinpath, PAGES):
        (source,) = re.findall(r"```cpp\n(#include.*?)```", page.read_text(), re.DOTALL)
        snippet = BUILD / "snippets" / f"{page.stem}.cpp"
        if not snippet.exists() or snippet.read_text() != source:
            snippet.write_text(source)
    search = f"-DCMAKE_PREFIX_PATH={PREFIX};{torch.utils.cmake_prefix_path}"
    for arguments in (
        ["--install", ROOT / "build" / "wheel", "--prefix", PREFIX, "--component", "library"],
        [
            "-S",
            ROOT / "tests" / "consumer",
            "-B",
            BUILD,
            search,
            "-DCMAKE_EXPORT_COMPILE_COMMANDS=1",
        ],
        ["--build", BUILD, "--parallel", "2"],
    ):
        subprocess.run([CMAKE, *arguments], check=True)


def run(program, *arguments, **options):
    command = [BUILD / program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def make_net():
    def block(i, o):
        return nn.Sequential(nn.Conv2d(i, o, 3, bias=False), nn.BatchNorm2d(o), nn.ReLU())

    torch.manual_seed(0)
    return nn.Sequential(nn.Sequential(block(1, 4), block(4, 8)), nn.Flatten(), nn.Linear(128, 3))


GENERATOR = torch.Generator().manual_seed(0)
IMAGES, LABELS = torch.randn(16, 1, 8, 8, generator=GENERATOR), torch.arange(16) % 3


def train(net, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(IMAGES), LABELS).backward()
        optimizer.step()
    return net


def trained_net():
    net = make_net()
    return train(net, torch.optim.SGD(net.parameters(), 0.1), 3)


@pytest.fixture
def data(tmp_path):
    torch.save({"images": IMAGES, "labels": LABELS}, tmp_path / "data.pt")
    return tmp_path / "data.pt"


@pytest.fixture
def drive(path, data, tmp_path):
    """Gives the driver a value, saved by stock torch, and returns the file that it wrote."""

    def action(name, value):
        torch.save(value, path)
        result = run("driver", name, path, data, tmp_path / "out.pt")
        if result.returncode:
            raise RuntimeError(result.stderr)
        return tmp_path / "out.pt"

    return action


def test_public_headers_include_nothing_of_others():
    for header in (PREFIX / "include" / "tensorkeep").glob("*.hpp"):
        included = re.findall(r"#include [<\"](.*)[>\"]", header.read_text())
        others = [name for name in included if "." in name and not name.startswith("tensorkeep/")]
        assert not others or header.name == "libtorch.hpp"


def test_the_manuals_examples(tmp_path):
    torch.save({"fc.weight": torch.full((2, 3), 1.5).half()}, tmp_path / "model.pt")
    assert run("README", cwd=tmp_path).stdout == "1.5\n"
    assert run("cpp", cwd=tmp_path).returncode == 0
    checkpoint = tk.Store(tmp_path / "run").load()
    assert checkpoint.step == 100 and checkpoint["module_state_dict"]["w"].tolist() == [
        [1, 2],
        [3, 4],
    ]


def test_inference_without_libtorch(path):
    model = nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 3))
    torch.save(model, path)
    found = torch.tensor(
        [float(line) for line in run("examples/infer", path, 0.5, -1).stdout.split()]
    )
    torch.testing.assert_close(found, model(torch.tensor([0.5, -1])))
    assert b"libtorch" not in (BUILD / "examples" / "infer").read_bytes()


@pytest.mark.parametrize("wrap", [nn.Module.state_dict, nn.DataParallel], ids=["weights", "module"])
def test_a_conv_net_gives_the_same_outputs(drive, wrap):
    net = trained_net()
    assert torch.equal(torch.load(drive("predict", wrap(net))), net.eval()(IMAGES))


def test_state_dicts_come_back_with_pythons_names(drive):
    weights = dict(trained_net().state_dict())
    zoo.assert_same(weights, dict(torch.load(drive("weights", weights), weights_only=True)))
    zoo.assert_same(weights, dict(tk.load_state_dict(drive("archive", weights))))
    halves = {k: v.half() if v.is_floating_point() else v for k, v in weights.items()}
    assert torch.equal(torch.load(drive("weights", halves))["2.bias"], halves["2.bias"].float())


def test_tensors(drive):
    for dtype in (torch.bfloat16, torch.int64, torch.complex64, torch.bool):
        tensor = torch.arange(6).reshape(2, 3).to(dtype)
        zoo.assert_same(tensor.t(), torch.load(drive("tensor", tensor)))
    with pytest.raises(RuntimeError, match="sparse_coo"):
        drive("tensor", torch.eye(2).to_sparse())


def test_the_mismatch_report_is_pythons(drive, path):
    weights = {k.replace("2.", "head."): v for k, v in make_net().state_dict().items()}
    with pytest.raises(RuntimeError) as in_cpp:
        drive("weights", weights)
    with pytest.raises(tk.MismatchError) as in_python:
        tk.load_into(make_net(), path)
    assert str(in_python.value).endswith(str(in_cpp.value).strip())
    assert torch.equal(
        torch.load(drive("lenient", weights))["0.0.0.weight"], weights["0.0.0.weight"]
    )


def test_damage_is_noticed(path, data, tmp_path):
    torch.save(make_net().state_dict(), path)
    flip_bit(path, record_offset(path, "data/0"))
    assert "checksum" in run("driver", "weights", path, data, tmp_path / "out.pt").stderr


def test_training_goes_through_cpp_and_back(path, data, tmp_path):
    def start():
        net = make_net()
        return net, torch.optim.AdamW(net.parameters(), 0.01, (0.8, 0.9), weight_decay=0.1)

    unbroken = train(*start(), 15)
    net, optimizer = start()
    tk.save(tk.Checkpoint(train(net, optimizer, 5), optimizer=optimizer, step=5), path)
    assert run("examples/train", path, data, 5, tmp_path / "out.pt").returncode == 0
    assert torch.load(tmp_path / "out.pt", weights_only=True)["step"] == 10

    net = make_net()
    optimizer = torch.optim.AdamW(net.parameters())
    tk.load(tmp_path / "out.pt").restore(net, optimizer)
    torch.testing.assert_close(train(net, optimizer, 5).state_dict(), unbroken.state_dict())


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("SGD", {}),
        ("Adam", {"amsgrad": True, "weight_decay": 0.1}),
    ],
)
def test_other_optimizers(drive, kind, options):
    net = make_net()
    groups = [{"params": net[0].parameters()}, {"params": net[2].parameters(), "lr": 0.02}]
    optimizer = getattr(torch.optim, kind)(groups, lr=0.01, **options)
    state = {"model": train(net, optimizer, 2).state_dict(), "optimizer": optimizer.state_dict()}
    with pytest.raises(RuntimeError, match="number of parameter groups"):
        drive(kind, state)

    optimizer = getattr(torch.optim, kind)(net.parameters(), lr=0.01, **options)
    state = {"model": train(net, optimizer, 2).state_dict(), "optimizer": optimizer.state_dict()}
    with pytest.raises(RuntimeError, match="does not fit"):
        drive("AdamW", state)
    result, twin = tk.load(drive(kind, state)), copy.deepcopy(net)
    twin_optimizer = getattr(torch.optim, kind)(twin.parameters())
    result.restore(twin, twin_optimizer)
    torch.testing.assert_close(
        train(twin, twin_optimizer, 1).state_dict(), train(net, optimizer, 2).state_dict()
    )
