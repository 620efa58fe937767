"""Random shapes, strides, offsets and scalings. The examples are the same on every run."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.gemm import KERNELS, forced, variants
from support.operations import (
    E4M3,
    E5M2,
    FAST_TOLERANCE,
    OUT_DTYPES,
    PAIRINGS,
    TOLERANCE,
    embedded,
    exact,
    exact_product,
    make_operand,
    poisoned,
    randn,
    relative_error,
)

import fp8overlap as fo

quick = settings(
    max_examples=100,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def multiples(step, least, most):
    return st.integers(least // step, most // step).map(lambda count: count * step)


#: Columns before and after a matrix in its rows, which keep it aligned in any type.
margins = st.tuples(multiples(16, 0, 48), multiples(16, 0, 48))


@quick
@given(
    shape=st.tuples(st.integers(0, 300), multiples(8, 32, 304), multiples(16, 0, 656)),
    pairing=st.sampled_from(PAIRINGS),
    types=st.sampled_from([(E4M3, E4M3), (E5M2, E4M3), (E4M3, E5M2)]),
    out_dtype=st.sampled_from(OUT_DTYPES),
    views=st.tuples(margins, margins, margins),
    scale_margins=st.tuples(st.integers(0, 3), st.integers(0, 3)),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    data=st.data(),
)
@pytest.mark.parametrize(
    "kernel", ["chosen", *(pytest.param(each, marks=pytest.mark.hopper) for each in KERNELS)]
)
def test_aligned_views_give_the_product_and_nothing_else_changes(
    device, kernel, shape, pairing, types, out_dtype, views, scale_margins, flags, data
):
    (m, n, k), (has_bias, accumulate, fast) = shape, flags

    def placed(side, rows):
        value = embedded(
            make_operand(side, (rows, k), pairing[side], device, types[side]), *views[side]
        )
        if not pairing[side]:
            return value
        scale = embedded(torch.atleast_1d(value.scale), *scale_margins)
        return fo.QuantizedTensor(value.data, scale, value.scaling)

    x, weight = placed(0, m), placed(1, n)
    bias = 9 * randn(2, n, device=device) if has_bias else None
    before, after = views[2]
    room = poisoned(m + 2, before + n + after, device=device, dtype=out_dtype)
    out, expected = room[1:-1, before : before + n], exact_product(x, weight, bias)
    if accumulate:
        expected += exact(out.copy_(9 * randn(3, m, n, device=device)))
    forces = kernel != "chosen" and pairing[0] and m and k
    choices = st.sampled_from(variants(kernel, pairing, fast)) if forces else st.none()
    with forced(data.draw(choices)):
        fo.gemm(x, weight, bias=bias, out=out, accumulate=accumulate, fast_accum=fast)
    assert relative_error(out, expected) <= (FAST_TOLERANCE if fast else TOLERANCE)
    out.fill_(torch.nan)
    assert room.isnan().all()


@quick
@given(
    pairing=st.sampled_from(PAIRINGS),
    which=st.sampled_from(["x", "weight", "out"]),
    before=st.integers(0, 32) | multiples(8, 0, 32),
    after=st.integers(0, 32) | multiples(8, 0, 32),
)
def test_a_view_is_refused_exactly_if_it_is_misaligned(device, pairing, which, before, after):
    arguments = {
        "x": make_operand(0, (5, 48), pairing[0], device),
        "weight": make_operand(1, (32, 48), pairing[1], device),
        "out": poisoned(5, 32, device=device),
    }
    arguments[which] = embedded(arguments[which], before, after)
    size = arguments[which].data.element_size()
    if before * size % 16 or after * size % 16:
        with pytest.raises(fo.AlignmentError, match=f"^gemm: {which}'s"):
            fo.gemm(**arguments)
        assert arguments["out"].isnan().all()
    else:
        expected = exact_product(arguments["x"], arguments["weight"])
        assert relative_error(fo.gemm(**arguments), expected) <= TOLERANCE
