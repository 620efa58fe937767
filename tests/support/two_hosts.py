"""One of four ranks, two to a host. test_hosts.py starts them; rank 0 prints what it found."""

import json
import os

import torch
import torch.distributed as dist

import fp8overlap as fo
from fp8overlap._buffer.collective import CollectiveTransport
from fp8overlap._schedule import steps
from fp8overlap.testing import init_ranks
from support.experts import Shape, Sharded
from support.operations import relative_error
from support.workload import METHODS, OPERATIONS, Call, Step, check_call, run_steps, wrong_steps


def refusal_of(transport, device):
    try:
        fo.UserBuffer(device=device, transport=transport).close()
    except RuntimeError as error:
        return str(error)
    return None


def steps_of(buffer, call):
    """The call's GEMMs, exchanges of shards and waits for them, in queue order."""
    letters, agree = [], CollectiveTransport.agree

    def spy(plan, identity):
        sent = set()
        for step in plan.schedule.steps:
            if isinstance(step, steps.RecordEvent) and step.stream == steps.SEND:
                sent.add(step.event)
            elif isinstance(step, steps.WaitEvent) and step.event in sent:
                letters.append("w")
            elif isinstance(step, steps.Exchange) and step.distance:
                letters.append("x")
            elif isinstance(step, steps.Gemm | steps.FusedGemm):
                letters.append("G")
        agree(buffer._transport, plan, identity)

    buffer._transport.agree = spy
    check_call(buffer, call)
    del buffer._transport.agree
    return "".join(letters)


def layer_errors(buffer, device):
    """Of a column and a row layer in a row against the unsharded ones: output, input gradient."""
    torch.manual_seed(0)
    up, down = (torch.nn.Linear(256, 256).to(device, torch.bfloat16) for _ in range(2))
    x = torch.randn(128, 256).to(device, torch.bfloat16).requires_grad_()
    whole = down(up(x))
    whole.square().sum().backward()
    shard = x.detach().chunk(4)[buffer.rank].clone().requires_grad_()
    options = {"group": buffer, "recipe": fo.Recipe(None)}
    y = fo.ColumnParallelLinear.from_linear(up, **options)(shard)
    y = fo.RowParallelLinear.from_linear(down, **options)(y)
    y.square().sum().backward()
    pairs = (y, whole), (shard.grad, x.grad)
    return [
        relative_error(mine, full.detach().double().chunk(4)[buffer.rank]) for mine, full in pairs
    ]


def experts_errors(buffer, device):
    """Of parallel experts against one process: the output and all gradients."""
    problem = Sharded.make(Shape(experts=8), device, counts=[30, 0, 25, 15])
    results, expected = problem.results(problem.layer(group=buffer)), problem.whole.results()
    return [
        relative_error(results[key], each)
        for key, each in problem.own(expected).items()
        if each.numel()
    ]


def main():
    # init_ranks sees one agent's ranks only, and here both agents' share the GPUs.
    os.environ.update(LOCAL_RANK=os.environ["RANK"], LOCAL_WORLD_SIZE="4")
    device = init_ranks(backend="gloo")
    fo.configure_gemm(autotune=False)
    within, _ = dist.new_subgroups(2)
    named = ["host", "ipc"] if device.type == "cuda" else ["host"]
    found = {"refusals": {each: refusal_of(each, device) for each in named}}
    sequence = [
        Step(Call(operation, 48, scaling, method), index, delay_ms=2)
        for operation in OPERATIONS
        for index, method in enumerate(METHODS)
        for scaling in ("tensor", "1x128")
    ]
    with fo.UserBuffer(device=device) as across, fo.UserBuffer(within, device=device) as local:
        found["transports"] = across.transport, local.transport
        found["wrong"] = [
            line
            for buffer in (across, local, across)
            for line in wrong_steps(sequence, run_steps(buffer, sequence))
        ]
        found["steps"] = {each: steps_of(across, Call(each, 1024)) for each in OPERATIONS[:2]}
        found["layer errors"] = layer_errors(across, device) + experts_errors(across, device)
    everyone = [None] * 4
    dist.all_gather_object(everyone, found)
    if dist.get_rank() == 0:
        print("found:", json.dumps(everyone))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
