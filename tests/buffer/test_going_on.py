"""The manual's loop for going on after a failure, run as it is printed.

This file is also the script that the test starts, and starts again.
"""

import re
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fp8overlap as fo
from fp8overlap.testing import init_ranks, launch

MANUAL = Path(__file__).parents[2] / "docs" / "troubleshooting.md"
#: Rank 1 runs out of memory in these batches: ahead of the head's collective, in which rank 0 then
#: waits; and between backward and the optimiser's step, which rank 0 then applies.
FAILS_IN_HEAD, FAILS_BEFORE_STEP, NUM_BATCHES = 1, 3, 6


def printed_loop():
    section = MANUAL.read_text().partition("## Going on after a failure")[2]
    return re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]


def new_model_and_optimizer(device):
    """Its head is sharded, and communicates through PyTorch."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Replicate, parallel

    from fp8overlap.integrations.dtensor import ColwiseParallel, RowwiseParallel

    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(32, 32, device=device) for _ in range(3)))
    head = parallel.ColwiseParallel(output_layouts=Replicate())
    mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)
    parallel.parallelize_module(
        model, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel(), "2": head}
    )
    return model, torch.optim.AdamW(model.parameters(), lr=0.01)


def main(folder):
    device, current = init_ranks(), None

    def loss_of(model, batch):
        nonlocal current
        current = batch
        x = torch.randn(8, 32, generator=torch.Generator().manual_seed(batch))
        return model(x.to(device)).square().sum()

    def fail_in(batch):
        def hook(*arguments):
            if (current, dist.get_rank()) == (batch, 1):
                raise torch.OutOfMemoryError("planted")

        return hook

    model, optimizer = new_model_and_optimizer(device)
    model[2].register_forward_pre_hook(fail_in(FAILS_IN_HEAD))
    optimizer.register_step_pre_hook(fail_in(FAILS_BEFORE_STEP))
    given = {"model": model, "optimizer": optimizer, "loss_of": loss_of, "folder": folder}
    given |= {"batches": range(NUM_BATCHES), "steps_per_checkpoint": 2, "group": None}
    exec(printed_loop(), {"torch": torch, "fo": fo, **given})

    twin, twins_optimizer = new_model_and_optimizer(device)
    for batch in sorted({*range(NUM_BATCHES)} - {FAILS_IN_HEAD, FAILS_BEFORE_STEP}):
        loss_of(twin, batch).backward()
        twins_optimizer.step()
        twins_optimizer.zero_grad()
    pairs = zip(model.parameters(), twin.parameters(), strict=True)
    same = all(torch.equal(each.to_local(), other.to_local()) for each, other in pairs)
    (folder / f"rank{dist.get_rank()}").write_text(f"same weights: {same}")
    dist.destroy_process_group()


@pytest.mark.cpu
def test_all_ranks_end_with_the_weights_of_a_run_without_the_failed_batches(tmp_path):
    runs = [launch(2, __file__, tmp_path, check=False, timeout=120) for _ in range(3)]
    assert [run.returncode for run in runs] == [1, 1, 0], runs[-1].stdout
    assert all("OutOfMemoryError: planted" in run.stdout for run in runs[:2])
    assert not any("SIGABRT" in run.stdout for run in runs), runs
    assert {path.name for path in tmp_path.glob("skip-*")} == {"skip-1", "skip-3"}
    assert [(tmp_path / f"rank{rank}").read_text() for rank in (0, 1)] == ["same weights: True"] * 2


if __name__ == "__main__":
    main(Path(sys.argv[1]))
