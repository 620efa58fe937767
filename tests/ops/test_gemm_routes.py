"""Row and block scales without the Hopper kernels and cuBLASLt's, as on Ada or Blackwell."""

import contextlib
import itertools
import re
import warnings
from unittest import mock

import pytest
from support import layers
from support.operations import (
    E4M3,
    E5M2,
    OPERATIONS,
    OUT_DTYPES,
    PAIRINGS,
    Tally,
    exact,
    exact_product,
    make_operand,
    make_problem,
    poisoned,
    randn,
)

import fp8overlap as fo
from fp8overlap import _settings
from fp8overlap._executor.plan import Plan
from fp8overlap._ops import prepared

SCALED = [each for each in PAIRINGS if each not in (("tensor", "tensor"), (None, None))]


@contextlib.contextmanager
def withheld():
    prepared.cache.clear()
    try:
        with _settings.withholding(cublas_scales=True):
            yield
    finally:
        prepared.cache.clear()


def printed_steps(capfd, device, shape, pairing):
    m, n, k = shape
    x, weight = (make_operand(1, (r, k), s, device) for r, s in zip((m, n), pairing, strict=True))
    with fo.debug_alignment():
        fo.gemm(x, weight)
    return capfd.readouterr().err


@pytest.mark.parametrize("pairing", SCALED, ids=str)
def test_every_route_gives_the_product(device, pairing):
    shapes = [(1, 264, 400), (31, 72, 2064), (130, 264, 400), (301, 520, 48)]
    with withheld(), Tally() as tally:
        for (m, n, k), (fp8, dtype) in itertools.product(
            shapes, zip([E4M3, E5M2, E4M3], OUT_DTYPES, strict=True)
        ):
            x = make_operand(1, (m, k), pairing[0], device, fp8)
            weight, bias = make_operand(2, (n, k), pairing[1], device), randn(3, n, device=device)
            room = poisoned(m + 2, n + 16, device=device, dtype=dtype)
            out = fo.gemm(x, weight, out=room[1:-1, 8:-8])
            tally.close_to((m, dtype), out, exact_product(x, weight))
            expected = exact(out) + exact_product(x, weight, bias)
            fo.gemm(x, weight, bias=bias, out=out, accumulate=True)
            tally.close_to((m, dtype, "accumulate"), out, expected)
            tally.untouched((m, dtype), room[0], room[-1], room[:, :8], room[:, -8:])


@pytest.mark.parametrize(
    ("shape", "pairing", "passes"),
    [
        ((16, 256, 512), ("row", "row"), 0),
        ((256, 256, 512), ("row", "row"), 1),
        ((512, 512, 32), ("row", "row"), 2),
        ((128, 256, 512), ("1x128", "128x128"), 0),
        ((256, 256, 512), ("1x128", "128x128"), 2),
    ],
)
def test_only_few_tokens_get_the_portable_kernel(device, capfd, shape, pairing, passes):
    assert "Rescale" not in printed_steps(capfd, device, shape, pairing)
    with withheld():
        printed = printed_steps(capfd, device, shape, pairing)
    assert len(re.findall(r"\bRescale\b", printed)) == passes
    if device.type == "cuda":
        assert ("portable" in printed) == (passes == 0)


@pytest.mark.ranks(2)
def test_operations_and_layers(device):
    results = []
    with withheld(), fo.UserBuffer(device=device, timeout=60) as buffer, Tally() as tally:
        for operation, pairing in itertools.product(OPERATIONS, PAIRINGS[:5:2]):
            problem = make_problem(operation, buffer, (150, 208), pairing=pairing)
            for method in ("auto", "split", "sequential"):
                result = problem.run(buffer, method=method)
                label = operation.__name__, pairing, method
                tally.close_to(label, result, problem.expected)
        for kind, scaling in itertools.product(layers.LAYERS, ["row", "block"]):
            problem = layers.Problem(device, kind, tokens=(144,), depth=256, widths=(256,))
            layer = problem.layer(fo.Recipe(scaling), group=buffer)
            results.append((problem.run(layer), problem))
    for result, problem in results:
        layers.assert_matches(result, problem.expected())


@pytest.mark.gpu
def test_a_large_gemm_on_the_portable_kernel_warns_once(device):
    weight, before = make_operand(2, (2048, 1024), "tensor", device), _settings.current
    excluded = before.excluded_algorithms
    fo.configure_gemm(exclude_algorithms=range(1024))
    try:
        with (
            mock.patch.object(Plan, "_has_warned", False),
            warnings.catch_warnings(record=True) as caught,
        ):
            warnings.simplefilter("always")
            for m in (16, 512, 640):
                fo.gemm(make_operand(1, (m, 1024), "tensor", device), weight)
    finally:
        fo.configure_gemm(exclude_algorithms=excluded)
    (warning,) = caught
    assert re.search("512 x 2048 x 1024 .* portable kernel", str(warning.message))
