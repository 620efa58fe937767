"""The operations under torch.compile(fullgraph=True): the same bits as in eager mode."""

import pytest
import torch
import torch.distributed as dist
from support.layers import assert_identical
from support.operations import E5M2, OPERATIONS, embedded, exact, randn, world_buffer
from torch._dynamo.testing import CompileCounterWithBackend

import fp8overlap as fo

on_two_ranks = pytest.mark.ranks(2, batch="layers-compiled")
every_backend = pytest.mark.parametrize("backend", ["aot_eager", "inductor"])


def compiled(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def plain(results):
    return [exact(each) for each in results]


@every_backend
def test_quantize_and_gemm(device, backend):
    def everything(x, weight, bias, scale, total):
        results = [fo.quantize(x, "1x128", dtype=E5M2), fo.quantize(x, scale=0.25)]
        results.append(fo.quantize(x.double(), "row", scale=scale))
        results.append(fo.gemm(results[0], fo.quantize(weight, "128x128"), bias=bias))
        results.append(fo.gemm(results[1], fo.quantize(weight, "row"), fast_accum=True))
        results.append(fo.gemm(x, weight, out=total, accumulate=True))
        return results

    def outcome(function):
        x, weight = randn(0, 3, 7, 144, device=device), randn(1, 32, 144, device=device)
        bias, scale = randn(2, 32, device=device), torch.full((21, 1), 0.5, device=device)
        total = randn(3, 3, 7, 32, device=device).float()
        results = function(x.requires_grad_(), weight, bias, scale, total)
        assert not any(getattr(each, "requires_grad", False) for each in results)
        return plain([*results, total])

    assert_identical(outcome(compiled(everything, backend)), outcome(everything))


@on_two_ranks
@every_backend
def test_the_overlapped_operations_with_all_their_options(device, backend):
    buffer = world_buffer(device)

    def everything(x, weights, bias, out):
        ys, gathered = fo.all_gather_gemm(
            x, weights, buffer, dim=1, bias=[bias, None], out=[None, out], return_gathered=True
        )
        return [
            *ys,
            gathered,
            fo.gemm_reduce_scatter(gathered, weights[0], buffer, dim=1, token_counts=[3, 7]),
            fo.gemm_reduce_scatter(x, weights[0], buffer, wire_dtype=torch.float8_e4m3fn),
            fo.gemm_all_reduce(x, weights[1], buffer, method="split", out_dtype=torch.float32),
        ]

    def outcome(function):
        x = fo.quantize(randn(buffer.rank, 2, 5, 64, device=device))
        weights = [fo.quantize(randn(n, n, 64, device=device), "row") for n in (32, 16)]
        out = embedded(torch.zeros(2, 10, 16, device=device, dtype=torch.bfloat16), 8, 8)
        return plain([*function(x, weights, randn(3, 32, device=device), out), out])

    assert_identical(outcome(compiled(everything, backend)), outcome(everything))


@on_two_ranks
@every_backend
def test_changing_token_counts_compile_once(device, backend):
    buffer, counter = world_buffer(device), CompileCounterWithBackend(backend)

    def mlp(x, weight, counts):
        weight = fo.quantize(weight, "128x128")
        hidden = fo.all_gather_gemm(fo.quantize(x, "1x128"), weight, buffer, token_counts=counts)
        hidden = fo.quantize(hidden.relu(), "1x128")
        # On a rank without tokens this sum needs no result, and the calls must run all the same.
        return (
            fo.gemm_reduce_scatter(hidden, weight, buffer, token_counts=counts)
            .float()
            .relu()
            .sum(1)
        )

    function, weight = compiled(mlp, counter, dynamic=True), randn(9, 64, 64, device=device)
    outcomes, frames = [], []
    for counts in ([20, 44], [33, 7], [5, 90], [0, 48]):
        x = randn(dist.get_rank(), counts[dist.get_rank()], 64, device=device)
        outcomes.append([each(x, weight, counts) for each in (function, mlp)])
        frames.append(counter.frame_count)
    buffer.synchronize()
    for outcome in outcomes:
        torch.testing.assert_close(*outcome)
    assert frames[:3] == [1, 1, 1]  # torch.compile specialises on sizes of 0.


@on_two_ranks
@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_refusal_keeps_its_type_and_leaves_the_buffer_usable(device, operation):
    x, buffer = randn(0, 8, 16, device=device), world_buffer(device)
    torch.compiler.reset()
    function = torch.compile(lambda weight: operation(x, weight, buffer), backend="aot_eager")
    with pytest.raises(ValueError, match="x has 16 features"):
        function(x[:, :8])
    assert_identical(function(x), operation(x, x, buffer))
    buffer.synchronize()
