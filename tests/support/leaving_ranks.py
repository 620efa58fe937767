"""Three interpreters that end with their buffers open. test_faults.py starts them."""

import os
import sys

import torch.distributed as dist

import fp8overlap as fo
from fp8overlap.testing import init_ranks
from support.workload import check_call

store, rank = sys.argv[1], int(sys.argv[2])
os.environ.update(LOCAL_RANK=str(rank), OMPI_COMM_WORLD_RANK=str(rank), LOCAL_WORLD_SIZE="3")
device = init_ranks()
dist.init_process_group("gloo", store=dist.FileStore(store, -1), rank=rank, world_size=3)
buffers = []
for peer in (1, 2):
    group = dist.new_group([0, peer])
    for transport in ("auto", "collective") if rank in (0, peer) else ():
        buffers.append(fo.UserBuffer(group, device=device, transport=transport))
        check_call(buffers[-1])
if rank == 2:
    raise ZeroDivisionError("planted")
for buffer in buffers if rank == 0 else ():
    try:
        check_call(buffer)
    except fo.PeerError as error:
        print(error)
