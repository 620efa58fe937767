"""Times the strategies of "auto" on the first use of a shape, on all ranks together.

The ranks talk through calls on the buffer itself, so one that is absent, dead or in another call
is reported as it would be anywhere else.
"""

from __future__ import annotations

import functools

import torch

from .. import _settings
from .._executor import timing
from .._executor.plan import Plan, Tensors
from .._executor.types import DTYPES
from .._schedule import probe, trials
from .._schedule.memory import Type, ceil_div
from .._schedule.timings import Timed, Trial
from .transport import Transport, is_capturing

_ROUNDS, _CALLS, _HEAD_START_MS = 5, 3, 1
_PATTERN_LENGTH = 1 << 16


def time_strategies(transport: Transport, plan: Plan) -> None:
    """Settles every choice that the plan has left to the model. It is then out of date."""
    timings = transport.topology.timings
    assert timings
    for trial in plan.schedule.trials:
        if trial.workload not in timings.known:
            # A capture can wait for nothing, and must not have the choice change under it later.
            capturing = is_capturing(transport.device)
            timings.known[trial.workload] = None if capturing else _time(transport, plan, trial)


def _time(transport: Transport, plan: Plan, trial: Trial) -> Timed | None:
    """None if any rank has turned autotuning off, or lacks the memory."""
    topology, device = transport.topology, transport.device
    stand_ins = {method: trials.stand_in(topology, trial, method) for method in trial.estimates}
    tensors = _data(trial, list(stand_ins.values()), device) if _settings.autotunes() else None
    exchange = plan.for_timing(probe.gather(topology))
    if any(transport.largest(exchange, [float(tensors is None)])):
        return None
    assert tensors
    variants = {
        method: functools.partial(transport.run_own, plan.for_timing(each.schedule), tensors)
        for method, each in stand_ins.items()
    }
    found = timing.race(
        variants, _ROUNDS, head_start_ms=_HEAD_START_MS, calls=_CALLS, device=device
    )
    slowest = transport.largest(exchange, [each.us for each in found.values()])
    return Timed(trial, dict(zip(found, slowest, strict=True)))


def _data(trial: Trial, stand_ins: list[trials.StandIn], device: torch.device) -> Tensors | None:
    """Normal values, since a GPU multiplies zeros faster. None if there is no room."""
    type = trial.workload.x.type
    generator = torch.Generator().manual_seed(0)  # The global one is the user's.
    pattern = torch.randn(_PATTERN_LENGTH, generator=generator, device="cpu")
    pattern = pattern.to(DTYPES[Type.E4M3 if type.size == 1 else type]).view(torch.uint8)
    sizes = stand_ins[0].sizes
    try:
        values = pattern.to(device).repeat(ceil_div(sizes["values"], len(pattern)))
        scales = torch.ones(sizes["scales"] // 4, dtype=torch.float32, device=device)
        scratch_bytes = max(each.schedule.scratch_bytes for each in stand_ins)
        torch.empty(scratch_bytes, dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError:
        return None
    return {"values": values, "scales": scales}
