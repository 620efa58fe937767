"""Every variant of the Hopper kernels as a GEMM of its own. test_gemm_properties.py has more."""

import pytest
import torch
from support.gemm import KERNELS, forced, variants
from support.operations import (
    FAST_TOLERANCE,
    PAIRINGS,
    TOLERANCE,
    Tally,
    exact,
    exact_product,
    make_operand,
    poisoned,
    randn,
)

import fp8overlap as fo

pytestmark = pytest.mark.hopper
every_pairing = pytest.mark.parametrize("pairing", PAIRINGS[:-1], ids=str)

#: On 132 SMs the last of these ends in a wave of half tiles, and the one before does not.
SHAPES = {
    "persistent": [(1, 8, 16), (129, 264, 144), (2300, 3016, 656), (2300, 4200, 1168)],
    "split-K": [(1, 8, 16), (7, 264, 4112), (131, 200, 1040)],
}


@every_pairing
@pytest.mark.parametrize("kernel", KERNELS)
def test_every_tiling_is_right_and_repeats_its_bits(device, kernel, pairing):
    modes = [False, True] if kernel == "persistent" and pairing[0] != "1x128" else [False]
    with Tally() as tally:
        for m, n, k in SHAPES[kernel]:
            x = make_operand(1, (m, k), pairing[0], device)
            weight = make_operand(2, (n, k), pairing[1], device)
            expected = exact_product(x, weight)
            for fast in modes:
                for variant in variants(kernel, pairing, fast):
                    label, room = (variant, fast, m), poisoned(m + 2, n + 16, device=device)
                    with forced(variant):
                        out = fo.gemm(x, weight, out=room[1:-1, 8:-8], fast_accum=fast)
                        tally.equal(label, fo.gemm(x, weight, fast_accum=fast), out)
                    tally.close_to(label, out, expected, FAST_TOLERANCE if fast else TOLERANCE)
                    tally.untouched(label, room[0], room[-1], room[:, :8], room[:, -8:])


@every_pairing
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_many_waves_add_the_bias_and_the_output_once(device, pairing, dtype):
    m, n, k = SHAPES["persistent"][-1]
    x, weight = (
        make_operand(1, (m, k), pairing[0], device),
        make_operand(2, (n, k), pairing[1], device),
    )
    bias, old = 9 * randn(3, n, device=device), 9 * randn(4, m, n, device=device, dtype=dtype)
    expected = exact_product(x, weight, bias) + exact(old)
    with Tally() as tally:
        for variant in variants("persistent", pairing):
            with forced(variant):
                out = fo.gemm(x, weight, bias=bias, out=old.clone(), accumulate=True)
            tally.close_to(variant, out, expected)


@pytest.mark.parametrize("kernel", KERNELS)
def test_each_gemm_of_a_chain_sees_the_one_before(device, kernel):
    """The kernels start while their predecessor still runs, and must not read early."""
    weights = [fo.quantize(randn(seed, 1024, 1024, device=device) / 32, "row") for seed in range(8)]
    first = randn(9, 48, 1024, device=device)

    def chain(after_each):
        x = first
        for weight in weights:
            cast = fo.quantize(x, "row")
            after_each()
            x = fo.gemm(cast, weight)
            after_each()
        return x

    with forced(variants(kernel, ("row", "row"))[1]):
        expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = chain(lambda: None)
    for _ in range(20):
        graph.replay()
        assert torch.equal(result, expected)
