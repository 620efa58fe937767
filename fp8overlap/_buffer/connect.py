"""Sets a transport up: compare the ranks, try the candidates in order, and prove the link."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence

import torch

from .._errors import PeerError
from .._native import core, has_cublas_scales, is_hopper
from .._schedule.timings import Timings
from .._schedule.topology import Route, Topology
from .._settings import autotunes, has_one_queue
from . import failures, link_checks
from .collective import CollectiveTransport
from .deadline import wait_until
from .failures import describe_error
from .groups import Record
from .shared import SharedTransport
from .sockets import LastWords, Sockets
from .transport import Transport, UnavailableError, take_turns

TRANSPORTS = ("auto", "ipc", "host", "collective")

#: The usual links in GB/s, for where a measurement is impossible or must not decide.
_NVLINK_RATE, _PCIE_RATE, _NETWORK_RATE = 370.0, 25.0, 40.0
#: The link test gets the timeout and a little more, for loading its kernels, up to a limit.
_LINK_TEST_EXTRA_S, _LINK_TEST_S = 2.0, 20.0


class _CrowdedError(UnavailableError):
    """The link works, but not with kernels and copies side by side."""


def describe_rank(device: torch.device, transport: str, capacity: int) -> Record:
    """What the peers need to know about this rank."""
    record: Record = {
        "device": device.type,
        "transport": transport,
        "capacity": capacity,
        "protocol": core.protocol_version,
        "hopper": is_hopper(device),
        "cublas_scales": has_cublas_scales(device),
        "one_queue": has_one_queue(),
        "autotunes": autotunes(),
        "sms": Topology().num_sms,  # CPU ranks plan as an H100 does.
    }
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        record.update(gpu=str(gpu.uuid), memory=gpu.total_memory, sms=gpu.multi_processor_count)
        record.update(mps=core.is_under_mps(device.index))
        record["atomic_gpus"] = [
            str(torch.cuda.get_device_properties(other).uuid)
            for other in range(torch.cuda.device_count())
            if other == device.index or core.has_native_atomics(device.index, other)
        ]
    return record


def stores_are_atomic(records: Sequence[Record]) -> bool:
    """Whether a store of 16 bytes reaches every peer whole, as the mailboxes' packets must.

    CUDA promises that between two GPUs only if they have native atomics, as NVLink gives them. A
    rank cannot ask about a GPU that it does not see. CPU ranks send no packets.
    """
    on_gpus = [record for record in records if "gpu" in record]
    return all(peer["gpu"] in record["atomic_gpus"] for record in on_gpus for peer in on_gpus)


def connect(sockets: Sockets, device: torch.device) -> Transport:
    """The transport owns the sockets. If there is none, they are closed."""
    record, transport = sockets.records[sockets.rank], None
    try:
        _compare(sockets, record)
        _wait_for_streams(sockets, device)
        transport = _first_that_works(sockets, device, record["transport"])
        capacity = max(each["capacity"] for each in sockets.records)
        transport.check_size(capacity, f"UserBuffer: capacity={capacity}")
        transport.reserve(capacity, "UserBuffer")
    except BaseException as error:
        mine = f"UserBuffer: rank {sockets.rank} raised during set-up: {describe_error(error)}"
        sockets.leave(LastWords(str(error) if isinstance(error, PeerError) else mine, failed=True))
        if transport:
            transport.release()
        sockets.close()
        raise
    return transport


def _compare(sockets: Sockets, mine: Record) -> None:
    for peer, record in enumerate(sockets.records):
        for field in ("protocol", "device", "transport"):
            if record[field] != mine[field]:
                raise PeerError(
                    f"UserBuffer: the ranks disagree: {field} is {mine[field]!r} on rank "
                    f"{sockets.rank} and {record[field]!r} on rank {peer}. Use the same arguments "
                    "and the same release of fp8overlap on all ranks."
                )


def _wait_for_streams(sockets: Sockets, device: torch.device) -> None:
    """The link test has a short timeout, so the ranks' earlier work must not count against it."""
    if device.type != "cuda":
        return
    if not wait_until(torch.cuda.current_stream(device).record_event().query, sockets.timeout):
        raise PeerError(failures.stalled("UserBuffer", [sockets.rank], sockets.timeout))
    sockets.exchange({}, "UserBuffer")


def _first_that_works(sockets: Sockets, device: torch.device, wanted: str) -> Transport:
    candidates = [wanted]
    if wanted == "auto" and not sockets.one_host:
        candidates = ["collective"]
    elif wanted == "auto":
        candidates = (
            ["ipc", "collective", "host"] if device.type == "cuda" else ["host", "collective"]
        )
    reasons, peers_fault = [], False
    ways = [(name, False) for name in candidates]
    while ways:
        name, safe = ways.pop(0)
        try:
            transport = _open(name, safe, sockets, device)
        except UnavailableError as error:
            if isinstance(error, _CrowdedError) and not safe:
                ways.insert(0, (name, True))
                reasons.append(f'transport "{name}" cannot overlap on this machine ({error})')
            else:
                reasons.append(f'transport "{name}" cannot serve ({error})')
            peers_fault = error.peers_fault
            continue
        if reasons and sockets.rank == 0:
            way = f'"{name}" in its safe mode, one step at a time' if safe else f'"{name}"'
            text = f"UserBuffer: {'; '.join(reasons)}. All ranks use {way}, which is slower."
            try:
                warnings.warn(text, RuntimeWarning, stacklevel=4)
            except RuntimeWarning:
                transport.release()
                raise
        return transport
    remedy = "Run `fp8overlap doctor`." if wanted == "auto" else 'Use transport="auto".'
    kind = PeerError if peers_fault else RuntimeError
    raise kind(f"UserBuffer: {'; '.join(reasons)}. {remedy}")


def _open(name: str, safe: bool, sockets: Sockets, device: torch.device) -> Transport:
    if name != "collective" and not sockets.one_host:
        raise UnavailableError("the group spans several hosts")
    route: Route = "direct"
    rate = _NVLINK_RATE
    if name == "collective":
        route, rate = "collective", rate if sockets.one_host else _NETWORK_RATE
    elif name == "host" and device.type == "cuda":
        route, rate = "staged", _PCIE_RATE
    records = sockets.records
    topology = Topology(
        sockets.rank, sockets.world, route, all(each["hopper"] for each in records), rate,
        one_queue=any(each["one_queue"] for each in records),
        num_sms=min(each["sms"] for each in records),
        stores=route == "direct" and sockets.world > 1 and stores_are_atomic(records),
        cublas_scales=all(each["cublas_scales"] for each in records),
    )  # fmt: skip
    transport: Transport
    if name == "collective":
        transport = CollectiveTransport(sockets, device, topology)
    else:
        transport = SharedTransport(name, sockets, device, topology, safe)
    try:
        transport.open()
        transport.control.timeout = min(sockets.timeout + _LINK_TEST_EXTRA_S, _LINK_TEST_S)
        link_checks.prove(transport)
        if device.type == "cuda" and sockets.world > 1:
            _learn_the_machine(transport, safe)
        transport.commit()
    except BaseException:
        transport.release()
        raise
    return transport


def _learn_the_machine(transport: Transport, safe: bool) -> None:
    """Completes the topology. Times mean nothing where ranks take turns, so none are taken."""
    records = transport.sockets.records
    in_turns = take_turns(records)
    if transport.topology.route != "collective":
        try:
            need = link_checks.try_crowded(transport, safe or in_turns)
        except UnavailableError as error:
            raise _CrowdedError(str(error), peers_fault=error.peers_fault) from error.__cause__
        transport.topology = transport.topology._replace(sends_need_sms=need)
    if in_turns:
        return
    if all(each["autotunes"] for each in records):
        rate = link_checks.measure_rate(transport)
        transport.topology = transport.topology._replace(link_rate=rate, timings=Timings())
    elif transport.sockets.one_host and transport.topology.route != "staged":
        # Noise must not change the plans, and so the bits. Host memory is always across PCIe.
        rate = link_checks.measure_rate(transport)
        nearest = min(_NVLINK_RATE, _PCIE_RATE, key=lambda usual: abs(math.log(usual / rate)))
        transport.topology = transport.topology._replace(link_rate=nearest)
