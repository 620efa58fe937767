"""Shards of unequal size in the overlapped operations."""

import itertools

import pytest
import torch
import torch.distributed as dist
from support.operations import (
    E4M3,
    PAIRINGS,
    WIRE_TOLERANCE,
    Tally,
    exact,
    exact_product,
    make_operand,
    methods,
    poisoned,
    randn,
    transports,
    world_buffer,
)

import fp8overlap as fo

#: By the number of ranks. They hold empty ranks, single rows, and shards of several tiles.
COUNTS = {
    1: [[5]],
    2: [[0, 9], [145, 16]],
    3: [[7, 0, 6], [1, 300, 128], [0, 0, 0]],
    4: [[0, 0, 33, 0], [130, 1, 0, 17]],
    8: [[3, 0, 129, 16, 0, 0, 40, 1]],
}
TENSOR, BLOCK, PLAIN = ("tensor",) * 2, ("1x128", "128x128"), (None, None)
K, N = 208, 136


def on_ranks(*sizes, gpu_only=()):
    return pytest.mark.ranks(*sizes, gpu_only=gpu_only, batch="token-counts")


def ways(device, pairing, gathers):
    for transport in transports(device):
        buffer = world_buffer(device, transport)
        for method in methods(buffer, pairing, gathers):
            yield buffer, method


def check_gather(tally, device, counts, pairing, before=(), after=()):
    dim, rank = len(before), dist.get_rank()
    shards = [
        make_operand(owner + sum(counts), (*before, count, *after, K), pairing[0], device)
        for owner, count in enumerate(counts)
    ]
    weight, bias = make_operand(50 + rank, (N, K), pairing[1], device), randn(0, N, device=device)
    whole = torch.cat(list(map(exact, shards)), dim)
    expected = exact_product(whole, weight, bias)
    for buffer, method in ways(device, pairing, gathers=True):
        label, out = (
            (counts, pairing, buffer.transport, method),
            poisoned(*expected.shape, device=device),
        )
        _, gathered = fo.all_gather_gemm(
            shards[rank], weight, buffer, dim=dim, method=method, bias=bias, out=out,
            token_counts=counts, return_gathered=True,
        )  # fmt: skip
        tally.close_to(("gather", label), out, expected)
        tally.equal(("gathered", label), exact(gathered), whole)


def check_scatter(tally, device, counts, pairing, before=(), after=(), wire=None):
    dim, rank, shape = len(before), dist.get_rank(), (*before, sum(counts), *after, K)
    ranks = range(len(counts))
    xs = [make_operand(owner + sum(counts), shape, pairing[0], device) for owner in ranks]
    weights = [make_operand(50 + owner, (N, K), pairing[1], device) for owner in ranks]
    bias = randn(0, N, device=device)
    expected = (sum(map(exact_product, xs, weights)) + bias).split(counts, dim)[rank]
    for buffer, method in ways(device, pairing, gathers=False):
        out = poisoned(*expected.shape, device=device)
        fo.gemm_reduce_scatter(
            xs[rank], weights[rank], buffer, dim=dim, method=method, bias=bias, out=out,
            token_counts=counts, wire_dtype=wire,
        )  # fmt: skip
        label = ("scatter", counts, pairing, buffer.transport, method, wire)
        tally.close_to(label, out, expected, *[WIRE_TOLERANCE] * bool(wire))


@on_ranks(1, 2, 3, 4, gpu_only=[8])
def test_every_transport_method_and_scaling(device, world):
    pairings = PAIRINGS if world == 3 else [TENSOR, BLOCK, PLAIN]
    with Tally() as tally:
        for counts, pairing in itertools.product(COUNTS[world], pairings):
            check_gather(tally, device, counts, pairing)
            check_scatter(tally, device, counts, pairing)


@on_ranks(3)
@pytest.mark.parametrize(("before", "after"), [((3,), ()), ((), (2,)), ((2,), (3,))], ids=str)
def test_counts_are_sizes_along_the_dimension(device, before, after):
    with Tally() as tally:
        for counts, pairing in zip(
            [[7, 0, 40], [32, 16, 1], [0, 5, 0]], [TENSOR, BLOCK, PLAIN], strict=True
        ):
            check_gather(tally, device, counts, pairing, before, after)
            check_scatter(tally, device, counts, pairing, before, after)


@on_ranks(3)
def test_fp8_wire(device):
    with Tally() as tally:
        for counts, pairing in zip(COUNTS[3], [BLOCK, TENSOR, PLAIN], strict=True):
            check_scatter(tally, device, counts, pairing, wire=E4M3)


@on_ranks(2)
def test_equal_counts_are_the_default_even_on_one_rank_alone(device):
    x, buffer = randn(0, 8, 16, device=device), world_buffer(device)
    for operation, counts in ((fo.all_gather_gemm, [8, 8]), (fo.gemm_reduce_scatter, (4, 4))):
        given = operation(x, x, buffer, token_counts=counts if buffer.rank else None)
        assert torch.equal(given, operation(x, x, buffer))


@on_ranks(2)
def test_counts_that_contradict_the_input_are_refused(device):
    x, buffer = randn(0, 8, 16, device=device), world_buffer(device)
    gather, scatter = fo.all_gather_gemm, fo.gemm_reduce_scatter
    for kind, words, operation, counts in [
        (
            ValueError,
            r"\[7, 9\], which gives rank \d \d tokens, but its x .* has 8",
            gather,
            [7, 9],
        ),
        (ValueError, r"\[3, 4\], 7 tokens in all, but x .* has 8", scatter, [3, 4]),
        (ValueError, r"\[8\]; .* each of the group's 2 ranks", gather, [8]),
        (ValueError, r"\[\]; .* each of the group's 2 ranks", scatter, []),
        (ValueError, r"\[9, -1\]; .* 0 or more", scatter, [9, -1]),
        (TypeError, r"\[8.0, 8.0\]; .* Python integers", gather, [8.0, 8.0]),
        (TypeError, r"tensor.*tolist", gather, torch.tensor([8, 8])),
        (TypeError, "8; it must be a list", gather, 8),
    ]:
        with pytest.raises(kind, match=f"^{operation.__name__}: token_counts is {words}"):
            operation(x, x, buffer, token_counts=counts)
    assert gather(x, x, buffer).shape == (16, 8)
    buffer.synchronize()


@on_ranks(2)
@pytest.mark.parametrize("operation", [fo.all_gather_gemm, fo.gemm_reduce_scatter])
def test_counts_that_differ_between_ranks_raise_on_all(device, operation):
    for transport in transports(device):
        buffer = fo.UserBuffer(device=device, transport=transport, timeout=30)
        # Each rank's counts fit its own input.
        counts = [[3, 5], [5, 3]][buffer.rank]
        x = randn(0, 3 if operation is fo.all_gather_gemm else 8, 16, device=device)
        with pytest.raises(fo.PeerError, match="the ranks disagree") as caught, buffer:
            operation(x, randn(1, 8, 16, device=device), buffer, token_counts=counts)
        assert all(f"token_counts={each}" in str(caught.value) for each in ([3, 5], [5, 3]))
