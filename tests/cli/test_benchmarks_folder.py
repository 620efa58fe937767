"""benchmarks/ still fits `bench`. Only a GPU can run its races."""

import os
import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from fp8overlap.testing import launch

ROOT = Path(__file__).parents[2]


def run_benchmarks(name="benchmarks"):
    """The globals of `python -m benchmarks`, which parses its flags only if named "__main__"."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path, str(ROOT)])
        return runpy.run_module("benchmarks", run_name=name)


def test_it_takes_the_flags_of_bench(monkeypatch, capsys):
    stored = ROOT / "tests/release/files/0.1.0/bench.json"
    monkeypatch.setattr(sys, "argv", ["benchmarks", "--from-json", str(stored)])
    with pytest.raises(SystemExit) as exit:
        run_benchmarks("__main__")
    assert exit.value.code == 0
    assert "speed against scaled_mm" in capsys.readouterr().out


def test_a_missing_library_is_left_out_with_a_note(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao", None)
    notes = []
    assert run_benchmarks()["OtherLibraries"]().layers(torch.nn.Linear(16, 16), notes) == {}
    assert notes == ["torchao is not installed, so it is not timed."]


@pytest.mark.cpu
@pytest.mark.ranks(2)
def test_a_library_that_fails_on_one_rank_is_left_out_on_all():
    def make():
        if dist.get_rank() == 1:
            raise RuntimeError("no multicast\nand a long explanation")
        return {"rival": None}

    notes = []
    assert run_benchmarks()["te"].if_it_runs("A rival", make, notes) == {}
    assert notes == ["A rival does not run here: RuntimeError: no multicast"]


@pytest.mark.mps
def test_pytorchs_own_overlap_joins_the_races():
    flags = "-m benchmarks --shape 512x512x512 --rounds 1 --suite all_gather all_reduce"
    env = {"PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], str(ROOT)])}
    output = launch(2, *flags.split(), env=env, timeout=120, concurrent=True).stdout
    gather, reduce = (line.split() for line in output.splitlines() if line.startswith("us;"))
    assert {"async_tp", "auto"} <= set(gather), output
    assert {"symm_mem_one_shot", "symm_mem_two_shot", "auto"} <= set(reduce), output
