"""Where it pays, a layer's weights are cast in the launches of its input, or of its gradient."""

import pytest
import torch
from support.layers import FP8_SCALINGS, Problem, assert_identical, recorded_plans, steps_of
from support.operations import replanned

import fp8overlap as fo
from fp8overlap._schedule import linear, linear_backward, steps

#: The measuring passes of forward and of backward. Each history has one of its own.
MEASURING_PASSES = {"tensor": [1, 1], "delayed": [2, 1], "row": [1, 1], "block": [0, 0]}


def one_after_the_other(builder, weights, other):
    return weights(), other()


def counts(plans, kind):
    return [len(steps_of(plan, kind)) for plan in plans]


@pytest.mark.parametrize(
    ("scaling", "widths"),
    [
        *((scaling, (136,)) for scaling in FP8_SCALINGS),
        *((s, widths) for s in ("tensor", "row", "block") for widths in [(64, 24, 40), (32,) * 5]),
    ],
    ids=str,
)
def test_each_pass_casts_in_one_step_with_the_bits_of_two(device, scaling, widths):
    problem = Problem(device, "column", tokens=(700,), depth=203, widths=widths)
    problem.full_x *= 100  # A scale that went to the wrong matrix would show.

    def run():
        model = problem.layer if len(widths) == 1 else problem.function
        with recorded_plans() as plans:
            return problem.run(model(fo.Recipe(scaling))), plans

    joint, joint_plans = run()
    with (
        replanned(linear, "plan_jointly", one_after_the_other),
        replanned(linear_backward, "plan_jointly", one_after_the_other),
    ):
        apart, apart_plans = run()
    assert counts(joint_plans, steps.Amax) == MEASURING_PASSES[scaling]
    assert counts(joint_plans, steps.Cast) == [1, 1]
    assert counts(apart_plans, steps.Cast | steps.SmallCast) == [2, 2]
    assert_identical(joint, apart)


@pytest.mark.parametrize(
    ("dtype", "tokens", "num_pairs"),
    [(torch.bfloat16, 200, 1), (torch.float32, 200, 2), (torch.bfloat16, 128 * 4200, 2)],
    ids=["alike", "another type", "another size"],
)
def test_only_matrices_of_one_type_and_similar_sizes_share_launches(
    device, dtype, tokens, num_pairs
):
    layer = fo.Linear(16, 16, False, device=device, dtype=dtype)
    with recorded_plans() as plans:
        layer(torch.randn(tokens, 16, device=device, dtype=torch.bfloat16))
    kinds = [type(step) for step in plans[0].schedule.steps]
    assert kinds == [*[steps.Amax, steps.Cast] * num_pairs, steps.Gemm]
