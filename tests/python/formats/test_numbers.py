"""Casts, statistics and differences agree with torch."""

import math

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

import tensorkeep as tk
from support import command_json, command_output

NAMES = "float64 float32 float16 bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz"
FLOATS = [getattr(torch, name) for name in NAMES.split()]
OTHERS = [torch.float8_e8m0fnu, torch.int8, torch.uint8, torch.int64, torch.uint16, torch.bool]

seeded = hypothesis.settings(
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture],
)


def bit_patterns(dtype):
    """Every one of a small dtype. Of a large one, random ones and all that lie near a tie."""
    if dtype.itemsize <= 2:
        codes = torch.arange(1 << 8 * dtype.itemsize)
        return codes.to(torch.uint8 if dtype.itemsize == 1 else torch.int16).view(dtype)
    generator = torch.Generator().manual_seed(0)
    noise = torch.randint(256, (1 << 20,), dtype=torch.uint8, generator=generator).view(dtype)
    ties = (torch.arange(1 << 20) << 12).int().view(torch.float32).to(dtype)
    limit = torch.tensor(math.inf, dtype=dtype)
    return torch.cat([noise, ties, ties.nextafter(limit), ties.nextafter(-limit)])


@pytest.mark.parametrize("target", FLOATS, ids=str)
def test_casts_round_as_torch_does(target, path, tmp_path):
    values = {str(dtype): bit_patterns(dtype) for dtype in FLOATS}
    tk.save(values, path)
    command_output("convert", path, tmp_path / "out.pt", "--dtype", target, "--allow-overflow")
    for name, found in tk.load(tmp_path / "out.pt").items():
        assert found.dtype == target
        found, expected = found.double(), values[name].to(target).double()
        assert torch.equal(found.isnan(), expected.isnan()), name
        bits = [t[~t.isnan()].view(torch.int64) for t in (found, expected)]
        assert torch.equal(*bits), name


@st.composite
def tensors(draw):
    dtype = draw(st.sampled_from(FLOATS + OTHERS))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    shape = draw(st.sampled_from([(0, 2), (1, 1), (7, 5), (300, 40), (1100, 1000)]))
    values = torch.randn(shape, dtype=torch.float64, generator=generator)
    values = values * draw(st.sampled_from([1e-3, 1, 30])) + draw(st.sampled_from([0, 100]))
    if dtype in FLOATS and values.numel():
        for special in draw(st.lists(st.sampled_from([math.nan, math.inf, -math.inf]), max_size=3)):
            values.view(-1)[draw(st.integers(0, values.numel() - 1))] = special
    views = [lambda t: t, lambda t: t.t(), lambda t: t[::2, 1:], lambda t: t[:1].expand_as(t)]
    return draw(st.sampled_from(views))((values if dtype in FLOATS else values.abs()).to(dtype))


@seeded
@hypothesis.given(tensor=tensors())
def test_statistics(tensor, path):
    torch.save({"t": tensor}, path)
    (found,) = command_json("show", path, "--stats")["statistics"]
    values = tensor.double()
    finite = values[values.isfinite()]
    expected = {"nan": values.isnan().sum().item(), "inf": values.isinf().sum().item()}
    for name, fewest in {"min": 1, "max": 1, "mean": 1, "std": 2}.items():
        expected[name] = None
        if len(finite) >= fewest:
            expected[name] = pytest.approx(getattr(finite, name)().item(), rel=1e-9, abs=1e-12)
    assert found.pop("name") == "t"
    assert found == expected


def test_statistics_of_packed_floats(path):
    tk.save(torch.tensor([0x71, 0xF2], dtype=torch.uint8).view(torch.float4_e2m1fn_x2), path)
    (found,) = command_json("show", path, "--stats")["statistics"]
    assert (found["min"], found["max"], found["mean"]) == (-6, 6, (0.5 + 1) / 4)


@seeded
@hypothesis.given(tensor=tensors(), scale=st.sampled_from([1, 1.5]))
def test_distances(tensor, scale, path, tmp_path):
    before = tensor.double().nan_to_num(0, 0, 0).float()
    after = (before * scale).bfloat16().contiguous()
    tk.save({"t": before}, path)
    tk.save({"t": after}, tmp_path / "after.safetensors")
    (found,) = command_json("diff", path, tmp_path / "after.safetensors")["differences"]
    change = (after.double() - before.double()).abs()
    assert (found["elements"], found["changed"]) == (change.numel(), change.count_nonzero())
    if found["changed"]:
        assert found["max_absolute"] == change.max()
        assert found["relative"] == pytest.approx((change.norm() / before.double().norm()).item())
