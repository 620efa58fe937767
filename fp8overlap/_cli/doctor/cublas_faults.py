"""Faults of cuBLASLt that touch FP8 GEMMs, from NVIDIA's release notes up to CUDA 13.4 Update 1.

Versions are cuBLAS's own, not the toolkit's: cuBLAS 13.1.0 came with CUDA 13.0 Update 2.
"""

from __future__ import annotations

import dataclasses

from .libraries import Version


@dataclasses.dataclass(frozen=True)
class Fault:
    since: Version
    fixed: Version
    text: str
    #: What fp8overlap does about it, or else what the user can do.
    answer: str
    avoided: bool = True
    hopper_only: bool = False


FAULTS = (
    Fault(
        (), (12, 8, 4), "gives wrong results with a bias if m or n is 1",
        "fp8overlap avoids that case",
    ),
    Fault(
        (), (12, 9), "has no row or block scales", "fp8overlap has kernels of its own for them",
    ),
    Fault(
        (12, 6, 3), (13, 8), "gives wrong results in algorithm 66 with some splits of K",
        "fp8overlap avoids those splits", hopper_only=True,
    ),
    Fault(
        (), (13, 3),
        "can hang in algorithm 66 when it accumulates, and is wrong there for rows of 2 GiB",
        "fp8overlap avoids those cases", hopper_only=True,
    ),
    Fault(
        (12, 9), (13, 2, 1), "needs scalar scales to be aligned to 16 bytes",
        "fp8overlap aligns them",
    ),
    Fault(
        (), (13, 3), "lets some misaligned matrices through", "fp8overlap checks every matrix",
    ),
    Fault(
        (13, 5), (13, 7), "breaks the capture of a blocking stream when it picks an algorithm",
        "Run each shape once before you capture a CUDA graph", avoided=False,
    ),
)  # fmt: skip
