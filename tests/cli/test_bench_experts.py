"""The benchmark's suites of experts. Without a GPU, all of them runs but the timing."""

import json
from unittest import mock

import pytest
import torch

from fp8overlap._cli import main
from fp8overlap._cli.bench import (
    experts,
    experts_decode,
    mixtures,
    parallel_experts,
    report,
    timing,
)
from fp8overlap._cli.bench.cases import Selection
from fp8overlap._cli.bench.mixtures import Contender, MixtureShape
from fp8overlap._cli.bench.rivals import Rivals
from fp8overlap._nn import weight_cache

from .test_benchmarks_folder import run_benchmarks

TINY = MixtureShape(48, 2, 4, 64, 32)


@pytest.fixture
def untimed(monkeypatch):
    """Gives each variant one turn of 100 us. Returns the variants that found cached weights."""
    found_a_cache = []

    def race(variants, rounds, before=lambda: None, **options):
        for name, variant in variants.items():
            before()
            variant()
            found_a_cache.extend([name] if weight_cache._entries else [])
        return dict.fromkeys(variants, timing.Timing([100.0], 1.0))

    monkeypatch.setattr(timing, "race", race)
    monkeypatch.setattr(timing, "captured", lambda step: step)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
    return found_a_cache


def time_tiny(rivals, routing="usual"):
    notes, selection = [], Selection(None, None, [], 1, rivals=rivals)
    rows = experts.time_mixture(TINY, routing, selection, notes, "cpu")
    return {row["variant"]: row for row in rows}, notes


def lines_of(rows):
    text = report.tables({"device": "some GPU", "rows": rows, "notes": []})
    return {" ".join(line.split()) for line in text.splitlines()}


@pytest.mark.parametrize("routing", mixtures.ROUTINGS)
def test_every_variant_is_right_and_only_the_cached_one_caches(routing, untimed, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    rows, _ = time_tiny(run_benchmarks()["OtherLibraries"](), routing)
    assert rows.keys() >= {*experts.OURS, "bf16"}
    for name in ("bf16", "16_bits"):
        assert 0 < rows[name]["output_error"] < 0.01 and 0 < rows[name]["gradient_error"] < 0.01
    assert 0.03 < rows["tensor"]["output_error"] < 0.08
    assert untimed == ["tensor_cached"] and not weight_cache.open_blocks
    assert "tensor 1.000 1.000" in lines_of([*rows.values()])


def test_a_rival_that_fails_or_is_wrong_gets_a_note_and_no_time(untimed):
    def entries(problem, notes):
        def by_expert(spoil):
            leaves = [each.detach().requires_grad_() for each in (*problem[3], *problem[4])]
            leaves[-1].register_hook(spoil)

            def forward():
                stacks = torch.stack(leaves[: TINY.experts]), torch.stack(leaves[TINY.experts :])
                return experts.experts(*problem[:3], *stacks)

            return lambda: Contender(forward, leaves)

        return {
            "right": by_expert(lambda grad: grad),
            "nan": by_expert(lambda grad: grad * torch.nan),
            "broken": mock.Mock(side_effect=RuntimeError("no kernel")),
        }

    rows, notes = time_tiny(mock.Mock(Rivals, experts=entries))
    assert rows.keys() == {*experts.OURS, "right"}
    assert notes[0].startswith("nan is WRONG on 48x2x4x64x32")
    assert notes[1:] == ["broken does not run on 48x2x4x64x32: RuntimeError: no kernel"]


def test_the_speed_is_against_the_fastest_rival_that_caches_no_more():
    times = {
        16: {"tensor": 10, "tensor_cached": 5, "row": 10, "bf16": 40, "te": 20, "te_cached": 15},
        32: {"tensor": 10, "tensor_cached": 5, "bf16": 80, "te_cached": 90},
    }
    figures = dict.fromkeys(["peak_bytes", "saved_bytes", "output_error", "gradient_error"], 0)
    rows = [
        dict(figures, suite="experts", shape=[8, 2, 4, 16, ffn], link="none", variant=name, us=us)
        for ffn, variants in times.items()
        for name, us in variants.items()
    ]
    expected = {"tensor 2.000 8.000 4.000", "tensor_cached 3.000 16.000 6.928", "row 2.000 - -"}
    assert lines_of(rows) >= expected


def test_the_limit_of_decoding_is_to_read_the_chosen_experts(untimed):
    rows = experts_decode.time_layer([TINY._replace(tokens=1), TINY], 2, 1024.0, 1, "cpu")
    # An expert has 6 KiB. One token chooses two, and 48 tokens all four.
    assert lines_of(rows) >= {"1x2x4x64x32 6.2 12.0 1.920", "48x2x4x64x32 6.2 24.0 3.840"}


def test_the_modelled_table_compares_auto_with_its_limit_and_its_rivals():
    times = {
        16: {"auto": 10, "sequential": 13, "compute": 9, "link": 4, "dispatch": 3, "bf16": 17},
        32: {"auto": 10, "sequential": 13, "compute": 2, "link": 4, "dispatch": 1, "te": 4},
    }
    rows = [
        {"suite": "parallel_experts", "shape": [8, 2, 8, 16, ffn], "link": "model"}
        | {"variant": name, "us": us}
        for ffn, variants in times.items()
        for name, us in variants.items()
    ]
    assert lines_of(rows) >= {
        "auto against the longer of compute and link 0.900 0.400 0.600",
        "auto against sequential 1.300 1.300 1.300",
        "auto against the fastest rival plus dispatch 2.000 0.500 1.000",
    }


def test_a_dispatcher_sends_a_token_once_to_each_other_rank():
    # Experts 6 and 7 are on the simulated rank itself.
    ids = torch.tensor([[0, 1, 6], [0, 2, 15], [6, 7, 7]])
    us = parallel_experts.dispatch_us(MixtureShape(3, 3, 16, 370_000, 8), ids)
    assert us == pytest.approx(4 * 2 * 3)


@pytest.mark.ranks(2)
def test_real_ranks_are_verified_against_an_all_to_all(device):
    def race(variants, *_, **options):
        return {name: timing.Timing([float(len(step()))], 1.0) for name, step in variants.items()}

    with mock.patch.object(timing, "race", race):
        selection = Selection(None, None, [], 1)
        rows = parallel_experts.on_ranks(TINY, selection, False, device.type)
    assert {row["variant"]: row["us"] for row in rows} == {"auto": 5, "sequential": 5, "nccl": 5}


def test_the_routings_are_as_uneven_as_described():
    def busiest_share(shape, routing):
        ids, _ = mixtures.route(shape, routing, seed=1)
        assert (ids.sort().values.diff() > 0).all()
        return ids.flatten().bincount().max().item() / ids.numel()

    loads = [busiest_share(shape, "usual") * shape.experts for shape in mixtures.MIXTURES]
    assert (min(loads), max(loads)) == pytest.approx((1.25, 3.7), rel=0.02)
    for shape in (*mixtures.MIXTURES, TINY._replace(top_k=1)):
        skewed = mixtures.skewed_shape(shape)
        assert skewed.tokens * skewed.top_k == shape.tokens * shape.top_k
        assert busiest_share(skewed, "skewed") == 0.5


def test_flags_choose_the_mixtures_and_their_tokens():
    def chosen(given, tokens):
        selection = Selection(None, tokens, [], 1, given_mixtures=given)
        return [shape.tokens for shape in selection.mixtures((1, 16))]

    assert chosen(None, None) == [1, 16] * 6
    assert chosen([TINY], None) == [48]
    assert chosen([TINY], [3, 5, 3]) == [3, 5]


@pytest.mark.parametrize("text", ["8x2x4x64", "8x5x4x64x32", "8x2x2000x64x32", "0x2x4x64x32"])
def test_a_bad_mixture_is_refused(text, capsys):
    with pytest.raises(SystemExit):
        main(["bench", "--suite", "experts", "--mixture", text])
    assert text in capsys.readouterr().err


@pytest.mark.gpu
def test_they_write_their_rows(tmp_path):
    path = tmp_path / "run.json"
    flags = "--suite experts experts_decode --mixture 512x4x8x512x256 --routing usual skewed"
    assert main(["bench", *flags.split(), "--rounds", "1", "--json", str(path)]) == 0
    rows = {(r["suite"], r["variant"]): r for r in json.loads(path.read_text())["rows"]}
    expected = {(suite, name) for suite in experts.SUITES.values() for name in experts.OURS}
    assert rows.keys() == expected | {("experts_decode", "block"), ("experts_decode", "limit")}
    assert 0 < rows["experts", "tensor"]["saved_bytes"] < rows["experts", "tensor"]["peak_bytes"]
    assert rows["experts_decode", "limit"]["us"] > 0


@pytest.mark.gpu
def test_the_modelled_ranks_write_their_rows(tmp_path):
    path = tmp_path / "run.json"
    flags = "--suite experts --link model --mixture 512x4x16x1024x256 --rounds 1"
    assert main(["bench", *flags.split(), "--json", str(path)]) == 0
    times = {row["variant"]: row["us"] for row in json.loads(path.read_text())["rows"]}
    assert times.keys() == {"auto", "sequential", "compute", "link", "dispatch"}
    assert times["dispatch"] < times["link"] < times["sequential"]
