"""The NormStatistics, NormGradient and SumRows steps, against torch in FP64."""

import random

import pytest
import torch
import torch.nn.functional as F
from support.operations import OUT_DTYPES, randn
from support.regions import CPU, LAYOUTS, Regions

from fp8overlap._schedule.memory import Operand
from fp8overlap._schedule.sources import Normalized
from fp8overlap._schedule.steps import (
    MAIN,
    Cast,
    CastJob,
    NormGradient,
    NormStatistics,
    Sum,
    SumRows,
    Target,
)

EPS = 1e-5
#: The wide ones fill a thread block's registers, and exceed them.
SHAPES = [
    (0, 8),
    (1, 1),
    (3, 7),
    (40, 136),
    (9, 1000),
    (21, 4096),
    (5, 8200),
    (4, 16384),
    (3, 20001),
]


def assert_near(result, exact, size):
    """Within one rounding of a value that is right to 1e-5 of ``size``."""
    info = torch.finfo(result.dtype)
    allowed = exact.abs() * info.eps / 2 + info.tiny * info.eps + 1e-5 * size
    assert ((result.double() - exact).abs() <= allowed).all()


def new_case(regions, rng, shape, dtype, centred, is_plain):
    """A norm's steps, forward and backward. Plain matrices are dense and have one type."""
    rows, cols = shape

    def form():
        return (dtype, "dense") if is_plain else (rng.choice(OUT_DTYPES), rng.choice(LAYOUTS))

    def matrix(rows, mean, dtype, layout):
        values = randn(rng.getrandbits(30), rows, cols, device=CPU, dtype=torch.float32)
        return regions.holding((values + mean).to(dtype), layout)

    def maybe(view):
        return rng.choice([view, view, view, None])

    x, mean = matrix(rows, 3, dtype, form()[1]), regions.empty(rows, 1) if centred else None
    weight, bias = (maybe(matrix(1, 0, *form())) for _ in range(2))
    norm = Normalized(x, weight, bias, rng.random() < 0.5, mean, regions.empty(rows, 1))
    num_blocks = rng.choice([1, 2, 50])
    output = Target(Operand(regions.empty(*shape, dtype)))
    gradient = NormGradient(
        MAIN, norm, matrix(rows, 0.5, *form()), maybe(matrix(rows, 0, *form())),
        maybe(regions.empty(*shape, *form())), maybe(regions.empty(num_blocks, cols)),
        maybe(regions.empty(num_blocks, cols)),
    )  # fmt: skip
    statistics = NormStatistics(MAIN, norm, EPS, regions.empty(num_blocks, 1))
    return statistics, Cast(MAIN, (CastJob(norm, output),), True), gradient


def assert_is_torchs(regions, steps):
    statistics, cast, gradient = steps
    norm, output, after = statistics.norm, cast.jobs[0].rowwise.operand.data, regions.after(steps)
    rows, cols = norm.x.rows, norm.x.cols
    x, grad = regions[norm.x].double(), regions[gradient.grad].double()
    weight = (
        regions[norm.weight][0].double() + norm.zero_centered if norm.weight else x.new_ones(cols)
    )
    bias = regions[norm.bias][0].double() if norm.bias else x.new_zeros(cols)
    leaves = [each.requires_grad_() for each in (x, weight, bias)]
    y = (F.layer_norm if norm.mean else F.rms_norm)(x, [cols], weight, eps=EPS) + bias
    dx, *parameter_grads = torch.autograd.grad(y, leaves, grad)

    rstd = after[norm.rstd].clamp(min=1)
    assert_near(after[output], y, rstd * (1 + weight.abs()))
    largest = after[output].abs().max().item() if rows else 0
    assert after[statistics.partials].max() == largest
    if gradient.out:
        residual = regions[gradient.residual].double() if gradient.residual else 0
        assert_near(after[gradient.out], dx + residual, rstd * (1 + (grad * weight).abs()))
    sums = [gradient.weight_sums, gradient.bias_sums]
    for view, exact in zip(sums, parameter_grads, strict=True):
        if view:
            assert_near(after[view].sum(0), exact, (rstd * grad.abs()).sum(0))
    written = [norm.mean, norm.rstd, statistics.partials, output, gradient.out, *sums]
    after.assert_equals(regions, apart_from=written)


@pytest.mark.parametrize("centred", [False, True], ids=["rms", "layer"])
@pytest.mark.parametrize("dtype", OUT_DTYPES, ids=str)
def test_norms_and_their_gradients_are_torchs(dtype, centred):
    rng = random.Random(f"{dtype} {centred}")
    for shape in SHAPES:
        for is_plain in (True, True, False):
            regions = Regions()
            assert_is_torchs(regions, new_case(regions, rng, shape, dtype, centred, is_plain))


@pytest.mark.gpu
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("centred", [False, True], ids=["rms", "layer"])
def test_non_finite_inputs_reach_what_they_reach_on_the_cpu(centred, poison):
    for seed in range(24):
        regions, rng = Regions(), random.Random(seed)
        steps = new_case(regions, rng, (6, 200), torch.bfloat16, centred, seed % 2)
        statistics, _, gradient = steps
        regions[rng.choice([gradient.norm.x, gradient.grad])][4, 33] = poison
        result, expected = regions.after(steps), regions.after(steps, CPU)
        for view in filter(None, [gradient.norm.rstd, gradient.out]):
            assert torch.equal(result[view].isfinite(), expected[view].isfinite())
        for view in filter(None, [statistics.partials, gradient.weight_sums, gradient.bias_sums]):
            assert torch.equal(result[view].sum(0).isfinite(), expected[view].sum(0).isfinite())


@pytest.mark.parametrize("accumulate", [False, True])
def test_sums_of_rows(accumulate):
    regions, rng, sums = Regions(), random.Random(0), []
    for rows, cols in [(0, 9), (1, 1), (5, 0), (17, 33), (300, 100), (64, 1000), (1056, 24)]:
        source = randn(rows, rows, cols, device=CPU, dtype=torch.float32)
        target = randn(cols, 1, cols, device=CPU, dtype=rng.choice(OUT_DTYPES))
        sums.append(Sum(*(regions.holding(each, rng.choice(LAYOUTS)) for each in (source, target))))
    after = regions.after([SumRows(MAIN, tuple(sums), accumulate)])
    for source, target in sums:
        exact = regions[source].double().sum(0) + regions[target].double() * accumulate
        assert_near(after[target], exact, 1 + source.rows**0.5)
    after.assert_equals(regions, apart_from=[target for _, target in sums])
