"""Few tokens take few kernels, and get the results that they would get among many."""

import pytest
import torch
from support.layers import recorded_plans
from support.operations import relative_error
from torch import nn

import fp8overlap as fo
from fp8overlap._schedule.steps import FEW_TOKENS

TOKENS = (1, 17, FEW_TOKENS)
FORMS = [("block", torch.bfloat16), ("row", torch.float16), (None, torch.bfloat16)]
FORMS += [(None, torch.float16)]


def kernels_of(run, x):
    """The steps for a few of the tokens. Their results must be those that all tokens give."""
    with torch.no_grad():
        among_many = run(x)
        for tokens in TOKENS:
            with recorded_plans() as plans:
                results = run(x[:tokens])
            for result, expected in zip(results, among_many, strict=True):
                assert relative_error(result, expected[:tokens]) < 0.004
    return [type(step).__name__ for plan in plans for step in plan.schedule.steps]


def new_norm(kind, width, **where):
    norm = kind(width, eps=0.1, **where)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    return norm


@pytest.mark.parametrize(("scaling", "dtype"), FORMS, ids=str)
@pytest.mark.parametrize(("kind", "width"), [(nn.RMSNorm, 1168), (nn.LayerNorm, 8320)], ids=str)
def test_a_norm_and_three_projections_are_two_kernels(device, scaling, dtype, kind, width):
    torch.manual_seed(0)
    where = {"device": device, "dtype": dtype}
    norm, x = new_norm(kind, width, **where), torch.randn(FEW_TOKENS + 1, width, **where) + 1
    weights = [torch.randn(rows, width, **where) / 50 for rows in (272, 48, 64)]
    biases = [torch.randn(len(weight), **where) for weight in weights]
    if scaling:
        weights = [
            fo.quantize(each, {"block": "128x128"}.get(scaling, scaling)) for each in weights
        ]

    def project(x):
        return fo.column_parallel_linear(x, weights, biases, norm=norm, recipe=fo.Recipe(scaling))

    assert kernels_of(project, x) == ["NormCast", "SplitGemm"]


@pytest.mark.parametrize(("scaling", "dtype"), FORMS, ids=str)
def test_an_mlp_with_its_norm_and_residual_is_four_kernels(device, scaling, dtype):
    torch.manual_seed(0)
    where = {"device": device, "dtype": dtype}
    norm = new_norm(nn.RMSNorm, 256, **where)
    mlp = fo.MLP(256, 1152, norm=norm, residual=True, recipe=fo.Recipe(scaling), **where)
    if scaling:
        mlp.quantize_weight_()
    x = torch.randn(FEW_TOKENS + 1, 256, **where) / 4
    assert kernels_of(lambda x: [mlp(x)], x) == ["NormCast", "SplitGemm", "RowCast", "SplitGemm"]
