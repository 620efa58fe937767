"""An MLP's forward pass band by band, so that the link works beside both of its GEMMs.

A band is a run of shards in their order of arrival. It goes through the first GEMM, the activation
and the second GEMM, and its partial sums leave while the next band is computed. This rank's own
shard takes the first GEMM before all others, and the second after them::

    main stream  up(0)  up(1..3) down(1..3)  up(4..6) down(4..6)  up(7) down(7)  down(0)  sum
    link         gather 1 2 3 4 5 6 7        scatter 1 2 3        4 5 6          7
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from . import costs, gather_gemm, gemm_scatter
from .costs import Problem
from .gather import Gather
from .memory import Operand
from .scatter import Scatter
from .steps import MAIN, Choice, Product
from .strategy import Strategy
from .topology import Options

#: Fitted to measurements: beside bands, the GEMMs in turn take this much longer than modelled.
_IN_TURN_FACTOR = 1.04


class Work(NamedTuple):
    gather: Gather
    own: Operand
    #: The first GEMM's, for all tokens.
    products: Sequence[Product]
    first_options: Options
    #: Queues the steps that fill both layers' weights.
    cast_weights: Callable[[], None]
    #: Queues the activation of rows of the products, given by start and count, and returns it.
    activate: Callable[[int, int], Operand]
    scatter: Scatter
    #: A matrix like the activation of all tokens.
    activated: Operand
    weight: Operand
    second_options: Options


class _Model(NamedTuple):
    up: Problem
    down: Problem
    #: The time of the weights' casts.
    cast_us: float

    def activation_us(self, num_shards: int) -> float:
        """A pass that reads the first GEMM's output and writes FP8, and a launch beside it."""
        values = num_shards * self.up.rows * (2 * sum(self.up.ns) + self.down.k)
        return costs.memory_us(values) + costs.memory_us(0)

    def in_turn_us(self) -> float:
        """The time if each GEMM overlaps only its own collective."""
        gather_us = _best_us(gather_gemm.STRATEGIES, self.up)
        scatter_us = _best_us(gemm_scatter.STRATEGIES, self.down)
        return self.cast_us + gather_us + self.activation_us(self.up.topology.world) + scatter_us

    def cut(self, wrap: int) -> tuple[float, tuple[int, ...]]:
        """The fastest cut of the peers' shards into bands, and its time.

        No band spans position ``wrap``: see ``costs.gather_chunks``.
        """
        up, down, world = self.up, self.down, self.up.topology.world
        first_us = [up.gemm_us(n) + up.ragged_us + self.activation_us(n) for n in range(world)]
        second_us = [down.gemm_us(n) + down.ragged_us for n in range(world)]
        # For each prefix: every (GEMMs' end, sends' end, bands) that no other beats on both.
        fronts: dict[int, list[tuple[float, float, tuple[int, ...]]]] = {
            1: [(self.cast_us + first_us[1], (world - 1) * up.send_us, ())]
        }
        for end in range(2, world + 1):
            candidates, earliest = [], wrap if wrap < end else 1
            for start in range(earliest if up.can_span else end - 1, end):
                count = end - start
                for computed, sent, bands in fronts[start]:
                    done = max(computed, (end - 1) * up.send_us) + costs.POLL_US
                    done += first_us[count] + second_us[count]
                    link = max(sent, done) + count * down.send_us
                    candidates.append((done, link, (*bands, count)))
            fronts[end] = costs.undominated(candidates)
        return min((max(done + second_us[1], sent), bands) for done, sent, bands in fronts[world])


def _best_us(kinds: Sequence[type[Strategy]], problem: Problem) -> float:
    suited = (kind for kind in kinds if kind.suits(problem))
    return min(each.estimate(problem) for kind in suited for each in kind.candidates(problem))


def emit_if_faster(work: Work, cast_bytes: int) -> bool:
    """Queues all but the final sum, if the method asks for bands or the model prefers them.

    ``cast_bytes`` is what casting the weights moves. All ranks decide alike.
    """
    up = gather_gemm.gather_problem(work.gather, work.own, work.products, work.first_options)
    down = gemm_scatter.scatter_problem(
        work.scatter, work.activated, work.weight, work.second_options
    )
    model = _Model(up, down, costs.memory_us(cast_bytes))
    method, topology = work.first_options.method, up.topology
    if up.is_empty or method not in ("auto", "split"):
        return False
    if method == "auto" and (
        not gemm_scatter.SplitScatter.suits(down)
        or _IN_TURN_FACTOR * model.in_turn_us() <= model.cut(up.typical_wrap)[0]
    ):
        return False
    bands = model.cut(topology.world - topology.rank)[1]
    work.gather.builder.choices.append(Choice("mlp: band by band", f"bands {bands}"))
    _emit(work, bands, spans=up.can_span and topology.world > 2)
    return True


def _emit(work: Work, bands: Sequence[int], spans: bool) -> None:
    gather, scatter, builder = work.gather, work.scatter, work.gather.builder
    topology, weights = builder.topology, [product.weight for product in work.products]
    gemms = gather_gemm.ChunkGemms(
        gather_gemm.Work(gather, work.own, work.products, work.first_options.fast_accum), weights
    )

    def up(first: int, count: int) -> Operand:
        gemms.multiply(MAIN, first, count)
        return work.activate(*gather.shards.span(first, count))

    def down(activated: Operand, first: int, count: int) -> None:
        out = scatter.partials.take_rows(*gather.shards.span(first, count))
        product = Product(work.weight, None, out)
        builder.gemm(MAIN, activated, product, work.second_options.fast_accum)

    gather.send(work.own, "poll", spans=spans)
    scatter.sender.open("kernel")
    work.cast_weights()
    own = up(topology.rank, 1)
    for distances in costs.spans((1, *bands))[1:]:
        gather.sender.wait(MAIN, distances)
        first = topology.sender(distances[0])
        down(up(first, len(distances)), first, len(distances))
        # The sums go back where the shards came from.
        scatter.send_after(MAIN, [topology.world - distance for distance in distances])
    down(own, topology.rank, 1)
