"""Saves from and loads onto $TEST_DEVICE, or else a mock device that counts its transfers."""

import os

import pytest
import torch
from torch import nn

import mock_device
import tensorkeep as tk
import tensorkeep.dcp
from support import MIB, Meddling, flip_bit, loaded, peak_growth, saved

COUNTERS = None if "TEST_DEVICE" in os.environ else mock_device.install()
DEVICE = torch.device(os.environ.get("TEST_DEVICE", "mock:0"))


@pytest.fixture
def counters():
    if COUNTERS is None:
        pytest.skip("only the mock device counts")
    COUNTERS.reset()
    yield COUNTERS
    COUNTERS.reset()


def views(device):
    torch.manual_seed(0)
    base = torch.randn(3001, 2003).to(device)
    return {
        "base": base,
        "rows": base[5:9],
        "transposed": torch.randn(2500, 2100).to(device).t(),
        "gaps": torch.randn(5000, 4001).half().to(device)[1::2, 3:].t(),
        "column": torch.randn(99, 16, 7).to(device)[:, 3],
        "channels last": torch.randn(8, 3, 5, 5).to(device).permute(0, 3, 1, 2),
        "expanded": torch.randn(3, 1).to(device).expand(3, 4),
        "odd": torch.arange(7, dtype=torch.uint8).to(device),
        "complex": torch.randn(3, 2, dtype=torch.cdouble).to(device).t(),
        "scalar": torch.tensor(2).to(device),
        "empty": torch.ones(0, 2).to(device),
    }


def assert_equal(found, expected):
    assert list(found) == list(expected)
    for name, tensor in expected.items():
        assert torch.equal(found[name].cpu(), tensor.cpu()), name


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
def test_a_round_trip(name, background, tmp_path):
    tk.save(views(DEVICE), tmp_path / name, background=background)
    back = tk.load(tmp_path / name)
    assert {tensor.device.type for tensor in back.values()} == {DEVICE.type}
    assert_equal(back, views("cpu"))
    assert tk.digest(views(DEVICE)) == tk.digest(views("cpu"))


@pytest.mark.filterwarnings("ignore")
def test_stores_and_distributed_checkpoints(tmp_path):
    with tk.Store(tmp_path / "run") as store:
        store.save(0, views(DEVICE), background=True)
        assert_equal(store.load(0, "cpu"), views("cpu"))
    tensorkeep.dcp.async_save(views(DEVICE), checkpoint_id=tmp_path / "step")
    empty = {k: torch.empty(v.shape, dtype=v.dtype, device=DEVICE) for k, v in views("cpu").items()}
    tensorkeep.dcp.load(empty, checkpoint_id=tmp_path / "step")
    assert_equal(empty, views("cpu"))


@pytest.mark.parametrize("dtype", [torch.float, torch.bfloat16])
def test_a_module_is_filled_where_it_is(dtype, path):
    source, target = nn.Linear(3001, 3001), nn.Linear(3001, 3001, dtype=dtype).to(DEVICE)
    tk.save(source.state_dict(), path)
    with torch.inference_mode():
        tk.load_into(target, path)
    assert_equal(target.state_dict(), source.to(dtype).state_dict())
    flip_bit(path, path.stat().st_size // 2)
    with pytest.raises(tk.CorruptError, match="weight"):
        tk.load(path, DEVICE)


def test_a_meta_module_goes_where_it_is_told_and_not_where_it_was_saved(path):
    tk.save({k: v.to(DEVICE) for k, v in nn.Linear(2, 2).state_dict().items()}, path)
    tk.load_into(module := nn.Linear(2, 2, device="meta"), path)
    assert module.weight.is_cpu
    tk.load_into(module := nn.Linear(2, 2, device="meta"), path, map_location=DEVICE)
    assert module.weight.device.type == DEVICE.type


def test_a_load_hook_takes_no_memory_on_the_device_that_saved(counters, path):
    tk.save({k: v.to(DEVICE) for k, v in nn.Linear(2, 2).state_dict().items()}, path)
    (module := nn.Linear(2, 2))._register_load_state_dict_pre_hook(lambda *_: None)
    counters.reset()
    tk.load_into(module, path)
    assert counters.uploads == 0


def test_running_out_of_memory_is_no_mismatch(counters, path):
    tk.save(nn.Linear(999, 999).state_dict(), path)
    counters.capacity = counters.bytes_in_use + 1000
    module = nn.Linear(999, 999, device="meta")
    for load in (
        lambda: tk.load_into(module, path, map_location=DEVICE),
        lambda: tk.load(path, DEVICE),
    ):
        with pytest.raises(torch.OutOfMemoryError):
            load()


@pytest.mark.parametrize("use", [saved, lambda t: saved({"w": t}, format="safetensors"), tk.digest])
def test_a_strided_tensor_is_gathered_on_its_device(use, counters):
    for view in (torch.rand(4096, 8192).to(DEVICE).t(), torch.rand(2048, 16, 768).to(DEVICE)[:, 0]):
        counters.reset()
        use(view)
        # A stream takes safetensors' checksums in a pass of their own.
        assert counters.downloads <= 16 and counters.downloaded_bytes <= 2 * view.nbytes


def test_each_tensor_is_moved_once_and_from_one_thread(counters, path):
    sizes = [16 * MIB if index % 500 == 0 else 10 for index in range(2000)]
    value = [torch.rand(size).to(DEVICE) for size in sizes]
    counters.reset()
    assert peak_growth(lambda: tk.save(value, path)) < 128 * MIB
    assert counters.downloaded_bytes == 4 * sum(sizes)
    back = tk.load(path)
    assert counters.uploads < len(sizes) + 16 and counters.from_other_threads == 0
    assert torch.equal(back[500].cpu(), value[500].cpu())


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
def test_many_small_tensors_of_every_size_and_layout(name, tmp_path):
    def holder(seed):
        torch.manual_seed(seed)
        module = nn.Module()
        for index in range(600):
            dtype = (torch.uint8, torch.half, torch.bool, torch.double, torch.cfloat)[index % 5]
            size = 300_000 if index % 23 == 0 else index
            tensor = torch.randint(99, (index % 4, size)).to(dtype).to(DEVICE)
            module.register_buffer(f"w{index}", (tensor, tensor.t(), tensor[:, ::3])[index % 3])
        return module

    source, target = holder(0), holder(1)
    tk.save(source.state_dict(), tmp_path / name)
    for device in ("cpu", DEVICE):
        assert_equal(tk.load(tmp_path / name, device), source.state_dict())
    tk.load_into(target, tmp_path / name)
    assert_equal(target.state_dict(), source.state_dict())


def test_a_checkpoint_notices_a_write_through_data():
    module = nn.Sequential(nn.BatchNorm1d(200), nn.Linear(20, 30, dtype=torch.half)).to(DEVICE)
    for tensor in module.state_dict().values():
        checkpoint = tk.Checkpoint(module)
        saved(checkpoint)
        tensor.data.copy_(tensor.cpu() + 1)
        with pytest.raises(tk.UnsavableError, match="have changed"):
            saved(checkpoint)


@pytest.mark.parametrize("dtype", [torch.float, torch.bfloat16])
def test_an_optimizer_is_restored_as_torch_would_load_it(dtype, path):
    def adam_of(sizes, device, dtype=None):
        tensors = [torch.rand(size, dtype=dtype).to(device) for size in sizes]
        return torch.optim.Adam(map(nn.Parameter, tensors))

    sizes = [(), *range(99), 5 * MIB]
    stepped = adam_of(sizes, "cpu")
    for parameter in stepped.param_groups[0]["params"]:
        parameter.grad = torch.rand_like(parameter)
    stepped.step()
    tk.save(tk.Checkpoint(optimizer=stepped, loss=torch.ones(())), path)

    ours, stock = (adam_of(sizes, DEVICE, dtype) for _ in range(2))
    stock.load_state_dict(stepped.state_dict())
    assert tk.restore(path, optimizer=ours).loss.is_cpu
    for found, expected in zip(ours.state.values(), stock.state.values(), strict=True):
        assert_equal(found, expected)
        assert all(
            (found[k].device, found[k].dtype) == (v.device, v.dtype) for k, v in expected.items()
        )
    with pytest.raises(tk.MismatchError):
        tk.restore(path, optimizer=adam_of(sizes[1:], DEVICE))


def test_memory_that_moves_is_followed_and_memory_that_is_freed_is_an_error():
    expected = torch.rand(20 * MIB)
    tensor = expected.to(DEVICE)
    tk.save(tensor, file := Meddling(lambda: tensor.untyped_storage().resize_(2 * tensor.nbytes)))
    assert torch.equal(loaded(file.getvalue(), "cpu"), expected)
    with pytest.raises(tk.UnsavableError, match="freed or cut short"):
        tk.save(tensor, Meddling(lambda: tensor.untyped_storage().resize_(0)))
