"""One rank of a launch that conftest.py starts: runs the cases and reports each."""

import faulthandler
import importlib
import inspect
import json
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


def main(folder):
    device = init_ranks()
    rank = dist.get_rank()
    between_cases = dist.new_group(backend="gloo")
    for nodeid, module, name, params in pickle.loads((folder / "cases").read_bytes()):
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
        dist.barrier(between_cases)
    faulthandler.cancel_dump_traceback_later()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
