"""A GEMM and the reduce-scatter of its product: the strategies."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from . import costs
from .builder import Builder
from .costs import Problem
from .memory import Operand, Segments, Type
from .scatter import Scatter
from .shards import Shards
from .steps import (
    MAIN,
    SEND,
    Flag,
    Place,
    Product,
    Shard,
    StreamWaitFlag,
    Tiling,
)
from .strategy import PER_SHARD, STORES, Strategy, choose, fused_gemm, fused_obstacle
from .timings import Format, Workload
from .topology import Options


class Work(NamedTuple):
    scatter: Scatter
    #: All tokens, in shard order.
    x: Operand
    weight: Operand
    fast_accum: bool

    def multiply(self, stream: int, first: int, count: int) -> None:
        """One GEMM computes the partial sums of consecutive ranks."""
        rows = self.scatter.shards.span(first, count)
        product = Product(self.weight, None, self.scatter.partials.take_rows(*rows))
        self.scatter.builder.gemm(
            stream, self.x.take_rows(*rows), product, self.fast_accum, reuses_weight=True
        )


def scatter_problem(scatter: Scatter, x: Operand, weight: Operand, options: Options) -> Problem:
    topology = scatter.builder.topology
    return Problem(
        topology,
        max(scatter.shards.rows),
        (weight.data.rows,),
        x.data.cols,
        costs.accumulation(x, options.fast_accum),
        scatter.packet_bytes,
        fused_obstacle(topology, x, [weight]),
        fp8_wire=options.fp8_wire,
    )


def gemm_scatter(
    builder: Builder, shards: Shards, x: Operand, weight: Operand, type: Type, options: Options
) -> Scatter:
    """Queues the GEMMs and the sends. Other work may follow before the caller's ``reduce``."""
    scatter = Scatter(builder, shards, weight.data.rows, type, options.fp8_wire)
    fill_scatter(scatter, x, weight, options)
    return scatter


def fill_scatter(scatter: Scatter, x: Operand, weight: Operand, options: Options) -> None:
    """``gemm_scatter`` into a scatter that exists."""
    builder, shards, type = scatter.builder, scatter.shards, scatter.partials.type
    problem = scatter_problem(scatter, x, weight, options)
    workload = Workload(
        "reduce-scatter", x.data.cols, Format.of(x), ((weight.data.rows, Format.of(weight)),), type,
        options.fast_accum, options.fp8_wire,
    )  # fmt: skip
    strategy = choose(builder, STRATEGIES, options.method, problem, workload, shards)
    strategy.emit(problem, Work(scatter, x, weight, options.fast_accum))


class ScatterStrategy(Strategy):
    """Estimates leave out the final sum, which all strategies share."""

    @abc.abstractmethod
    def emit(self, problem: Problem, work: Work) -> None: ...


@dataclasses.dataclass(frozen=True)
class SequentialScatter(ScatterStrategy):
    """One GEMM, then the sends."""

    method = "sequential"

    @classmethod
    def suits(cls, problem: Problem) -> bool:
        return problem.topology.hopper and problem.topology.route != "collective"

    @classmethod
    def candidates(cls, problem: Problem) -> Iterator[SequentialScatter]:
        yield cls()

    def estimate(self, problem: Problem) -> float:
        world = problem.topology.world
        return problem.gemm_us(world) + (world - 1) * problem.send_us

    def emit(self, problem: Problem, work: Work) -> None:
        work.scatter.sender.open("kernel")
        work.multiply(MAIN, 0, problem.topology.world)
        work.scatter.send_after(MAIN, range(1, problem.topology.world))


@dataclasses.dataclass(frozen=True)
class StoredScatter(SequentialScatter):
    """One GEMM, then a small collective."""

    method = STORES

    @classmethod
    def suits(cls, problem: Problem) -> bool:
        return problem.is_small and not problem.fp8_wire

    def estimate(self, problem: Problem) -> float:
        return problem.gemm_us(problem.topology.world) + problem.stores_us

    def emit(self, problem: Problem, work: Work) -> None:
        work.multiply(MAIN, 0, problem.topology.world)
        work.scatter.stored = True


@dataclasses.dataclass(frozen=True)
class SplitScatter(ScatterStrategy):
    """GEMMs on chunks of shards, each sent as soon as it is done. The local shard comes last."""

    method = "split"

    @classmethod
    def suits(cls, problem: Problem) -> bool:
        # In one hardware queue each signal may hold up the GEMMs behind it, so nothing overlaps.
        return not (problem.topology.one_queue and FusedScatter.suits(problem))

    @classmethod
    def candidates(cls, problem: Problem) -> Iterator[SplitScatter]:
        yield cls()

    def estimate(self, problem: Problem) -> float:
        time_us, chunks = costs.scatter_chunks(problem, problem.typical_wrap)
        return time_us + problem.ragged_us * (len(chunks) - 1) + costs.SPLIT_SCATTER_US

    def chunks(self, problem: Problem) -> tuple[tuple[int, ...], int]:
        """How many shards each of this rank's GEMMs takes, and on how many streams they run."""
        chunks = costs.scatter_chunks(problem, problem.topology.rank)[1]
        # With few GEMMs, forking a second stream takes longer than it saves.
        return chunks, 2 if len(chunks) > 3 else 1

    def details(self, problem: Problem) -> str:
        return f"chunks {self.chunks(problem)[0]}"

    def emit(self, problem: Problem, work: Work) -> None:
        builder, topology = work.scatter.builder, problem.topology
        chunks, num_streams = self.chunks(problem)
        work.scatter.sender.open("kernel")
        streams = builder.gemm_streams[:num_streams]
        for stream in streams:
            builder.follow(stream, MAIN)
        for index, positions in enumerate(costs.spans(chunks)):
            stream, stop = streams[index % len(streams)], positions.stop
            work.multiply(stream, topology.receiver(stop), len(positions))
            work.scatter.send_after(
                stream, range(positions.start + 1, min(stop + 1, topology.world))
            )
        builder.join(streams)


@dataclasses.dataclass(frozen=True)
class PerShardScatter(SplitScatter):
    """The benchmark's baseline: one GEMM a shard, on two streams."""

    method = PER_SHARD

    @classmethod
    def suits(cls, problem: Problem) -> bool:
        return False

    def chunks(self, problem: Problem) -> tuple[tuple[int, ...], int]:
        return (1,) * problem.topology.world, problem.topology.world


@dataclasses.dataclass(frozen=True)
class FusedScatter(ScatterStrategy):
    """One persistent kernel, which raises a flag for the send of each shard that is complete."""

    method = "fused"
    tiling: Tiling

    @classmethod
    def suits(cls, problem: Problem) -> bool:
        topology = problem.topology
        sends_are_kernels = topology.sends_need_sms or topology.route == "collective"
        return not (problem.fused_obstacle or sends_are_kernels)

    @classmethod
    def candidates(cls, problem: Problem) -> Iterator[FusedScatter]:
        yield cls(costs.scatter_tiling(problem))

    def estimate(self, problem: Problem) -> float:
        return costs.fused_scatter_us(problem, self.tiling)

    def details(self, problem: Problem) -> str:
        return self.tiling.describe()

    def emit(self, problem: Problem, work: Work) -> None:
        scatter, builder, topology = work.scatter, work.scatter.builder, problem.topology
        scatter.sender.open("kernel")

        def entry(owner: int) -> Shard | None:
            x = work.x.take_rows(*scatter.shards.span(owner))
            if not x.data.rows:
                return None
            if owner == topology.rank:
                return Shard(x, (Segments(scatter.partial(owner)),))
            data, scales = scatter.outgoing(owner)
            done = Flag(Place.LOCAL, scatter.sender.channel, owner)
            return Shard(x, (Segments(data),), scales and scales.grid, signal=done)

        table = [entry(topology.receiver(each)) for each in range(1, topology.world + 1)]
        builder.follow(SEND, MAIN)
        products = [Product(work.weight, None, scatter.partials)]
        builder.add(fused_gemm(table, products, self.tiling, work.fast_accum))
        for positions in costs.spans(costs.wait_groups(problem, self.tiling)):
            entries = table[positions.start : positions.stop]
            if flags := tuple(each.signal for each in entries if each and each.signal):
                builder.add(StreamWaitFlag(SEND, flags))
            for position in positions:
                scatter.send(position + 1)


STRATEGIES = (StoredScatter, SequentialScatter, FusedScatter, SplitScatter, PerShardScatter)
