"""Many mixed calls with random delays, every one checked. Exits with 1 if any result is wrong.

torchrun --nproc-per-node 4 tests/soak.py --calls 20000
"""

import argparse
import random
import sys
import time

import torch
import torch.distributed as dist
from support.workload import (
    METHODS,
    OPERATIONS,
    WEIGHT_SCALINGS,
    Call,
    Step,
    run_steps,
    wrong_steps,
)

import fp8overlap as fo
from fp8overlap.testing import init_ranks

ROWS = (1, 48, 128, 272)
CALLS_A_BATCH = 1000
DELAYED_SHARE, MAX_DELAY_MS = 0.05, 2.0
#: Fused calls get less than their share: on a shared GPU a waiting kernel uses up its time slice.
METHOD_WEIGHTS = {"auto": 1, "fused": 2, "split": 4, "sequential": 3}


def random_step(generator, world):
    method = generator.choices(METHODS, [METHOD_WEIGHTS[each] for each in METHODS])[0]
    operation, rows = generator.choice(OPERATIONS), generator.choice(ROWS)
    call = Call(operation, rows, generator.choice(list(WEIGHT_SCALINGS)), method)
    delay_ms = generator.uniform(0, MAX_DELAY_MS) * (generator.random() < DELAYED_SHARE)
    on_device, side_stream = generator.random() < 0.5, generator.random() < 0.1
    return Step(call, generator.randrange(world), delay_ms, on_device, side_stream)


def soak(buffer, num_calls, seed):
    """Returns the number of wrong results on all ranks, and prints each."""
    generator, started = random.Random(seed), time.monotonic()
    num_wrong, worst = torch.zeros((), dtype=torch.int64), torch.zeros((), dtype=torch.float64)
    for first in range(0, num_calls, CALLS_A_BATCH):
        count = min(CALLS_A_BATCH, num_calls - first)
        steps = [random_step(generator, buffer.world_size) for _ in range(count)]
        errors = run_steps(buffer, steps)
        worst.clamp_(min=max(errors))
        for line in wrong_steps(steps, errors):
            num_wrong += 1
            print(f"rank {buffer.rank}, from call {first} on: {line}", flush=True)
        if buffer.rank == 0:
            print(f"{first + count} calls, {time.monotonic() - started:.1f} s", flush=True)
    dist.all_reduce(num_wrong)
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    if buffer.rank == 0:
        print(
            f"{num_calls} calls on {buffer.world_size} ranks ({buffer.device.type}, "
            f"{buffer.transport}): {int(num_wrong)} wrong, largest relative error {worst:.2e}"
        )
    return int(num_wrong)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=20000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--transport", default="auto")
    parser.add_argument("--autotune", action="store_true", help="time cuBLASLt's candidates")
    arguments = parser.parse_args()
    device = init_ranks(backend="gloo")
    fo.configure_gemm(autotune=arguments.autotune)
    with fo.UserBuffer(device=device, transport=arguments.transport, timeout=60) as buffer:
        num_wrong = soak(buffer, arguments.calls, arguments.seed)
    dist.destroy_process_group()
    return 1 if num_wrong else 0


if __name__ == "__main__":
    sys.exit(main())
