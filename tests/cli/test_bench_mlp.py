"""The benchmark's ``mlp`` suite: its report anywhere, its rows on a GPU."""

import functools
import json
import types
from unittest import mock

import pytest
import torch
from support.operations import relative_error

import fp8overlap as fo
from fp8overlap._cli import main
from fp8overlap._cli.bench import mlp, mlp_variants, simulated
from fp8overlap._cli.bench.cases import Selection
from fp8overlap._schedule.topology import Topology
from fp8overlap.testing import launch

from .test_benchmarks_folder import run_benchmarks

SMALL = ["--suite", "mlp", "--shape", "1024x512x256", "--rounds", "1"]


def test_each_recipe_is_compared_with_its_like(tmp_path, capsys):
    figures = {  # For two shapes: the time, the host's time and the saved bytes.
        ("none", "tensor"): [(100, 10, 1), (100, 10, 1)],
        ("none", "te_tensor"): [(100, 40, 2), (400, 40, 2)],
        ("none", "block"): [(200, 10, 1), (200, 10, 1)],
        ("none", "te_block"): [(100, 10, 1), (100, 10, 1)],
        ("model", "gemm"): [(50, 1, 0), (50, 1, 0)],
        ("model", "link"): [(10, 1, 0), (80, 1, 0)],
        ("model", "separate"): [(150, 30, 5), (150, 30, 5)],
        ("model", "fused"): [(125, 15, 4), (125, 15, 4)],
    }
    rows = [
        {"suite": "mlp", "shape": [8, 16, ffn], "link": link, "variant": name}
        | dict(zip(("us", "host_us", "saved_bytes"), each, strict=True))
        for (link, name), by_shape in figures.items()
        for ffn, each in zip((16, 32), by_shape, strict=True)
    ]
    path = tmp_path / "run.json"
    path.write_text(json.dumps({"device": "some GPU", "rows": rows}))
    assert main(["bench", "--from-json", str(path)]) == 0
    lines = {" ".join(line.split()) for line in capsys.readouterr().out.splitlines()}
    assert lines >= {
        "tensor against te_tensor 2.000 0.250 0.500",
        "block against te_block 0.500 1.000 1.000",
        "fused against separate 1.200 0.500 0.800",
        "score, geometric mean 1.265 0.422 0.506",  # The limits are 50 and 80.
    }


@pytest.mark.ranks(2)
def test_the_variants_on_ranks_compute_the_same_block(device):
    torch.manual_seed(torch.distributed.get_rank())
    plain = mlp_variants.Plain(32, 16, device.type)
    x = torch.randn(8, 1, 32, **plain.place)
    with fo.UserBuffer() as buffer:
        separate = mlp_variants.Separate(plain, None, buffer)(x)
        fused = mlp_variants.fused(plain, "tensor", buffer)(x)
    assert relative_error(fused, separate.double()) < 0.1


@pytest.mark.cpu
@pytest.mark.ranks(2)
@pytest.mark.parametrize("under_mps", [False, True])
def test_transformer_engine_always_reduces_its_amaxes_while_it_is_checked(under_mps):
    benchmarks, calls = run_benchmarks(), []
    rivals = benchmarks["OtherLibraries"]()
    manager = types.SimpleNamespace(reduce_tensor_across_group_op_max=lambda: "reduced")

    def block(plain, scaling, **options):
        module = mlp_variants.Separate(plain, None, options["buffer"])
        module.register_forward_hook(
            lambda *_: calls.append(manager.reduce_tensor_across_group_op_max())
        )
        return module

    def race(suite, shape, buffer, variants, rounds, **options):
        calls.append("timed")
        variants["te_delayed"]()

    def normal(*shape):
        return torch.randn(shape, dtype=torch.bfloat16)

    on_cpu = {"Plain": functools.partial(mlp_variants.Plain, device="cpu"), "normal": normal}
    with (
        mock.patch.dict(rivals.mlps_on_ranks.__globals__, is_installed=lambda *_: True),
        mock.patch.multiple(mlp, **on_cpu, _six_gemms=mock.Mock(), world=mock.Mock(race=race)),
        mock.patch.multiple(
            benchmarks["te"],
            Block=block,
            normal=normal,
            _module=lambda name: mock.Mock(FP8GlobalStateManager=manager),
            _open_userbuffers=lambda shape, race: {"buffer": race.buffer},
            _wait_for_all_ranks=mock.Mock(),
        ),
    ):
        mlp._on_ranks((32, 64, 32), Selection(None, None, [], 1, rivals=rivals), under_mps, [])
    assert calls == [*["reduced"] * 3, "timed", None if under_mps else "reduced"]
    assert manager.reduce_tensor_across_group_op_max() == "reduced"


def test_layers_can_be_built_on_simulated_ranks():
    transport = mock.Mock(topology=Topology(simulated.RANK, simulated.WORLD))
    with mock.patch.object(simulated, "SimulatedTransport", return_value=transport):
        buffer, _ = simulated.simulated_buffer("model", 0)
    plain = mlp_variants.Plain(32, 16, "cpu")
    with buffer:
        fused = mlp_variants.fused(plain, "tensor", buffer)
        separate = mlp_variants.Separate(plain, "tensor", buffer)
        row = fo.RowParallelLinear(16 * simulated.WORLD, 32, group=buffer)
    assert torch.equal(fused.down.weight, separate.down.weight)
    assert row.weight.shape == (32, 16)


@pytest.mark.gpu
def test_it_writes_its_rows(tmp_path):
    path = tmp_path / "run.json"
    assert main(["bench", *SMALL, "--json", str(path)]) == 0
    rows = {(r["link"], r["variant"]): r for r in json.loads(path.read_text())["rows"]}
    assert rows.keys() >= {("none", name) for name in ("bf16", "tensor", "delayed", "block")}
    assert rows.keys() >= {("model", name) for name in ("gemm", "link", "separate", "fused")}
    fused, separate = (rows["model", name]["saved_bytes"] for name in ("fused", "separate"))
    assert 0 < fused <= 0.8 * separate


@pytest.mark.gpu
def test_under_torchrun_it_times_real_ranks():
    output = launch(2, "-m", "fp8overlap", "bench", *SMALL, timeout=120).stdout
    assert "mlp, link: 2 ranks" in output and "fused against separate" in output, output
