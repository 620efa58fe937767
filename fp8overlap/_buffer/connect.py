"""Sets a transport up: compare the ranks, try the candidates in order, and prove the link."""

from __future__ import annotations

import warnings

import torch

from .._errors import PeerError
from .._executor.plan import Plan
from .._native import core, is_hopper
from .._schedule import probe
from .._schedule.memory import SCRATCH
from .._schedule.topology import Route, Topology
from .._settings import has_one_queue
from .collective import CollectiveTransport
from .failures import describe_error
from .groups import Record
from .shared import SharedTransport
from .sockets import LastWords, Sockets
from .transport import Transport, UnavailableError, together

TRANSPORTS = ("auto", "ipc", "host", "collective")

#: What the planners assume, in GB/s. GPUs of compute capability 9 and 10 have NVLink.
_NVLINK_RATE, _PCIE_RATE, _NETWORK_RATE = 370.0, 25.0, 40.0
#: The link test gets the timeout and a little more, for loading its kernels, up to a limit.
_LINK_TEST_EXTRA_S, _LINK_TEST_S = 2.0, 20.0


def describe_rank(device: torch.device, transport: str, capacity: int) -> Record:
    """What the peers need to know about this rank."""
    record: Record = {
        "device": device.type,
        "transport": transport,
        "capacity": capacity,
        "protocol": core.protocol_version,
        "hopper": is_hopper(device),
        "nvlink": True,
        "one_queue": has_one_queue(),
    }
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        record.update(gpu=str(gpu.uuid), memory=gpu.total_memory, nvlink=gpu.major in (9, 10))
    return record


def connect(sockets: Sockets, device: torch.device) -> Transport:
    """The transport owns the sockets. If there is none, they are closed."""
    record, transport = sockets.records[sockets.rank], None
    try:
        _compare(sockets, record)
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


def _first_that_works(sockets: Sockets, device: torch.device, wanted: str) -> Transport:
    candidates = [wanted]
    if wanted == "auto" and not sockets.one_host:
        candidates = ["collective"]
    elif wanted == "auto":
        candidates = (
            ["ipc", "collective", "host"] if device.type == "cuda" else ["host", "collective"]
        )
    reasons, peers_fault = [], False
    for name in candidates:
        try:
            transport = _open(name, sockets, device)
        except UnavailableError as error:
            reasons.append(f'transport "{name}" cannot serve ({error})')
            peers_fault = error.peers_fault
            continue
        if reasons and sockets.rank == 0:
            text = f'UserBuffer: {"; ".join(reasons)}. All ranks use "{name}", which is slower.'
            try:
                warnings.warn(text, RuntimeWarning, stacklevel=4)
            except RuntimeWarning:
                transport.release()
                raise
        return transport
    remedy = "Run `fp8overlap doctor`." if wanted == "auto" else 'Use transport="auto".'
    kind = PeerError if peers_fault else RuntimeError
    raise kind(f"UserBuffer: {'; '.join(reasons)}. {remedy}")


def _open(name: str, sockets: Sockets, device: torch.device) -> Transport:
    if name != "collective" and not sockets.one_host:
        raise UnavailableError("the group spans several hosts")
    route: Route = "direct"
    rate = _NVLINK_RATE if all(each["nvlink"] for each in sockets.records) else _PCIE_RATE
    if name == "collective":
        route, rate = "collective", rate if sockets.one_host else _NETWORK_RATE
    elif name == "host" and device.type == "cuda":
        route, rate = "staged", _PCIE_RATE
    hopper = all(each["hopper"] for each in sockets.records)
    one_queue = any(each["one_queue"] for each in sockets.records)
    topology = Topology(sockets.rank, sockets.world, route, hopper, rate, one_queue)
    transport: Transport
    if name == "collective":
        transport = CollectiveTransport(sockets, device, topology)
    else:
        transport = SharedTransport(name, sockets, device, topology)
    try:
        transport.open()
        transport.control.timeout = min(sockets.timeout + _LINK_TEST_EXTRA_S, _LINK_TEST_S)
        together(sockets, lambda: _test_link(transport))
        transport.commit()
    except BaseException:
        transport.release()
        raise
    return transport


def _test_link(transport: Transport) -> None:
    try:
        _prove_link(transport)
    except BaseException as error:
        transport.fail("link test", error)  # Releases the peers that wait for this rank's data.
        raise


def _prove_link(transport: Transport) -> None:
    topology, device = transport.topology, transport.device
    rows = torch.arange(topology.world * probe.WIDTH, dtype=torch.float32, device="cpu")
    rows = rows.view(topology.world, -1) + 1
    trials = [(probe.gather, rows)]
    if topology.route != "collective":
        trials.append((probe.total, rows.sum(0, keepdim=True)))
    for planner, expected in trials:
        plan = Plan("link test", planner(topology), device, call=planner.__name__)
        out = torch.zeros_like(expected, device=device)
        tensors = {"x": rows[topology.rank].to(device), "out": out}
        try:
            transport.run(plan, transport.stage(plan, tensors), tensors[SCRATCH])
        finally:
            transport.drain()
        transport.raise_if_failed()
        if not torch.equal(out.cpu(), expected):
            raise RuntimeError("the link test delivered wrong data")
