"""Under torchrun on two ranks: a buffer on a group that NCCL has split off the world."""

import os

import torch
import torch.distributed as dist

import fp8overlap as fo
from fp8overlap.testing import init_ranks
from support.workload import check_call

rank = os.environ.pop("RANK")  # So that init_ranks leaves the process group to this script.
os.environ["OMPI_COMM_WORLD_RANK"] = rank
device = init_ranks()
dist.init_process_group("nccl", rank=int(rank), world_size=2, device_id=device)
dist.new_group([0])
with fo.UserBuffer(dist.split_group(split_ranks=[[0, 1]]), timeout=20) as buffer:
    check_call(buffer)
print("right", flush=True)
dist.barrier()
torch.cuda.synchronize()
os._exit(0)  # torch's own teardown may hang on such a group.
