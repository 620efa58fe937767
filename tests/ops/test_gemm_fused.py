"""Every variant of the fused kernel, whichever the planner would have picked."""

import itertools

import pytest
import torch
from support.operations import (
    E4M3,
    E5M2,
    FAST_TOLERANCE,
    OUT_DTYPES,
    TOLERANCE,
    WIRE_TOLERANCE,
    Tally,
    embedded,
    exact_product,
    make_operand,
    poisoned,
    randn,
    replanned,
    world_buffer,
)

import fp8overlap as fo
from fp8overlap._native import is_hopper
from fp8overlap._schedule import costs

HAS_KERNEL = not torch.cuda.is_available() or is_hopper(torch.device("cuda", 0))
WIDTHS = sorted(costs.tiles("fast")) if HAS_KERNEL else []
every_mode = pytest.mark.parametrize("mode", ["fast", "promoted", "block"] if HAS_KERNEL else [])


def forced_width(planner, width):
    original = getattr(costs, planner)

    def plan(*arguments, **options):
        return original(*arguments, **options)._replace(tile_n=width)

    return replanned(costs, planner, plan)


def pairings(mode):
    if mode == "block":
        return [("1x128", "128x128")]
    return list(itertools.product(["tensor", "row"], repeat=2))


def tolerance(mode):
    return FAST_TOLERANCE if mode == "fast" else TOLERANCE


def multiply(tally, label, buffer, mode, x, weight, bias, dtype, expected):
    """One rank's product, into a window whose surroundings must stay untouched."""
    rows, cols = expected.shape
    room = poisoned(rows + 2, cols + 16, device=buffer.device, dtype=dtype)
    out = room[1:-1, 8:-8]
    fo.all_gather_gemm(
        x, weight, buffer, method="fused", bias=bias, out=out, fast_accum=mode == "fast"
    )
    tally.close_to(label, out, expected, tolerance(mode))
    tally.untouched(label, room[0], room[-1], room[:, :8], room[:, -8:])


@every_mode
def test_ragged_shapes_and_many_waves(device, mode):
    shapes = [(1, 8, 16), (128, 256, 128), (129, 264, 144), (37, 520, 2064), (391, 328, 400)]
    if device.type == "cuda":
        shapes.append((4231, 3016, 656))  # More than three waves of even the widest tile.
    buffer, pairing = world_buffer(device), pairings(mode)[-1]
    with Tally() as tally:
        for m, n, k in shapes:
            x = make_operand(1, (m, k), pairing[0], device)
            weight = make_operand(2, (n, k), pairing[1], device)
            expected = exact_product(x, weight)
            for width in WIDTHS:
                with forced_width("gather_tiling", width):
                    label = f"width {width}, {m}x{n}x{k}"
                    multiply(tally, label, buffer, mode, x, weight, None, torch.bfloat16, expected)


@every_mode
def test_scalings_types_bias_and_strides(device, mode):
    m, n, k = 150, 280, 272
    buffer, biases = world_buffer(device), [None, 9 * randn(3, n, device=device)]
    types = [(E4M3, E4M3), (E5M2, E4M3), (E4M3, E5M2)]
    # The scalings and the epilogue vary together under E4M3; the FP8 types vary on their own.
    cases = list(itertools.product(pairings(mode), types[:1], biases, OUT_DTYPES))
    cases += itertools.product(pairings(mode)[-1:], types[1:], biases[1:], OUT_DTYPES[:1])
    with Tally() as tally:
        for pairing, dtypes, bias, dtype in cases:
            x = embedded(make_operand(1, (m, k), pairing[0], device, dtypes[0]), 16, 0)
            weight = embedded(make_operand(2, (n, k), pairing[1], device, dtypes[1]), 0, 48)
            expected = exact_product(x, weight, bias)
            for width in WIDTHS:
                with forced_width("gather_tiling", width):
                    label = f"width {width}, {pairing}, {dtypes}, bias={bias is not None}, {dtype}"
                    multiply(tally, label, buffer, mode, x, weight, bias, dtype, expected)


@every_mode
def test_several_weights(device, mode):
    buffer, pairing = world_buffer(device), pairings(mode)[-1]
    x = make_operand(1, (200, 272), pairing[0], device)
    weights = [make_operand(n, (n, 272), pairing[1], device) for n in (264, 8, 136, 400)]
    biases = [9 * randn(1, 264, device=device), None, 9 * randn(2, 136, device=device), None]
    with Tally() as tally:
        for width in WIDTHS:
            with forced_width("gather_tiling", width):
                results = fo.all_gather_gemm(
                    x, weights, buffer, method="fused", bias=biases, fast_accum=mode == "fast"
                )
            for index, result in enumerate(results):
                expected = exact_product(x, weights[index], biases[index])
                tally.close_to(f"width {width}, weight {index}", result, expected, tolerance(mode))


@every_mode
@pytest.mark.ranks(2, batch="operations")
def test_waits_signals_and_the_fp8_wire(device, world, mode):
    rows, n, k = (1056, 2056, 272) if device.type == "cuda" else (96, 136, 144)
    buffer, pairing = world_buffer(device), pairings(mode)[0]
    xs = [make_operand(rank, (2, rows // 2, k), pairing[0], device) for rank in range(world)]
    weights = [make_operand(7 + rank, (n, k), pairing[1], device) for rank in range(world)]
    arguments = xs[buffer.rank], weights[buffer.rank], buffer
    options = {"method": "fused", "fast_accum": mode == "fast"}
    gathered = torch.cat([exact_product(x, weights[buffer.rank]) for x in xs], dim=1)
    total = sum(map(exact_product, xs, weights)).chunk(world)[buffer.rank]
    with Tally() as tally:
        for width in WIDTHS:
            with forced_width("gather_tiling", width):
                result = fo.all_gather_gemm(*arguments, dim=1, **options)
                tally.close_to(f"gather, width {width}", result, gathered, tolerance(mode))
            with forced_width("scatter_tiling", width):
                result = fo.gemm_reduce_scatter(*arguments, **options)
                tally.close_to(f"scatter, width {width}", result, total, tolerance(mode))
                if width % 128 == 0:
                    result = fo.gemm_reduce_scatter(*arguments, wire_dtype=E4M3, **options)
                    tally.close_to(f"FP8 wire, width {width}", result, total, WIRE_TOLERANCE)
    buffer.synchronize()
