"""An all-gather and the GEMMs that consume it: the strategies."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from . import costs, staging
from .costs import Problem
from .gather import Gather
from .memory import Operand, Type
from .steps import MAIN, Product, Shard, Tiling
from .strategy import PER_SHARD, STORES, Strategy, choose, fused_gemm, fused_obstacle
from .timings import Format, Workload
from .topology import Options


class Work(NamedTuple):
    """This rank's shard, and what all shards are multiplied with."""

    gather: Gather
    own: Operand
    #: Their outputs are in sequence order.
    products: Sequence[Product]
    fast_accum: bool
    #: Queues other work once the shards are on their way. The GEMMs must not depend on it.
    meanwhile: Callable[[], object] = lambda: None


def gather_problem(
    gather: Gather, own: Operand, products: Sequence[Product], options: Options
) -> Problem:
    topology, rows = gather.builder.topology, max(gather.shards.rows)
    weights = [product.weight for product in products]
    return Problem(
        topology,
        rows,
        tuple(product.out.cols for product in products),
        own.data.cols,
        costs.accumulation(own, options.fast_accum),
        rows * own.data.cols * own.data.type.size,
        gather.sender.kernel_obstacle or fused_obstacle(topology, own, weights),
        # One GEMM can span shards whose tensor scales differ only if it takes row scales.
        can_span=topology.hopper or topology.cublas_scales or own.scaling != "tensor",
        scale_bytes=gather.scale_bytes,
    )


def gather_gemm(
    gather: Gather,
    own: Operand,
    products: Sequence[Product],
    options: Options,
    meanwhile: Callable[[], object] = lambda: None,
) -> None:
    """Gathers the shards and multiplies them with each weight. Afterwards all have arrived."""
    problem = gather_problem(gather, own, products, options)
    weights = [product.weight for product in products]
    workload = Workload(
        "all-gather",
        own.data.cols,
        Format.of(own),
        tuple((weight.data.rows, Format.of(weight)) for weight in weights),
        products[0].out.type if products else Type.BF16,
        options.fast_accum,
    )
    method = options.method if products else "sequential"
    strategy = choose(gather.builder, STRATEGIES, method, problem, workload, gather.shards)
    strategy.emit(problem, Work(gather, own, products, options.fast_accum, meanwhile))


class GatherStrategy(Strategy):
    @abc.abstractmethod
    def emit(self, problem: Problem, work: Work) -> None: ...


@dataclasses.dataclass(frozen=True)
class SequentialGather(GatherStrategy):
    """Waits for all shards, then multiplies."""

    method = "sequential"
    #: Whether one GEMM spans all shards.
    spans: bool

    @classmethod
    def suits(cls, problem: Problem) -> bool:
        return problem.topology.hopper

    @classmethod
    def candidates(cls, problem: Problem) -> Iterator[SequentialGather]:
        yield cls(problem.can_span and problem.topology.world > 1 and not problem.is_empty)

    def estimate(self, problem: Problem) -> float:
        peers = problem.topology.world - 1
        waiting_us = costs.POLL_US if problem.topology.polls else costs.STREAM_WAIT_US * peers
        arrival_us = peers * problem.send_us + waiting_us
        return arrival_us + problem.gemm_us(peers + 1) + costs.SEQUENTIAL_GATHER_US

    def emit(self, problem: Problem, work: Work) -> None:
        with _cublas(work, self.spans) as gemms:
            work.gather.send(work.own, "poll", at_once=True, spans=self.spans)
            work.meanwhile()
            work.gather.complete()
            gemms.multiply_all(self.spans)


@dataclasses.dataclass(frozen=True)
class StoredGather(SequentialGather):
    """A small collective, then the GEMMs."""

    method = STORES

    @classmethod
    def suits(cls, problem: Problem) -> bool:
        return problem.is_small

    def estimate(self, problem: Problem) -> float:
        world = problem.topology.world
        gemms_us = problem.gemm_us(world) if self.spans else world * problem.gemm_us(1)
        return problem.stores_us + gemms_us

    def emit(self, problem: Problem, work: Work) -> None:
        with _cublas(work, repeats_scales=False) as gemms:
            work.meanwhile()
            work.gather.store(work.own)
            gemms.multiply_all(self.spans)


@dataclasses.dataclass(frozen=True)
class SplitGather(GatherStrategy):
    """GEMMs on chunks: the local shard alone, then together those that will have arrived."""

    method = "split"
    #: Whether a small kernel waits before each GEMM. It would keep an SM from a GEMM beside it, so
    #: all then run on one stream. Otherwise they take turns on two, which wait for the flags.
    polls: bool
    #: Whether a typical rank's GEMMs span shards. Each rank cuts its own chunks.
    spans: bool

    @classmethod
    def suits(cls, problem: Problem) -> bool:
        return True

    @classmethod
    def candidates(cls, problem: Problem) -> Iterator[SplitGather]:
        typical = costs.gather_chunks(problem, problem.typical_wrap)[1]
        yield cls(problem.split_polls, problem.can_span and max(typical) > 1)

    def estimate(self, problem: Problem) -> float:
        time_us, chunks = costs.gather_chunks(problem, problem.typical_wrap)
        if not self.polls:
            waits_us = costs.STREAM_WAIT_US * (problem.topology.world - 1)
            return time_us + waits_us + costs.SECOND_STREAM_US
        busy_us = sum(problem.gemm_us(n) + problem.ragged_us + costs.POLL_US for n in chunks)
        return max(time_us + costs.POLL_US, busy_us)

    def chunks(self, problem: Problem) -> tuple[int, ...]:
        """How many shards each of this rank's GEMMs takes, in order of arrival."""
        rank, world = problem.topology.rank, problem.topology.world
        return costs.gather_chunks(problem, world - rank)[1] if problem.can_span else (1,) * world

    def details(self, problem: Problem) -> str:
        return f"chunks {self.chunks(problem)}"

    def emit(self, problem: Problem, work: Work) -> None:
        gather, builder, chunks = work.gather, work.gather.builder, self.chunks(problem)
        streams = builder.gemm_streams[: 1 if self.polls else len(chunks)]
        with _cublas(work, max(chunks) > 1) as gemms:
            gather.send(
                work.own, "poll" if self.polls else "stream", late=self.polls, spans=self.spans
            )
            work.meanwhile()
            for stream in streams:
                builder.follow(stream, MAIN)
            for index, distances in enumerate(costs.spans(chunks)):
                stream = streams[index % len(streams)]
                gather.sender.wait(stream, distances if index else ())
                gemms.multiply(stream, problem.topology.sender(distances[0]), len(distances))
            builder.join(streams)


@dataclasses.dataclass(frozen=True)
class PerShardGather(SplitGather):
    """The benchmark's baseline: one GEMM a shard, on two streams."""

    method = PER_SHARD

    @classmethod
    def suits(cls, problem: Problem) -> bool:
        return False

    @classmethod
    def candidates(cls, problem: Problem) -> Iterator[PerShardGather]:
        yield cls(polls=False, spans=False)

    def chunks(self, problem: Problem) -> tuple[int, ...]:
        return (1,) * problem.topology.world


@dataclasses.dataclass(frozen=True)
class FusedGather(GatherStrategy):
    """One persistent kernel, which waits for each shard just before it loads it."""

    method = "fused"
    tiling: Tiling

    @classmethod
    def suits(cls, problem: Problem) -> bool:
        return not problem.fused_obstacle

    @classmethod
    def candidates(cls, problem: Problem) -> Iterator[FusedGather]:
        yield cls(costs.gather_tiling(problem))

    def estimate(self, problem: Problem) -> float:
        return costs.fused_gather_us(problem, self.tiling.tile_n) + costs.FUSED_GATHER_US

    def details(self, problem: Problem) -> str:
        return self.tiling.describe()

    def emit(self, problem: Problem, work: Work) -> None:
        gather, shards = work.gather, work.gather.shards
        gather.send(work.own, "kernel", late=True)
        work.meanwhile()

        def entry(distance: int) -> Shard | None:
            rank = problem.topology.sender(distance)
            if not shards.rows[rank]:
                return None
            outs = tuple(shards.in_sequence_order(each.out, rank) for each in work.products)
            if not distance:
                return Shard(gather.own, outs)
            return Shard(gather.shard(rank), outs, wait=gather.sender.flag(rank))

        table = [entry(distance) for distance in range(problem.topology.world)]
        step = fused_gemm(table, work.products, self.tiling, work.fast_accum)
        gather.sender.consume(step, costs.patience_us(problem.topology, problem.shard_bytes))


STRATEGIES = (StoredGather, SequentialGather, FusedGather, SplitGather, PerShardGather)


class ChunkGemms(NamedTuple):
    """GEMMs on chunks of shards. Their outputs are in shard order."""

    work: Work
    #: The weights for GEMMs that span shards.
    spanning: Sequence[Operand]

    def multiply_all(self, spans: bool) -> None:
        world = self.work.gather.builder.topology.world
        for first in [0] if spans else range(world):
            self.multiply(MAIN, first, world if spans else 1)

    def multiply(self, stream: int, first: int, count: int) -> None:
        gather, _, products, fast_accum, _ = self.work
        rows = gather.shards.span(first, count)
        if not rows[1] or not any(product.out.cols for product in products):
            return
        is_own = (first, count) == (gather.builder.topology.rank, 1)
        x = gather.own if is_own else gather.span(stream, first, count)
        for (weight, bias, out), spanning in zip(products, self.spanning, strict=True):
            part = Product(spanning if count > 1 else weight, bias, out.take_rows(*rows))
            gather.builder.gemm(stream, x, part, fast_accum, reuses_weight=True)


@contextlib.contextmanager
def _cublas(work: Work, repeats_scales: bool) -> Iterator[ChunkGemms]:
    """Enter it before the gather is sent. At its end the outputs are put into sequence order.

    With ``repeats_scales`` the gather's first kernel turns the weights' tensor scales into row
    scales. Otherwise each GEMM that spans shards does that itself.
    """
    builder, shards = work.gather.builder, work.gather.shards
    weights = [product.weight for product in work.products]
    for index, (data, scales) in enumerate(weights):
        if repeats_scales and scales and scales.scaling == "tensor":
            # cuBLASLt needs row scales on both operands or on neither.
            by_row = builder.scales("row", data.rows, data.cols)
            builder.store(scales.grid.repeated(data.rows), by_row.grid)
            weights[index] = Operand(data, by_row)
    outs = [product.out for product in work.products]
    with staging.written_in_shard_order(builder, outs, shards) as staged:
        pairs = zip(work.products, staged, strict=True)
        products = [product._replace(out=out) for product, out in pairs]
        yield ChunkGemms(work._replace(products=products), weights)
