"""What is written, and what a save leaves behind when it fails."""

import collections
import errno
import io
import os
import random
import signal
import stat
import subprocess
import threading
import zipfile

import pytest
import torch
from torch import nn

import tensorkeep as tk
import zoo
from support import MIB, child_environment, loaded, peak_growth, python_command, run_python, saved

IO_MODES = pytest.mark.parametrize("portable", ["0", "1"], ids=["linux", "portable"])


@pytest.fixture
def good_file(path):
    """A file that must still be whole, and alone in its folder, after the test."""
    tk.save({"good": torch.ones(3)}, path)
    before = path.read_bytes()
    yield path
    assert path.read_bytes() == before
    assert os.listdir(path.parent) == [path.name]


class TestBytes:
    def test_they_depend_on_the_value_alone(self, tmp_path):
        script = """
            import sys, torch, zoo, tensorkeep as tk
            word = "".join(["ab", "c"]) if sys.argv[1].endswith("a.pt") else "abc"
            sets = [set("abcdefgh"), frozenset({("x", 1), ("y", 2), b"z"}), set(zoo.Split)]
            tk.save([zoo.CASES["module/tied"](), sets, "abc", word], sys.argv[1])
        """
        run_python(script, tmp_path / "a.pt", PYTHONHASHSEED="1", TENSORKEEP_THREADS="1")
        run_python(script, tmp_path / "other name.pth", PYTHONHASHSEED="2")
        assert (tmp_path / "a.pt").read_bytes() == (tmp_path / "other name.pth").read_bytes()

    def test_a_path_and_a_stream_get_the_same(self, path):
        value = [torch.randn(size) for size in (9 * MIB + 1, 3, 0, MIB - 7, 5 * MIB)]
        tk.save(value, path)
        assert path.read_bytes() == saved(value)
        with zipfile.ZipFile(path) as archive:
            assert archive.testzip() is None
        zoo.assert_same(value, tk.load(path))

    def test_saving_what_was_loaded_gives_the_same(self):
        data = saved(zoo.CASES["checkpoint/training_script"]())
        assert saved(loaded(data)) == data

    def test_torch_may_compute_offsets(self, path):
        from torch.utils.serialization import config

        value = zoo.CASES["checkpoint/state_dict"]()
        tk.save(value, path)
        with config.patch({"load.calculate_storage_offsets": True}):
            zoo.assert_same(value, torch.load(path, mmap=True))


class TestViews:
    @pytest.mark.parametrize(
        "view",
        [
            lambda base: base[:1000],
            lambda base: base[::1000],
            lambda base: base.view(1000, 1000)[:, 7],
            lambda base: base[::1000].expand(500, 1000),
            lambda base: [base[:500], base[-500:]],
        ],
    )
    def test_a_view_leaves_its_storage_behind(self, view):
        value = view(torch.arange(10.0**6))
        data = saved(value)
        assert len(data) < 5500
        zoo.assert_same(value, loaded(data))

    def test_one_storage_as_two_dtypes(self):
        floats = torch.arange(8.0)
        value = [floats[1:], floats.view(torch.uint8)[3:]]
        zoo.assert_same(value, loaded(saved(value)))
        zoo.assert_same(value, torch.load(io.BytesIO(saved(value))))

    def test_random_views_agree_with_torch(self):
        rng = random.Random(0)
        for _ in range(300):
            dtype = rng.choice([torch.uint8, torch.int16, torch.float32, torch.complex128])
            base = torch.arange(4000).to(dtype)
            views = []
            for _ in range(rng.randint(1, 3)):
                rank = rng.randint(0, 4)
                shape = [rng.randint(0, 6) for _ in range(rank)]
                strides = [rng.choice([0, 1, 2, 7, 36, 100]) for _ in range(rank)]
                views.append(base.as_strided(shape, strides, rng.randint(0, 1500)))
            zoo.assert_same(views, torch.load(io.BytesIO(saved(views))))
            with tk.open(io.BytesIO(saved(views, torch.save))) as tensors:
                assert all(map(torch.equal, views, tensors.values()))


def test_cycles_through_tuples_and_tensors():
    members = []
    value = (members, collections.OrderedDict(a=1, b=2))
    members.append(value)
    value[1].move_to_end("a")
    result = loaded(saved(value))
    assert result[0][0] is result and list(result[1]) == ["b", "a"]

    model = nn.Linear(1, 1)
    model.weight.owner = [model]
    for root in (model, model.weight):
        result = loaded(saved(root))
        weight = result.weight if root is model else result
        assert weight.owner[0].weight is weight


class TestFailures:
    def test_an_unsavable_value(self, good_file):
        model = nn.Sequential(zoo.Holder(activation=lambda x: x))
        with pytest.raises(tk.UnsavableError, match=r"'model\.0\.activation'.*lambda.*Checkpoint"):
            tk.save({"model": model}, good_file)

    def test_a_parametrized_module(self, good_file):
        model = nn.ModuleDict({"fc": nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))})
        with pytest.raises(tk.UnsavableError, match=r"'fc'.*parametrized.*tk\.Checkpoint"):
            tk.save(model, good_file)
        assert list(loaded(saved(tk.Checkpoint(model)))["module_state_dict"]) == list(
            model.state_dict()
        )

    @pytest.mark.parametrize(
        "make",
        [
            threading.Lock,
            lambda: torch.ones(2, 2).to_mkldnn(),
            lambda: (tensor := torch.ones(4), tensor.untyped_storage().resize_(0))[0],
        ],
    )
    def test_nothing_is_written_to_a_stream_either(self, make):
        stream = io.BytesIO()
        with pytest.raises(tk.UnsavableError, match="'bad'"):
            tk.save({"good": torch.ones(1), "bad": make()}, stream)
        assert not stream.getvalue()

    @IO_MODES
    @pytest.mark.parametrize("size", [MIB, 16 * MIB])
    def test_out_of_space(self, good_file, portable, size):
        script = """
            import resource, sys, torch, tensorkeep as tk
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
            try:
                tk.save(torch.ones(int(sys.argv[2])), sys.argv[1])
            except OSError as error:
                print(error.errno, error.filename)
        """
        output = run_python(script, good_file, size, TENSORKEEP_PORTABLE_IO=portable)
        assert output == f"{errno.EFBIG} {good_file}"

    @pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
    def test_stopped_halfway(self, good_file, stop):
        # Halfway through the tensor, its download waits to be told that the signal was sent.
        script = """
            import signal, sys, mock_device, torch, tensorkeep as tk
            from tensorkeep._torch._staging import Downloader
            # A shell's background jobs inherit an ignored SIGINT.
            signal.signal(signal.SIGINT, signal.default_int_handler)
            def fetch(self, pieces, size):
                if pieces[0].offset == 32 << 20:
                    print("halfway", flush=True)
                    sys.stdin.read()
                return torch.zeros(size, dtype=torch.uint8)
            Downloader.fetch = fetch
            mock_device.install()
            tk.save(torch.empty(16 << 20, device="mock"), sys.argv[1])
        """
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = python_command(script, good_file)
        with subprocess.Popen(command, env=child_environment(), **pipes) as child:
            assert child.stdout.readline().startswith(b"halfway")
            child.send_signal(stop)
            child.communicate()
        assert child.returncode == -stop

    def test_an_error_from_a_file_object_comes_through(self):
        class Full:
            def write(self, data):
                raise OSError(errno.ENOSPC, "full")

        with pytest.raises(OSError, match="full"):
            tk.save(torch.ones(1), Full())

    def test_a_missing_folder(self, tmp_path):
        with pytest.raises(FileNotFoundError):
            tk.save(1, tmp_path / "absent" / "value.pt")
        with pytest.raises(IsADirectoryError):
            tk.save(1, tmp_path)


class TestTargets:
    @IO_MODES
    def test_modes(self, path, portable):
        script = """
            import os, sys, torch, tensorkeep as tk
            os.umask(0o027)
            value = torch.arange(10 << 20)
            for mode in (0o604, 0o600):
                tk.save(value, sys.argv[1])
                print(oct(os.stat(sys.argv[1]).st_mode & 0o777))
                os.chmod(sys.argv[1], mode)
            assert torch.equal(tk.load(sys.argv[1]), value)
        """
        assert run_python(script, path, TENSORKEEP_PORTABLE_IO=portable).split() == [
            "0o640",
            "0o604",
        ]
        assert os.listdir(path.parent) == [path.name]

    def test_a_read_only_file_is_respected(self, tmp_path):
        script = """
            import os, sys, tensorkeep as tk
            os.chdir(sys.argv[1])
            os.chmod(".", 0o777)
            tk.save(1, "kept.pt")
            os.chmod("kept.pt", 0o444)
            if os.getuid() == 0:
                os.chroot(".")
                os.setuid(65534)
            tk.save(1, "new.pt")
            try:
                tk.save(2, "kept.pt")
            except PermissionError:
                print("refused")
        """
        assert run_python(script, tmp_path) == "refused"
        assert tk.load(tmp_path / "kept.pt") == 1

    def test_symbolic_links_are_followed(self, tmp_path):
        (tmp_path / "runs").mkdir()
        (tmp_path / "best.pt").symlink_to("runs/3.pt")
        (tmp_path / "latest.pt").symlink_to("best.pt")
        for value in (1, 2):
            tk.save(value, tmp_path / "latest.pt")
            assert tk.load(tmp_path / "runs" / "3.pt") == value
        assert (tmp_path / "latest.pt").is_symlink() and (tmp_path / "best.pt").is_symlink()

    def test_dev_null_stays_a_device(self):
        tk.save(torch.ones(3 * MIB), os.devnull)
        assert stat.S_ISCHR(os.stat(os.devnull).st_mode)

    def test_an_open_descriptor_is_written_through(self, path):
        with open(path, "w+b") as file:
            tk.save(7, f"/dev/fd/{file.fileno()}")
            assert tk.load(file) == 7

    def test_a_file_object_that_takes_a_little_at_a_time(self):
        class Slow(io.BytesIO):
            def write(self, data):
                return super().write(data[:100])

        file = Slow()
        tk.save(torch.ones(300), file)
        assert file.getvalue() == saved(torch.ones(300))

    def test_unusual_names(self, tmp_path):
        for name in ("é 😀.pt", "x" * 255, os.fsdecode(b"\xff.pt")):
            for value in (1, 2):
                tk.save(value, os.fsencode(tmp_path / name))
                assert tk.load(tmp_path / name) == value

    def test_saving_over_the_file_that_is_mapped(self, path):
        tk.save({"w": torch.arange(1000.0)}, path)
        mapped = tk.load(path, mmap=True)
        tk.save({"w": mapped["w"][:10]}, path)
        assert torch.equal(tk.load(path)["w"], torch.arange(10.0))
        assert torch.equal(mapped["w"], torch.arange(1000.0))


class TestScale:
    def test_more_than_65535_records(self, path):
        value = list(torch.arange(66_000.0).split(1))
        tk.save(value, path)
        assert torch.equal(torch.cat(tk.load(path)), torch.arange(66_000.0))
        assert torch.equal(
            torch.cat(torch.load(path, mmap=True, weights_only=False)), torch.arange(66_000.0)
        )

    @pytest.mark.long
    def test_a_storage_over_4_gib(self, path):
        size = 2**32 + 5
        # Untouched pages take no memory, so only the ends are set.
        huge = torch.empty(size, dtype=torch.uint8)
        huge[:3], huge[-3:] = 1, 2
        try:
            tk.save({"huge": huge, "after": torch.arange(3)}, path)
            del huge
            for load in (tk.load, torch.load):
                result = load(path, mmap=True)
                assert result["huge"].shape == (size,) and result["after"].tolist() == [0, 1, 2]
                assert result["huge"][[0, 2, -3, -1]].tolist() == [1, 1, 2, 2]
            assert tk.load(path)["huge"][-3:].tolist() == [2, 2, 2]
        finally:
            path.unlink(missing_ok=True)

    def test_no_second_copy(self, path):
        value = {"dense": torch.ones(64 * MIB), "gaps": torch.ones(8192, 8192)[:, ::2]}
        assert peak_growth(lambda: tk.save(value, path)) < 64 * MIB
        assert peak_growth(lambda: tk.load(path)) < path.stat().st_size + 64 * MIB

    def test_the_gil_is_released(self, path):
        # Each side blocks in the core until the other, in the same process, makes progress.
        os.mkfifo(path)
        value = torch.arange(MIB)
        results = []
        reader = threading.Thread(target=lambda: results.append(tk.load(path)))
        reader.start()
        tk.save(value, path)
        reader.join()
        assert torch.equal(results[0], value)

    def test_after_fork(self, path):
        script = """
            import os, sys, torch, tensorkeep as tk
            value = torch.empty(10 << 20, dtype=torch.uint8)
            tk.save(value, sys.argv[1])
            if os.fork() == 0:
                tk.save(tk.load(sys.argv[1]), sys.argv[1])
                os._exit(7)
            print(os.waitstatus_to_exitcode(os.wait()[1]))
        """
        assert run_python(script, path) == "7"


@pytest.mark.filterwarnings("ignore")
def test_a_sparse_tensor_that_would_not_load_is_not_saved():
    coo = torch.sparse_coo_tensor([[5]], [1.0], (2,), check_invariants=False)
    csr = torch.sparse_csr_tensor([0, 1], [5], [1.0], (1, 2), check_invariants=False)
    for tensor in (coo, csr):
        with pytest.raises(tk.UnsavableError, match="'v': it is not a valid sparse"):
            saved({"v": tensor})


def test_a_memory_format_is_saved_under_torch_s_name():
    assert tk.load(io.BytesIO(saved(torch.channels_last))) is torch.channels_last
