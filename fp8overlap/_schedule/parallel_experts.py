"""Plans the tokens' journey to experts on several ranks, and that of their sums back.

Every rank gathers all tokens in FP8, and picks its own experts' rows from them. It adds up each
token's rows, and the sums are scattered. So no message's size depends on the routing::

    forward   main stream  cast | route | cast weights | gate and up | down by slabs | add up
              link                gather x ...........                 slab 0 | slab 1
    backward  main stream  cast | transpose weights | both dgrads | both wgrads | add up
              link                gather dy .......                 scatter dx

Without sequence parallelism every rank has all tokens already, and the sums are all-reduced.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from . import costs, experts, staging
from .all_reduce import gather_sums, sum_by_stores
from .builder import Builder
from .expert_steps import Ids, Spread, SpreadRows
from .experts import Incoming, Mixture, Outgoing
from .gather import Gather
from .grouped import Arena, Scratch, last_end
from .memory import Operand, Segments, Type, View, ceil_div, round_up
from .scatter import Scatter
from .senders import in_slot, new_sender
from .shards import Shards
from .steps import MAIN, MAX_CHANNELS, Choice, Move, RowCast

#: Smaller shards arrive too soon after one another to be worth a kernel each.
_SHARD_BYTES_OF_A_KERNEL = 2 << 20
#: Slabs are whole tiles of the GEMM. Each takes a channel, and the two gathers take one each.
_SLAB_COLS, _MAX_SLABS = 256, MAX_CHANNELS - 2
#: The kernels that add take columns in eights.
_ADDED_COLS = 8


class Journey(NamedTuple):
    #: Each rank's tokens. Without ``gathers``, those whose sums it adds up.
    shards: Shards
    #: Whether each rank brings only its own tokens, and gets only their sums.
    gathers: bool
    #: "sequential" overlaps nothing. Only "auto" takes small collectives.
    method: str


class Gathered(Incoming):
    """It casts this rank's tokens and starts to send them. ``lay_out`` gives room for the cast."""

    def __init__(
        self,
        builder: Builder,
        journey: Journey,
        tokens: View,
        lay_out: Callable[[Arena, int, int], Operand],
    ) -> None:
        super().__init__(builder, own := lay_out(Scratch(builder), tokens.rows, tokens.cols))
        shards, data = journey.shards, own.data
        if data.rows:
            builder.add(RowCast(MAIN, Operand(tokens), own, True))
        self._gather = gather = Gather(builder, shards, data.cols, data.type, own.scaling)
        is_short = max(shards.rows) * data.cols * data.type.size < _SHARD_BYTES_OF_A_KERNEL
        self._at_once = journey.method == "sequential" or (journey.method == "auto" and is_short)
        self._has_arrived = False
        if journey.method == "auto" and gather.can_store:
            gather.store(own)
            self._at_once = True
        else:
            gather.send(own, "poll", at_once=self._at_once, late=not self._at_once)
        if journey.method == "sequential":
            self._await_all()

    def _await_all(self) -> None:
        if not self._has_arrived:
            self._gather.complete()
        self._has_arrived = True

    def arrivals(self) -> Iterator[tuple[int, Operand]]:
        """Waits for the tokens piece by piece. Yields each piece's first token, and the piece."""
        gather, topology = self._gather, self._builder.topology
        if self._at_once:
            yield 0, self.whole()
            return
        yield gather.shards.span(topology.rank)[0], gather.own
        for distance in range(1, topology.world):
            gather.sender.wait(MAIN, [distance])
            sender = topology.sender(distance)
            yield gather.shards.span(sender)[0], gather.shard(sender)
        self._has_arrived = True

    def spread(self, rows: View, target: Operand, kept: Operand | None) -> None:
        """The tokens stay where they arrive, so ``kept`` is not used."""
        for first, piece in self.arrivals():
            if count := piece.data.rows:
                spread = Spread(rows.take_rows(first, count), target)
                self._builder.add(SpreadRows(MAIN, piece, spread))

    def whole(self) -> Operand:
        self._await_all()
        if not self._at_once:
            self._gather.place_own()
        return self._gather.span(MAIN, 0, self._builder.topology.world)


class RankSums(Outgoing):
    """Adds up the ranks' partial sums, whose slabs leave as soon as they are written.

    Args:
        out: this rank's tokens, or without a gather all of them.
        work_us: how long writing all slabs takes. With 0 there is only one slab.
    """

    def __init__(self, builder: Builder, journey: Journey, out: View, work_us: float = 0) -> None:
        self._builder, self._journey, self._out = builder, journey, out
        shards, cols = journey.shards, round_up(max(out.cols, 1), _ADDED_COLS)
        fits = staging.fits(builder, out, out.rows, cols, out.type)
        self._total = out if fits else builder.matrix(out.rows, cols, out.type)
        shard_bytes = max(shards.rows) * cols * out.type.size
        if not journey.gathers:
            shard_bytes = ceil_div(self._total.num_bytes, len(shards.rows))
        self._is_small = journey.method == "auto" and costs.is_small(builder.topology, shard_bytes)
        self._is_finished = False
        self._scatters: dict[int, Scatter] = {}
        #: Each slab as it travels. One of an odd width is padded by a copy.
        self._partials = {0: self._total}
        if journey.gathers or not self._is_small:
            width = round_up(ceil_div(cols, self._num_slabs(shard_bytes, work_us)), _SLAB_COLS)
            for first in range(0, cols, width):
                scatter = Scatter(builder, shards, min(width, cols - first), out.type, False)
                scatter.stored = self._is_small
                self._scatters[first], self._partials[first] = scatter, scatter.partials
            how = "stores" if self._is_small else f"{len(self._scatters)} slabs"
            builder.choices.append(Choice(f"sums: {how}"))
        self.slabs = {
            first: each
            if first + each.cols <= out.cols
            else builder.matrix(each.rows, out.cols - first, out.type)
            for first, each in self._partials.items()
        }

    def _num_slabs(self, shard_bytes: int, work_us: float) -> int:
        method = self._journey.method
        if self._is_small or method == "sequential" or not work_us:
            return 1
        counts = range(1 if method == "auto" else 2, _MAX_SLABS + 1)
        topology = self._builder.topology
        return min(counts, key=lambda n: costs.slabs_us(topology, n, shard_bytes, work_us))

    def send(self, first_col: int = 0) -> None:
        slab, partial = self.slabs[first_col], self._partials[first_col]
        if slab != partial:
            self._builder.repack(MAIN, [Move(Segments(slab), Segments(partial))])
        if not self._is_small:
            scatter = self._scatters[first_col]
            scatter.sender.open("kernel")
            scatter.send_after(MAIN, range(1, self._builder.topology.world))
        if self._journey.method == "sequential":
            self.finish()

    def finish(self) -> None:
        if self._is_finished:
            return
        self._is_finished = True
        builder, (shards, gathers, _), total = self._builder, self._journey, self._total
        own = total if gathers else total.take_rows(*shards.span(builder.topology.rank))
        for first, scatter in self._scatters.items():
            scatter.reduce(None, own.take_cols(first, scatter.partials.cols))
        if not self._scatters:
            sum_by_stores(builder, total)
        elif not gathers:
            gather_sums(builder, shards, total)
        if total != self._out:
            builder.repack(MAIN, [Move(Segments(total), Segments(self._out))])


class Dispatch(NamedTuple):
    """This rank's arguments, for the part of forward that needs no room for the rows."""

    x: View
    #: With a gather, its matrix is dense.
    ids: Ids
    #: The routing weights in FP32, if they are gathered.
    weights: View | None
    #: INT32 [1, 1], which may be host memory: it gets the number of this rank's rows.
    num_rows: View | None = None


def forward(
    builder: Builder,
    journey: Journey,
    mixture: Mixture,
    own: Dispatch,
    out: View,
    is_dispatched: bool,
) -> None:
    """``is_dispatched`` says that an earlier call has run ``dispatch``."""
    rows, scaling = mixture.grouping.usual_rows, mixture.down.arithmetic.scaling
    if journey.gathers and rows and not is_dispatched:
        dispatch(builder, journey, mixture, own)
        is_dispatched = True
    flops, moved_bytes = 2 * rows * mixture.ffn_size, 2 * (rows + journey.shards.total)
    mode = "block" if scaling else "plain"
    work_us = out.cols * costs.work_us(builder.topology, mode, flops, moved_bytes)
    x, ids = Operand(own.x), None if journey.gathers else own.ids
    if mixture.x and (journey.gathers or (is_dispatched and mixture.x.scales)):
        x = mixture.x
    sums = RankSums(builder, journey, out, work_us)
    experts.forward(builder, mixture, Incoming(builder, x), ids, sums, is_dispatched)


def dispatch(builder: Builder, journey: Journey, mixture: Mixture, own: Dispatch) -> None:
    """Sorts the choices and casts the weights, while it gathers or casts the mixture's ``x``."""
    ids, tokens = own.ids, None
    if own.weights:
        all_ids = builder.matrix(journey.shards.total, ids.matrix.cols, ids.matrix.type)
        pairs = [(_as_words(ids.matrix), _as_words(all_ids)), (own.weights, mixture.weights)]
        await_routing, ids = _share(builder, journey.shards, pairs), ids._replace(matrix=all_ids)
        tokens = Gathered(builder, journey, own.x, mixture.gate_up.arithmetic.input_rows)
        await_routing()
    mixture.routing.sort(builder, ids)
    if own.num_rows:
        count = last_end(mixture.routing.ends)
        builder.repack(MAIN, [Move(Segments(count), Segments(own.num_rows))])
    if not tokens and mixture.x and mixture.x.scales:
        builder.add(RowCast(MAIN, Operand(own.x), mixture.x, True))
    mixture.gate_up.cast_early(builder)
    mixture.down.cast_early(builder)
    for first, piece in tokens.arrivals() if tokens else ():
        assert mixture.x
        target = mixture.x.take_rows(first, piece.data.rows)
        pairs = [(piece.data, target.data)]
        if piece.scales and target.scales:  # They are column-major.
            pairs.append((piece.scales.grid.transposed(), target.scales.grid.transposed()))
        builder.repack(MAIN, [Move(Segments(old), Segments(new)) for old, new in pairs])


def _as_words(dense: View) -> View:
    """The same bytes as a matrix of FP32, the type that every kernel can copy."""
    cols = dense.cols * dense.type.size // Type.FP32.size
    return View.dense(dense.region, dense.rows, cols, Type.FP32, dense.offset)


def _share(builder: Builder, shards: Shards, pairs: list[tuple[View, View]]) -> Callable[[], None]:
    """Gathers small FP32 matrices by one kernel's stores. Returns what completes that.

    Each pair is this rank's rows, and the matrix that gets those of all ranks.
    """
    sender, moves = new_sender(builder), []
    for own, whole in pairs:
        layouts = [View.dense("", rows, whole.cols, whole.type) for rows in shards.rows]
        slots = sender.slots(max(each.num_bytes for each in layouts))
        sender.share(own, layouts, slots)
        for rank, layout in enumerate(layouts):
            target = whole.take_rows(*shards.span(rank))
            moves.append(Move(Segments(in_slot(layout, slots, rank)), Segments(target)))
    sender.open("kernel", announce=True)

    def complete() -> None:
        sender.wait(MAIN, range(1, builder.topology.world))
        builder.repack(MAIN, moves)

    return complete
