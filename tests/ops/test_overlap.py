import contextlib
import io
import itertools
import os
import runpy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import ROOT
from support.layers import recorded_plans, steps_of
from support.operations import (
    E4M3,
    E5M2,
    FAST_TOLERANCE,
    OPERATIONS,
    OUT_DTYPES,
    PAIRINGS,
    WIRE_TOLERANCE,
    Tally,
    delay,
    embedded,
    exact,
    exact_product,
    make_operand,
    make_problem,
    methods,
    poisoned,
    randn,
    same_bits,
    split_gathers,
    transports,
    world_buffer,
)
from torch.distributed.device_mesh import init_device_mesh

import fp8overlap as fo
from fp8overlap._buffer.shared import SharedTransport
from fp8overlap._schedule.steps import MAIN, Gemm, KernelWaitFlag, StreamWaitFlag

TENSOR, ROW, BLOCK, PLAIN = ("tensor",) * 2, ("row",) * 2, ("1x128", "128x128"), (None, None)
SMALL = {"shard": (5, 144), "n": 24}


def on_ranks(*sizes, gpu_only=()):
    return pytest.mark.ranks(*sizes, gpu_only=gpu_only, batch="operations")


def buffers(device):
    return [world_buffer(device, transport) for transport in transports(device)]


def ways(buffer_list, operation, pairing=TENSOR):
    """Every buffer and method that can serve, with a label."""
    for buffer in buffer_list:
        for method in methods(buffer, pairing, operation is fo.all_gather_gemm):
            yield f"{operation.__name__} {pairing} {buffer.transport} {method}", buffer, method


def sweep(tally, buffer_list, pairings=(TENSOR,), seed=0, **problem_options):
    """All operations and methods into poisoned outputs.

    Two sets of data take turns, so that what a call leaves in a buffer is wrong for the next.
    """
    for operation, pairing in itertools.product(OPERATIONS, pairings):
        problems = itertools.cycle(
            make_problem(operation, buffer_list[0], pairing=pairing, seed=each, **problem_options)
            for each in (2 * seed, 2 * seed + 1)
        )
        for label, buffer, method in ways(buffer_list, operation, pairing):
            problem = next(problems)
            out = poisoned(*problem.expected.shape, device=buffer.device)
            problem.run(buffer, method=method, out=out)
            tally.close_to(f"{label} {problem_options}", out, problem.expected)
    for buffer in buffer_list:
        buffer.synchronize()


@on_ranks(1, 2, 3, 4, gpu_only=[8])
def test_every_transport_method_and_scaling(device):
    with Tally() as tally:
        sweep(tally, buffers(device), PAIRINGS)


@on_ranks(2)
def test_e5m2_operands(device):
    with Tally() as tally:
        for dtypes in [(E5M2, E4M3), (E4M3, E5M2)]:
            sweep(tally, [world_buffer(device)], [TENSOR, BLOCK], dtypes=dtypes, **SMALL)


@on_ranks(2, 4)
def test_token_counts_change_from_call_to_call(device, world):
    fresh = [fo.UserBuffer(device=device, transport=name) for name in transports(device)[:-1]]
    with Tally() as tally:
        for seed, rows in enumerate([256, 64, 256, 512, 1, 272, 0, 3]):
            pairing = [TENSOR, BLOCK, ROW][seed % 3]
            buffer_list = [*fresh, world_buffer(device, "collective")] if world == 2 else fresh[:1]
            sweep(tally, buffer_list, [pairing], seed, shard=(rows, 64), n=128)
    for buffer in fresh:
        buffer.close()


@on_ranks(2)
def test_block_scales_with_few_tokens_and_a_partial_block(device):
    with Tally() as tally:
        for shard in [(1, 192), (3, 576)]:
            sweep(tally, [world_buffer(device)], [BLOCK], shard=shard, n=128)


@on_ranks(2)
def test_no_features(device):
    with Tally() as tally:
        sweep(tally, buffers(device), [ROW], shard=(4, 0), n=16)
        sweep(tally, buffers(device), [BLOCK], shard=(4, 16), n=0)


@on_ranks(3)
def test_bias_output_types_strides_and_fast_accumulation(device):
    bias = 30 * randn(0, 144, device=device)
    with Tally() as tally:
        for operation, dtype in itertools.product(OPERATIONS, OUT_DTYPES):
            problem = make_problem(operation, world_buffer(device), seed=OUT_DTYPES.index(dtype))
            x, weight = embedded(problem.x, 16, 16), embedded(problem.weight, 32, 0)
            for label, buffer, method in ways(buffers(device), operation):
                room = poisoned(len(problem.expected), 160, device=device, dtype=dtype)
                options = {"method": method, "bias": bias, "fast_accum": True}
                out = operation(x, weight, buffer, out=room[:, 8:-8], **options)
                tally.close_to((label, dtype), out, problem.expected + bias, FAST_TOLERANCE)
                tally.untouched((label, dtype), room[:, :8], room[:, -8:])


@on_ranks(1, 2, 3)
@pytest.mark.parametrize(
    ("shard", "dim"), [((2, 16, 64), 1), ((3, 5, 144), -2), ((2, 3, 2, 64), 1), ((2, 3, 64), 0)]
)
def test_any_dimension_keeps_sequence_order(device, shard, dim):
    with Tally() as tally:
        for operation, pairing in itertools.product(OPERATIONS[:2], [TENSOR, BLOCK, PLAIN]):
            problem = make_problem(operation, world_buffer(device), shard, 128, pairing, dim=dim)
            for label, buffer, method in ways([world_buffer(device)], operation, pairing):
                out = poisoned(*problem.expected.shape, device=device)
                assert problem.run(buffer, dim=dim, method=method, out=out) is out
                tally.close_to((label, "out"), out, problem.expected)
                tally.close_to(label, problem.run(buffer, dim=dim, method=method), problem.expected)


@on_ranks(1, 3)
@pytest.mark.parametrize("pairing", [TENSOR, ROW, BLOCK, PLAIN], ids=str)
def test_lists_of_weights_and_the_gathered_operand(device, world, pairing):
    weights = [make_operand(9 + n, (n, 144), pairing[1], device) for n in (136, 8, 40)]
    biases = [None, 9 * randn(0, 8, device=device), 9 * randn(1, 40, device=device)]
    with Tally() as tally:
        for seed, (shape, dim) in enumerate([((5, 144), 0), ((2, 16, 144), 1), ((2, 3, 144), 1)]):
            shards = [make_operand(seed + rank, shape, pairing[0], device) for rank in range(world)]
            whole = torch.cat(list(map(exact, shards)), dim)
            kept = []
            for label, buffer, method in ways(buffers(device), fo.all_gather_gemm, pairing):
                out = poisoned(*whole.shape[:-1], 136, device=device)
                results, gathered = fo.all_gather_gemm(
                    shards[buffer.rank], weights, buffer, dim=dim, method=method, bias=biases,
                    out=[out, None, None], return_gathered=True,
                )  # fmt: skip
                kept.append(((label, shape), [out, *results[1:]], gathered))
            for label, results, gathered in kept:
                tally.equal((label, "gathered"), exact(gathered), whole)
                for result, weight, bias in zip(results, weights, biases, strict=True):
                    tally.close_to(label, result, exact_product(whole, weight, bias))
            reused = fo.gemm(gathered, weights[0])
            tally.close_to((shape, "reused"), reused, exact_product(whole, weights[0]))


@on_ranks(2)
def test_results_do_not_alias_the_buffer(device):
    buffer = world_buffer(device)
    with Tally() as tally:
        for operation in OPERATIONS:
            first, second = (make_problem(operation, buffer, seed=seed) for seed in (0, 1))
            result = first.run(buffer)
            second.run(buffer)
            tally.close_to(operation.__name__, result, first.expected)
        first, second = (make_problem(fo.all_gather_gemm, buffer, seed=seed) for seed in (0, 1))
        _, gathered = first.run(buffer, return_gathered=True)
        second.run(buffer)
        tally.close_to("gathered", exact_product(gathered, first.weight), first.expected)


@on_ranks(2, 4)
def test_fp8_wire(device):
    with Tally() as tally:
        for pairing, n in [(TENSOR, 264), (BLOCK, 128), (PLAIN, 24)]:
            problem = make_problem(
                fo.gemm_reduce_scatter, world_buffer(device), (37, 208), n, pairing
            )
            bias = randn(0, n, device=device)
            for label, buffer, method in ways(buffers(device), fo.gemm_reduce_scatter, pairing):
                result = problem.run(buffer, method=method, wire_dtype=E4M3, bias=bias)
                tally.close_to(label, result, problem.expected + bias, WIRE_TOLERANCE)


@on_ranks(2)
def test_fp8_wire_needs_half_the_buffer(device):
    with fo.UserBuffer(device=device) as buffer:
        problem = make_problem(fo.gemm_reduce_scatter, buffer, (2048, 16), 2048)
        problem.run(buffer, wire_dtype=E4M3)
        narrow = buffer.capacity
        problem.run(buffer)
        assert narrow < 0.65 * buffer.capacity


def gather_over_links_of_two_speeds(buffer):
    """A split gather polls if the link is the slower, and otherwise waits on its two streams."""
    for seed, (rate, polls) in enumerate([(1e-3, True), (1e6, False)] * 2):
        topology = buffer._transport.topology._replace(link_rate=rate, one_queue=False)
        problem = make_problem(fo.all_gather_gemm, buffer, (144, 256), 136, seed=seed)
        out = poisoned(*problem.expected.shape, device=buffer.device)
        delay(buffer.device, buffer.rank == seed % buffer.world_size)
        with mock.patch.object(buffer._transport, "topology", topology), recorded_plans() as plans:
            problem.run(buffer, method="split", out=out)
        with Tally() as tally:
            tally.close_to(rate, out, problem.expected)
        assert {type(step) for step in steps_of(plans[-1], KernelWaitFlag, StreamWaitFlag)} == {
            KernelWaitFlag if polls else StreamWaitFlag
        }
        if topology.hopper:
            assert ({step.stream for step in steps_of(plans[-1], Gemm)} == {MAIN}) == polls


@on_ranks(2, 4)
def test_a_split_gather_waits_in_either_way(device):
    gather_over_links_of_two_speeds(world_buffer(device))


@on_ranks(3)
def test_a_split_gather_on_two_streams_with_every_scaling(device):
    buffer = world_buffer(device)
    with split_gathers(poll=False), Tally() as tally:
        for seed, pairing in enumerate(PAIRINGS):
            problem = make_problem(fo.all_gather_gemm, buffer, pairing=pairing, seed=seed)
            out = poisoned(*problem.expected.shape, device=device)
            delay(device, buffer.rank == seed % 3)
            problem.run(buffer, method="split", out=out)
            tally.close_to(pairing, out, problem.expected)


@on_ranks(2)
def test_a_bias_on_one_rank_only_is_a_disagreement(device):
    x, weight = (make_operand(seed, (32, 64), None, device) for seed in (0, 1))
    bias = torch.ones(32, device=device, dtype=x.dtype) if dist.get_rank() == 0 else None
    for call in (
        lambda buffer: fo.gemm_all_reduce(x, weight, buffer, bias=bias),
        lambda buffer: fo.row_parallel_linear(x, weight, bias, group=buffer),
    ):
        with (
            pytest.raises(fo.PeerError, match=r"disagree.*bias"),
            fo.UserBuffer(device=device, timeout=30) as buffer,
        ):
            call(buffer)


@on_ranks(2)
def test_the_bias_is_added_once(device):
    x = fo.quantize(torch.zeros(32, 64, device=device))
    weight, bias = make_operand(0, (128, 64), "tensor", device), torch.ones(128, device=device)
    with Tally() as tally:
        for operation in OPERATIONS:
            for label, buffer, method in ways(buffers(device), operation):
                result = operation(x, weight, buffer, method=method, bias=bias)
                tally.equal(label, result, torch.ones_like(result))


@on_ranks(2)
def test_one_ranks_nan_reaches_its_rows_on_all_ranks(device):
    values = randn(dist.get_rank(), 4, 64, device=device)
    if dist.get_rank() == 1:
        values[3, 7] = torch.nan
    x, weight = fo.quantize(values, "row"), make_operand(0, (16, 64), "row", device)
    spoilt = dict(zip(OPERATIONS, [[7], [1] * dist.get_rank(), [3]], strict=True))
    with Tally() as tally:
        for operation, rows in spoilt.items():
            wires = [{"wire_dtype": E4M3}] * (operation is fo.gemm_reduce_scatter)
            for (label, buffer, method), wire in itertools.product(
                ways(buffers(device), operation), [{}, *wires]
            ):
                found = operation(x, weight, buffer, method=method, **wire).isnan()
                expected = torch.zeros_like(found)
                expected[rows] = True
                tally.equal((label, wire), found, expected)


@on_ranks(2, 3, 4)
def test_all_reduce_takes_any_row_count_and_gives_all_ranks_the_same_bits(device, world):
    labels, results = [], []
    with Tally() as tally:
        # "auto" takes one step for all but the last.
        for rows, n in [(1, 128), (3, 128), (33, 128), (515, 1032)]:
            problem = make_problem(
                fo.gemm_all_reduce, world_buffer(device), (rows, 64), n, seed=rows
            )
            for label, buffer, method in ways(buffers(device), fo.gemm_all_reduce):
                if rows < 512 or method == "auto":
                    labels.append((label, rows))
                    results.append(problem.run(buffer, method=method, out_dtype=torch.float32))
                    tally.close_to(labels[-1], results[-1], problem.expected)
        mine = torch.cat([result.flatten() for result in results]).cpu()
        first = mine.clone()
        dist.broadcast(first, 0)
    pieces = (each.split([result.numel() for result in results]) for each in (mine, first))
    assert not [label for label, *pair in zip(labels, *pieces, strict=True) if not same_bits(*pair)]


@on_ranks(4)
def test_bits_repeat_whichever_rank_is_late(device):
    with Tally() as tally:
        for operation in OPERATIONS:
            problem = make_problem(operation, world_buffer(device), **SMALL)
            for label, buffer, method in ways(buffers(device), operation):
                first = problem.run(buffer, method=method, out_dtype=torch.float32)
                for late in (1, 2):
                    delay(device, buffer.rank == late)
                    again = problem.run(buffer, method=method, out_dtype=torch.float32)
                    tally.equal((label, late), again, first)


@on_ranks(2)
def test_refusals_come_before_any_communication_and_leave_the_buffer_usable(device):
    gather, scatter, all_reduce = OPERATIONS
    x, weight = (
        make_operand(0, (33, 64), "tensor", device),
        make_operand(1, (128, 64), "row", device),
    )
    plain = [make_operand(0, (32, 64), None, device)] * 2
    other = "cpu" if device.type == "cuda" else "meta"
    elsewhere = [each.to(other) for each in plain]
    refusals = [
        (ValueError, "size 33.*multiple of the 2 ranks", scatter, (x, weight), {}),
        (ValueError, "dim is 1.*other than the last", gather, (x, weight), {"dim": 1}),
        (ValueError, "dim is -3", scatter, (x, weight), {"dim": -3}),
        (ValueError, "method is 'ring'", all_reduce, (x, weight), {"method": "ring"}),
        (ValueError, "wire_dtype is torch.float8_e5m2", scatter, plain, {"wire_dtype": E5M2}),
        (ValueError, '"fused" cannot serve', gather, plain, {"method": "fused"}),
        (ValueError, '"fused" cannot serve', scatter, plain, {"method": "fused"}),
        (ValueError, '"fused" cannot serve', gather, (x, [weight] * 5), {"method": "fused"}),
        (ValueError, f"x is on {other} and the buffer on {device}", gather, elsewhere, {}),
        (ValueError, "weight lists 0 tensors", gather, (x, []), {}),
        (ValueError, "bias must be None or a list", gather, (x, [weight]), {"bias": plain[0][0]}),
        (TypeError, r"weight\[1\] is a plain tensor", gather, (x, [weight, plain[1]]), {}),
        (TypeError, "weight is a list", all_reduce, (x, [weight]), {}),
    ]
    problem = make_problem(all_reduce, world_buffer(device), (33, 64), 128)
    with Tally() as tally:
        for buffer in buffers(device):
            for kind, words, operation, arguments, options in refusals:
                with pytest.raises(kind, match=words):
                    operation(*arguments, buffer, **options)
            tally.close_to(buffer.transport, problem.run(buffer), problem.expected)
            buffer.synchronize()
    with pytest.raises(ValueError, match=r'"fused" cannot serve.*collective'):
        gather(x, weight, world_buffer(device, "collective"), method="fused")
    with pytest.raises(TypeError, match="buffer is a NoneType"):
        gather(x, weight, None)


@on_ranks(2)
def test_the_buffer_holds_at_most_twice_the_gathered_operand(device, world):
    weight = make_operand(0, (8, 2048), "128x128", device)
    x = fo.quantize(randn(0, 1536, 2048, device=device), "1x128")
    for transport in transports(device)[:-1]:
        with fo.UserBuffer(device=device, transport=transport) as buffer:
            for rows in (1024, 1025, 1536):
                shard = fo.QuantizedTensor(x.data[:rows], x.scale[:rows], "1x128")
                for method in ("auto", "split"):  # On a fast link "auto" needs only the mailbox.
                    fo.all_gather_gemm(shard, weight, buffer, method=method)
                assert 1 <= buffer.capacity / (world * shard.data.nbytes) <= 2


@on_ranks(4)
def test_subgroups_and_device_meshes(device):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("across", "along"))
    rank = dist.get_rank()
    three = dist.new_group([1, 2, 3])
    # Each group has data of its own, so a shard from the wrong group shows.
    groups = [
        (mesh["along"], "auto", rank // 2),
        (mesh.get_group("across"), "collective", rank % 2),
    ]
    with Tally() as tally:
        for group, transport, seed in groups + [(three, "host", 0)] * (rank > 0):
            with fo.UserBuffer(group, device=device, transport=transport) as buffer:
                assert buffer.world_size == group.size()
                sweep(tally, [buffer], seed=seed, **SMALL)


@on_ranks(3)
def test_schedules_for_gpus_other_than_hopper(device):
    buffer = world_buffer(device)
    topology = buffer._transport.topology._replace(hopper=False)
    with mock.patch.object(buffer._transport, "topology", topology), Tally() as tally:
        sweep(tally, [buffer], [TENSOR, PLAIN])


@pytest.mark.cpu
@on_ranks(2, 4)
def test_schedules_for_gpus_without_peer_access(device):
    buffer = world_buffer(device, "host")
    topology = buffer._transport.topology._replace(route="staged", link_rate=25.0, stores=False)
    with mock.patch.object(buffer._transport, "topology", topology), Tally() as tally:
        sweep(tally, [buffer], [TENSOR, ROW, BLOCK, PLAIN], **SMALL)


@pytest.mark.gpu
@pytest.mark.ranks(2, batch="spinning")
def test_ranks_that_spin_as_if_each_had_a_gpu(device):
    with (
        mock.patch.object(SharedTransport, "yield_shared_gpu", False),
        fo.UserBuffer(device=device, transport="ipc", timeout=30) as buffer,
        Tally() as tally,
    ):
        sweep(tally, [buffer], [TENSOR, BLOCK, PLAIN])
        sweep(tally, [buffer], [ROW], shard=(1030, 1040), n=520)
        gather_over_links_of_two_speeds(buffer)


@on_ranks(4)
def test_the_pretrained_example_on_tensors_like_its_own(device):
    example = runpy.run_path(str(ROOT / "examples/pretrained_projection.py"))
    shapes = {"x": (51, 144), "weight": (200, 144), "bias": (200,)}
    tensors = {name: randn(len(name), *shape, device="cpu") for name, shape in shapes.items()}
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert example["project"](tensors, world_buffer(device))
    if dist.get_rank() == 0:
        header, _, *rows = printed.getvalue().splitlines()
        assert header.startswith("48 tokens, 144 -> 192 features, 4 ranks")
        assert [0.02 < float(row.split()[1]) < 0.05 for row in rows] == [True] * 3


@on_ranks(2)
@pytest.mark.parametrize("connections", [("8", "8"), ("8", "1")], ids="-".join)
def test_all_ranks_plan_for_one_hardware_queue_if_any_has_only_one(device, connections):
    setting = {"CUDA_DEVICE_MAX_CONNECTIONS": connections[dist.get_rank()]}
    with mock.patch.dict(os.environ, setting):
        buffer = fo.UserBuffer(device=device)
    with buffer, Tally() as tally:
        assert buffer._transport.topology.one_queue == ("1" in connections)
        for operation in OPERATIONS:
            problem = make_problem(operation, buffer, (128, 256), 128)
            for method in methods(buffer, gathers=True):
                tally.close_to(method, problem.run(buffer, method=method), problem.expected)
