"""The choice among a GEMM's candidates. Each test has a width that no other has tuned."""

import re

import pytest
import torch
from support.gemm import KERNELS
from support.operations import (
    E4M3,
    E5M2,
    OUT_DTYPES,
    PAIRINGS,
    TOLERANCE,
    Tally,
    embedded,
    exact,
    exact_product,
    make_operand,
    poisoned,
    randn,
    relative_error,
)

import fp8overlap as fo
from fp8overlap import _settings
from fp8overlap._native import core

EVERY_ID = range(1024)


@pytest.fixture(autouse=True)
def tuning_on():
    before = _settings.current.autotune, _settings.current.excluded_algorithms
    fo.configure_gemm(autotune=True, exclude_algorithms=[])
    yield
    fo.configure_gemm(autotune=before[0], exclude_algorithms=before[1])


def operands(device, n, m=576, k=1040, pairing=("tensor", "tensor")):
    return make_operand(1, (m, k), pairing[0], device), make_operand(2, (n, k), pairing[1], device)


def first_rows(x, count):
    return fo.QuantizedTensor(x.data[:count], x.scale)


def algorithm_of(capfd, x, weight, **options):
    with fo.debug_alignment():
        result = fo.gemm(x, weight, **options)
    return re.search("algorithm=(.*)", capfd.readouterr().err)[1], result


@pytest.mark.gpu
def test_tuning_never_touches_the_output(device):
    x, weight = operands(device, 2064)
    out = 30 * randn(3, 576, 2064, device=device, dtype=torch.float32)
    expected, before = exact(out) + exact_product(x, weight), core.tuning_count()
    fo.gemm(x, weight, out=out, accumulate=True)
    assert core.tuning_count() > before
    assert relative_error(out, expected) <= TOLERANCE


@pytest.mark.gpu
def test_no_tuning_during_capture(device):
    x, weight = operands(device, 2080)
    fo.gemm(*operands(device, 16, 16, 16))  # Loads the libraries.
    graph, before = torch.cuda.CUDAGraph(), core.tuning_count()
    with torch.cuda.graph(graph):
        result = fo.gemm(x, weight)
    assert core.tuning_count() == before
    result.fill_(torch.nan)
    graph.replay()
    assert relative_error(result, exact_product(x, weight)) <= TOLERANCE


@pytest.mark.gpu
def test_nearby_token_counts_share_their_tuning(device):
    x, weight = operands(device, 2096)
    expected, before = exact_product(x, weight), core.tuning_count()
    with Tally() as tally:
        for count in range(513, 577):
            tally.close_to(count, fo.gemm(first_rows(x, count), weight), expected[:count])
    assert 1 <= core.tuning_count() - before <= 4


@pytest.mark.gpu
def test_tuning_can_be_switched_off(device):
    x, weight = operands(device, 2112)
    fo.configure_gemm(autotune=False)
    before = core.tuning_count()
    assert relative_error(fo.gemm(x, weight), exact_product(x, weight)) <= TOLERANCE
    assert core.tuning_count() == before


@pytest.mark.gpu
def test_cached_plans_are_bounded_and_evicted_ones_come_back(device):
    x, weight = operands(device, 48, 1100, 64)
    fo.configure_gemm(autotune=False)
    for count in range(1, 1101):
        fo.gemm(first_rows(x, count), weight)
    assert 0 < core.cached_gemm_count() <= 1024
    x = first_rows(x, 2)
    assert relative_error(fo.gemm(x, weight), exact_product(x, weight)) <= TOLERANCE


@pytest.mark.gpu
def test_an_excluded_algorithm_is_replaced(device, capfd):
    x, weight = operands(device, 2128)
    first, _ = algorithm_of(capfd, x, weight)
    number = int(re.match(r"id (\d+)", first)[1])
    fo.configure_gemm(exclude_algorithms=[number])
    second, result = algorithm_of(capfd, x, weight)
    assert not re.match(rf"id {number}\b", second)
    assert relative_error(result, exact_product(x, weight)) <= TOLERANCE
    fo.configure_gemm(exclude_algorithms=[])
    assert algorithm_of(capfd, x, weight)[0].startswith("id ")


@pytest.mark.hopper
@pytest.mark.parametrize("pairing", [("tensor", "tensor"), ("1x128", "128x128")], ids=str)
def test_splits_that_do_not_divide_k_are_offered_and_right(device, capfd, pairing):
    """All of cuBLASLt's candidates for block scales are such here, and most for tensor scales."""
    fo.configure_gemm(autotune=False, exclude_algorithms=KERNELS.values())
    x, weight = operands(device, 1280, 16, 8192, pairing)
    algorithm, result = algorithm_of(capfd, x, weight)
    assert 8192 % int(re.search(r"splits (\d+)", algorithm)[1])
    assert relative_error(result, exact_product(x, weight)) <= TOLERANCE


@pytest.mark.hopper
@pytest.mark.parametrize(("tokens", "name"), [(1, "split-K"), (4095, "persistent")])
def test_odd_token_counts_with_block_scales_get_one_kernel(device, capfd, tokens, name):
    x, weight = operands(device, 2144, tokens, 1040, ("1x128", "128x128"))
    algorithm, result = algorithm_of(capfd, x, weight)
    assert name in algorithm
    assert relative_error(result, exact_product(x, weight)) <= TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize("pairing", [each for each in PAIRINGS if each[0]], ids=str)
def test_without_any_algorithm_fp8_runs_on_the_portable_kernel(device, capfd, pairing):
    fo.configure_gemm(exclude_algorithms=EVERY_ID)
    weight = embedded(make_operand(2, (264, 400), pairing[1], device), 16, 0)
    bias = 9 * randn(3, 264, device=device)
    with Tally() as tally:
        for m, fp8, dtype in zip([1, 37, 300], [E4M3, E5M2, E4M3], OUT_DTYPES, strict=True):
            x = make_operand(1, (m, 400), pairing[0], device, fp8)
            out = poisoned(m, 264, device=device, dtype=dtype)
            assert "portable" in algorithm_of(capfd, x, weight, out=out)[0]
            tally.close_to((m, dtype), out, exact_product(x, weight))
            expected = exact(out) + exact_product(x, weight, bias)
            fo.gemm(x, weight, bias=bias, out=out, accumulate=True)
            tally.close_to((m, dtype, "accumulate"), out, expected)


@pytest.mark.gpu
def test_without_any_algorithm_bf16_names_the_problem(device):
    x, weight = operands(device, 264, 37, 400, (None, None))
    out = poisoned(37, 264, device=device)
    fo.configure_gemm(exclude_algorithms=EVERY_ID)
    with pytest.raises((RuntimeError, ValueError), match="algorithm") as raised:
        fo.gemm(x, weight, out=out)
    assert {"37", "264", "400"} <= set(re.findall(r"\d+", str(raised.value)))
    assert out.isnan().all()
    fo.configure_gemm(exclude_algorithms=[])
    assert relative_error(fo.gemm(x, weight, out=out), exact_product(x, weight)) <= TOLERANCE


@pytest.mark.parametrize("ids", [[-1], ["66"], "66", [2**31]], ids=repr)
def test_bad_algorithm_ids_are_refused(ids):
    with pytest.raises(ValueError, match=f"exclude_algorithms is {re.escape(repr(ids))}"):
        fo.configure_gemm(exclude_algorithms=ids)
    assert _settings.current.excluded_algorithms == ()
