"""What only a real GPU can show. on_device.py has the tests that a mock device can run too."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import tensorkeep as tk
import zoo
from servers import free_ports
from support import HERE, MIB, child_environment, loaded, run_python, saved

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def test_round_trip(path):
    base = torch.randn(3000, 3000, device="cuda")
    value = {
        "base": base,
        "view": base.t()[5:],
        "gaps": torch.randn(99, 99, device="cuda")[::2],
    }
    tk.save(value, path)
    zoo.assert_same(value, tk.load(path))
    zoo.assert_same(value, torch.load(path))
    assert not tk.load(path, "cpu")["base"].is_cuda
    assert tk.digest(value) == tk.digest(tk.load(path, "cpu"))


def test_a_save_waits_for_the_current_stream(path):
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.zeros(8 * MIB, device="cuda")
        torch.cuda._sleep(10**9)
        tk.save(tensor.add_(1), path)
    assert tk.load(path, "cpu").all()


def test_training_moves_to_the_gpu(path):
    model = nn.Linear(4, 4)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    tk.save(tk.Checkpoint(model, optimizer=optimizer), path)

    moved = nn.Linear(4, 4).cuda()
    moved_optimizer = torch.optim.AdamW(moved.parameters())
    tk.load(path, "auto").restore(moved, moved_optimizer)
    state = moved_optimizer.state[moved.weight]
    assert state["exp_avg"].is_cuda and not state["step"].is_cuda
    tk.load_into(moved, path)
    assert torch.equal(moved.weight.cpu(), model.weight)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["torch", "safetensors"])
def test_the_zoo(format):
    # torch cannot compare packed integers on a GPU, or map a strided nested tensor to one.
    for name in filter(re.compile("tensor/(?!nested_strided|.*quint[24])").match, zoo.CASES):
        value = loaded(saved(zoo.CASES[name]()), "cuda")
        zoo.assert_same(value, loaded(saved(value, format=format)))


def test_an_lstm_that_cudnn_has_flattened(path):
    model, target = (nn.LSTM(8, 16, 2, bidirectional=True).cuda() for _ in range(2))
    inputs = torch.randn(5, 3, 8, device="cuda")
    tk.save(model, path)
    tk.load_into(target, path)
    for copy in (tk.load(path), target):
        assert torch.equal(copy(inputs)[0], model(inputs)[0])


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"capturable": True}], ids=str)
def test_a_resumed_run_takes_the_same_steps(options, path):
    def start():
        model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.BatchNorm1d(8)).cuda()
        return model, torch.optim.AdamW(model.parameters(), **options)

    def train(model, optimizer):
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(4, 8, device="cuda")).pow(3).sum().backward()
            optimizer.step()

    first, second = start(), start()
    train(*first)
    tk.save(tk.Checkpoint(first[0], optimizer=first[1]), path)
    train(*first)
    tk.load(path).restore(*second)
    train(*second)
    zoo.assert_same(first[0].state_dict(), second[0].state_dict())


def test_a_background_save_has_the_values_of_its_step(tmp_path):
    weight = torch.zeros(5000, 5000, device="cuda")
    with tk.Store(tmp_path) as store:
        for step in range(3):
            store.save(step, weight, background=True)
            weight.add_(1)
        assert all(store.load(step).eq(step).all() for step in range(3))


def test_a_background_save_waits_for_the_current_stream(path):
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.zeros(32 * MIB, device="cuda")
        torch.cuda._sleep(10**9)
        tk.save(tensor.add_(1), path, background=True)
        tensor.add_(1)
    assert tk.load(path, "cpu").eq(1).all()


def test_a_load_comes_after_the_work_that_is_queued(path):
    source, target = nn.Linear(5000, 5000), nn.Linear(5000, 5000, device="cuda")
    tk.save(source.state_dict(), path)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
        torch.cuda._sleep(10**9)
        target.weight.zero_()
        tk.load_into(target, path)
    assert torch.equal(target.weight.cpu(), source.weight)


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
def test_many_sizes_through_the_staging_buffers(name, tmp_path):
    sizes = [0, 1, 17, MIB - 1, MIB + 1, 16 * MIB + 3, 5, 97 * MIB + 1, 33 * MIB] * 3
    value = {
        str(index): torch.randint(256, (size,), dtype=torch.uint8, device="cuda")
        for index, size in enumerate(sizes)
    }
    for background in (False, True, True):
        value = {key: tensor + 1 for key, tensor in value.items()}
        tk.save(value, tmp_path / name, background=background)
        zoo.assert_same(value, tk.load(tmp_path / name))


def test_threads_save_and_load_side_by_side(tmp_path):
    def round_trip(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            value = [torch.rand(size, device="cuda") for size in (5, 9 * MIB, 20 * MIB)]
            tk.save(value, tmp_path / f"{index}.pt")
            return all(map(torch.equal, value, tk.load(tmp_path / f"{index}.pt")))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(round_trip, range(8)))


def test_a_captured_graph_computes_with_the_loaded_weights(path):
    source, target = (nn.Linear(64, 64, device="cuda") for _ in range(2))
    inputs, graph = torch.rand(4, 64, device="cuda"), torch.cuda.CUDAGraph()
    tk.save(source.state_dict(), path)
    with torch.no_grad():
        expected = source(inputs)
        with torch.cuda.graph(graph):
            outputs = target(inputs)
    tk.load_into(target, path)
    graph.replay()
    torch.testing.assert_close(outputs, expected)


def test_a_graph_can_be_captured_while_a_background_save_ends(path):
    weight, graph = torch.ones(64 * MIB, device="cuda"), torch.cuda.CUDAGraph()
    future = tk.save(weight, path, background=True)
    with torch.cuda.graph(graph):
        doubled = weight * 2
        future.result()
    graph.replay()
    assert doubled.eq(2).all() and tk.load(path).eq(1).all()


def test_a_file_from_a_gpu_is_read_without_starting_cuda(path):
    model = nn.Linear(4, 4, device="cuda")
    tk.save(tk.Checkpoint(model), path)
    script = """
        import sys, torch, tensorkeep as tk
        path, model = sys.argv[1], torch.nn.Linear(4, 4)
        tk.load(path, "cpu"), tk.load_state_dict(path, "cpu"), tk.show(path), tk.verify(path)
        tk.load_into(model, path), tk.restore(path, model), tk.diff(path, path)
        tk.save(tk.Checkpoint(model), path, background=True).result()
        print(torch.cuda.is_initialized())
    """
    assert run_python(script, path) == "False"


def test_the_random_state_is_restored_before_cuda_has_started(path):
    torch.rand(3, device="cuda")
    tk.save(tk.Checkpoint(), path)
    script = """
        import sys, torch, tensorkeep as tk
        torch.manual_seed(7)
        tk.restore(sys.argv[1], rng=True)
        print(torch.rand(3, device="cuda").tolist())
    """
    assert run_python(script, path) == str(torch.rand(3, device="cuda").tolist())


def test_mixed_precision_resumes_with_its_scaler_and_generator(path):
    def start():
        model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Dropout())
        model.to("cuda", memory_format=torch.channels_last)
        scaler = torch.amp.GradScaler("cuda", growth_interval=2)
        state = {"scaler": scaler, "noise": torch.Generator("cuda")}
        return model, torch.optim.AdamW(model.parameters(), fused=True), state

    def train(model, optimizer, state):
        for _ in range(5):
            optimizer.zero_grad()
            images = torch.randn(2, 3, 8, 8, device="cuda", generator=state["noise"])
            with torch.autocast("cuda"):
                loss = model(images).float().pow(3).mean()
            state["scaler"].scale(loss).backward()
            state["scaler"].step(optimizer)
            state["scaler"].update()

    first, second = start(), start()
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        train(*first)
        tk.save(tk.Checkpoint(first[0], optimizer=first[1], state=first[2]), path)
        train(*first)
        tk.restore(path, second[0], second[1], state=second[2])
        train(*second)
    zoo.assert_same(first[0].state_dict(), second[0].state_dict())
    assert first[2]["scaler"].get_scale() == second[2]["scaler"].get_scale()


def test_a_generator_is_saved_as_a_value():
    generator = torch.Generator("cuda").manual_seed(3)
    torch.rand(5, device="cuda", generator=generator)
    back = loaded(saved(generator))
    assert torch.equal(*(torch.rand(5, device="cuda", generator=g) for g in (generator, back)))


@pytest.mark.parametrize("change", ["fused step", "data"])
def test_a_checkpoint_notices_that_its_tensors_have_changed(change):
    model = nn.Linear(64, 64, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    model(torch.rand(64, device="cuda")).sum().backward()
    checkpoint = tk.Checkpoint(model)
    kept, before = checkpoint.snapshot(), model.weight.clone()
    if change == "data":
        model.weight.data.mul_(2)
    else:
        optimizer.step()
    with pytest.raises(tk.UnsavableError):
        saved(checkpoint)
    loaded(saved(kept)).restore(model)
    assert torch.equal(model.weight, before)


def test_parts_of_a_file_go_to_the_gpu(path):
    weight = torch.randn(3000, 3000, device="cuda")
    tk.save({"weight": weight, "count": torch.arange(3, device="cuda")}, path)
    with tk.open(path) as file:
        assert torch.equal(file["weight"], weight)
        assert torch.equal(file.slice("weight")[5:900, 7::3], weight[5:900, 7::3])
    for dtype in (torch.bfloat16, torch.float16, torch.float64):
        assert torch.equal(tk.load_state_dict(path, dtype=dtype)["weight"], weight.to(dtype))
    assert torch.equal(tk.load(path, mmap=True)["weight"], weight)
    assert not tk.diff(path, tk.load(path))


def test_the_default_device_changes_nothing_that_was_on_the_cpu(path):
    model = nn.BatchNorm1d(4)
    with torch.device("cuda"):
        tk.save(tk.Checkpoint(model), path, background=True)
        assert all(tensor.is_cpu for tensor in tk.load_state_dict(path).values())
        tk.restore(path, target := nn.BatchNorm1d(4, device="meta"), rng=True)
    assert target.weight.is_cuda and target.weight.eq(1).all()


def test_a_save_and_a_load_in_place_take_little_memory_on_the_gpu(path):
    model = nn.Linear(8192, 8192, device="cuda")
    optimizer = torch.optim.SGD(model.parameters())
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    tk.save({"weight": model.weight.t()}, path, format="safetensors")
    tk.save(tk.Checkpoint(model, optimizer=optimizer), path, background=True)
    tk.restore(path, model, optimizer)
    tk.load_into(model.half(), path)
    assert torch.cuda.max_memory_allocated() - before <= model.weight.nbytes + 64 * MIB


def test_a_resume_holds_the_optimizers_state_once_on_the_gpu(path):
    model = nn.Linear(4096, 4096, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.rand(4096, device="cuda")).sum().backward()
    optimizer.step()
    tk.save(tk.Checkpoint(model, optimizer=optimizer), path)
    optimizer = torch.optim.AdamW(model.parameters())
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    tk.restore(path, model, optimizer)
    assert torch.cuda.max_memory_allocated() - before < 2.5 * model.weight.nbytes


@pytest.mark.filterwarnings("ignore")
def test_workers_fork_between_background_saves(path):
    weight = torch.zeros(32 * MIB, device="cuda")
    batches = torch.utils.data.DataLoader(torch.ones(4, 1), num_workers=2, pin_memory=True)
    for _ in range(2):
        for batch in batches:
            tk.save(weight.add_(batch.cuda(non_blocking=True)[0]), path, background=True)
    assert tk.load(path).eq(8).all()


def test_fsdp_saves_and_resumes_over_nccl(tmp_path):
    def run(action, checkpoint):
        job = [HERE / "dcp_job.py", action, checkpoint, tmp_path / f"{checkpoint.name}.pt", "null"]
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(*free_ports(1))}
        environment = child_environment(
            JOB_DEVICE="cuda", RANK="0", WORLD_SIZE="1", NCCL_SOCKET_IFNAME="lo", **address
        )
        return subprocess.run([sys.executable, *job], env=environment).returncode

    assert run("save", tmp_path / "folder") == run("resume", tmp_path / "folder") == 0
    assert run("save_steps", tmp_path / "store") == run("resume_step", tmp_path / "store") == 0
