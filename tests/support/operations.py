"""Data and references that several test files use."""

import contextlib
import math
import tempfile
import time
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist

import fp8overlap as fo
from fp8overlap._cli.check.samples import random_matrix
from fp8overlap._ops import prepared
from fp8overlap._schedule import costs

#: Relative error against FP64 on the dequantised operands.
TOLERANCE = 4e-3
FAST_TOLERANCE = 8e-3
WIRE_TOLERANCE = 0.03
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
OUT_DTYPES = [torch.bfloat16, torch.float16, torch.float32]
#: (x's scaling, the weight's). None stands for plain bf16.
PAIRINGS = [
    ("tensor", "tensor"),
    ("tensor", "row"),
    ("row", "tensor"),
    ("row", "row"),
    ("1x128", "128x128"),
    ("1x128", "1x128"),
    (None, None),
]


def randn(seed, *shape, device, dtype=torch.bfloat16):
    """The same values on every rank and device."""
    values = torch.randn(*shape, generator=torch.Generator().manual_seed(seed))
    return values.to(device, dtype)


def operand(values, scaling, dtype=torch.float8_e4m3fn):
    return fo.quantize(values, scaling, dtype=dtype) if scaling else values


def exact(value):
    """An operand's values in FP64."""
    if isinstance(value, fo.QuantizedTensor):
        return value.dequantize(torch.float64)
    return value.detach().double()


def relative_error(result, reference):
    """NaN if the result holds one, which then fails any ``<=``."""
    assert result.shape == reference.shape
    return ((exact(result) - reference).norm() / reference.norm().clamp(min=1e-300)).item()


def poisoned(*shape, device, dtype=torch.bfloat16):
    return torch.full(shape, torch.nan, device=device, dtype=dtype)


def transports(device):
    return ["ipc", "host", "collective"] if device.type == "cuda" else ["host", "collective"]


def make_operand(seed, shape, scaling, device, dtype=E4M3):
    """Magnitudes differ by seed, row and block. It is quantised on the CPU, whatever the device."""
    values = random_matrix(seed, math.prod(shape[:-1]), shape[-1], torch.device("cpu"))
    value = operand((values * 1.3 ** (seed % 5 - 2)).bfloat16().view(shape), scaling, dtype)
    return moved(value, device)


def moved(value, device):
    if isinstance(value, fo.QuantizedTensor):
        return fo.QuantizedTensor(value.data.to(device), value.scale.to(device), value.scaling)
    return value.to(device)


def exact_product(x, weight, bias=None):
    product = exact(x) @ exact(weight).T
    return product if bias is None else product + exact(bias)


def embedded(value, before, after):
    """A matrix as a slice of wider rows, whose other columns are NaN."""
    if isinstance(value, fo.QuantizedTensor):
        return fo.QuantizedTensor(embedded(value.data, before, after), value.scale, value.scaling)
    *leading, cols = value.shape
    wide = poisoned(*leading, before + cols + after, device=value.device).to(value.dtype)
    return wide[..., before : before + cols].copy_(value)


def same_bits(first, second):
    first, second = (each.reshape(-1).contiguous().view(torch.uint8) for each in (first, second))
    return torch.equal(first, second)


class Tally:
    """Compares many results, and reports all that are wrong when the block ends.

    Until then nothing waits for the GPU, and a wrong result does not leave the other ranks alone
    in their next call.
    """

    def __enter__(self):
        self._entries = []
        return self

    def close_to(self, label, result, reference, tolerance=TOLERANCE):
        assert result.shape == reference.shape, label
        error = (result.double() - reference).norm() / reference.norm().clamp(min=1e-300)
        self._entries.append((label, error, tolerance))

    def equal(self, label, result, reference):
        self.close_to(label, result, reference.double(), 0)

    def untouched(self, label, *surroundings):
        """Poisoned memory around a result must still be NaN."""
        written = sum((~each.isnan()).sum() for each in surroundings)
        self._entries.append((f"{label}: elements written outside", written, 0))

    def __exit__(self, kind, error, traceback):
        if kind is None:
            assert self._entries
            found = [(label, error.item(), limit) for label, error, limit in self._entries]
            wrong = [f"{label}: {error:.2e}" for label, error, limit in found if not error <= limit]
            assert not wrong, f"{len(wrong)} of {len(found)} are wrong:\n" + "\n".join(wrong)


_buffers = {}


def world_buffer(device, transport="auto"):
    """A buffer over all ranks that tests share, as one costs seconds to set up on a GPU."""
    key = device, transport
    if key not in _buffers or _buffers[key]._transport.control.failed:
        _buffers[key] = fo.UserBuffer(device=device, transport=transport, timeout=60)
    return _buffers[key]


def plan_for_separate_gpus(buffer):
    """Has it queue attempts ahead of its sends, as ranks with a GPU each do.

    Within one GPU the sends are kernels, so many of those attempts will have to give up.
    """
    buffer._transport.topology = buffer._transport.topology._replace(sends_need_sms=False)


def methods(buffer, pairing=("tensor", "tensor"), gathers=False):
    """The methods that can serve those scalings on a buffer."""
    fuses = buffer._transport.topology.hopper and pairing[1] not in (None, "1x128")
    fuses = fuses and not (gathers and buffer.transport == "collective")
    return ["auto", "split", "sequential"] + ["fused"] * fuses


OPERATIONS = [fo.all_gather_gemm, fo.gemm_reduce_scatter, fo.gemm_all_reduce]


class Problem(NamedTuple):
    """This rank's operands for an overlapped operation, and its result in FP64."""

    operation: object
    x: object
    weight: object
    expected: torch.Tensor

    def run(self, buffer, **options):
        return self.operation(self.x, self.weight, buffer, **options)


def make_problem(
    operation, buffer, shard=(37, 208), n=144, pairing=("tensor", "tensor"), *, dim=0, seed=0,
    dtypes=(E4M3, E4M3),
):  # fmt: skip
    """``shard`` is x's shape, but for a reduce-scatter, whose x has one shard for each rank."""
    world, rank, shape = buffer.world_size, buffer.rank, list(shard)
    if operation is fo.gemm_reduce_scatter:
        shape[dim] *= world
    seeds = range(101 * seed, 101 * seed + world)
    xs = [make_operand(each, shape, pairing[0], "cpu", dtypes[0]) for each in seeds]
    weights = [
        make_operand(each + 52, (n, shape[-1]), pairing[1], "cpu", dtypes[1]) for each in seeds
    ]
    if operation is fo.all_gather_gemm:
        expected = exact_product(torch.cat(list(map(exact, xs)), dim), weights[rank])
    else:
        expected = sum(map(exact_product, xs, weights))
    if operation is fo.gemm_reduce_scatter:
        expected = expected.tensor_split(world, dim)[rank]
    tensors = (moved(each, buffer.device) for each in (xs[rank], weights[rank], expected))
    return Problem(operation, *tensors)


@contextlib.contextmanager
def _planning_with(patch):
    prepared.cache.clear()
    with patch as patched:
        try:
            yield patched
        finally:
            prepared.cache.clear()


@contextlib.contextmanager
def replanned(module, name, replacement):
    """Plans the block's overlapped operations anew, with a function of the planners replaced."""
    with _planning_with(mock.patch.object(module, name, side_effect=replacement)) as patched:
        yield
    assert patched.called


def split_gathers(*, poll):
    """In the block they poll on one stream, or wait on two, whatever their shapes."""
    return _planning_with(mock.patch.object(costs.Problem, "split_polls", poll))


@contextlib.contextmanager
def shared_folder():
    with tempfile.TemporaryDirectory() as own:
        names = [own]
        dist.broadcast_object_list(names, device=torch.device("cpu"))
        yield names[0]
        dist.all_reduce(torch.zeros(1))


def of_all_ranks(tensor):
    everyone = [torch.empty_like(tensor, device="cpu") for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, tensor.cpu())
    return everyone


def delay(device, is_late):
    """Holds this rank back for about 10 ms: its stream on a GPU, its host otherwise."""
    if is_late and device.type == "cuda":
        torch.cuda._sleep(15_000_000)
    elif is_late:
        time.sleep(0.01)
