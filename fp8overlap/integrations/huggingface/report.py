"""``Report``: what ``parallelize`` did."""

from __future__ import annotations

import collections
import dataclasses

from torch import nn
from torch.distributed.tensor import DTensor

from .plan import pattern_of


@dataclasses.dataclass(frozen=True)
class Report:
    """What ``parallelize`` did, by module name. ``print`` shows it a pattern a line."""

    #: The style of each layer that is now sharded.
    converted: dict[str, str]
    #: Modules that stay whole but see only one rank's heads, so their gradients are added up.
    summed: list[str]
    #: Embeddings, the output head, experts and other matrices that stay whole, with the reason.
    left_alone: dict[str, str]
    #: Every module that has parameters which stay whole, with their share of all parameters.
    whole: dict[str, float] = dataclasses.field(default_factory=dict, init=False)
    #: The modules that run several steps as one operation, with those steps.
    fused: dict[str, list[str]] = dataclasses.field(default_factory=dict, init=False)

    def __str__(self) -> str:
        entries = [
            *self.converted.items(),
            *((name, f"fused ({', '.join(steps)})") for name, steps in self.fused.items()),
            *((name, "whole, gradient summed over the ranks") for name in self.summed),
            *((name, f"left alone ({reason})") for name, reason in self.left_alone.items()),
        ]
        counts = collections.Counter((pattern_of(name), fate) for name, fate in entries)
        lines = [
            f"{pattern}{f' (x{count})' * (count > 1)}: {fate}"
            for (pattern, fate), count in counts.items()
        ]
        shares: dict[str, float] = collections.defaultdict(float)
        for name, share in self.whole.items():
            shares[pattern_of(name)] += share
        if shares:
            lines.append(f"Whole on every rank: {sum(shares.values()):.2%} of the parameters")
            lines += [f"  {pattern}: {share:.2%}" for pattern, share in shares.items()]
        return "\n".join(lines)


def whole_shares(model: nn.Module) -> dict[str, float]:
    """A tied weight counts for the first module that has it."""
    total = sum(parameter.numel() for parameter in model.parameters())
    shares: dict[str, float] = collections.defaultdict(float)
    for name, parameter in model.named_parameters():
        if not isinstance(parameter, DTensor) or parameter.placements[0].is_replicate():
            shares[name.rpartition(".")[0]] += parameter.numel() / total
    return dict(shares)
