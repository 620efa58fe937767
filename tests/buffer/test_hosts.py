"""Groups that span machines, simulated by processes on loopback that present as different hosts."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from unittest import mock

import pytest
from support import SUPPORT
from support.rank_pool import pool
from support.sockets import listening_sockets
from support.workload import check_call

import fp8overlap as fo
from fp8overlap._buffer import backends
from fp8overlap.testing import _stop

pytestmark = pytest.mark.xdist_group("hosts")
#: Two bf16 GEMMs in a row, against two that round in other places.
LAYER_TOLERANCE = 1e-2


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    """What each of four ranks found, under two torchrun agents."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    logs = [tmp_path_factory.mktemp("agent") / "log" for _ in range(2)]
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    with contextlib.ExitStack() as stack:
        agents = []
        for node, log in enumerate(logs):
            agent = subprocess.Popen(
                [*command, f"--node-rank={node}", SUPPORT / "two_hosts.py"],
                env={**os.environ, "OMP_NUM_THREADS": "1", "FP8OVERLAP_HOST_ID": f"host{node}"},
                stdout=stack.enter_context(log.open("w")),
                stderr=subprocess.STDOUT,
            )
            stack.callback(lambda agent=agent: agent.poll() is None and _stop(agent))
            agents.append(agent)
        with contextlib.suppress(subprocess.TimeoutExpired):
            all(agent.wait(300) == 0 for agent in agents)
    output = "".join(log.read_text() for log in logs)
    assert [agent.returncode for agent in agents] == [0, 0], output
    return json.loads(re.search("found: (.*)", output)[1])


def test_the_world_picks_collective_and_a_host_keeps_its_fast_transport(found, device):
    fast = "ipc" if device.type == "cuda" else "host"
    assert [each["transports"] for each in found] == [["collective", fast]] * 4


def test_results_are_right_across_and_within_hosts(found):
    assert [each["wrong"] for each in found] == [[]] * 4
    assert all(error <= LAYER_TOLERANCE for each in found for error in each["layer errors"])


def test_exchanges_overlap_gemms(found):
    """x starts an exchange, w waits for exchanges, G is a GEMM."""
    for each in found:
        assert re.match("xxxG+wG", each["steps"]["all_gather_gemm"])
        assert re.match("G+x+G", each["steps"]["gemm_reduce_scatter"])


def test_transports_of_one_host_are_refused_with_the_reason(found):
    for each in found:
        for name, message in each["refusals"].items():
            assert f'"{name}" cannot serve (the group spans several hosts)' in message


def as_own_host(me):
    return mock.patch.dict(os.environ, FP8OVERLAP_HOST_ID=f"host{me.rank}")


def lose_a_host(me):
    with as_own_host(me), fo.UserBuffer(device=me.device) as buffer:
        check_call(buffer)
        me.meet("ready")
        if me.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        started = time.monotonic()
        with pytest.raises(fo.PeerError, match=r"all_gather_gemm\(.*rank 1 died"):
            check_call(buffer)
        assert time.monotonic() - started < 5


@pytest.mark.cpu
def test_a_death_on_another_host_is_named():
    pool.run(lose_a_host, dying=[1])


def watch_listeners(me):
    before, during, create = listening_sockets(), set(), backends.create

    def spy(*arguments):
        during.update(listening_sockets() - before)
        return create(*arguments)

    with as_own_host(me), mock.patch.object(backends, "create", spy):
        buffer = fo.UserBuffer(device=me.device)
    assert [address for address, _ in during] == ["127.0.0.1"] * (me.rank == 0)
    assert not during & listening_sockets()
    buffer.close()
    assert listening_sockets() <= before


@pytest.mark.cpu
def test_the_store_listens_on_one_address_and_only_during_set_up():
    pool.run(watch_listeners)
