"""Makes ``gemm`` run a given variant of the Hopper kernels, whichever it would have picked."""

import contextlib
import functools
import itertools

from fp8overlap._schedule import builder, costs, steps
from support.operations import replanned

#: Their ids.
KERNELS = {"persistent": 1000, "split-K": 1001}


def variants(kernel, pairing, fast_accum=False):
    if kernel == "split-K":
        tilings = itertools.product([16, 32, 64, 128], [64, 128], range(1, 9))
    else:
        usual = "fast" if fast_accum else "promoted"
        mode = {"128x128": "block", "1x128": "block_rows"}.get(pairing[1], usual)
        tilings = [(128, n, 1) for n in costs.tiles(mode)]
    return [steps.Variant(KERNELS[kernel], *tiling) for tiling in tilings]


def forced(variant):
    if variant is None:
        return contextlib.nullcontext()
    return replanned(builder, "Gemm", functools.partial(steps.Gemm, variant=variant))
