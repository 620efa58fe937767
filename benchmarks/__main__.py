"""Runs the suites of `fp8overlap bench` with other libraries in each race."""

from __future__ import annotations

import argparse
import functools
import sys

import torch
from torch import nn

from fp8overlap import QuantizedTensor
from fp8overlap._cli import bench
from fp8overlap._cli.bench.mixtures import Entry, Problem
from fp8overlap._cli.bench.mlp_variants import Plain
from fp8overlap._cli.bench.rivals import Call, Race, Rivals

from . import experts, pytorch, te
from .availability import is_installed


class OtherLibraries(Rivals):
    def layers(self, plain: nn.Linear, notes: list[str]) -> dict[str, nn.Module]:
        if not is_installed("torchao", notes):
            return {}
        return {"torchao": pytorch.with_torchao(nn.Sequential(plain))}

    def mlps(self, plain: Plain, notes: list[str]) -> dict[str, nn.Module]:
        found: dict[str, nn.Module] = {}
        if is_installed("torchao", notes):
            found["torchao"] = pytorch.with_torchao(plain)
        if is_installed("transformer_engine", notes):
            found |= {f"te_{scaling}": te.Block(plain, scaling) for scaling in te.RECIPES}
        return found

    def mlps_on_ranks(
        self, plain: Plain, tokens: int, race: Race, notes: list[str]
    ) -> dict[str, nn.Module]:
        if not is_installed("transformer_engine", notes):
            return {}
        return te.block_on_ranks(plain, tokens, race, notes)

    def before_timing_mlps(self, names: list[str], race: Race, notes: list[str]) -> None:
        if race.under_mps and "te_delayed" in names:
            te.stop_reducing_amaxes(race, notes)

    def experts(self, problem: Problem, notes: list[str]) -> dict[str, Entry]:
        torch.compiler.reset()  # Each shape would count towards its limit of recompilations.
        found: dict[str, Entry] = {"bf16": functools.partial(experts.compiled_bf16, problem)}
        if is_installed("transformer_engine", notes):
            found |= experts.in_transformer_engine(problem)
        return found

    def overlapped(
        self, suite: str, x: QuantizedTensor, weight: QuantizedTensor, race: Race, notes: list[str]
    ) -> dict[str, Call]:
        gathers = suite == "all_gather"
        found = pytorch.async_tp(gathers, x, weight, notes)
        if is_installed("transformer_engine", notes):
            found |= te.layers(gathers, x, weight, race, notes)
        return found

    def all_reduces(
        self, x: QuantizedTensor, weight: QuantizedTensor, notes: list[str]
    ) -> dict[str, Call]:
        return pytorch.all_reduces(x, weight, notes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    bench.add_arguments(parser)
    sys.exit(bench.run(parser.parse_args(), OtherLibraries()))
