"""Runs a script or module on several local ranks, for this project's tests and for yours.

    result = launch(4, "my_test.py", "--tokens", "512")   # in the test
    device = init_ranks()                                 # first thing in my_test.py

Ranks get a GPU each if there are enough, share the GPUs if not, and use the CPU if there is none.
Ranks that share a GPU take turns on it, unless they are launched with ``concurrent=True``.
"""

from __future__ import annotations

import contextlib
import math
import os
import signal
import subprocess
import sys
import warnings
from collections.abc import Mapping

import torch
import torch.distributed as dist

from . import _mps

__all__ = ["init_ranks", "launch"]

_STOP_S = 10.0


def launch(
    world_size: int,
    *arguments: str | os.PathLike[str],
    timeout: float = 300.0,
    env: Mapping[str, str] | None = None,
    launcher: str = "torchrun",
    check: bool = True,
    concurrent: bool = False,
) -> subprocess.CompletedProcess[str]:
    """Runs ``python ARGUMENTS`` on that many ranks, and returns their joined output as ``stdout``.

    Args:
        world_size: the number of ranks.
        arguments: a script and its arguments, or "-m", a module and its arguments.
        timeout: seconds after which all ranks are stopped, and ``TimeoutError`` is raised.
        env: variables to add to the environment.
        launcher: "torchrun" or "mpirun" (Open MPI).
        check: whether a failure of any rank raises ``RuntimeError``, with the output.
        concurrent: ranks that share a GPU run at the same time, each on its share of the SMs. For
            that it runs a private daemon of NVIDIA's MPS, and raises ``RuntimeError`` without one.
    """
    if launcher == "torchrun":
        command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1"]
        command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        command += [f"--nproc-per-node={world_size}"]
    elif launcher == "mpirun":
        command = ["mpirun", "--oversubscribe", "--bind-to", "none", "-n", str(world_size)]
        command += ["--allow-run-as-root"] * (os.geteuid() == 0) + [sys.executable]
    else:
        raise ValueError(f'launch: launcher is {launcher!r}; use "torchrun" or "mpirun".')
    command += [os.fspath(argument) for argument in arguments]
    environment = {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1", **os.environ, **(env or {})}
    sharing = (
        _sharing(world_size, environment) if concurrent else contextlib.nullcontext(environment)
    )
    with sharing as environment, subprocess.Popen(
        command, env=environment, text=True, errors="replace",
        stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
    ) as process:  # fmt: skip
        try:
            output, _ = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            raise TimeoutError(
                f"launch: the ranks ran for more than {timeout:g} s. They wrote:\n{_stop(process)}"
            ) from None
        except BaseException:
            _stop(process)
            raise
    if check and process.returncode:
        raise RuntimeError(f"launch: exit status {process.returncode}. The ranks wrote:\n{output}")
    return subprocess.CompletedProcess(command, process.returncode, output)


def _sharing(
    world_size: int, environment: dict[str, str]
) -> contextlib.AbstractContextManager[dict[str, str]]:
    """The environment in which the ranks run at the same time."""
    num_gpus, visible = torch.cuda.device_count(), environment.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible != os.environ.get("CUDA_VISIBLE_DEVICES"):
        num_gpus = sum(not each.startswith("-") for each in visible.replace(",", " ").split())
    if world_size <= num_gpus:
        return contextlib.nullcontext(environment)
    if _mps.is_installed(environment):
        return _mps.daemon(environment, math.ceil(world_size / max(num_gpus, 1)))
    missing = f"launch: concurrent=True needs NVIDIA's MPS, and {_mps.CONTROL} is not on PATH."
    if num_gpus:
        raise RuntimeError(
            f"{missing} It comes with the driver's compute utilities; a container needs the "
            '"compute" driver capability. Or pass concurrent=False, and the ranks take turns.'
        )
    warnings.warn(f"{missing} There is no GPU either, so the ranks use the CPU.", stacklevel=3)
    return contextlib.nullcontext(environment)


def _descendants(pid: int) -> list[int]:
    children: list[int] = []
    with contextlib.suppress(OSError):
        for task in os.listdir(f"/proc/{pid}/task"):
            with open(f"/proc/{pid}/task/{task}/children") as listing:
                children += map(int, listing.read().split())
    return [each for child in children for each in (child, *_descendants(child))]


def _stop(process: subprocess.Popen[str]) -> str:
    """Ends the launcher and its ranks, which torchrun starts in process groups of their own."""
    ranks = _descendants(process.pid)
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        return process.communicate(timeout=_STOP_S)[0]
    for pid in (*ranks, process.pid):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    return process.communicate(timeout=_STOP_S)[0]


def _first_of(*names: str, default: int) -> int:
    return next((int(os.environ[name]) for name in names if name in os.environ), default)


def init_ranks(device: str | None = None, backend: str | None = None) -> torch.device:
    """Picks this rank's device and, under torchrun, initialises torch.distributed.

    Under mpirun it only picks the device: use ``mpi4py.MPI.COMM_WORLD`` as the group.

    Args:
        device: "cuda" or "cpu". The default is a GPU if there is one.
        backend: for ``init_process_group``. The default is Gloo, with NCCL for tensors on GPUs.
    """
    local_rank = _first_of("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", default=0)
    local_size = _first_of(
        "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", default=1
    )
    count = torch.cuda.device_count()
    chosen = torch.device(device or ("cuda" if count else "cpu"))
    if chosen.type == "cuda":
        if not count:
            raise RuntimeError(
                'init_ranks: torch sees no GPU. Use "cpu", or run `fp8overlap doctor`.'
            )
        chosen = torch.device("cuda", local_rank % count)
        torch.cuda.set_device(chosen)
        if local_size > count:
            # NCCL refuses two ranks on one GPU, unless they seem to be on different hosts.
            rank = _first_of("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", default=0)
            os.environ.setdefault("NCCL_HOSTID", f"fp8overlap-rank-{rank}")
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            os.environ.setdefault("NCCL_IB_DISABLE", "1")
    if "RANK" in os.environ and not dist.is_initialized():
        dist.init_process_group(
            backend or ("cpu:gloo,cuda:nccl" if chosen.type == "cuda" else "gloo")
        )
    return chosen
