import argparse
import contextlib
import io
import os
import re
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.operations import transports
from torch.distributed.run import get_args_parser

from fp8overlap._cli import check, main
from fp8overlap._cli.check import sweep
from fp8overlap._cli.check.experts import ExpertsSample
from fp8overlap._cli.check.layers import LAYERS, LayerSample
from fp8overlap.testing import launch

BRIEF = ["--shape", "5x24x144", "--iterations", "2", "--fast-accum", "off"]


def run_check(*flags):
    """The exit status, and what rank 0 printed."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = main(["check", *flags])
    texts = [printed.getvalue()] * (dist.get_world_size() if dist.is_initialized() else 1)
    if dist.is_initialized():
        dist.all_gather_object(texts, texts[0])
    assert not any(texts[1:])
    return status, texts[0]


def assert_covers(text, world, transport_names, num_scalings=4):
    errors = rf"( +\d\.\de-0\d){{{num_scalings}}}"
    assert f"fp8overlap check: {world} rank" in text, text
    assert text.count("PASSED") == 1, text
    for layer in (*LAYERS, "Experts", "ParallelExperts"):
        assert re.search(rf"^{layer} .*{errors} +ok$", text, re.MULTILINE), text
    for operation in ("all_gather_gemm", "gemm_reduce_scatter", "gemm_all_reduce"):
        for transport in transport_names:
            for method in ("auto", "split", "sequential"):
                row = rf"^{operation} +{transport} +{method} +\S+ +\w+{errors} +ok$"
                assert re.search(row, text, re.MULTILINE), text


def sabotaged(name, spoil):
    """On rank 1, ``spoil(out, results so far)`` runs after each call of an operation."""
    operation, calls = getattr(sweep, name), []

    def spoilt(*arguments, out, **options):
        operation(*arguments, out=out, **options)
        calls.append(out.clone())
        if int(os.environ["RANK"]) == 1:
            spoil(out, calls)

    return mock.patch.object(sweep, name, spoilt)


def test_alone_with_its_defaults(device):
    status, text = run_check()
    assert status == 0, text
    assert_covers(text, 1, transports(device)[:1])
    assert re.search(r'^Left out, \d+ cases: method="fused" cannot serve', text, re.MULTILINE)


@pytest.mark.gpu
@pytest.mark.xdist_group("check")  # Each wait lasts for the time slices of all the GPU's processes.
@pytest.mark.parametrize("connections", ["1", "8"])
@pytest.mark.parametrize("world", [1, 2, 3, 4, 8])
def test_on_gpu_ranks(device, world, connections):
    flags = ["--transport", "all", "--shape", "200x272x400", "--iterations", "2", "--timeout", "30"]
    flags += ["--fast-accum", "on" if connections == "1" else "off"]
    environment = {"CUDA_DEVICE_MAX_CONNECTIONS": connections}
    result = launch(world, "-m", "fp8overlap", "check", *flags, env=environment, timeout=600)
    assert_covers(result.stdout, world, transports(device))


@pytest.mark.parametrize(
    "launcher",
    [
        pytest.param("torchrun", marks=pytest.mark.cpu),
        pytest.param("mpirun", marks=pytest.mark.mpi),
    ],
)
def test_under_a_launcher(device, launcher):
    # The launcher changes how ranks meet, and not what they compute, so each takes half.
    scalings = {"torchrun": ["tensor", "bf16"], "mpirun": ["row", "block"]}[launcher]
    flags = ["--transport", "all", *BRIEF, "--scaling", *scalings]
    result = launch(2, "-m", "fp8overlap", "check", *flags, launcher=launcher, timeout=120)
    assert_covers(result.stdout, 2, transports(device), len(scalings))
    assert ("under MPI" in result.stdout) == (launcher == "mpirun")


def test_torchrun_passes_every_flag_on():
    parser = argparse.ArgumentParser(add_help=False)
    check.add_arguments(parser)
    words = ["check", "--debug-alignment", *re.findall(r"--[\w-]+", parser.format_usage())]
    assert "--method" in words
    assert get_args_parser().parse_args(["-m", "fp8overlap", *words]).training_script_args == words


SABOTAGE = {
    "one percent": lambda out, calls: out.mul_(1.01),
    "one NaN": lambda out, calls: out[-1, -1:].fill_(torch.nan),
    "stale": lambda out, calls: out.copy_(calls[0]),
    "shards swapped": lambda out, calls: out.copy_(out.roll(5, 0)),
}


@pytest.mark.ranks(2, batch="operations")
@pytest.mark.parametrize("sabotage", list(SABOTAGE))
def test_fails_if_one_rank_is_wrong(sabotage):
    with sabotaged("all_gather_gemm", SABOTAGE[sabotage]):
        status, text = run_check("--method", "split", "--scaling", "row", *BRIEF)
    assert status == 1
    assert re.search(r"^all_gather_gemm .* WRONG$", text, re.MULTILINE)
    assert re.search(r"WRONG: all_gather_gemm 5x24x144 row auto split: rank 1 has \S+; the", text)
    assert text.endswith("FAILED: 1 of 10 cases are wrong.\n")


@pytest.mark.ranks(2, batch="operations")
@pytest.mark.parametrize(
    ("operation", "factor"),
    [("ColumnParallelLinear", 1.01), ("RowParallelLinear", 1.01), ("MLP", 1.15)],
)
def test_fails_if_one_gradient_of_a_layer_is_wrong(operation, factor):
    step = LayerSample.run

    def spoilt(sample, **options):
        *others, last = step(sample, **options)
        return [*others, last * factor if dist.get_rank() else last]

    with mock.patch.object(LayerSample, "run", spoilt):
        flags = "--operation", operation, "--method", "split", "--scaling", "block"
        status, text = run_check(*flags, *BRIEF)
    assert status == 1
    assert re.search(rf"WRONG: {operation} 5x24x144 block auto split: rank 1 has \S+; the", text)


@pytest.mark.parametrize("index", range(5))
def test_fails_if_one_result_of_the_experts_is_wrong(index):
    step = ExpertsSample.run

    def spoilt(sample, recipe):
        assert sample.problem.expert_ids.unique().tolist() == [-1, 0, 1, 3, 4]
        results = step(sample, recipe)
        results[index] = 1.15 * results[index]
        return results

    with mock.patch.object(ExpertsSample, "run", spoilt):
        status, text = run_check("--operation", "Experts", "--scaling", "tensor", *BRIEF)
    assert status == 1
    assert re.search(r"WRONG: Experts 5x24x144 tensor: rank 0 has \S+; the", text), text


def test_fails_if_the_output_is_never_written():
    with mock.patch.object(sweep, "gemm"):
        status, text = run_check("--operation", "gemm", *BRIEF)
    assert status == 1
    assert "rank 0 has inf" in text


@pytest.mark.ranks(2, batch="operations")
def test_fails_if_an_all_reduce_differs_by_one_bit():
    def flip_a_bit(out, calls):
        out.view(torch.int16).flatten()[out.abs().argmin()] ^= 1

    with sabotaged("gemm_all_reduce", flip_a_bit):
        status, text = run_check("--operation", "gemm_all_reduce", "--method", "auto", *BRIEF)
    assert status == 1
    assert "the ranks' results differ in their bits" in text


@pytest.mark.ranks(2, batch="operations")
def test_reports_an_exception_of_one_rank():
    with sabotaged("gemm", lambda out, calls: 1 / 0):
        status, text = run_check(*BRIEF)
    assert status == 1
    assert re.search(
        r"Rank 1 raised in or after gemm 5x24x144 tensor.*ZeroDivision", text, re.DOTALL
    )
    assert re.search(r"PeerError: .*rank 1 raised ZeroDivisionError", text)


@pytest.mark.cpu
def test_the_launcher_exits_with_an_error_after_the_table():
    result = launch(2, __file__, "check", "--operation", "gemm", *BRIEF, check=False)
    assert result.returncode
    assert "FAILED: 4 of 4 cases are wrong." in result.stdout


@pytest.mark.parametrize(
    ("flags", "culprit"),
    [
        ("--method fused --scaling bf16", "--scaling bf16"),
        ("--method fused --scaling tensor bf16", "--scaling bf16"),
        ("--operation all_gather_gemm --method fused --transport collective", "--method fused"),
        ("--device cpu --transport host ipc --method split", "--transport ipc"),
    ],
)
def test_what_is_named_and_cannot_serve_is_an_error(flags, culprit):
    status, text = run_check(*flags.split(), *BRIEF)
    assert status == 2
    assert f"ERROR: no overlapped operation can run with {culprit}: " in text


@pytest.mark.cpu
def test_a_gpu_that_is_named_and_missing_cannot_serve(capsys):
    assert main(["check", "--device", "cuda"]) == 2
    assert "torch sees no GPU" in capsys.readouterr().err


def test_a_sweep_leaves_out_what_cannot_serve_and_says_so():
    status, text = run_check("--device", "cpu", "--method", "fused", "--transport", "all", *BRIEF)
    assert status == 0
    left_out = "\n".join(line for line in text.splitlines() if line.startswith("Left out"))
    assert all(word in left_out for word in ('"ipc"', "collective", "16-bit"))


@pytest.mark.parametrize("flags", ["--shape 8x8", "--shape 8x16x767", "--iterations 0"])
def test_bad_flags_are_refused(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", *flags.split()])
    assert flags.split()[1] in capsys.readouterr().err


if __name__ == "__main__":
    with sabotaged("gemm", SABOTAGE["one percent"]):
        sys.exit(main())
