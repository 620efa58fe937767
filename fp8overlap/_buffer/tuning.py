"""Times the strategies of "auto" on the first use of a shape, on all ranks together.

Timing blocks the host until the peers have done their part. A call must not, since a peer may wait
for this rank elsewhere. So the ranks time only if they meet soon, and else the model decides for
now. Once they have met they talk through calls on the buffer itself, so one that dies or is in
another call is reported as it would be anywhere else.
"""

from __future__ import annotations

import functools

import torch

from .. import _settings
from .._errors import PeerError
from .._executor import timing
from .._executor.plan import Plan, Tensors
from .._executor.types import DTYPES
from .._schedule import probe, trials
from .._schedule.memory import Type, ceil_div
from .._schedule.timings import Timed, Trial
from .deadline import wait_until
from .rendezvous import meet
from .transport import Transport, is_capturing
from .user_buffer import open_transports

_ROUNDS, _CALLS, _HEAD_START_MS = 5, 3, 1
_PATTERN_LENGTH = 1 << 16
#: How long a call waits for its earlier work, and then for its peers; and how many calls do so.
_PATIENCE_S, _TRIES = 1.0, 3


def time_strategies(transport: Transport, plan: Plan) -> None:
    """Tries to settle the choices that the plan has left to the model. It is then out of date."""
    timings = transport.topology.timings
    assert timings
    # A capture can wait for nothing, and must not have the choice change under it later.
    capturing = is_capturing(transport.device)
    met = not capturing and _meet(transport, plan)
    for trial in plan.trials:
        workload = trial.workload
        if workload in timings.known:
            continue
        if met:
            timings.known[workload] = _time(transport, plan, trial)
            continue
        timings.misses[workload] += 1
        if capturing or timings.misses[workload] == _TRIES:
            timings.known[workload] = None


def _meet(transport: Transport, plan: Plan) -> bool:
    """Whether all ranks are here, with no earlier work queued that the timing could wait for."""
    link, sockets = transport.link, transport.sockets
    limit_s = min(_PATIENCE_S, sockets.timeout / 4)  # No peer must take this wait for a stall.

    def is_idle() -> bool:
        controls = [each.control for each in list(open_transports)]
        if any(each.in_call and not each.failed for each in controls):
            return False
        return not link or (link.idle() and torch.cuda.current_stream(transport.device).query())

    try:
        return wait_until(is_idle, limit_s) and meet(
            sockets, plan.call, limit_s, transport.raise_if_failed
        )
    except BaseException as error:
        transport.fail(plan.call, error)
        if isinstance(error, PeerError):
            raise PeerError(transport.explain()) from None  # An earlier cause stands.
        raise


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
