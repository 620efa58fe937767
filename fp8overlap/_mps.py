"""A private daemon of NVIDIA's Multi-Process Service, under which processes share a GPU at once."""

from __future__ import annotations

import contextlib
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

CONTROL = "nvidia-cuda-mps-control"
#: Starts the daemon, and stops it when its own input closes: also if its parent is killed.
_SUPERVISOR = f"""
trap : PIPE
if {CONTROL} -d </dev/null >"$1/start.log" 2>&1; then
  echo started 2>/dev/null
  read -r _
  echo "quit -t 10" | {CONTROL} >/dev/null 2>&1
else
  cat "$1/start.log"
fi
rm -rf "$1"
"""


def is_installed(environment: Mapping[str, str]) -> bool:
    return shutil.which(CONTROL, path=environment.get("PATH")) is not None


@contextlib.contextmanager
def daemon(environment: Mapping[str, str], clients_per_gpu: int) -> Iterator[dict[str, str]]:
    """Yields the clients' environment, which gives each its share of a GPU's SMs.

    It changes no setting of a GPU, and no other process finds the daemon.
    """
    folder = Path(tempfile.mkdtemp(prefix="fp8overlap-mps-"))
    clients = {
        **environment,
        "CUDA_MPS_PIPE_DIRECTORY": str(folder),
        "CUDA_MPS_LOG_DIRECTORY": str(folder),
    }
    # A limit in the daemon's own environment would hold for all clients.
    server = {k: v for k, v in clients.items() if k != "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"}
    with subprocess.Popen(
        ["/bin/sh", "-c", _SUPERVISOR, "sh", folder], env=server, text=True,
        stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True,
    ) as supervisor:  # fmt: skip
        assert supervisor.stdout
        if (first := supervisor.stdout.readline()) != "started\n":
            output = (first + supervisor.stdout.read()).strip()
            raise RuntimeError(
                f"launch: the MPS daemon did not start: {output or 'it printed nothing'}. "
                f"Check that `{CONTROL} -d` works here, or pass concurrent=False."
            )
        # The daemon shows its clients only its own GPUs, numbered from 0.
        clients.pop("CUDA_VISIBLE_DEVICES", None)
        # Shares are powers of two: with many others, cuBLAS 13.1 gives wrong results.
        num_shares = 1 << (clients_per_gpu - 1).bit_length()
        clients.setdefault("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", str(100 // num_shares))
        # A process with a GPU of its own has eight hardware queues; MPS would give it fewer.
        clients.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "8")
        try:
            yield clients
        finally:
            supervisor.communicate("stop\n")  # A forked child may hold the pipe open.
