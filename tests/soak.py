"""Many mixed calls with random delays, every one checked. Exits with 1 if any result is wrong.

    torchrun --nproc-per-node 4 tests/soak.py --calls 20000
    python tests/soak.py --concurrent 4 --calls 100000        # starts its ranks under MPS

Two buffers work on a stream each. On GPUs about half of the calls are replays of captured CUDA
graphs, the library replays many of the others itself, and NCCL all-reduces run on a third stream.
"""

import contextlib
import random
import sys
import time
from typing import NamedTuple

import torch
import torch.distributed as dist
from support.operations import TOLERANCE, plan_for_separate_gpus
from support.soaking import make_parser, relaunch
from support.workload import (
    METHODS,
    NUM_VARIANTS,
    OPERATIONS,
    WEIGHT_SCALINGS,
    Call,
    case_for,
    invoke,
    lag,
)

import fp8overlap as fo
from fp8overlap._native import core
from fp8overlap.testing import init_ranks

ROWS = (1, 48, 128, 272)
#: Over all ranks: more than a kernel stores or adds alone, and enough tiles for every SM.
LARGE_ROWS, LARGE_SHARE = 17000, 0.02
CALLS_A_BATCH = 5000
DELAYED_SHARE, MAX_DELAY_MS = 0.05, 2.0
#: A lane repeats a few calls often, so that the library records and replays them.
NUM_FAVOURITES, FAVOURITE_SHARE = 8, 0.6
NUM_GRAPHS, CALLS_A_GRAPH, REPLAY_SHARE, NCCL_SHARE = 12, 8, 0.12, 0.02


class Graph(NamedTuple):
    graph: object
    calls: list
    errors: torch.Tensor


class Lane:
    """A buffer, its stream, and graphs of its calls."""

    def __init__(self, buffer, generator, large_share):
        self.buffer, self._generator, self._large_share = buffer, generator, large_share
        on_gpu = buffer.device.type == "cuda"
        self._stream = torch.cuda.Stream(buffer.device) if on_gpu else None
        self._num_calls = 0
        self._favourites = [self._draw_call() for _ in range(NUM_FAVOURITES)]
        self.graphs = [self._capture() for _ in range(NUM_GRAPHS * on_gpu)]

    def current(self):
        return torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext()

    def _draw_call(self):
        choose, world = self._generator.choice, self.buffer.world_size
        call = Call(choose(OPERATIONS), choose(ROWS), choose([*WEIGHT_SCALINGS]), choose(METHODS))
        if self._generator.random() < self._large_share:
            rows = LARGE_ROWS // (1 if call.operation == "gemm_all_reduce" else world)
            call = call._replace(rows=rows, scaling="tensor")
        return call

    def draw(self):
        """A call and its data, which differ from those of the call before."""
        repeats = self._generator.random() < FAVOURITE_SHARE
        call = self._generator.choice(self._favourites) if repeats else self._draw_call()
        self._num_calls += 1
        return call, case_for(self.buffer, call, self._num_calls % NUM_VARIANTS)

    def check(self, call, case, error):
        """Writes the result's distance from the reference, and leaves NaN in its memory."""
        result = invoke(self.buffer, call, case)
        torch.linalg.vector_norm(result - case.reference, out=error)
        result.fill_(torch.nan)

    def _capture(self):
        graph = torch.cuda.CUDAGraph()
        errors = torch.zeros(CALLS_A_GRAPH, dtype=torch.float64, device=self.buffer.device)
        with self.current():
            calls = [self.draw() for _ in range(CALLS_A_GRAPH)]
            for capturing in (False, True):
                if capturing:
                    graph.capture_begin(capture_error_mode="thread_local")
                for drawn, error in zip(calls, errors, strict=True):
                    self.check(*drawn, error)
            graph.capture_end()
        return Graph(graph, calls, errors)


def run_batch(lanes, count, generator, nccl):
    """At least that many calls. Returns each with its relative error, and NCCL's wrong sums."""
    first = lanes[0].buffer
    device, world = first.device, first.world_size
    errors = torch.full((count + CALLS_A_GRAPH,), torch.nan, dtype=torch.float64, device=device)
    nccl_stream, sums, made = nccl and torch.cuda.Stream(device), [], []
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    while len(made) < count:
        lane = generator.choice(lanes)
        delay_ms = generator.uniform(0, MAX_DELAY_MS) * (generator.random() < DELAYED_SHARE)
        is_late, on_device = generator.randrange(world) == first.rank, generator.random() < 0.5
        with lane.current():
            lag(device, delay_ms * is_late, on_device)
            if lane.graphs and generator.random() < REPLAY_SHARE:
                graph, calls, found = generator.choice(lane.graphs)
                graph.replay()
                errors[len(made) :][:CALLS_A_GRAPH].copy_(found)
            else:
                calls = [lane.draw()]
                lane.check(*calls[0], errors[len(made)])
        made += calls
        if nccl and generator.random() < NCCL_SHARE:
            with torch.cuda.stream(nccl_stream):
                sums.append(torch.full((1024,), first.rank + 1.0, device=device))
                dist.all_reduce(sums[-1], group=nccl)
    for lane in lanes:
        lane.buffer.synchronize()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    pairs = zip(made, errors.tolist(), strict=False)
    wrong_sums = sum(bool((each != world * (world + 1) / 2).any()) for each in sums)
    return [(call, error / case.norm) for (call, case), error in pairs], wrong_sums


def soak(buffers, num_calls, seed, nccl=None, large_share=LARGE_SHARE):
    """Returns the number of wrong results on all ranks, and prints each."""
    generator, started, first = random.Random(seed), time.monotonic(), buffers[0]
    lanes = [Lane(buffer, generator, large_share) for buffer in buffers]
    num_wrong, worst = torch.zeros((), dtype=torch.int64), torch.zeros((), dtype=torch.float64)
    done = 0
    while done < num_calls:
        results, wrong_sums = run_batch(
            lanes, min(CALLS_A_BATCH, num_calls - done), generator, nccl
        )
        num_wrong += wrong_sums
        worst.clamp_(min=max(error for _, error in results))
        for index, (call, error) in enumerate(results, done):
            if not error <= TOLERANCE:
                num_wrong += 1
                print(f"rank {first.rank}, call {index}, {call}: error {error:.3g}", flush=True)
        done += len(results)
        if first.rank == 0:
            print(f"{done} calls, {time.monotonic() - started:.1f} s", flush=True)
    dist.all_reduce(num_wrong)
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    if first.rank == 0:
        print(
            f"{done} calls on {first.world_size} ranks ({first.device.type}, "
            f"{first.transport}): {int(num_wrong)} wrong, largest relative error {worst:.2e}"
        )
        if first.device.type == "cuda":
            print(f"rank 0's own graphs: {core.replay_counts()}")
    return int(num_wrong)


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--timeout", type=float, default=30, help="seconds that make a stall")
    parser.add_argument("--transport", default="auto")
    parser.add_argument("--autotune", action="store_true", help="let timings pick the algorithms")
    arguments = parser.parse_args()
    if arguments.concurrent:
        return relaunch(arguments, least_calls_per_s=200)
    device = init_ranks()
    fo.configure_gemm(autotune=arguments.autotune)
    options = {"device": device, "transport": arguments.transport, "timeout": arguments.timeout}
    with fo.UserBuffer(**options) as first, fo.UserBuffer(**options) as second:
        plan_for_separate_gpus(second)
        nccl = dist.group.WORLD if device.type == "cuda" else None
        if nccl:
            dist.all_reduce(torch.zeros(1, device=device))  # It connects on its first use.
        num_wrong = soak([first, second], arguments.calls, arguments.seed, nccl)
    dist.destroy_process_group()
    return 1 if num_wrong else 0


if __name__ == "__main__":
    sys.exit(main())
