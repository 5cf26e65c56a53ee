"""A cast, or a copy into a module, never changes what a tensor means."""

import io
import math

import pytest
import torch
from torch import nn

import tensorkeep as tk
import tensorkeep.dcp
import zoo
from support import command_json, flip_bit, record_offset, run_command, saved

FP8 = torch.float8_e4m3fn


def codes(dtype):
    return torch.ones(4, 4).to(dtype)


def scale():
    return torch.full((4,), 1 / 3)


QUANTIZED = {
    "fp8": {"fc.weight": codes(FP8), "fc.weight_scale": scale(), "fc.input_scale": scale()},
    "fp8 in blocks": {"fc.weight": codes(FP8), "fc.weight_scale_inv": scale()},
    "fp8 with the scale first": {"fc.weight": codes(FP8), "fc.scale_weight": scale()},
    "fp8 with a terse name": {"fc.weight": codes(FP8), "fc.weight_s": scale()},
    "fp8 with a number": {"w": codes(FP8), "w_scale": 0.1},
    "fp8 with a table": {"codes": {"fc": codes(FP8)}, "scales": {"fc": scale()}},
    "nf4": {
        "fc.weight": codes(torch.uint8),
        "fc.weight.absmax": scale(),
        "fc.weight.quant_map": scale(),
        "fc.weight.nested_absmax": scale(),
    },
    "nf4 packed into floats": {"fc.weight": codes(torch.float32), "fc.weight.absmax": scale()},
    "int8": {"fc.weight": codes(torch.int8), "fc.SCB": scale()},
    "gptq": {"fc.qweight": codes(torch.int32), "fc.scales": scale()},
    "mlx": {"fc.weight": codes(torch.uint32), "fc.scales": scale(), "fc.biases": scale()},
    "marlin": {"fc.B": codes(torch.int32), "fc.s": scale()},
    "quanto": {"fc.weight._data._data": codes(torch.uint8), "fc.weight._shift": scale()},
    "hqq": {"fc.W_q": codes(torch.uint8), "fc.scale": scale(), "fc.zero": scale()},
}


@pytest.mark.parametrize("name", QUANTIZED)
def test_codes_and_scales_stay_as_they_are(name, path, tmp_path):
    out = tmp_path / "out.pt"
    tk.save(QUANTIZED[name] | {"norm.weight": scale()}, path)
    assert command_json("convert", path, out, "--dtype", "bf16")["uncast"]
    zoo.assert_same(QUANTIZED[name] | {"norm.weight": scale().bfloat16()}, tk.load(out))
    assert "Left uncast" in run_command("convert", path, out, "--dtype", "bf16").stdout


def test_a_key_does_not_hide_the_scales(path, tmp_path):
    tk.save(QUANTIZED["fp8 with a table"], path)
    for key, dtype in [("codes", FP8), ("scales", torch.float32)]:
        run_command("convert", path, tmp_path / "out.pt", "--key", key, "--dtype", "bf16")
        assert tk.load(tmp_path / "out.pt")["fc"].dtype == dtype


@pytest.mark.parametrize(
    "weights",
    [
        {"fc.weight": codes(FP8), "fc.bias": scale()},
        {"norm.scale": scale(), "logit_scale": scale(), "quant_conv.weight": scale()},
        {"attn.qkv.weight": codes(FP8), "attn.query_norm.scale": scale()},
        {"logit_scale": scale(), "mask": codes(torch.uint8)},
    ],
)
def test_what_is_not_quantized_is_cast(weights, path, tmp_path):
    tk.save(weights, path)
    assert command_json("convert", path, tmp_path / "out.pt", "--dtype", "bf16")["uncast"] == []
    dtypes = {t.dtype for t in tk.load(tmp_path / "out.pt").values() if t.is_floating_point()}
    assert dtypes == {torch.bfloat16}


@pytest.mark.parametrize(
    "source, target, fits, overflows",
    [
        (torch.float32, "float16", 65519.996, 65520),
        (torch.float64, "float16", 65519.99, 65519.9999999),
        (torch.bfloat16, "float16", 65280, 65536),
        (torch.float32, "bfloat16", 3.396e38, torch.finfo(torch.float32).max),
        (torch.float64, "float32", 3.4028235e38, 3.4028236e38),
        (torch.float32, "float8_e4m3fn", 464, 464.1),
        (torch.float16, "float8_e4m3fn", 448, math.inf),
        (torch.float32, "float8_e4m3fnuz", 247, 248),
        (torch.float32, "float8_e5m2", 61439, 61440),
        (torch.float8_e5m2, "float8_e4m3fn", 448, 512),
    ],
)
def test_overflow_is_an_error_unless_it_is_asked_for(
    source, target, fits, overflows, path, tmp_path
):
    out = tmp_path / "out.pt"

    def convert(value, *options):
        values = torch.tensor([0, math.nan, -value], dtype=torch.float64)
        tk.save({"bn": {"var": values.to(source)}}, path)
        return run_command("convert", path, out, "--dtype", target, *options)

    assert convert(fits).returncode == 0
    old = out.read_bytes()
    assert tk.load(out)["bn"]["var"][2].double().isfinite()
    refused = convert(overflows)
    assert (
        refused.returncode == 2
        and "'bn.var'" in refused.stderr
        and "--allow-overflow" in refused.stderr
    )
    assert out.read_bytes() == old
    assert convert(overflows, "--allow-overflow").returncode == 0


def test_infinity_stays_infinite(path, tmp_path):
    tk.save({"mask": torch.tensor([-math.inf])}, path)
    assert run_command("convert", path, tmp_path / "out.pt", "--dtype", "fp16").returncode == 0
    assert tk.load(tmp_path / "out.pt")["mask"].item() == -math.inf


def test_damage_is_not_taken_for_overflow(path, tmp_path):
    tk.save({"w": torch.full((4,), 0.5)}, path)
    flip_bit(path, record_offset(path, "data/0") + 3, 6)
    assert "checksum" in run_command("convert", path, tmp_path / "out.pt", "--dtype", "fp16").stderr


def load_into(module, state, folder, **options):
    tk.load_into(module, io.BytesIO(saved(state)), **options)


def load_distributed(module, state, folder):
    tensorkeep.dcp.save({"model": state}, checkpoint_id=folder)
    tensorkeep.dcp.load({"model": module}, checkpoint_id=folder)


FILLERS = {
    "load_into": load_into,
    "unverified": lambda *args: load_into(*args, verify=False),
    "restore": lambda module, state, _: tk.Checkpoint(state).restore(module),
    "distributed": load_distributed,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("fill", FILLERS.values(), ids=FILLERS)
class TestFillingAModule:
    def test_a_value_that_is_too_large(self, fill, tmp_path):
        target = nn.BatchNorm1d(2).half()
        state = nn.BatchNorm1d(2).state_dict() | {"weight": torch.zeros(2)}
        with pytest.raises(tk.MismatchError, match=r"running_var.*too large for float16"):
            fill(target, state | {"running_var": torch.tensor([1, 1e5])}, tmp_path)
        assert target.weight.all()
        fill(target, state, tmp_path)
        assert not target.weight.any()

    def test_a_hook_does_not_hide_it(self, fill, tmp_path):
        target = nn.Linear(1, 1, bias=False).half()
        target.register_load_state_dict_pre_hook(lambda *args: None)
        with pytest.raises(tk.MismatchError, match="too large for float16"):
            fill(target, {"weight": torch.tensor([[1e5]])}, tmp_path)

    @pytest.mark.parametrize(
        "dtype, fits, overflows",
        [(torch.int32, -(2**31), 2**31), (torch.uint8, 255, -1), (torch.float16, 65504, 65520)],
    )
    def test_an_integer_that_is_too_large(self, fill, dtype, fits, overflows, tmp_path):
        target = nn.Module()
        target.register_buffer("count", torch.zeros(1, dtype=dtype))
        with pytest.raises(tk.MismatchError, match="too large"):
            fill(target, {"count": torch.tensor([overflows])}, tmp_path)
        fill(target, {"count": torch.tensor([fits])}, tmp_path)
        assert target.count.item() == fits

    @pytest.mark.parametrize("by_memory", [False, True])
    def test_two_values_for_one_tied_parameter(self, fill, by_memory, tmp_path):
        target = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
        target[1].weight = nn.Parameter(target[0].weight.data) if by_memory else target[0].weight
        before = target[0].weight.clone()
        with pytest.raises(tk.MismatchError, match=r"0\.weight' and '.*1\.weight' are one tied"):
            fill(target, {"0.weight": torch.zeros(2, 2), "1.weight": torch.ones(2, 2)}, tmp_path)
        assert torch.equal(target[0].weight, before)
        fill(target, {"0.weight": torch.ones(2, 2), "1.weight": torch.ones(2, 2).half()}, tmp_path)
        assert target[0].weight.eq(1).all()


def test_codes_do_not_become_a_module_s_weights():
    state = {"weight": codes(FP8), "weight_scale": scale()}
    target = nn.Linear(4, 4, bias=False)
    with pytest.raises(tk.MismatchError, match="quantized codes"):
        load_into(target, state, None, strict=False)
    target.register_buffer("weight_scale", torch.zeros(4))
    load_into(target, state, None)
    assert torch.equal(target.weight_scale, scale())


@pytest.mark.parametrize("wanted", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16])
def test_load_into_rounds_every_code_as_torch_does(stored, wanted, path):
    values = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int32)
    if stored == torch.float32:
        ends = torch.tensor([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001])
        values = (values[:, None] << 16 | ends.int()).flatten().view(stored)
    else:
        values = values.short().view(stored)
    values = values[values.to(wanted).isinf() == values.isinf()][1:]
    module = torch.nn.ParameterDict({"w": torch.empty(len(values), dtype=wanted)})
    tk.save({"w": values}, path)
    tk.load_into(module, path)
    torch.testing.assert_close(module["w"].data, values.to(wanted), rtol=0, atol=0, equal_nan=True)
    is_number = ~values.isnan()
    assert torch.equal(module["w"].signbit()[is_number], values.signbit()[is_number])
