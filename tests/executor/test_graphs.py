import time

import pytest
import torch
from support.operations import (
    OPERATIONS,
    Tally,
    delay,
    exact_product,
    make_operand,
    make_problem,
    methods,
    same_bits,
    split_gathers,
    world_buffer,
)

import fp8overlap as fo

pytestmark = pytest.mark.gpu


def refill(static, value):
    static.data.copy_(value.data)
    static.scale.copy_(value.scale)


@pytest.mark.parametrize(
    "pairing", [("tensor", "tensor"), ("row", "tensor"), ("1x128", "128x128")], ids=str
)
def test_quantize_and_gemm_replay_with_new_values(device, pairing):
    x, weight = (
        make_operand(0, (37, 208), None, device),
        make_operand(1, (144, 208), pairing[1], device),
    )

    def step():
        q = fo.quantize(x, pairing[0])
        return q, fo.gemm(q, weight)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        q, result = step()
    with Tally() as tally:
        for seed in (4, 5, 2):  # The magnitudes fall too, which a stale maximum would miss.
            x.copy_(make_operand(seed, x.shape, None, device))
            graph.replay()
            eager = fo.quantize(x, pairing[0])
            assert same_bits(q.scale, eager.scale)
            tally.close_to(seed, result, exact_product(eager, weight))


@pytest.mark.ranks(4, batch="graphs")
@pytest.mark.parametrize("transport", ["ipc", "host", "collective"])
def test_three_calls_replay_between_eager_calls_while_a_rank_is_late(device, world, transport):
    buffer = world_buffer(device, transport)
    pairings = [("tensor", "tensor"), ("1x128", "128x128"), ("row", "row")]

    def problems(seed, **options):
        return [
            make_problem(operation, buffer, pairing=pairing, seed=seed, **options)
            for operation, pairing in zip(OPERATIONS, pairings, strict=True)
        ]

    static = problems(0)

    def three_calls(method):
        gathering = method if method in methods(buffer, gathers=True) else "split"
        chosen = [gathering, method, method]
        return [each.run(buffer, method=name) for each, name in zip(static, chosen, strict=True)]

    graphs = []
    for method, poll in [("split", True), *((method, False) for method in methods(buffer))]:
        with split_gathers(poll=poll):
            three_calls(method)
            buffer.synchronize()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                results = three_calls(method)
        graphs.append((method, graph, results))

    # The second round's eager calls grow the buffer under the graphs.
    eager_shards = [(5, 208), (1200, 1040), (64, 208)]
    rounds = [(problems(1 + i), problems(5 + i, shard=s)) for i, s in enumerate(eager_shards)]
    with Tally() as tally:
        for index, (replayed, eager) in enumerate(rounds):
            for target, source in zip(static, replayed, strict=True):
                refill(target.x, source.x)
                refill(target.weight, source.weight)
            for turn, (method, graph, results) in enumerate(graphs):
                for result in results:
                    result.fill_(torch.nan)
                is_late = buffer.rank == (index + turn) % world
                if is_late and turn % 2:
                    time.sleep(0.02)
                delay(device, is_late)
                for _ in range(1 + turn % 2):
                    graph.replay()
                for result, problem in zip(results, replayed, strict=True):
                    label = f"round {index}, {method} {problem.operation.__name__}"
                    tally.close_to(label, result, problem.expected)
                problem = eager[turn % 3]
                label = f"round {index}, eager {problem.operation.__name__} after {method}"
                tally.close_to(label, problem.run(buffer), problem.expected)
        buffer.synchronize()


@pytest.mark.ranks(4, batch="graphs")
@pytest.mark.parametrize("wire_dtype", [None, torch.float8_e4m3fn], ids=str)
def test_a_fused_scatter_has_the_same_bits_in_a_graph_that_cuts_its_gemm(device, wire_dtype):
    buffer = world_buffer(device)
    problem = make_problem(fo.gemm_reduce_scatter, buffer, shard=(300, 1040), n=1024)
    options = {"method": methods(buffer)[-1], "wire_dtype": wire_dtype}
    eager = problem.run(buffer, **options)
    buffer.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = problem.run(buffer, **options)
    for _ in range(3):
        graph.replay()
    buffer.synchronize()
    assert same_bits(replayed, eager)
