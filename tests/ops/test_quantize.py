import itertools

import pytest
import torch
from support.operations import E4M3, E5M2, make_operand, randn, same_bits

import fp8overlap as fo

SCALINGS = ["tensor", "row", "1x128", "128x128"]
#: Half a step between normal values, relative; and half the least subnormal.
ROUNDING = {E4M3: (2.0**-4, 2.0**-10), E5M2: (2.0**-3, 2.0**-17)}


def block_of(scaling, rows, cols):
    blocks = {"tensor": (rows, cols), "row": (1, cols), "1x128": (1, 128), "128x128": (128, 128)}
    return blocks[scaling]


def block_maxima(x, scaling):
    """For each element of a matrix, the largest magnitude that shares its scale."""
    maxima = x.cpu().double().abs()
    height, width = block_of(scaling, *x.shape)
    for band in maxima.split(height):
        for block in band.split(width, dim=1):
            block.fill_(block.max().item())
    return maxima


def assert_quantizes(q, x, scaling, dtype):
    assert (q.scaling, q.data.dtype, q.data.shape) == (scaling, dtype, x.shape)
    x = x.cpu().double().reshape(-1, x.shape[-1])
    scales = block_maxima(x, scaling) / torch.finfo(dtype).max
    height, width = block_of(scaling, *x.shape)
    grid = scales[::height, ::width]
    assert q.scale.shape == (() if scaling == "tensor" else grid.shape)
    torch.testing.assert_close(q.scale.cpu().double().reshape(grid.shape), grid, rtol=1e-6, atol=0)
    relative, least = ROUNDING[dtype]
    error = (q.dequantize(torch.float64).cpu().reshape(x.shape) - x).abs()
    assert (error <= 1.001 * torch.maximum(x.abs() * relative, scales * least)).all()


def layouts(device):
    wide = make_operand(1, (270, 420), None, device)
    return {
        "dense": wide,
        "aligned slice": wide.flatten()[: 64 * 416].view(64, 416)[:, 16:272],
        "odd slice": wide[3:134, 1:260],
        "transposed": wide[:131, :140].t(),
        "every third column": wide[:40, ::3],
        "expanded rows": wide[:1, :200].expand(5, 200),
        "expanded columns": wide[:5, :1].expand(5, 200),
        "batch": wide.view(3, 90, 420)[:, :50],
        "vector": wide[7],
        "one column": wide[:, :1],
    }


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_rounds_to_nearest_under_the_largest_magnitude(device, scaling, dtype):
    for source in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
        x = randn(0, 131, 300, device=device, dtype=source)
        assert_quantizes(fo.quantize(x, scaling, dtype=dtype), x, scaling, dtype)


@pytest.mark.parametrize("scaling", SCALINGS)
def test_takes_any_strides(device, scaling):
    for x in layouts(device).values():
        assert_quantizes(fo.quantize(x, scaling), x, scaling, E4M3)


@pytest.mark.gpu
@pytest.mark.parametrize("scaling", SCALINGS)
def test_gpu_gives_the_bits_of_the_cpu(device, scaling):
    inputs = layouts(device)
    inputs["fp16"] = randn(2, 130, 256, device=device, dtype=torch.float16)
    inputs["fp32"] = randn(3, 130, 260, device=device, dtype=torch.float32)
    inputs["many tiles"] = make_operand(4, (3100, 3088), None, device)
    inputs["tiny"] = inputs["fp32"] * 1e-37
    inputs["huge"] = inputs["fp32"] * 1e37
    wrong = []
    for (name, x), dtype in itertools.product(inputs.items(), [E4M3, E5M2]):
        ours, theirs = (fo.quantize(each, scaling, dtype=dtype) for each in (x, x.cpu()))
        if not same_bits(ours.scale.cpu(), theirs.scale):
            wrong.append((name, dtype, "scale"))
        elif not same_bits(ours.data.cpu(), theirs.data):
            wrong.append((name, dtype, "data"))
    assert not wrong


@pytest.mark.parametrize("scaling", SCALINGS)
def test_static_scales_of_any_type_and_strides_are_used(device, scaling):
    x = randn(0, 131, 300, device=device)
    measured = fo.quantize(x, scaling).scale
    powers = torch.exp2(measured.log2().ceil() + 1)
    expected = fo.quantize(x, scaling, scale=powers)
    assert expected.scale is powers
    ones = torch.ones_like(x).to(E4M3)
    spread = fo.QuantizedTensor(ones, powers, scaling).dequantize()
    assert same_bits(expected.data, (x.float() / spread).to(E4M3))
    for scale in (powers.bfloat16(), powers.double(), torch.stack([powers] * 3, -1)[..., 1]):
        assert same_bits(fo.quantize(x, scaling, scale=scale).data, expected.data)


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_static_scale_saturates_finite_values_only(device, scaling, dtype):
    x = torch.tensor([[1.0, -3.0, 1e30, -1e30, torch.inf, -torch.inf, torch.nan]], device=device)
    values = fo.quantize(x, scaling, dtype=dtype, scale=0.5).dequantize()[0]
    largest = torch.finfo(dtype).max / 2
    assert values[:4].tolist() == [1, -3, largest, -largest]
    assert values[4:].isnan().all()


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_spoils_its_block_and_no_other(device, scaling, bad):
    x = randn(0, 260, 300, device=device)
    x[130, 129] = bad
    spoilt = fo.quantize(x, scaling).dequantize().isnan().cpu()
    assert torch.equal(spoilt, ~block_maxima(x, scaling).isfinite())


@pytest.mark.parametrize("scaling", SCALINGS)
def test_zeros_and_empty_tensors(device, scaling):
    for shape in [(5, 130), (0, 130), (5, 0), (2, 0, 16)]:
        x = torch.zeros(shape, device=device)
        q = fo.quantize(x, scaling)
        assert torch.equal(q.dequantize(), x)
        assert q.scale.isfinite().all()
        assert (q.scale > 0).all()


@pytest.mark.gpu
def test_more_elements_than_int32_counts(device):
    x = torch.ones(131088, 16384, dtype=torch.bfloat16, device=device)
    x[-1] = 2
    x[-1, -1] = 896
    for scaling in SCALINGS:
        q = fo.quantize(x, scaling)
        assert q.scale.flatten()[-1].item() == 2
        assert q.data[-1, -128:].float().tolist() == [1] * 127 + [448]
        assert q.data[-1, 0].float().item() == (1 if scaling in ("tensor", "row") else 448)
        assert q.data[0, 0].float().item() == (0.5 if scaling == "tensor" else 448)
    del x, q
    torch.cuda.empty_cache()


def test_is_not_differentiable(device):
    q = fo.quantize(torch.nn.Parameter(randn(0, 4, 16, device=device)))
    assert not q.dequantize().requires_grad


def test_wrapping_copies_nothing_and_takes_leading_dimensions(device):
    data = randn(0, 2, 3, 200, device=device).to(E4M3)
    scale = randn(1, 2, 3, 2, device=device)
    q = fo.QuantizedTensor(data, scale, "1x128")
    assert q.data is data
    assert q.scale is scale
    spread = scale.float().repeat_interleave(128, dim=-1)[..., :200]
    assert torch.equal(q.dequantize(), data.float() * spread)
    assert q.dequantize(torch.bfloat16).dtype == torch.bfloat16


def test_refusals_name_the_argument(device):
    x = randn(0, 4, 200, device=device)
    data, one = x.to(E4M3), torch.ones((), device=device)
    for kind, words, call in [
        (TypeError, "x is a tensor of int32", lambda: fo.quantize(x.int())),
        (TypeError, "x is a list", lambda: fo.quantize([1.0])),
        (TypeError, "dtype is torch.int8", lambda: fo.quantize(x, dtype=torch.int8)),
        (ValueError, "scaling is 'block'", lambda: fo.quantize(x, "block")),
        (ValueError, "no dimensions", lambda: fo.quantize(one)),
        (ValueError, "x is on meta", lambda: fo.quantize(x.to("meta"))),
        (ValueError, "scale is 0", lambda: fo.quantize(x, scale=0)),
        (ValueError, "scale is nan", lambda: fo.quantize(x, scale=torch.nan)),
        (ValueError, r"needs \[4, 1\]", lambda: fo.quantize(x, "row", scale=one)),
        (TypeError, "data is a tensor of bfloat16", lambda: fo.QuantizedTensor(x, one)),
        (TypeError, "scale is a float", lambda: fo.QuantizedTensor(data, 1.0)),
        (ValueError, r"needs \[4, 2\]", lambda: fo.QuantizedTensor(data, one, "1x128")),
        (ValueError, "scale is on meta", lambda: fo.QuantizedTensor(data, one.to("meta"))),
    ]:
        with pytest.raises(kind, match=words):
            call()
