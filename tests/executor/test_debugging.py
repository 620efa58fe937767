import contextlib
import io
import os
import re
import subprocess
import sys

import pytest
import torch
from support.operations import (
    OPERATIONS,
    TOLERANCE,
    Tally,
    embedded,
    exact_product,
    make_operand,
    make_problem,
    methods,
    relative_error,
    transports,
    world_buffer,
)

import fp8overlap as fo
from fp8overlap import _settings
from fp8overlap._cli import main
from fp8overlap._executor.plan import Plan
from fp8overlap._schedule.memory import Operand, Type, View
from fp8overlap._schedule.steps import MAIN, Amax, AmaxJob, Schedule

ONE_GEMM = ["--operation", "gemm", "--scaling", "row", "--shape", "5x16x32", "--iterations", "1"]


def python(*arguments, **variables):
    return subprocess.run(
        [sys.executable, *arguments], env={**os.environ, **variables}, text=True,
        capture_output=True, timeout=120, check=False,
    )  # fmt: skip


def test_prints_pointers_leading_dimensions_workspace_and_algorithm(device, capfd):
    x = embedded(make_operand(0, (5, 64), "row", device), 16, 48)
    weight = make_operand(1, (24, 64), "tensor", device)
    with fo.debug_alignment():
        result = fo.gemm(x, weight)
    printed = capfd.readouterr().err
    assert relative_error(result, exact_product(x, weight)) <= TOLERANCE
    assert all(line.startswith("[fp8overlap rank 0] ") for line in printed.splitlines())
    assert f"x@{x.data.data_ptr():#x}(aligned 16, 5x64 e4m3, ld 128 B)" in printed
    assert re.search(
        rf"weight@{weight.data.data_ptr():#x}\(aligned \d+, 24x64 e4m3, ld 64 B", printed
    )
    assert re.search(rf"out@{result.data_ptr():#x}\(aligned \d+, 5x24 bf16, ld 48 B", printed)
    assert f"x_scale@{x.scale.data_ptr():#x}" in printed
    assert re.search(r"workspace=\w+@0x\w+00\(aligned 256.* algorithm=\w", printed)


def test_the_context_manager_nests_and_restores(device, capfd):
    def prints():
        fo.quantize(torch.ones(4, device=device))
        return bool(capfd.readouterr().err)

    with pytest.raises(KeyError), fo.debug_alignment():
        with fo.debug_alignment(False):
            assert not prints()
        assert prints()
        raise KeyError
    assert not prints()


def test_a_misaligned_call_is_refused_before_its_first_step(device, capfd):
    x, weight = (make_operand(0, (16, 64), "row", device) for _ in range(2))
    with fo.debug_alignment(), pytest.raises(fo.AlignmentError):
        fo.gemm(embedded(x, 1, 15), weight)
    assert "step 0" not in capfd.readouterr().err


@pytest.mark.parametrize("words", [["--debug-alignment", "check"], ["check", "--debug-alignment"]])
def test_the_command_line_flag(words, capfd):
    assert main([*words, *ONE_GEMM]) == 0
    assert "algorithm=" in capfd.readouterr().err
    assert main(["check", *ONE_GEMM]) == 0
    assert "algorithm=" not in capfd.readouterr().err


@pytest.mark.cpu
def test_the_environment_variable():
    result = python("-m", "fp8overlap", "check", *ONE_GEMM, FP8OVERLAP_DEBUG_ALIGNMENT="1")
    assert result.returncode == 0
    assert "algorithm=" in result.stderr
    assert "1 rank on CPU" in result.stdout


def test_a_variable_that_is_neither_on_nor_off_is_refused(monkeypatch):
    monkeypatch.setenv("FP8OVERLAP_DEBUG_ALIGNMENT", "maybe")
    with pytest.raises(ValueError, match="FP8OVERLAP_DEBUG_ALIGNMENT is 'maybe'"):
        _settings._switch("FP8OVERLAP_DEBUG_ALIGNMENT", False)


@pytest.mark.ranks(3, batch="operations")
@pytest.mark.parametrize("debugged", [(0, 1, 2), (1,)], ids=["all", "one"])
def test_ranks_need_not_agree_and_never_deadlock(device, debugged):
    printed = io.StringIO()
    with Tally() as tally:
        for transport in transports(device):
            buffer = world_buffer(device, transport)
            for operation in OPERATIONS:
                problem = make_problem(operation, buffer)
                for method in methods(buffer, gathers=operation is fo.all_gather_gemm):
                    with (
                        contextlib.redirect_stderr(printed),
                        fo.debug_alignment(buffer.rank in debugged),
                    ):
                        result = problem.run(buffer, method=method)
                    tally.close_to(
                        (transport, operation.__name__, method), result, problem.expected
                    )
            buffer.synchronize()
    text = printed.getvalue()
    assert set(re.findall(r"\[fp8overlap rank (\d)", text)) == {str(buffer.rank)} & set(
        map(str, debugged)
    )
    if buffer.rank in debugged:
        assert re.search(r"method=auto\) on \S+; all-gather: (fused|split|sequential)", text)
        chunks, steps = re.search(
            r"all-gather: split, chunks \((.*)\)\n((?:.*  step .*\n)+)", text
        ).groups()
        assert steps.count("algorithm=") == len(re.findall(r"\d+", chunks)) > 1


def plant_a_fault():
    """Three kernels, of which the second reads from an address that is not mapped."""
    x, partial = torch.ones(16, 16, device="cuda"), torch.zeros(1, device="cuda")
    good = View.dense("x", 16, 16, Type.FP32)
    bad = good._replace(offset=4096 - x.data_ptr())
    target = View.dense("partial", 1, 1, Type.FP32)
    steps = tuple(Amax(MAIN, (AmaxJob(Operand(source), target),)) for source in (good, bad, good))
    Plan("planted", Schedule(steps, 0, 0, ()), x.device).run({"x": x, "partial": partial})


@pytest.mark.gpu
def test_a_fault_surfaces_at_the_step_that_caused_it():
    result = python(__file__, FP8OVERLAP_DEBUG_ALIGNMENT="1")
    assert result.returncode
    assert re.search(
        r"RuntimeError: planted: rank 0, step 1 Amax.* faulted on the GPU", result.stderr
    )
    assert "step 2" not in result.stderr


if __name__ == "__main__":
    plant_a_fault()
