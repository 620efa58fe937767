"""The schedule with which a strategy is timed: its collective and GEMMs, on stand-in data."""

from __future__ import annotations

from typing import NamedTuple

from . import operations
from .builder import ALIGNMENT_BYTES, Builder
from .memory import Operand, Scales, View, round_up, scale_grid
from .steps import Product, Schedule
from .timings import Format, Trial
from .topology import Options, Topology


class StandIn(NamedTuple):
    schedule: Schedule
    #: The bytes that it reads of its two regions, "values" and "scales".
    sizes: dict[str, int]


def stand_in(topology: Topology, trial: Trial, method: str) -> StandIn:
    workload, shards, _ = trial
    builder = Builder(topology._replace(timings=None), one_collective=True)
    options = Options(method, workload.fast_accum, workload.fp8_wire)
    sizes = {"values": 0, "scales": 0}

    def placed(view: View) -> View:
        view = view._replace(offset=sizes[view.region])
        sizes[view.region] += round_up(view.span_bytes, ALIGNMENT_BYTES)
        return view

    def operand(rows: int, format: Format) -> Operand:
        data = placed(View.dense("values", rows, workload.k, format.type))
        if format.scaling is None:
            return Operand(data)
        grid = placed(scale_grid("scales", 0, format.scaling, rows, workload.k))
        return Operand(data, Scales(format.scaling, grid))

    def products(rows: int) -> list[Product]:
        return [
            Product(operand(n, format), None, builder.matrix(rows, n, workload.out_type))
            for n, format in workload.weights
        ]

    own_rows = shards.rows[topology.rank]
    if workload.collective == "all-gather":
        x = operand(own_rows, workload.x)
        operations.all_gather_gemm(builder, shards, x, products(shards.total), options)
    else:
        x = operand(shards.total, workload.x)
        operations.gemm_reduce_scatter(builder, shards, x, products(own_rows)[0], options)
    return StandIn(builder.finish(), sizes)
