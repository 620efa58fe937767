"""``launch(concurrent=True)`` and its daemon. A script stands in for MPS's control program."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fp8overlap import _mps, testing
from fp8overlap._buffer.deadline import wait_until

CONTROL = """#!/bin/sh
if [ "$1" = -d ]; then
  echo "start $CUDA_MPS_PIPE_DIRECTORY $CUDA_VISIBLE_DEVICES" >> "$RECORD"
  while [ -e "$HOLD" ]; do sleep 0.01; done
  [ -z "$BROKEN" ] || { echo "$BROKEN"; exit 1; }
else
  echo "$(cat) $CUDA_MPS_PIPE_DIRECTORY" >> "$RECORD"
fi
"""
VARIABLES = ["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "CUDA_DEVICE_MAX_CONNECTIONS"]


class Machine:
    def __init__(self, folder):
        control, self.record = folder / _mps.CONTROL, folder / "record"
        control.write_text(CONTROL)
        control.chmod(0o755)
        self.env = {"PATH": f"{folder}:{os.environ['PATH']}", "RECORD": str(self.record)}

    def lines(self):
        return self.record.read_text().splitlines() if self.record.exists() else []

    def check_stopped(self, within_s=0):
        folder = self.lines()[0].split()[1]
        assert wait_until(lambda: not Path(folder).exists(), within_s)
        assert self.lines()[1:] == [f"quit -t 10 {folder}"]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    for name in (*VARIABLES, "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    return Machine(tmp_path)


def run(machine, code, world=2, timeout=60, **env):
    """Under mpirun, which starts much faster than torchrun."""
    options = {"env": {**machine.env, **env}, "launcher": "mpirun", "timeout": timeout}
    return testing.launch(world, "-c", code, concurrent=True, **options).stdout


def printing(names):
    """In one write, so that the ranks' lines do not mix."""
    return f"import os; print(' '.join(str(os.getenv(each)) for each in {names}) + '\\n', end='')"


@pytest.mark.mpi
def test_the_ranks_get_the_daemon_and_their_share_of_its_gpus(machine):
    names = [*VARIABLES, "CUDA_VISIBLE_DEVICES", "CUDA_MPS_PIPE_DIRECTORY"]
    output = run(machine, printing(names), world=5, CUDA_VISIBLE_DEVICES="2,3")
    _, folder, gpus = machine.lines()[0].split()
    assert gpus == "2,3"
    assert output.splitlines() == [f"25 8 None {folder}"] * 5
    machine.check_stopped()


@pytest.mark.mpi
def test_the_callers_variables_stand(machine):
    code = printing(VARIABLES)
    assert run(machine, code, **dict(zip(VARIABLES, ["20", "1"], strict=True))) == "20 1\n" * 2


@pytest.mark.parametrize(
    ("code", "error"), [("1 / 0", RuntimeError), ("import time; time.sleep(60)", TimeoutError)]
)
@pytest.mark.mpi
def test_the_daemon_stops_if_the_ranks_fail(machine, code, error):
    with pytest.raises(error):
        run(machine, code, timeout=1 if error is TimeoutError else 60)
    machine.check_stopped()


def start_launcher(machine, body, **env):
    """A process that runs ``body`` under a daemon."""
    code = (
        "import os, runpy, signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"daemon = runpy.run_path({_mps.__file__!r})['daemon']\n"
        f"with daemon(os.environ, 2): {body}"
    )
    return subprocess.Popen([sys.executable, "-c", code], env=os.environ | machine.env | env)


def test_the_daemon_stops_if_the_launching_process_is_killed(machine):
    launcher = start_launcher(machine, f"os.kill(os.getpid(), {int(signal.SIGKILL)})")
    assert launcher.wait() == -signal.SIGKILL
    machine.check_stopped(within_s=20)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda each: each.name)
def test_the_daemon_stops_if_its_start_is_interrupted(machine, tmp_path, number):
    """Nobody reads the supervisor's output by the time that the daemon is up."""
    hold = tmp_path / "hold"
    hold.touch()
    launcher = start_launcher(machine, "pass", HOLD=str(hold))
    try:
        assert wait_until(machine.lines, 20)
        launcher.send_signal(number)
        assert launcher.wait(20) == -number
    finally:
        hold.unlink()
    machine.check_stopped(within_s=20)


def test_a_daemon_that_does_not_start_is_quoted(machine):
    with pytest.raises(RuntimeError, match=r"did not start: no licence\. .*concurrent=False"):
        run(machine, "pass", BROKEN="no licence")


@pytest.mark.mpi
def test_ranks_with_a_gpu_each_need_no_daemon(machine):
    assert run(machine, "print(1)", world=1) == "1\n"
    assert not machine.lines()


@pytest.mark.mpi
def test_missing_mps_is_an_error_with_a_gpu_and_a_warning_without(machine, monkeypatch):
    monkeypatch.setattr(_mps, "CONTROL", "no-such-mps-control")
    with pytest.raises(RuntimeError, match=r"needs NVIDIA's MPS.* not on PATH.*concurrent=False"):
        run(machine, "pass")
    with pytest.warns(UserWarning, match="needs NVIDIA's MPS.*the ranks use the CPU"):
        assert run(machine, "print(1)", CUDA_VISIBLE_DEVICES="") == "1\n" * 2
