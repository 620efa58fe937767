"""One rank of a launch that conftest.py starts: runs the cases and reports each.

Given a number of ranks after the folder, it forks that many, which then do so.
"""

import faulthandler
import gc
import importlib
import inspect
import json
import os
import pickle
import sys
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from fp8overlap.testing import init_ranks

CASE_TIMEOUT_S = 120
SLOW_CASE_S = 5


def run_cases(folder, cases):
    device = init_ranks()
    rank = dist.get_rank()
    between_cases = dist.new_group(backend="gloo")
    for nodeid, module, name, params in cases:
        test = getattr(importlib.import_module(module), name)
        if "device" in inspect.signature(test).parameters:
            params["device"] = device
        faulthandler.dump_traceback_later(CASE_TIMEOUT_S, exit=True)
        torch.manual_seed(0)
        started, failure = time.monotonic(), None
        try:
            test(**params)
        except (Exception, pytest.fail.Exception):
            failure = traceback.format_exc()
        if rank == 0 and (seconds := time.monotonic() - started) > SLOW_CASE_S:
            print(f"{nodeid} took {seconds:.0f} s")
        with (folder / f"rank{rank}").open("a") as report:
            print(json.dumps([nodeid, rank, failure]), file=report)
        if device.type == "cpu":
            # Later collections then skip all that earlier cases have imported and cached.
            gc.collect()
            gc.freeze()
        dist.barrier(between_cases)
    faulthandler.cancel_dump_traceback_later()
    dist.destroy_process_group()


def run_forked(rank, world, folder, cases):
    """The ranks meet in the store of the torchrun that started their parent."""
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=world, LOCAL_WORLD_SIZE=world
    )
    run_cases(folder, cases)


def main(folder, world=None):
    cases = pickle.loads((folder / "cases").read_bytes())
    if world is None:
        run_cases(folder, cases)
        return
    for module in ["torch._dynamo", "torch.distributed.tensor", *(case[1] for case in cases)]:
        importlib.import_module(module)
    gc.freeze()
    arguments = world, folder, cases
    torch.multiprocessing.start_processes(run_forked, arguments, int(world), start_method="fork")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
