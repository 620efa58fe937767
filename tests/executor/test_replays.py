"""A call that repeats is replayed as a CUDA graph, and nothing but the host's time shows it."""

import contextlib
import threading
from unittest import mock

import pytest
import torch
from support.operations import (
    OPERATIONS,
    TOLERANCE,
    Tally,
    delay,
    make_problem,
    methods,
    randn,
    relative_error,
    same_bits,
    world_buffer,
)

import fp8overlap as fo
from fp8overlap import _settings
from fp8overlap._native import core

pytestmark = pytest.mark.gpu

#: The calls that are queued before the first replay.
WARM_UP = 3


@contextlib.contextmanager
def counting():
    """Starts without graphs. The dict is filled when the block ends."""
    core.forget_replays()
    counts = {}
    yield counts
    counts.update(core.replay_counts())
    assert counts["failed"] == 0


def never_replaying():
    return mock.patch.object(_settings.current, "replay", False)


def new_mlp(device, scaling="tensor", **options):
    torch.manual_seed(0)
    options |= {"recipe": fo.Recipe(scaling), "device": device, "dtype": torch.bfloat16}
    return fo.MLP(256, 1024, norm=torch.nn.RMSNorm(256), residual=True, bias=True, **options)


def train(model, device, seed=0, num_steps=10):
    """Every step has other data. Returns the outputs and the input gradients, on the CPU."""
    optimizer, results = torch.optim.SGD(model.parameters(), lr=1e-3), []
    for step in range(num_steps):
        x = randn(100 * seed + step, 160, 256, device="cpu").mul(1 + step % 3).to(device)
        y = model(x.requires_grad_())
        y.square().sum().mul(1e-2).backward()
        optimizer.step()
        optimizer.zero_grad()
        results += [y.detach().cpu(), x.grad.cpu()]
        del x, y
    return results


def check_training(device, scaling, seed=0, **options):
    def run():
        layers = [new_mlp(device, scaling, **options) for _ in range(3)]
        return train(torch.nn.Sequential(*layers), device, seed)

    with never_replaying(), counting() as queued_counts:
        queued = run()
    with counting() as counts:
        replayed = run()
    assert queued_counts["recorded"] == 0
    assert counts["replayed"] >= 3 * 2 * 3  # Three of the ten steps, in both passes of all layers.
    assert all(each.isfinite().all() for each in queued)
    assert all(map(same_bits, replayed, queued))


@pytest.mark.parametrize("scaling", ["tensor", "delayed", "row", "block", None])
def test_a_training_loop_replays_and_keeps_its_bits(device, scaling):
    check_training(device, scaling)


@pytest.mark.ranks(4, batch="graphs")
@pytest.mark.parametrize("method", ["auto", "split", "fused"])
def test_a_training_loop_on_ranks_replays_and_keeps_its_bits(device, world, method):
    buffer = world_buffer(device)
    check_training(device, "delayed", buffer.rank, group=buffer, method=method)


@pytest.mark.ranks(4, batch="graphs")
@pytest.mark.parametrize("transport", ["ipc", "host"])
def test_replays_mix_with_queued_calls_late_ranks_and_growth(device, world, transport):
    """Rank 1 never replays."""
    with (
        fo.UserBuffer(device=device, transport=transport, timeout=60) as buffer,
        never_replaying() if buffer.rank == 1 else contextlib.nullcontext(),
    ):
        static = [make_problem(operation, buffer) for operation in OPERATIONS]
        others = [[make_problem(o, buffer, seed=seed) for o in OPERATIONS] for seed in (1, 2)]
        large = make_problem(fo.all_gather_gemm, buffer, shard=(3000, 1040))
        outs = [torch.empty_like(each.expected, dtype=torch.bfloat16) for each in static]
        with counting() as counts, Tally() as tally:
            for turn in range(4 * WARM_UP):
                if turn == 2 * WARM_UP:
                    tally.close_to("growth", large.run(buffer), large.expected)
                for problem, values, out in zip(static, others[turn % 2], outs, strict=True):
                    for target, source in zip(problem[1:3], values[1:3], strict=True):
                        target.data.copy_(source.data)
                        target.scale.copy_(source.scale)
                    delay(device, buffer.rank == turn % world and problem is static[0])
                    for method in methods(buffer):
                        problem.run(buffer, method=method, out=out.fill_(torch.nan))
                        tally.close_to((turn, method, problem.operation), out, values.expected)
        assert (counts["replayed"] > 0) == (buffer.rank != 1)
    assert core.replay_counts()["kept_steps"] == 0  # The graphs end with their buffer.


def test_new_addresses_and_token_counts_record_nothing(device):
    model, x = new_mlp(device), randn(0, 100, 256, device=device)
    with torch.no_grad(), counting() as counts:
        kept = [model(x) for _ in range(20)]
        for tokens in range(70, 90):
            model(x[:tokens])
    assert counts["recorded"] == 0
    assert all(same_bits(each, kept[0]) for each in kept)


def repeat(model, x, count=WARM_UP + 2):
    with torch.no_grad():
        return [model(x).cpu() for _ in range(count)][-1]


def test_memory_that_was_freed_and_came_back_gets_a_new_graph(device):
    model, x = new_mlp(device), randn(0, 20000, 256, device=device)
    with counting() as counts:
        results = []
        for _ in range(3):
            torch.cuda.empty_cache()
            results.append(repeat(model, x))
    assert counts["recorded"] >= 3
    assert all(same_bits(each, results[0]) for each in results)


@pytest.mark.ranks(2, env={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
def test_a_graph_copies_from_pages_that_were_mapped_again(device):
    """The scratch starts in a page that stays mapped, so the graph's key does not change."""
    buffer = world_buffer(device)
    problems = [
        make_problem(fo.gemm_reduce_scatter, buffer, (2048, 256), 4096, seed=seed)
        for seed in (0, 1)
    ]
    x, weight = (fo.QuantizedTensor(q.data.clone(), q.scale.clone()) for q in problems[0][1:3])
    out, errors, others = torch.empty_like(problems[0].expected, dtype=torch.bfloat16), [], []
    with counting() as counts:
        for turn in range(4 * WARM_UP):
            problem = problems[turn % 2]
            for target, source in zip((x, weight), problem[1:3], strict=True):
                target.data.copy_(source.data)
                target.scale.copy_(source.scale)
            torch.cuda.empty_cache()
            with torch.cuda.stream(torch.cuda.Stream()):  # This takes the pages that were freed.
                others.append(torch.zeros(20 << 20, dtype=torch.uint8, device=device))
            fo.gemm_reduce_scatter(x, weight, buffer, method="split", out=out)
            errors.append(relative_error(out.cpu(), problem.expected.cpu()))
    assert all(error <= TOLERANCE for error in errors), errors
    assert counts["replayed"] > 0


def test_the_debugging_flag_and_new_algorithms_bypass_a_graph(device, capfd):
    model, x = new_mlp(device), randn(0, 100, 256, device=device)
    with counting() as counts:
        expected = repeat(model, x)
        with fo.debug_alignment():
            assert same_bits(repeat(model, x, 1), expected)
        fo.configure_gemm()
        repeat(model, x, 1)
    assert "step 0" in capfd.readouterr().err
    assert counts["replayed"] == 2


def test_a_users_capture_holds_the_steps_and_not_the_replay(device):
    model, x, stream = new_mlp(device), randn(0, 100, 256, device=device), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.no_grad(), torch.cuda.stream(stream), counting() as counts:
        repeat(model, x)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            for _ in range(WARM_UP + 2):
                y = model(x)
        x.mul_(3)
        graph.replay()
        assert core.replay_counts()["replayed"] == 2
        assert same_bits(y.cpu(), repeat(model, x, 1))
    assert counts["recorded"] == 1


def test_graphs_that_are_not_replayed_spend_a_bounded_budget(device):
    model, x = new_mlp(device), randn(0, 4000, 256, device=device)
    with torch.no_grad(), counting() as counts:
        for start in range(2000):
            for _ in range(WARM_UP):
                model(x[start : start + 64])
    assert 0 < counts["recorded"] < 400


def test_the_graphs_are_bounded_and_idle_ones_make_room(device):
    model, x = new_mlp(device), randn(0, 4000, 256, device=device)
    with torch.no_grad(), counting() as counts:
        num_keys = core.replay_counts()["max_kept_steps"] // 32 + 50
        for start in range(num_keys):
            part = x[start : start + 64]
            for _ in range(30):
                model(part)
    assert counts["recorded"] >= num_keys
    assert counts["kept_steps"] == counts["max_kept_steps"]


def test_other_threads_may_synchronise_while_graphs_are_recorded(device):
    """CUDA refuses that during a capture."""
    model, x = new_mlp(device), randn(0, 4000, 256, device=device)
    errors, done = [], threading.Event()

    def synchronise():
        try:
            while not done.is_set():
                torch.cuda.synchronize(device)
        except RuntimeError as error:
            errors.append(error)

    thread = threading.Thread(target=synchronise)
    thread.start()
    try:
        with counting() as counts:
            for start in range(100):
                repeat(model, x[start : start + 64])
    finally:
        done.set()
        thread.join()
    assert not errors
    assert counts["recorded"] >= 100
