"""Sequences of mixed calls, each checked on the device against an FP64 reference."""

import contextlib
import functools
import time
from collections import Counter
from typing import NamedTuple

import torch

import fp8overlap as fo
from fp8overlap._native import is_hopper
from support.operations import TOLERANCE, exact, operand, randn

OPERATIONS = ("all_gather_gemm", "gemm_reduce_scatter", "gemm_all_reduce")
METHODS = ("auto", "fused", "split", "sequential")
WEIGHT_SCALINGS = {"tensor": "tensor", "row": "row", "1x128": "128x128", None: None}
FEATURES = 256
#: Successive calls of one kind use different data and scales, so a stale shard is a wrong result.
NUM_VARIANTS = 3
CYCLES_A_MS = 1_500_000


class Call(NamedTuple):
    operation: str = "all_gather_gemm"
    #: The rows of a rank's shard, or of all ranks' result for the all-reduce.
    rows: int = 32
    scaling: str | None = "tensor"
    method: str = "split"


class Step(NamedTuple):
    call: Call
    #: This rank, modulo the world, starts late: on its host, or with ``on_device`` on its stream.
    late_rank: int = 0
    delay_ms: float = 0.0
    on_device: bool = False
    side_stream: bool = False


class Case(NamedTuple):
    x: object
    weight: object
    reference: torch.Tensor
    norm: float

    def error_of(self, result):
        return (result - self.reference).norm().item() / self.norm


@functools.lru_cache(512)
def make_case(operation, rows, scaling, variant, rank, world, device):
    """One rank's operands and result. Every rank's data follow from seeds."""
    gathers, scatters = operation == "all_gather_gemm", operation == "gemm_reduce_scatter"

    def x_of(owner):
        values = randn(100 * variant + owner, rows * world**scatters, FEATURES, device=device)
        return operand(values * (1 + (variant + owner) % NUM_VARIANTS / 2), scaling)

    def weight_of(owner):
        values = randn(1000 + 100 * variant + owner, FEATURES, FEATURES, device=device)
        return operand(values, WEIGHT_SCALINGS[scaling])

    shards = [x_of(owner) for owner in range(world)]
    if gathers:
        reference = torch.cat([exact(x) for x in shards]) @ exact(weight_of(rank)).t()
    else:
        reference = sum(exact(x) @ exact(weight_of(owner)).t() for owner, x in enumerate(shards))
        reference = reference.chunk(world)[rank].clone() if scatters else reference
    return Case(shards[rank], weight_of(rank), reference, reference.norm().item())


def case_for(buffer, call, variant=0):
    return make_case(*call[:3], variant, buffer.rank, buffer.world_size, buffer.device)


def invoke(buffer, call, case, **options):
    """Falls back to "split" where the fused kernel cannot serve."""
    method = call.method
    beside_nccl = buffer.transport == "collective" and call.operation == "all_gather_gemm"
    if method == "fused" and (beside_nccl or not call.scaling or not is_hopper(buffer.device)):
        method = "split"
    return getattr(fo, call.operation)(case.x, case.weight, buffer, method=method, **options)


def check_call(buffer, call=Call()):  # noqa: B008
    case = case_for(buffer, call)
    result = invoke(buffer, call, case)
    buffer.synchronize()
    assert case.error_of(result) <= TOLERANCE


def lag(device, delay_ms, on_device=True):
    """Holds this rank back: its host, or on a GPU its current stream."""
    if delay_ms and on_device and device.type == "cuda":
        torch.cuda._sleep(int(delay_ms * CYCLES_A_MS))
    elif delay_ms:
        time.sleep(delay_ms / 1000)


def run_steps(buffer, steps):
    """Returns each step's relative error. The host waits for the device only at the end."""
    device, uses, cases = buffer.device, Counter(), []
    for step in steps:
        uses[step.call[:3]] += 1
        cases.append(case_for(buffer, step.call, uses[step.call[:3]] % NUM_VARIANTS))
    distances = torch.full((len(steps),), torch.nan, dtype=torch.float64, device=device)
    on_gpu = device.type == "cuda"
    side = torch.cuda.Stream(device) if on_gpu else None
    if on_gpu:
        torch.cuda.synchronize(device)
    for index, (step, case) in enumerate(zip(steps, cases, strict=True)):
        with torch.cuda.stream(side) if on_gpu and step.side_stream else contextlib.nullcontext():
            is_late = step.late_rank % buffer.world_size == buffer.rank
            lag(device, step.delay_ms * is_late, step.on_device)
            result = invoke(buffer, step.call, case)
            torch.linalg.vector_norm(result - case.reference, out=distances[index])
    buffer.synchronize()
    if on_gpu:
        torch.cuda.synchronize(device)
    return [distance / case.norm for distance, case in zip(distances.tolist(), cases, strict=True)]


def wrong_steps(steps, errors):
    return [
        f"call {index}, {step}: relative error {error:.3g}"
        for index, (step, error) in enumerate(zip(steps, errors, strict=True))
        if not error <= TOLERANCE
    ]
