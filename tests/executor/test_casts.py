"""The Amax and Cast steps, on stored matrices and on norms' and activations' results.

Two steps hold the kernels to the CPU executor. A source's values must be right but for rounding.
Whatever else is made of that source must then have the bits that the CPU makes of those values.
"""

import functools
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from support.operations import E4M3, E5M2, OUT_DTYPES, randn
from support.regions import CPU, DEVICE, LAYOUTS, Regions

from fp8overlap._executor.plan import Plan
from fp8overlap._executor.types import DTYPES
from fp8overlap._schedule.memory import BLOCK, Operand, Scales, Type, View, ceil_div, round_up
from fp8overlap._schedule.sources import Activated, Activation, Normalized, Result, matrix_of
from fp8overlap._schedule.steps import (
    MAIN,
    Amax,
    AmaxJob,
    Cast,
    CastJob,
    Guess,
    RowCast,
    Schedule,
    Target,
)

FUNCTIONS = {
    Activation.SILU: F.silu,
    Activation.GELU: F.gelu,
    Activation.GELU_TANH: functools.partial(F.gelu, approximate="tanh"),
    Activation.RELU: F.relu,
    Activation.RELU2: lambda x: F.relu(x).square(),
}
SCALINGS = ["tensor", "row", "1x128", "128x128"]
KINDS = ["stored", "fp8", "norm", "activation", "gradients"]
SIZES = [0, 1, 7, 8, 100, 128, 131, 256, 392]
MANY_TILES = (700 * BLOCK + 3, 8)
NON_FINITE = [torch.nan, torch.inf, -torch.inf]


def values_of(regions, sources, device=DEVICE):
    """Each source's values, in its own type."""
    outs = [regions.empty(m.rows, m.cols, DTYPES[m.type]) for m in map(matrix_of, sources)]
    jobs = tuple(CastJob(a, Target(Operand(b))) for a, b in zip(sources, outs, strict=True))
    after = regions.after([Cast(MAIN, jobs, True)], device)
    return [after[out] for out in outs]


def assert_rounded(result, exact, slack):
    """Within one rounding of a value that is right to ``slack``."""
    info = torch.finfo(result.dtype)
    allowed = exact.abs() * info.eps / 2 + info.tiny * info.eps + slack
    assert ((result.double() - exact).abs() <= allowed).all()


@pytest.mark.parametrize("activation", Activation, ids=lambda each: each.name)
@pytest.mark.parametrize("dtype", OUT_DTYPES, ids=str)
@pytest.mark.parametrize("gated", [False, True])
def test_activations_and_their_gradients_are_torchs(activation, dtype, gated):
    regions = Regions()
    x, factor, grad = (randn(seed, 131, 150, device=CPU, dtype=dtype) for seed in range(3))
    x[0], x[1], x[2] = torch.linspace(-30, 30, 150), x[1] * 1e-3, 0
    source = Activated(activation, regions.holding(x), regions.holding(factor) if gated else None)
    gradients = source.gradients(regions.holding(grad))
    results = [*values_of(regions, [source]), *values_of(regions, [*gradients, source])]

    x, factor = x.double().requires_grad_(), factor.double().requires_grad_()
    y = FUNCTIONS[activation](x) * (factor if gated else 1)
    expected = [y, *torch.autograd.grad(y, [x, factor][: 1 + gated], grad.double()), y]
    slack = 1e-6 * (1 + x.abs()) * (1 + factor.abs()) * (1 + grad.double().abs())
    for result, exact in zip(results, expected, strict=True):
        assert_rounded(result, exact, slack + 1e-6 * exact.abs())


@pytest.mark.gpu
@pytest.mark.parametrize("activation", Activation, ids=lambda each: each.name)
@pytest.mark.parametrize("dtype", OUT_DTYPES, ids=str)
def test_extreme_inputs_give_the_cpus_non_finite_results(activation, dtype):
    regions = Regions()
    extremes = torch.tensor([*NON_FINITE, 0, 1, -1, 200, -200, 6e4, -6e4], dtype=dtype)
    inputs = torch.cartesian_prod(extremes, extremes[:6], extremes[:6]).T
    x, factor, grad = (regions.holding(each.view(-1, 36)) for each in inputs.contiguous())
    sources = [Activated(activation, x, factor, grad, result) for result in Result]
    pairs = zip(values_of(regions, sources), values_of(regions, sources, CPU), strict=True)
    for result, expected in pairs:
        assert torch.equal(result.isfinite(), expected.isfinite())


def new_sources(regions, rng, kind, shape, dtype, poison=None, layouts=LAYOUTS):
    """The sources of one step. ``poison`` replaces one value of each input."""

    def matrix(rows, cols, dtype, poison=None):
        values = randn(rng.getrandbits(30), rows, cols, device=CPU, dtype=torch.float32)
        values *= torch.linspace(0.1, 3, rows)[:, None] * torch.linspace(2, 0.5, cols)
        if poison and values.numel():
            values[rng.randrange(rows), rng.randrange(cols)] = poison
        return regions.holding(values.to(dtype), rng.choice(layouts))

    def maybe(view):
        return rng.choice([view, view, None])

    rows, cols = shape
    if kind == "stored":
        shapes = [shape, *((rng.choice(SIZES), cols) for _ in range(rng.choice([0, 1, 4])))]
        return [Operand(matrix(*each, dtype, poison)) for each in shapes]
    if kind == "fp8":
        dtype = rng.choice([E4M3, E5M2])
        scales = regions.quantized(*shape, dtype, rng.choice(SCALINGS)).scales
        regions[scales.grid].uniform_(0.5, 2, generator=torch.Generator().manual_seed(0))
        return [Operand(matrix(*shape, dtype, poison and torch.nan), scales)]
    x = matrix(*shape, dtype, poison)
    if kind == "norm":
        weight, bias = (maybe(matrix(1, cols, rng.choice(OUT_DTYPES))) for _ in range(2))
        mean, rstd = (matrix(rows, 1, torch.float32) for _ in range(2))
        return [Normalized(x, weight, bias, rng.random() < 0.5, maybe(mean), rstd)]
    source = Activated(rng.choice(list(Activation)), x, maybe(matrix(*shape, dtype, poison)))
    if kind == "activation":
        return [source]
    gradients = source.gradients(matrix(*shape, dtype, poison))
    return rng.choice([gradients, [*gradients, source], [source, *gradients], gradients[-1:]])


def draw_sources(regions, rng, kind):
    shape, poison = rng.choices(SIZES, k=2), rng.choice([None] * 9 + NON_FINITE)
    return new_sources(regions, rng, kind, shape, rng.choice(OUT_DTYPES), poison)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["norm", "activation", "gradients"])
def test_computed_values_are_the_cpus_in_any_layout(kind):
    for seed in range(40):
        regions = Regions()
        sources = draw_sources(regions, random.Random(seed), kind)
        pairs = zip(values_of(regions, sources), values_of(regions, sources, CPU), strict=True)
        for result, expected in pairs:
            finite = expected.isfinite()
            assert torch.equal(result.isfinite(), finite), seed
            rtol = max(torch.finfo(result.dtype).eps, 1e-5)
            torch.testing.assert_close(result[finite], expected[finite], rtol=rtol, atol=1e-4)


def new_jobs(regions, rng, source, scaling):
    """Jobs that measure a source and cast it, with any of the options."""
    _, _, rows, cols, *_ = matrix_of(source)
    dtype, given = rng.choice([E4M3, E5M2]), rng.random() < 0.2
    height, width = (size + rng.choice([0, 0, 5, 130]) for size in (rows, cols))
    sides = [
        regions.quantized(height, width, dtype, scaling, rng.choice(LAYOUTS[:3])),
        regions.quantized(width, round_up(height, 16), dtype, scaling),
    ]
    measuring, bounds = AmaxJob(source), [None, None]
    if given:
        for side in sides:
            regions[side.scales.grid].fill_(0.013)
    elif scaling == "tensor":
        bounds = [regions.empty(rng.choice([1, 3, 528, 1100]), 1)] * 2
        measuring = AmaxJob(source, bounds[0])
    elif scaling == "row":
        bounds = [regions.holding(torch.zeros(side.data.rows, 1)) for side in sides]
        measuring = AmaxJob(source, None, *bounds)
    targets = [Target(*each, given) for each in zip(sides, bounds, strict=True)]
    wide = Target(
        Operand(regions.empty(height, width, rng.choice(OUT_DTYPES), rng.choice(LAYOUTS)))
    )
    targets = rng.choice(
        [targets] * 3 + [(targets[0], None), (None, targets[1]), (wide, None), (None, None)]
    )
    sums = rng.choice([None, regions.empty(ceil_div(rows, BLOCK), cols)])
    observed = rng.choice([None, regions.holding(torch.full((1, 1), rng.choice([0.0, 9.0])))])
    return measuring, CastJob(source, *targets, sums, rng.choice([1.0, 4.0]), observed)


def as_stored(regions, sources):
    """For each source a stored matrix with the values that the device computes."""
    if isinstance(sources[0], Operand):
        return sources
    return [Operand(regions.holding(each)) for each in values_of(regions, sources)]


def assert_casts_as_the_cpu(regions, rng, sources, scaling):
    measuring, casting = zip(*(new_jobs(regions, rng, s, scaling) for s in sources), strict=True)
    stored, power_of_two = as_stored(regions, sources), rng.random() < 0.5

    def steps(sources):
        first, second = (
            tuple(job._replace(source=source) for job, source in zip(jobs, sources, strict=True))
            for jobs in (measuring, casting)
        )
        return [Amax(MAIN, first), Cast(MAIN, second, power_of_two)]

    result, expected = regions.after(steps(sources)), regions.after(steps(stored), CPU)
    partials = [job.partials for job in measuring if job.partials]
    sums = [job.sums for job in casting if job.sums]
    result.assert_equals(expected, apart_from=partials + sums)
    for view in partials:
        assert result[view].max().isclose(expected[view].max(), 0, 0, equal_nan=True)
    for view in sums:
        torch.testing.assert_close(
            result[view], expected[view], rtol=1e-5, atol=2e-3, equal_nan=True
        )


@pytest.mark.gpu
@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("kind", KINDS)
def test_casts_give_the_bits_of_the_cpu(kind, scaling):
    for seed in range(40):
        regions, rng = Regions(), random.Random(f"{kind} {scaling} {seed}")
        assert_casts_as_the_cpu(regions, rng, draw_sources(regions, rng, kind), scaling)


@pytest.mark.gpu
@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("kind", KINDS)
def test_more_tiles_than_the_gpu_holds_at_once(kind, scaling):
    regions, rng = Regions(), random.Random(f"{kind} {scaling}")
    sources = new_sources(regions, rng, kind, MANY_TILES, torch.bfloat16)
    assert_casts_as_the_cpu(regions, rng, sources, scaling)


@pytest.mark.parametrize("dtype", OUT_DTYPES, ids=str)
@pytest.mark.parametrize("kind", ["stored", "activation"])
def test_a_row_cast_gives_the_bits_of_measuring_and_casting(kind, dtype):
    longest = (1 << 16) // dtype.itemsize
    shapes = [(1, 16), (3, 1008), (140, 16), (140, 1040), (140, 4096), (2, longest), (133, longest)]
    for seed, (shape, poison) in enumerate(
        zip(shapes * 2, [None] * 7 + NON_FINITE * 3, strict=False)
    ):
        regions, rng = Regions(), random.Random(f"{kind} {dtype} {seed}")
        source = new_sources(regions, rng, kind, shape, dtype, poison, LAYOUTS[:1])[0]
        target = regions.quantized(*shape, rng.choice([E4M3, E5M2]), "row")
        amaxes, power_of_two = regions.holding(torch.zeros(shape[0], 1)), rng.random() < 0.5
        expected = regions.after(
            [
                Amax(MAIN, (AmaxJob(source, None, amaxes),)),
                Cast(MAIN, (CastJob(source, Target(target, amaxes)),), power_of_two),
            ]
        )
        result = regions.after([RowCast(MAIN, source, target, power_of_two)])
        result.assert_equals(expected, apart_from=[amaxes])


@pytest.mark.parametrize("kind", ["stored", "activation", "gradients"])
def test_a_correction_casts_again_only_what_the_guess_did_not_cover(kind):
    for seed, shares in enumerate(itertools.product([1, 0.99, torch.inf], repeat=2)):
        regions, rng = Regions(), random.Random(seed)
        sources = new_sources(
            regions, rng, kind, MANY_TILES if seed == 4 else (131, 140), torch.bfloat16
        )[:3]
        jobs, needed = [], []
        for source, share in zip(sources, itertools.cycle(shares), strict=False):
            bounds = regions.holding(torch.tensor([[2.0], [8.0]]))
            guess = Guess(regions.holding(torch.tensor([[1.0], [2 * share], [0.0]])), 4.0)
            target = Target(regions.quantized(*matrix_of(source)[2:4], E4M3, "tensor"), bounds)
            jobs.append(CastJob(source, target, corrects=guess))
            needed += [CastJob(source, target)] * (share != 1)
        result = regions.after([Cast(MAIN, tuple(jobs), True)])
        result.assert_equals(regions.after([Cast(MAIN, tuple(needed), True)] if needed else []))


@pytest.mark.gpu
def test_rows_that_lie_up_to_5_gb_apart():
    rows, cols, pitch = 300, 256, 1 << 23
    inputs = randn(0, rows, 3 * cols, device=DEVICE)

    def results(row_stride):
        tensors = {"inputs": inputs.new_empty(rows, row_stride)}
        tensors["inputs"][:, : 3 * cols] = inputs
        tensors["out"] = torch.empty(rows, 2 * row_stride, dtype=E4M3, device=DEVICE)
        tensors["scales"] = torch.ones(1, 1, device=DEVICE)
        x, factor, grad = (
            View("inputs", 2 * cols * i, rows, cols, Type.BF16, row_stride) for i in range(3)
        )
        scales = Scales("tensor", View.dense("scales", 1, 1, Type.FP32))
        out = Operand(View("out", 0, rows, cols, Type.E4M3, 2 * row_stride), scales)
        source = Activated(Activation.SILU, x, factor, grad, Result.X_GRAD)
        step = Cast(MAIN, (CastJob(source, Target(out, given=True)),), True)
        Plan("cast", Schedule((step,), 0, 0, ()), DEVICE).run(tensors)
        return tensors["out"][:, :cols].float()

    near = results(3 * cols)
    assert near.any() and torch.equal(results(pitch), near)
