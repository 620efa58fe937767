"""Row and block scales on GPUs whose GEMMs take only tensor scales.

A few tokens go to the portable kernel, which takes any scales but is only as fast as memory. For
more, the scales are applied by a pass of their own: after an FP8 GEMM, or before a 16-bit one.
"""

from __future__ import annotations

from typing import Literal

from .memory import Operand
from .topology import Topology

Route = Literal["direct", "scale after", "dequantize"]

#: The portable kernel reads the weight again for every 32 tokens. It takes this many where the
#: alternative is a pass over the output, and this many where that is a pass over the weight.
PORTABLE_ROW_TOKENS, PORTABLE_BLOCK_TOKENS = 32, 128
#: The FP8 multiply-adds that a GPU does while it moves a byte, roughly.
_PRODUCTS_PER_BYTE = 250


def choose_route(topology: Topology, x: Operand, weight: Operand) -> Route:
    """On the "direct" route the ``Gemm`` step gets the scales as they are."""
    if topology.hopper or topology.cublas_scales:
        return "direct"
    if {x.scaling, weight.scaling} <= {None, "tensor"}:
        return "direct"
    tokens, n, k = x.data.rows, weight.data.rows, x.data.cols
    if x.scaling == "1x128":
        return "direct" if tokens <= PORTABLE_BLOCK_TOKENS else "dequantize"
    if tokens <= PORTABLE_ROW_TOKENS:
        return "direct"
    # What each adds to an FP8 GEMM's time, in bytes. A 16-bit GEMM takes twice as long.
    after = 4 * tokens * n
    before = 3 * (tokens + n) * k + tokens * n * k // _PRODUCTS_PER_BYTE
    return "scale after" if after <= before else "dequantize"
