"""What saves memory changes no bit: packed scratch, and casting the input again in backward."""

import pytest
import torch
from support.layers import assert_identical
from support.operations import randn

import fp8overlap as fo
from fp8overlap._nn import layers, mlp
from fp8overlap._nn.run import Site
from fp8overlap._ops import prepared
from fp8overlap._schedule import builder

BLOCKS = {
    "mlp": lambda **more: fo.MLP(136, 272, norm=torch.nn.RMSNorm(136), residual=True, **more),
    "column": lambda **more: fo.ColumnParallelLinear(136, 272, **more),
    "row": lambda **more: fo.RowParallelLinear(272, 136, **more),
}


def two_steps(device, block, scaling, shards_tokens):
    """The results of the second step, and the bytes that it saves beside x and the parameters."""
    torch.manual_seed(0)
    options = {"sequence_parallel": shards_tokens, "dtensor": False, "recipe": fo.Recipe(scaling)}
    module = BLOCKS[block](**options).to(device, torch.bfloat16)
    x = randn(1, 150, 136, device=device).requires_grad_()
    leaves, saved = [x, *module.parameters()], []
    for _ in range(2):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            y = module(x)
        grads = torch.autograd.grad(y, leaves, randn(2, *y.shape, device=device))
    return [y, *grads], sum(each.nbytes for each in saved if each.dtype == torch.uint8)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("shards_tokens", [False, True])
@pytest.mark.parametrize("scaling", ["tensor", "delayed", "row", "block", None])
@pytest.mark.parametrize("block", BLOCKS)
def test_the_results_are_the_same(device, block, scaling, shards_tokens):
    expected, usual_bytes = two_steps(device, block, scaling, shards_tokens)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builder, "_PACKED_BYTES", 0)
        for module in (layers, mlp):
            patch.setattr(module, "Site", lambda *fields: Site(*fields)._replace(x_is_kept=True))
        prepared.cache.clear()
        found, fewer_bytes = two_steps(device, block, scaling, shards_tokens)
    prepared.cache.clear()
    for each, wanted in zip(found, expected, strict=True):
        assert_identical(each, wanted)
    if scaling and (block == "row" or not shards_tokens):
        assert fewer_bytes < usual_bytes / 8
