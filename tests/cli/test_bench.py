"""The benchmark: its arithmetic and its errors anywhere, its suites on a GPU."""

import json

import pytest
import torch
from support.operations import FAST_TOLERANCE, relative_error

from fp8overlap._cli import main
from fp8overlap._cli.bench import cases, layer, overlap, simulated, sweep, world
from fp8overlap._schedule import steps
from fp8overlap.testing import launch

METHODS = {"per_shard", "sequential", "split", "fused", "auto"}


def rows_of(suite, link, shape, /, **times):
    return [
        {"suite": suite, "shape": shape, "link": link, "variant": name, "us": us}
        for name, us in times.items()
    ]


@pytest.fixture
def earlier_run(tmp_path):
    rows = rows_of("all_gather", "model", [8, 16, 16], gemm=100, link=50, split=125, auto=100)
    rows += rows_of("all_gather", "model", [8, 32, 16], gemm=10, link=90, split=200, auto=100)
    rows += rows_of("gemm", "none", [8, 16, 16], scaled_mm=30, gemm=20)
    path = tmp_path / "run.json"
    path.write_text(json.dumps({"device": "some GPU", "rows": rows}))
    return path


def last_cells(output, title):
    return next(line for line in output.splitlines() if line.startswith(title)).split()[-2:]


def test_the_score_is_the_longer_of_gemm_and_link_over_the_time(earlier_run, capsys):
    assert main(["bench", "--from-json", str(earlier_run)]) == 0
    output = capsys.readouterr().out
    assert last_cells(output, "score") == ["0.600", "0.949"]  # sqrt(0.8 * 0.45), sqrt(1 * 0.9)
    assert last_cells(output, "speed against scaled_mm") == ["1.000", "1.500"]


def test_a_sweep_counts_the_cases_over_its_bound_and_lists_the_worst_first(tmp_path, capsys):
    rows = rows_of("sweep_gemm", "none", [1, 16, 16], bf16=2, tensor=3.6, block=1)  # Bound: 3.7.
    rows += rows_of("sweep_gemm", "none", [7, 16, 16], bf16=100, tensor=112, block=50)  # 111.5.
    path = tmp_path / "run.json"
    path.write_text(json.dumps({"device": "some GPU", "rows": rows}))
    assert main(["bench", "--from-json", str(path)]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert [line for line in lines if line.startswith("tensor")] == [
        "tensor 0.704 1 of 2",
        "tensor 7 x 16 x 16 112.0 100.0 1.12 1.00",
        "tensor 1 x 16 x 16 3.6 2.0 1.80 0.97",
    ]
    assert "block 2.000 0 of 2" in lines


def test_a_sweep_has_each_weight_once_and_honours_shapes_and_tokens():
    def chosen(shapes, tokens):
        return cases.Selection(shapes, tokens, [], 1).tokens_by_weight(sweep.WEIGHTS, (1, 7))

    assert len(chosen(None, None)) == 39  # Of 40, Qwen3's o on 8 ranks is Nemo's on 4.
    assert chosen(None, None)[1280, 8192] == [1, 7]
    assert chosen(None, [3])[16384, 6656] == [3]
    assert chosen([(5, 16, 32), (9, 16, 32)], None) == {(16, 32): [5, 9]}


def test_each_row_of_the_cast_table_times_the_kernel_that_it_names():
    timed = {name: type(kernel.step) for name, kernel in layer.cast_kernels(8192, 8192).items()}
    scalings = ("tensor", "row", "1x128", "128x128")
    expected = {f"{kind}_{s}": steps.Cast for kind in ("cast", "cast_transpose") for s in scalings}
    expected |= {"cast_row": steps.RowCast, "amax_tensor": steps.Amax, "amax_row": steps.Amax}
    assert timed == expected


def test_an_earlier_run_can_be_plotted(earlier_run, tmp_path):
    plot = tmp_path / "plot.png"
    assert main(["bench", "--from-json", str(earlier_run), "--plot", str(plot)]) == 0
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("content", ["", "[]", '{"device": "x"}', '{"device": "x", "rows": [{}]}'])
def test_another_file_is_refused(content, tmp_path, capsys):
    path = tmp_path / "other.json"
    path.write_text(content)
    assert main(["bench", "--from-json", str(path)]) == 2
    assert "other.json" in capsys.readouterr().err


def test_a_missing_row_is_named(earlier_run, capsys):
    results = json.loads(earlier_run.read_text())
    del results["rows"][6]
    earlier_run.write_text(json.dumps(results))
    assert main(["bench", "--from-json", str(earlier_run)]) == 2
    message = capsys.readouterr().err
    assert "run.json: the all_gather suite (link: model) has no row for split at 8x32x16" in message


@pytest.mark.parametrize(
    "rows",
    [
        rows_of("cast", "none", [8, 16, 16], quantize=5),
        rows_of("gemm", "none", [8, 16, 16], scaled_mm=0),
        rows_of("gemm", "none", [8, 16, 16], scaled_mm=None),
    ],
    ids=["no copy", "zero", "no time"],
)
def test_rows_that_give_no_table_are_refused(rows, tmp_path, capsys):
    path = tmp_path / "other.json"
    path.write_text(json.dumps({"device": "some GPU", "rows": rows}))
    assert main(["bench", "--from-json", str(path)]) == 2
    assert "other.json" in capsys.readouterr().err


def test_a_bad_variable_is_refused(earlier_run, monkeypatch, capsys):
    monkeypatch.setenv("FP8OVERLAP_AUTOTUNE", "maybe")
    assert main(["bench", "--from-json", str(earlier_run)]) == 2
    assert "bench: FP8OVERLAP_AUTOTUNE is 'maybe'" in capsys.readouterr().err


def test_a_missing_folder_is_refused_before_anything_is_timed(tmp_path, capsys):
    assert main(["bench", "--json", str(tmp_path / "nowhere" / "run.json")]) == 2
    assert "nowhere" in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--json", "--plot"])
def test_a_folder_in_place_of_a_file_is_refused(flag, earlier_run, tmp_path, capsys):
    assert main(["bench", "--from-json", str(earlier_run), flag, str(tmp_path)]) == 2
    assert "is a folder" in capsys.readouterr().err


@pytest.mark.parametrize("shape", ["8x16", "8x17x16", "0x16x16", "axbxc"])
def test_a_bad_shape_is_refused(shape, capsys):
    with pytest.raises(SystemExit):
        main(["bench", "--shape", shape])
    assert shape in capsys.readouterr().err


@pytest.mark.cpu
def test_without_a_gpu_it_says_so(capsys):
    assert main(["bench"]) == 2
    assert "needs a GPU" in capsys.readouterr().err


@pytest.mark.gpu
def test_the_suites_write_their_rows(tmp_path):
    path = tmp_path / "run.json"
    flags = "--suite gemm all_gather reduce_scatter --shape 1024x512x512 --rounds 1"
    assert main(["bench", *flags.split(), "--json", str(path)]) == 0
    variants = {}
    for row in json.loads(path.read_text())["rows"]:
        assert row["shape"] == [1024, 512, 512]
        variants.setdefault((row["suite"], row["link"]), set()).add(row["variant"])
    for suite in ("gemm", "gemm_promoted", "gemm_block"):
        assert variants[suite, "none"] == {"scaled_mm", "gemm", "cublaslt", "kernel"}
    for suite in ("all_gather", "reduce_scatter"):
        for link in simulated.LINKS:
            assert variants[suite, link] == {"gemm", "link", *METHODS}


@pytest.mark.gpu
def test_the_suites_against_bf16_write_their_rows(tmp_path):
    path = tmp_path / "run.json"
    flags = "--suite sweep decode --shape 7x4096x2048 --rounds 1"
    assert main(["bench", *flags.split(), "--json", str(path)]) == 0
    rows = json.loads(path.read_text())["rows"]
    for suite in ("sweep_gemm", "sweep_layer", "decode"):
        variants = {row["variant"] for row in rows if row["suite"] == suite}
        assert variants >= {"bf16", "tensor", "row", "block"}


@pytest.mark.gpu
@pytest.mark.parametrize("copy_signals", [False, True])
@pytest.mark.parametrize("method", ["fused", "split", "sequential"])
@pytest.mark.parametrize("suite", ["all_gather", "reduce_scatter"])
def test_kernels_wait_for_shards_that_cross_pcie(suite, method, copy_signals):
    """The heap is all NaN before each call, and a shard takes far longer than a tile."""
    case = overlap.Case(suite, (4096, 1024, 2048))
    buffer, transport = simulated.simulated_buffer("pcie", case.capacity, copy_signals)
    with buffer:
        results = []
        for _ in range(10):
            case.fill(transport)
            results.append(case.variant(buffer, method)())
        assert relative_error(results[0], case.expected.double()) <= FAST_TOLERANCE
        assert all(torch.equal(result, results[0]) for result in results)
        # The poison is real: if the shards do not come, it shows.
        case.fill(transport)
        transport.peers_out.fill_(0xFF)
        assert case.variant(buffer, method)().isnan().any()


@pytest.mark.gpu
def test_real_ranks_are_timed_against_nccl():
    flags = ["-m", "fp8overlap", "bench", "--shape", "512x512x512", "--rounds", "1"]
    output = launch(2, *flags, "--suite", "all_gather", "reduce_scatter", timeout=120).stdout
    headers = [line.split() for line in output.splitlines() if line.startswith("us;")]
    assert len(headers) == 2, output
    assert all({"nccl", "split", "auto"} <= set(line) for line in headers), output
    assert (world.SHARED_GPU_NOTE in output) == (torch.cuda.device_count() < 2)


@pytest.mark.mps
def test_under_mps_it_times_small_all_reduces_and_says_what_they_show():
    flags = ["-m", "fp8overlap", "bench", "--suite", "all_reduce", "--tokens", "1", "--rounds", "1"]
    output = launch(2, *flags, timeout=120, concurrent=True).stdout
    (header,) = (line.split() for line in output.splitlines() if line.startswith("us;"))
    assert {"gemm", "auto"} <= set(header), output
    assert (world.MPS_NOTE in output) == (torch.cuda.device_count() < 2)


@pytest.mark.gpu
def test_the_all_reduce_suite_needs_ranks(capsys):
    assert main(["bench", "--suite", "all_reduce"]) == 2
    assert "Start it with torchrun" in capsys.readouterr().err
