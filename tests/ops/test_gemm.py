import concurrent.futures
import itertools

import pytest
import torch
from support.operations import (
    E4M3,
    E5M2,
    FAST_TOLERANCE,
    OUT_DTYPES,
    PAIRINGS,
    TOLERANCE,
    Tally,
    embedded,
    exact,
    exact_product,
    make_operand,
    moved,
    poisoned,
    randn,
    relative_error,
    same_bits,
)

import fp8overlap as fo

FP8_PAIRINGS = [pairing for pairing in PAIRINGS if pairing[0]]
every_pairing = pytest.mark.parametrize("pairing", PAIRINGS, ids=str)
every_fp8_pairing = pytest.mark.parametrize("pairing", FP8_PAIRINGS, ids=str)


def operands(device, pairing, m=37, n=144, k=208, dtypes=(E4M3, E4M3)):
    x = make_operand(m, (m, k), pairing[0], device, dtypes[0])
    return x, make_operand(m + 1, (n, k), pairing[1], device, dtypes[1])


@every_pairing
def test_output_types_bias_and_accumulation(device, pairing):
    x, weight = operands(device, pairing)
    biases = [None, 9 * randn(2, 144, device=device)]
    with Tally() as tally:
        for dtype, bias, accumulate in itertools.product(OUT_DTYPES, biases, [False, True]):
            out, expected = poisoned(37, 144, device=device, dtype=dtype), 0
            if accumulate:
                out = 9 * randn(3, 37, 144, device=device, dtype=dtype)
                expected = exact(out).clone()
            assert fo.gemm(x, weight, bias=bias, out=out, accumulate=accumulate) is out
            label = f"{dtype}, bias={bias is not None}, {accumulate=}"
            tally.close_to(label, out, expected + exact_product(x, weight, bias))


@every_fp8_pairing
def test_fp8_types_and_fast_accumulation(device, pairing):
    with Tally() as tally:
        for dtypes in [(E4M3, E4M3), (E5M2, E4M3), (E4M3, E5M2)]:
            x, weight = operands(device, pairing, 72, 136, 4096, dtypes)
            expected = exact_product(x, weight)
            tally.close_to(dtypes, fo.gemm(x, weight), expected)
            tolerance = TOLERANCE if pairing[0] == "1x128" else FAST_TOLERANCE
            fast = fo.gemm(x, weight, fast_accum=True)
            tally.close_to((dtypes, "fast"), fast, expected, tolerance)


@pytest.mark.parametrize("out_dtype", OUT_DTYPES, ids=str)
def test_fp16_operands(device, out_dtype):
    x, weight = (each.half() for each in operands(device, (None, None), k=200))
    result = fo.gemm(x, weight, out_dtype=out_dtype)
    assert result.dtype == out_dtype
    assert relative_error(result, exact_product(x, weight)) <= TOLERANCE


@every_pairing
def test_any_token_count(device, pairing):
    with Tally() as tally:
        for m in [1, 2, 3, 5, 15, 16, 17, 127, 128, 129, 255, 511, 1023]:
            x, weight = operands(device, pairing, m)
            room = poisoned(m + 1, 144, device=device)
            fo.gemm(x, weight, out=room[:m])
            tally.close_to(m, room[:m], exact_product(x, weight))
            tally.untouched(m, room[m])


@pytest.mark.parametrize("weight_scaling", ["128x128", "1x128"])
def test_block_scales_with_few_tokens_and_a_partial_block(device, weight_scaling):
    with Tally() as tally:
        for m, n, k in itertools.product([1, 3, 64], [128, 264], [16, 192, 576]):
            x, weight = operands(device, ("1x128", weight_scaling), m, n, k)
            tally.close_to((m, n, k), fo.gemm(x, weight), exact_product(x, weight))


@every_pairing
def test_row_strided_views(device, pairing):
    x, weight = operands(device, pairing)
    room = poisoned(37, 8 + 144 + 16, device=device)
    out = fo.gemm(embedded(x, 16, 32), embedded(weight, 48, 0), out=room[:, 8:-16])
    assert relative_error(out, exact_product(x, weight)) <= TOLERANCE
    assert room[:, :8].isnan().all()
    assert room[:, -16:].isnan().all()


@every_fp8_pairing
def test_scales_of_any_layout_type_and_sign(device, pairing):
    restyles = {
        "row-major": lambda scale: scale.contiguous(),
        "column-major": lambda scale: scale.t().contiguous().t(),
        "misaligned": lambda scale: embedded(scale.reshape(-1), 1, 0).view(scale.shape),
        "gaps": lambda scale: torch.stack([scale * torch.nan, scale], -1)[..., 1],
        "one value, expanded": lambda scale: scale.max().expand(scale.shape),
        "negative": lambda scale: -scale,
        "bf16": lambda scale: scale.bfloat16(),
        "fp16": lambda scale: scale.half(),
        "fp64": lambda scale: scale.double(),
    }
    with Tally() as tally:
        for (name, restyle), side in itertools.product(restyles.items(), [0, 1]):
            pair = list(operands(device, pairing, 36, 144, 400))
            q = pair[side]
            pair[side] = fo.QuantizedTensor(q.data, restyle(q.scale), q.scaling)
            tally.close_to((name, side), fo.gemm(*pair), exact_product(*pair))


@every_fp8_pairing
def test_scales_are_read_anew_on_every_call(device, pairing):
    x, weight = operands(device, pairing)
    first = fo.gemm(x, weight)
    x.scale.mul_(2)
    weight.scale.mul_(4)
    assert torch.equal(fo.gemm(x, weight), first * 8)


def test_bias_of_any_type_and_layout(device):
    x, weight = operands(device, ("tensor", "tensor"))
    bias = 9 * randn(2, 144, device=device)
    with Tally() as tally:
        for name, given in {
            "fp32": bias.float(),
            "fp64": bias.double(),
            "misaligned": embedded(bias, 1, 0),
            "gaps": torch.stack([bias, bias * torch.nan], -1)[:, 0],
            "expanded": bias[:1].expand(144),
            "parameter": torch.nn.Parameter(bias),
        }.items():
            tally.close_to(name, fo.gemm(x, weight, bias=given), exact_product(x, weight, given))


@every_pairing
def test_fp32_output_keeps_all_bits_of_the_bias(device, pairing):
    x, weight = operands(device, pairing)
    (x.data if pairing[0] else x).view(torch.uint8).zero_()
    bias = randn(2, 144, device=device, dtype=torch.float32)
    result = fo.gemm(x, weight, bias=bias, out_dtype=torch.float32)
    assert torch.equal(result, bias.expand(37, 144))


@every_pairing
def test_leading_dimensions(device, pairing):
    weight = make_operand(0, (24, 144), pairing[1], device)
    with Tally() as tally:
        for leading in [(), (2, 5), (2, 1, 3)]:
            x = make_operand(1, (*leading, 144), pairing[0], device)
            out = embedded(poisoned(*leading, 24, device=device), 8, 0)
            tally.close_to(leading, fo.gemm(x, weight), exact_product(x, weight))
            tally.close_to((leading, "out"), fo.gemm(x, weight, out=out), exact_product(x, weight))


def test_rows_that_repeat_are_copied(device):
    x, weight = operands(device, (None, None))
    x = x[:1].expand(5, -1)
    assert relative_error(fo.gemm(x, weight), exact_product(x, weight)) <= TOLERANCE


@every_pairing
def test_zero_sizes(device, pairing):
    assert fo.gemm(*operands(device, pairing, 0, 128, 64)).shape == (0, 128)
    assert fo.gemm(*operands(device, pairing, 5, 0, 64)).shape == (5, 0)
    x, weight = operands(device, pairing, 5, 16, 0)
    bias, out = torch.arange(16.0, device=device), poisoned(5, 16, device=device)
    assert not fo.gemm(x, weight, out=out).any()
    assert (fo.gemm(x, weight, bias=bias, out=out) == bias).all()
    assert (fo.gemm(x, weight, bias=bias, out=out, accumulate=True) == 2 * bias).all()


@pytest.mark.parametrize("pairing", [("row", "row"), ("1x128", "128x128")], ids=str)
def test_a_nan_reaches_its_row_alone(device, pairing):
    values = randn(0, 8, 208, device=device)
    values[3, 200] = torch.nan
    result = fo.gemm(fo.quantize(values, pairing[0]), operands(device, pairing)[1])
    assert result.isnan().sum(1).tolist() == [0, 0, 0, 144, 0, 0, 0, 0]


def test_bits_repeat_whatever_autograd_and_autocast_say(device):
    x, weight = operands(device, (None, None))
    first = fo.gemm(x, weight, out_dtype=torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        again = fo.gemm(x.requires_grad_(), torch.nn.Parameter(weight), out_dtype=torch.float32)
    assert same_bits(again, first)
    assert not again.requires_grad


def test_runs_in_a_new_thread_on_a_device_that_need_not_be_current(device):
    if device.type == "cuda":
        device = torch.device("cuda", torch.cuda.device_count() - 1)
    x, weight = operands(device, ("tensor", "tensor"), n=152)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        result = pool.submit(fo.gemm, x, weight).result()
    assert result.device == device
    assert relative_error(result, exact_product(x, weight)) <= TOLERANCE


@pytest.mark.gpu
def test_runs_on_the_current_stream(device):
    values, weight = randn(0, 37, 208, device=device), operands(device, ("row", "row"))[1]
    expected = fo.gemm(fo.quantize(values, "row"), weight)
    late = poisoned(37, 208, device=device)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        result = fo.gemm(fo.quantize(late.copy_(values), "row"), weight)
    torch.cuda.synchronize()
    assert same_bits(result, expected)


def test_refusals_name_the_argument_and_leave_out_untouched(device):
    x, weight = operands(device, ("tensor", "tensor"), 8, 16, 32)
    plain = operands(device, (None, None), 8, 16, 32)
    e5m2 = operands(device, ("row", "row"), 8, 16, 32, (E5M2, E5M2))
    blocks = operands(device, ("1x128", "128x128"), 8, 16, 32)
    other = "cpu" if device.type == "cuda" else "meta"
    out, bias = poisoned(8, 16, device=device), torch.ones(16, device=device)
    for kind, words, arguments, options in [
        (TypeError, "x is a list", ([1.0], weight), {}),
        (TypeError, "x is a plain tensor of torch.float32", (plain[0].float(), plain[1]), {}),
        (TypeError, "x is a plain tensor of torch.float8", (x.data, weight.data), {}),
        (TypeError, "weight is a plain tensor.*implicitly", (x, plain[1]), {}),
        (TypeError, "x is torch.float16 and weight", (plain[0].half(), plain[1]), {}),
        (TypeError, "both float8_e5m2", e5m2, {}),
        (ValueError, "do not pair", (x, blocks[1]), {}),
        (ValueError, "do not pair", (blocks[0], weight), {}),
        (ValueError, "x has no dimensions", (plain[0][0, 0], plain[1]), {}),
        (ValueError, r"x has 16 features.*\[16, 32\]", (plain[0][:, :16], plain[1]), {}),
        (ValueError, r"weight has shape \[32\]", (plain[0], plain[1][0]), {}),
        (ValueError, f"weight is on {other} and x on {device}", (x, moved(weight, other)), {}),
        (ValueError, f"bias is on {other}", (x, weight), {"bias": bias.to(other)}),
        (ValueError, r"bias has shape \[8\]", (x, weight), {"bias": bias[:8]}),
        (TypeError, "bias is a tensor of int32", (x, weight), {"bias": bias.int()}),
        (ValueError, f"out is on {other}", (x, weight), {"out": out.to(other)}),
        (ValueError, r"out has shape \[4, 16\]", (x, weight), {"out": out[:4]}),
        (ValueError, "must not overlap", (x, weight), {"out": out[:1].expand(8, 16)}),
        (ValueError, "out_dtype is torch.float16", (x, weight), {"out_dtype": torch.float16}),
        (TypeError, "output is torch.float64", (x, weight), {"out": out.double()}),
        (ValueError, "out is None", (x, weight), {"out": None, "accumulate": True}),
        (ValueError, "out overlaps x", (out, plain[1][:, :16]), {}),
    ]:
        with pytest.raises(kind, match=f"^gemm: .*{words}"):
            fo.gemm(*arguments, **{"out": out, **options})
    assert out.isnan().all()
    assert relative_error(fo.gemm(x, weight, out=out), exact_product(x, weight)) <= TOLERANCE


def test_tensors_without_memory_of_their_own_are_refused(device):
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            raise AssertionError(f"{func} was called")

    def wrapped(like):
        return torch.Tensor._make_wrapper_subclass(
            Wrapper, like.shape, dtype=like.dtype, device=like.device
        )

    x, weight = operands(device, ("row", "row"))
    for words, call in [
        ("x is", lambda: fo.gemm(fo.QuantizedTensor(wrapped(x.data), x.scale, "row"), weight)),
        ("x's scale", lambda: fo.gemm(fo.QuantizedTensor(x.data, wrapped(x.scale), "row"), weight)),
        ("scale is", lambda: fo.quantize(x.dequantize(), "row", scale=wrapped(x.scale))),
    ]:
        with pytest.raises(TypeError, match=f"{words}.* a Wrapper; it must be a plain tensor"):
            call()


@pytest.mark.gpu
def test_repeated_calls_on_two_streams_and_in_a_graph(device):
    """Eager calls share scratch memory, in which these scales are restaged."""
    pairs = [
        (
            make_operand(seed, (37, 208), "row", device),
            make_operand(9, (144, 208), "tensor", device),
        )
        for seed in range(4)
    ]
    streams, graph = [torch.cuda.Stream() for _ in range(2)], torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    results = []
    for turn in range(12):
        with torch.cuda.stream(streams[turn // 3 % 2]):
            results.append(fo.gemm(*pairs[turn % 4]))
    with torch.cuda.graph(graph, stream=streams[1]):
        replayed = fo.gemm(*pairs[0])
    graph.replay()
    torch.cuda.synchronize()
    for turn, result in enumerate([*results, replayed]):
        assert relative_error(result, exact_product(*pairs[turn % 4])) <= TOLERANCE
