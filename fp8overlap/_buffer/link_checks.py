"""What a new transport does before its first call: prove its link, try it hard, and time it."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from .._executor import timing
from .._executor.plan import Plan
from .._native import core
from .._schedule import probe
from .._schedule.steps import Schedule
from .._schedule.topology import Topology
from .transport import Transport, together

_NAME = "link test"
#: What all ranks send to one when the link is timed, and the fastest result that is believed.
_TIMED_BYTES, _MAX_RATE = 16 << 20, 2000.0
#: An attempt must give up this often in a row before the sends are blamed, and not a busy host.
_TRIES = 2


class _CapturedPlan(Plan):
    def queue(self, addresses: list[int], stream: int, link: core.Link) -> None:
        self.program.run_captured(addresses, stream, link)


def _exchange(
    transport: Transport,
    planner: Callable[[Topology], Schedule],
    topology: Topology,
    kind: type[Plan] = Plan,
) -> None:
    """Runs one of the probes, and checks its result."""
    rows = torch.arange(topology.world * probe.WIDTH, dtype=torch.float32, device="cpu")
    rows = rows.view(topology.world, -1) + 1
    expected = rows if planner is probe.gather else rows.sum(0, keepdim=True)
    plan = kind(_NAME, planner(topology), transport.device, call=planner.__name__, quiet=True)
    if not torch.equal(transport.exchange(plan, rows[topology.rank], len(expected)), expected):
        raise RuntimeError("the link test delivered wrong data")


def _largest(transport: Transport, check: Callable[[], float | None]) -> float:
    """Runs a check on all ranks, and returns the largest of their results.

    Raises:
        UnavailableError: it failed on a rank. The transport is then unusable.
    """

    def attempt() -> float:
        try:
            return check() or 0
        except BaseException as error:
            transport.fail(_NAME, error)  # Releases the peers that wait for this rank's data.
            raise

    mine = together(transport.sockets, attempt)
    answers = transport.sockets.exchange({"result": mine}, _NAME)
    return float(max([mine, *(answer["result"] for answer in answers.values())]))


def prove(transport: Transport) -> None:
    """Small exchanges that need nothing to run at the same time."""
    _largest(transport, lambda: _exchange_in_each_way(transport))


def _exchange_in_each_way(transport: Transport) -> None:
    topology = transport.topology
    _exchange(transport, probe.gather, topology)
    if topology.route != "collective":
        _exchange(transport, probe.total, topology)


def try_crowded(transport: Transport, known_to_need_sms: bool) -> bool:
    """Runs what real calls run, eagerly and captured. Returns whether the sends need SMs."""

    def gives_up(sends_need_sms: bool, kind: type[Plan]) -> bool:
        def check() -> bool:
            topology = transport.topology._replace(sends_need_sms=sends_need_sms)
            _exchange(transport, probe.crowded_total, topology, kind)
            return transport.link is not None and transport.link.gave_up()

        return bool(_largest(transport, check))

    kinds = (Plan, _CapturedPlan)
    probes: list[tuple[Callable[[Topology], Schedule], type[Plan]]]
    probes = [(probe.gather, _CapturedPlan)]  # A stream waits for its flags.
    probes += [(probe.small_total, kind) for kind in kinds if transport.topology.stores]
    for planner, kind in probes:
        check = functools.partial(_exchange, transport, planner, transport.topology, kind)
        _largest(transport, check)
    need = known_to_need_sms or any(
        all(gives_up(False, kind) for _ in range(_TRIES)) for kind in kinds
    )
    for kind in kinds if need else ():
        gives_up(True, kind)
    return need


def measure_rate(transport: Transport) -> float:
    """The slowest rank's GB/s, from how much longer large sends take than tiny ones."""
    topology, device = transport.topology, transport.device
    row_bytes = probe.WIDTH * 4
    num_rows = _TIMED_BYTES // topology.world // row_bytes
    tensors = {"x": torch.zeros(num_rows, probe.WIDTH, dtype=torch.float32, device=device)}
    variants = {
        str(rows): functools.partial(
            transport.run_own,
            Plan(_NAME, probe.bulk(topology, rows), device, call=f"{rows} rows", quiet=True),
            tensors,
        )
        for rows in (num_rows, 1)
    }

    def extra_us() -> float:
        with transport.temporary_heap():  # The buffer's own would never shrink again.
            large, tiny = timing.race(variants, 3, head_start_ms=1, calls=2, device=device).values()
        transport.raise_if_failed()
        return min(large.readings_us) - min(tiny.readings_us)

    sent_bytes = (topology.world - 1) * num_rows * row_bytes
    return sent_bytes / max(_largest(transport, extra_us) * 1e3, sent_bytes / _MAX_RATE)
