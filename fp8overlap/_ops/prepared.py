"""The one way in which every operation and layer runs, eagerly or as a registered operator.

A *call* is a hashable record of the arguments that are not tensors. Together with the layouts of
its tensors it is the key of a *prepared call*, which holds all that follows from them: the checks
have passed, the results' shapes are known, and the plan is compiled. Running it allocates the
results and binds the tensors to the plan by name.
"""

from __future__ import annotations

from typing import Protocol

from .._buffer.registry import buffer_of
from .._buffer.tuning import time_strategies
from .._buffer.user_buffer import UserBuffer
from .._executor.plan import Plan, Tensors
from .._native import core, has_cublas_scales, is_hopper
from .._schedule.memory import SCRATCH
from .._schedule.steps import Schedule
from .._schedule.topology import Topology
from .arguments import Arguments, Result, check_layout, check_memory
from .cache import RandomEvictionCache


class Call(Protocol):
    @property
    def name(self) -> str:
        """The function, as error messages call it."""

    def results(self, tensors: Tensors) -> dict[str, Result]:
        """Checks shapes, types and devices, and says what to allocate. The tensors may be fake."""

    def plan(self, arguments: Arguments) -> Schedule: ...

    def describe(self, tensors: Tensors) -> str:
        """The arguments that all ranks must agree on, in words."""


#: The capacity is in bytes. It holds 512 token counts of a transformer block on eight ranks.
cache: RandomEvictionCache[Plan] = RandomEvictionCache(capacity=100 << 20)


def run(call: Call, tensors: Tensors, peers: str = "", identity: int = 0) -> None:
    """Runs a call and adds its results to ``tensors``.

    ``peers`` names its ranks, if any. ``identity`` tells them which layer calls, if that is known.
    """
    if not (peers and communicates(call)):
        return _plan_for(call, tensors, None).run(tensors)
    name, buffer = call.name, buffer_of(peers, next(iter(tensors.values())).device)
    with buffer._lock:
        try:
            transport = buffer._begin_call(name)
            try:
                plan = _plan_for(call, tensors, buffer)
                addresses = transport.stage(plan, tensors)
            except BaseException as error:
                if not transport.control.failed:  # Timing the strategies may have failed already.
                    transport.refuse(name, error)
                raise
            transport.run(plan, addresses, tensors.pop(SCRATCH), identity)
        except BaseException as error:
            buffer._end_call(error)
            raise
        return buffer._end_call(None)


def communicates(call: Call) -> bool:
    """A call that names its ranks does, unless it says otherwise."""
    return getattr(call, "communicates", True)


def _plan_for(call: Call, tensors: Tensors, buffer: UserBuffer | None) -> Plan:
    layouts = core.layouts(tensors)
    key = (type(call), call, buffer and (buffer._transport.topology, buffer.device), layouts)
    plan = cache.get(key)
    if plan is None:
        plan = _prepare(call, tensors, buffer)
        if buffer and plan.trials:
            time_strategies(buffer._transport, plan)
            plan = _prepare(call, tensors, buffer)
        if layouts and not plan.trials:  # A later call tries those again.
            cache.put(key, plan, plan.num_bytes)
    return plan


def _prepare(call: Call, tensors: Tensors, buffer: UserBuffer | None) -> Plan:
    name, first = call.name, next(iter(tensors))
    device = tensors[first].device
    if buffer and device != buffer.device:
        raise ValueError(
            f"{name}: {first} is on {device} and the buffer on {buffer.device}. Move it there, or "
            "create a UserBuffer for its device."
        )
    for argument, tensor in tensors.items():
        check_layout(name, argument, tensor)
    results = {key: each for key, each in call.results(tensors).items() if key not in tensors}
    for argument, tensor in tensors.items():
        check_memory(name, argument, tensor)
    if buffer:
        topology = buffer._transport.topology
    else:
        topology = Topology(hopper=is_hopper(device), cublas_scales=has_cublas_scales(device))
    arguments = Arguments(name, topology, tensors, results)
    return Plan(
        name,
        call.plan(arguments),
        device,
        inputs=arguments.aligned_inputs,
        outputs=arguments.aligned_outputs,
        call=call.describe(tensors) if buffer else "",
        copies=list(arguments.copies.items()),
        results=[(key, tuple(r.shape), r.strides, r.dtype) for key, r in results.items()],
    )
