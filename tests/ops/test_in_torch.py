"""The operations beside torch's own machinery: the compiler, version counters and lazy negation."""

import pytest
import torch
from support.operations import OPERATIONS, randn

import fp8overlap as fo


@pytest.mark.ranks(2, batch="layers-compiled")
def test_every_operation_runs_inside_a_compiled_function(device):
    with fo.UserBuffer(device=device) as buffer:

        def everything(x, weight):
            x, weight = fo.quantize(x + 1), fo.quantize(weight, "row")
            return [2 * fo.gemm(x, weight), *(2 * each(x, weight, buffer) for each in OPERATIONS)]

        compiled = torch.compile(everything, backend="aot_eager", fullgraph=True)
        cases = [
            (randn(buffer.rank, rows, 64, device=device), randn(7, 32, 64, device=device))
            for rows in (4, 10, 32)
        ]
        results = [[run(*case) for case in cases] for run in (compiled, everything)]
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    "name", ["gemm", "all_gather_gemm", "gemm_reduce_scatter", "gemm_all_reduce"]
)
def test_autograd_notices_that_out_was_overwritten(device, name):
    x, out = randn(0, 16, 16, device=device), randn(1, 16, 16, device=device)
    loss = (x.clone().requires_grad_() * out).sum()
    with fo.UserBuffer(device=device) as buffer:
        buffers = [] if name == "gemm" else [buffer]
        getattr(fo, name)(x, x, *buffers, out=out)
        with torch.inference_mode():  # Its tensors have no version.
            assert torch.equal(getattr(fo, name)(x, x, *buffers, out=torch.empty_like(x)), out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_quantize_reads_a_lazily_negated_view(device, dtype):
    x = torch.randn(4, 16, dtype=dtype, device=device).conj().imag
    assert x.is_neg()
    assert torch.equal(fo.quantize(x).dequantize(), fo.quantize(x.resolve_neg()).dequantize())
