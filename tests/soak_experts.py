"""Many calls of ParallelExperts with ever-new routing and token counts, each one checked.

    torchrun --nproc-per-node 4 tests/soak_experts.py --calls 2000
    python tests/soak_experts.py --concurrent 4 --calls 20000        # starts its ranks under MPS

It exits with 1 if a result differs from one process's, or if memory grows in the second half.
"""

import random
import resource
import sys
import time

import torch
import torch.distributed as dist
from support.experts import Mixture, Shape, Sharded
from support.soaking import make_parser, relaunch
from support.workload import lag

import fp8overlap as fo
from fp8overlap._ops import prepared
from fp8overlap.testing import init_ranks

SHAPE = Shape(tokens=8 * 400, top_k=4, experts=16, hidden=512, ffn=64)
#: Each rank rounds its partial sums to bf16. A few tokens may also take another kernel.
TOLERANCE = 0.02
#: Most token counts come back, as in a real job. The others are new, and have to be planned.
NUM_USUAL_COUNTS, NEW_SHARE = 6, 0.05
DELAYED_SHARE, MAX_DELAY_MS = 0.03, 2.0
#: The cache of plans is bounded. A small one is full in the first half, so that growth shows.
CACHE_BYTES, HOST_GROWTH_BYTES = 20 << 20, 32 << 20


def draw_counts(generator, world):
    most = SHAPE.tokens // 8
    return [generator.choice([0, 1, generator.randrange(most), most]) for _ in range(world)]


def draw_problem(everything, counts, generator, routing):
    """Some experts are far more popular than others, and some choices name none."""
    total, device = sum(counts), everything.x.device
    scores = torch.randn(total + 1, SHAPE.experts + 1, generator=routing, device=device)
    ids = (scores[1:] + generator.choice([0, 1, 10]) * scores[0]).topk(SHAPE.top_k).indices
    x, weights, grad = (
        each[:total] for each in (everything.x, everything.weights, everything.grad)
    )
    whole = everything._replace(x=x, ids=ids, weights=weights, grad=grad)
    return Sharded(whole, generator.random() < 0.8, counts)


def memory(device):
    """The bytes that the host has taken, and those of the buffer and of live tensors."""
    on_device = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    return host, on_device + fo.shared_buffer(device=device).capacity


def soak(device, num_calls, seed):
    """Returns the number of faults on all ranks. A step's two passes count as two calls."""
    generator, routing = random.Random(seed), torch.Generator(device).manual_seed(seed)
    world, everything = dist.get_world_size(), Mixture.make(SHAPE, device)
    usual = [draw_counts(generator, world) for _ in range(NUM_USUAL_COUNTS)]
    usual.append([SHAPE.tokens // 8] * world)
    layer = Sharded(everything, True, None).layer(dtensor=False)
    errors, marks = torch.zeros(num_calls // 2, device=device), []
    for step in range(len(errors)):
        is_new = generator.random() < NEW_SHARE
        counts = draw_counts(generator, world) if is_new else generator.choice(usual)
        problem = draw_problem(everything, counts, generator, routing)
        layer.sequence_parallel = problem.sequence_parallel
        layer.method = generator.choice(["auto", "auto", "split"])
        delay_ms = generator.uniform(0, MAX_DELAY_MS) * (generator.random() < DELAYED_SHARE)
        lag(device, delay_ms * (generator.randrange(world) == dist.get_rank()), step % 2)
        pairs = problem.results(layer), problem.own(problem.whole.results())
        results, expected = ([*map(each.get, pairs[1])] for each in pairs)
        norms = (
            torch._foreach_norm(each) for each in (torch._foreach_sub(results, expected), expected)
        )
        distances, sizes = (torch.stack(each) for each in norms)
        errors[step] = (distances / sizes.clamp(min=1e-20)).max()
        if step + 1 in (len(errors) // 2, len(errors)):
            del problem, pairs, results, expected
            layer.zero_grad()
            marks.append(memory(device))
    fo.shared_buffer(device=device).synchronize()
    host_growth, device_growth = (late - early for early, late in zip(*marks, strict=True))
    faults = int((~(errors <= TOLERANCE)).sum())
    faults += host_growth > HOST_GROWTH_BYTES or device_growth > 0
    print(
        f"rank {dist.get_rank()}: {num_calls} calls, largest error {errors.max():.2e}, {faults} "
        f"faults; growth of {host_growth} bytes on the host and {device_growth} on the device"
    )
    dist.all_reduce(total := torch.tensor(faults))
    return int(total)


def main():
    arguments = make_parser(__doc__).parse_args()
    if arguments.concurrent:
        return relaunch(arguments, least_calls_per_s=50)
    device, started = init_ranks(), time.monotonic()
    prepared.cache.capacity = CACHE_BYTES
    num_faults = soak(device, arguments.calls, arguments.seed)
    print(f"{time.monotonic() - started:.0f} s")
    dist.destroy_process_group()
    return 1 if num_faults else 0


if __name__ == "__main__":
    sys.exit(main())
