"""Ranks that may die: processes that no launcher watches, kept from one test to the next.

torchrun ends all ranks when one dies, which hides what the survivors do. These are forked from a
process that has imported torch and not touched CUDA, so replacing one is cheap.
"""

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fp8overlap as fo
from fp8overlap import _mps
from fp8overlap.testing import init_ranks

LIMIT_S = 90
#: How long the others may go on after one rank's assertion has failed.
AFTER_FAILURE_S = 8

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "fp8overlap", "pytest"])


class Rank(NamedTuple):
    """A scenario's first argument. The default process group is Gloo, and new for each run."""

    rank: int
    world: int
    device: torch.device
    #: For the scenario's own notes. Unlike the group it outlives a rank.
    store: dist.Store

    def meet(self, name, ranks=None):
        self.store.set(f"{name}/{self.rank}", "")
        self.store.wait([f"{name}/{rank}" for rank in ranks or range(self.world)])

    def note(self, name, value):
        self.store.set(name, str(value))

    def read(self, name):
        return self.store.get(name).decode()


def _serve(connection, index, env):
    # RANK would make init_ranks create the process group; Open MPI's name for it does not.
    os.environ.clear()
    os.environ.update(env)
    os.environ.pop("RANK", None)
    os.environ.update(LOCAL_RANK=str(index), OMPI_COMM_WORLD_RANK=str(index))
    os.environ.update(LOCAL_WORLD_SIZE=str(RankPool.MAX_WORLD))
    os.register_at_fork(after_in_child=connection.close)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    fo.configure_gemm(autotune=False)
    gc.freeze()
    device = init_ranks()
    torch.zeros(1, device=device)
    while True:
        try:
            scenario, arguments, rank, world, folder = connection.recv()
        except EOFError:
            return
        with Path(folder, f"stack{rank}").open("w") as stack:
            faulthandler.enable(stack)
            faulthandler.register(signal.SIGUSR1, stack)
            try:
                store = dist.FileStore(f"{folder}/store", -1)
                store.set_timeout(timedelta(seconds=LIMIT_S))
                dist.init_process_group("gloo", store=store, rank=rank, world_size=world)
                me = Rank(rank, world, device, dist.PrefixStore("scenario", store))
                me.meet("started")
                outcome = True, scenario(me, *arguments)
            except BaseException:
                outcome = False, traceback.format_exc()
            connection.send(outcome)
            connection.recv()  # The peers may need this rank's end of the group until all are done.
            dist.destroy_process_group()


class RankPool:
    MAX_WORLD = 4

    def __init__(self, env=lambda index: {}, concurrent=False):
        self._env, self._concurrent = env, concurrent
        self._daemon, self._clients = contextlib.ExitStack(), None
        self._workers = {}

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for index in list(self._workers):
            self._end(index)
        self._daemon.close()
        self._clients = None

    def _environment(self, index):
        if self._concurrent and not self._clients:
            self._clients = self._daemon.enter_context(_mps.daemon(os.environ, self.MAX_WORLD))
        return {**(self._clients or os.environ), **self._env(index)}

    def _end(self, index):
        process, connection = self._workers.pop(index)
        process.kill()
        process.join()
        connection.close()

    def _connection(self, index):
        if index not in self._workers:
            mine, theirs = _context.Pipe()
            arguments = theirs, index, self._environment(index)
            process = _context.Process(target=_serve, args=arguments, daemon=True)
            # Should an import ask whether there is a GPU, this keeps that from starting CUDA.
            with mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
                process.start()
            theirs.close()
            self._workers[index] = process, mine
        return self._workers[index][1]

    def run(self, scenario, *arguments, world=3, dying=(), limit_s=LIMIT_S):
        """Runs ``scenario(me, *arguments)`` on all ranks, and returns the survivors' results."""
        with tempfile.TemporaryDirectory() as folder:
            try:
                for rank in range(world):
                    self._connection(rank).send((scenario, arguments, rank, world, folder))
                results, problems = self._gather(world, dying, limit_s)
                if problems:
                    stacks = [path.read_text() for path in sorted(Path(folder).glob("stack*"))]
                    pytest.fail("\n".join(problems + stacks), pytrace=False)
            except BaseException:
                self.__exit__()
                raise
            for rank in results:
                self._connection(rank).send(None)
        return results

    def _gather(self, world, dying, limit_s):
        running = {self._connection(rank): rank for rank in range(world)}
        results, problems, deadline = {}, [], time.monotonic() + limit_s
        while running and (ready := wait(list(running), deadline - time.monotonic())):
            for connection in ready:
                rank = running.pop(connection)
                try:
                    passed, value = connection.recv()
                except (EOFError, ConnectionResetError):
                    process = self._workers[rank][0]
                    self._end(rank)
                    if rank not in dying:
                        problems.append(f"rank {rank} ended with status {process.exitcode}")
                    continue
                if passed and rank not in dying:
                    results[rank] = value
                else:
                    problems.append(f"rank {rank}: {'survived' if passed else value}")
            if problems:
                deadline = min(deadline, time.monotonic() + AFTER_FAILURE_S)
        for rank in running.values():
            problems.append(f"rank {rank} hangs")
            os.kill(self._workers[rank][0].pid, signal.SIGUSR1)
            time.sleep(0.2)
        return dict(sorted(results.items())), problems


#: For all test files. Its processes start when needed, and end with this one.
pool = RankPool()
#: The same under MPS.
concurrent_pool = RankPool(concurrent=True)
