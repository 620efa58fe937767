"""The steps that a schedule is made of, and the protocol that they follow.

Every call on a buffer has the same frame, around any number of collectives::

    Begin           wait until every peer has acknowledged the previous call; take those
                    acknowledgements; write the call's signature and small data to every peer
    Copy, Signal    the owner of a shard copies it into a peer's heap, then raises a flag there
    StreamWaitFlag  the reader waits for that flag: on a stream, or inside a kernel
    Finish          compare signatures; lower the flags; acknowledge to every peer

Flags are one-slot semaphores, so no step holds a value that changes from call to call and a
captured call replays correctly. Each collective has a channel of flags to itself. Every call raises
at least one flag between each pair of ranks, so no rank gets more than one call ahead. Steps are
listed in queue order, and a schedule must finish if each rank runs them one at a time. A CUDA graph
forgets that order, so graph_edges.py gives it the edges that it needs in its place.

A kernel that waits must not hold the SMs that its release needs, be that a signal, another buffer's
call or NCCL. So only one thread block ever waits without a short limit. ``FusedGemm`` and
``Reduce`` fill the GPU, and if they name flags they come twice::

    the step, with ``patience_us``   an attempt: it gives up on a flag after that long, and ends
    KernelWaitFlag                   one warp waits for all of those flags
    the step again                   its completion: does what the attempt left, usually nothing

The checker in tests/support proves these rules.

A ``SmallCollective`` is one kernel that needs no heap and no flags, and may be a call's frame too.
When a peer is late, all but one of its blocks end. csrc/kernels/packets.cuh has its protocol.

csrc/host/steps.h declares the same fields under the same names.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from .expert_steps import ExpertStep, Spread
from .memory import Operand, Segments, View
from .model_steps import ModelStep
from .sources import Normalized, Source
from .timings import Trial

#: Streams. MAIN is the caller's; the others belong to the buffer.
MAIN, SEND, PULL = 0, 1, 2
GEMM_STREAMS = (MAIN, 3, 4)

#: The limits of the native steps. A test holds them to the extension's.
MAX_CHANNELS = 8
MAX_STORES = 8
MAX_OUTPUTS = 20
MAX_FUSED_WEIGHTS = 4
#: What a rank receives in one round of a small collective.
MAX_ROUND_BYTES = 4 << 20
#: Up to this many tokens, a call takes as few launches as it can.
FEW_TOKENS = 64


class Place(IntEnum):
    """Where a flag lives, which follows from who waits for it."""

    #: Raised by a peer, polled by a kernel: in the reader's GPU memory if the transport has any.
    POLLED = 0
    #: Raised by a peer, awaited by a stream: in shared host memory. A stream wait has no timeout,
    #: and there the watchdog can release it with a plain store, whatever the driver is doing.
    STREAMED = 1
    #: Raised by this rank's own work, so it needs no timeout. The next Begin lowers it.
    LOCAL = 2


class Flag(NamedTuple):
    """One flag of its reader. ``index`` is the sending rank, or for a LOCAL flag the shard."""

    place: Place
    channel: int
    index: int  # type: ignore[assignment]


class RecordEvent(NamedTuple):
    stream: int
    event: int


class WaitEvent(NamedTuple):
    stream: int
    event: int


class Store(NamedTuple):
    """Small data that a kernel copies. Either both views are dense, or they are FP32."""

    source: View
    target: View


class Begin(NamedTuple):
    """Opens a call. It also does what a ``Share`` does, which saves the first one's launch."""

    stream: int
    stores: tuple[Store, ...] = ()
    announce: Flag | None = None


class Share(NamedTuple):
    """One kernel makes the stores, and then raises the POLLED flag ``announce`` on every peer."""

    stream: int
    stores: tuple[Store, ...]
    announce: Flag | None = None


class Finish(NamedTuple):
    """Closes a call that used that many channels. If it failed, ``outputs`` are filled with NaN."""

    stream: int
    outputs: tuple[View, ...]
    num_channels: int


class Copy(NamedTuple):
    """A copy engine moves ``source`` to ``target``, which may be in a peer's heap."""

    stream: int
    source: View
    target: View


class Signal(NamedTuple):
    """Raises a flag of ``peer`` after the stream's earlier steps, without a kernel of ours."""

    stream: int
    peer: int
    flag: Flag


class StreamWaitFlag(NamedTuple):
    """Holds a stream until the flags are up."""

    stream: int
    flags: tuple[Flag, ...]


class KernelWaitFlag(NamedTuple):
    """A kernel of one warp polls the flags. It sees them sooner than a stream, but takes an SM."""

    stream: int
    flags: tuple[Flag, ...]


class Exchange(NamedTuple):
    """A torch.distributed call, which all ranks make together. Both views are dense scratch.

    Rank r sends ``source`` to r - ``distance`` and receives ``target`` from r + ``distance``.
    Distance 0 is an all-gather: ``target`` holds every rank's ``source``, this rank's in place.
    """

    stream: int
    distance: int
    source: View
    target: View


class Pattern(IntEnum):
    """What a small collective does. The numbers are those of csrc/host/steps.h."""

    #: ``out`` gets every rank's ``source``, with a scale for each row if they have scales.
    GATHER = 0
    #: ``out`` gets the sum of this rank's rows of every rank's ``source``.
    SCATTER = 1
    #: All-reduces: every rank adds everything; or adds a part, which a second round gathers.
    ONE_SHOT = 2
    TWO_SHOT = 3


class SmallCollective(NamedTuple):
    """One kernel stores to the peers, waits for theirs, and copies or adds. All ranks make it.

    Sums are taken in FP32 and in rank order, with ``bias`` last. An all-reduce may be in place.
    """

    stream: int
    pattern: Pattern
    source: Operand
    out: Operand
    bias: View | None
    #: Each rank's, in a gather or a scatter.
    rows: tuple[int, ...]
    #: CPU ranks have no packets. They signal a round on this channel, and a second on the next.
    channel: int
    #: Whether it stands for ``Begin`` and ``Finish``. If the call fails it fills ``out`` with NaN,
    #: so all of the call's outputs must be computed from that.
    is_call: bool


class Zero(NamedTuple):
    stream: int
    target: View


class Move(NamedTuple):
    """Fills ``target`` from ``source``: cut to its shape, or padded with zeros, and in its type."""

    source: Segments
    target: Segments


class Repack(NamedTuple):
    """A kernel copies matrices of any strides. FP8 stays as it is; other types may change."""

    stream: int
    moves: tuple[Move, ...]
    accumulate: bool = False


class Product(NamedTuple):
    """One weight's part in a GEMM: ``out = x @ weight.T + bias``. The bias has ``out``'s type."""

    weight: Operand
    bias: View | None
    out: View


class Variant(NamedTuple):
    """One of this library's Hopper kernels, by its id in csrc/cuda/variants.h, and its tiling."""

    id: int
    tile_tokens: int
    tile_n: int
    splits: int


class Gemm(NamedTuple):
    """One GEMM, on the kernel that the executor finds fastest, or else on ``variant``.

    ``staging`` has room for the scales in cuBLASLt's layout. ``tokens_inner`` says that the token
    count is K, as in a weight gradient.
    """

    stream: int
    x: Operand
    product: Product
    workspace: View
    staging: View
    fast_accum: bool
    accumulate: bool = False
    tokens_inner: bool = False
    variant: Variant | None = None


class Shard(NamedTuple):
    """A row of the fused kernel's table: wait, multiply ``source``, store, signal.

    There is a destination for each weight. With ``scales`` the one destination is E4M3, and they
    receive its 1x128 scales.
    """

    source: Operand
    destinations: tuple[Segments, ...]
    scales: View | None = None
    wait: Flag | None = None
    signal: Flag | None = None


class Tiling(NamedTuple):
    """The fused kernel's tile, of 128 rows by ``tile_n`` columns, and the order of its tiles.

    ``bands`` cuts the table of shards into groups whose tiles sweep the weight together.
    """

    tile_n: int
    bands: tuple[int, ...]

    def describe(self) -> str:
        return f"tile 128x{self.tile_n}, bands {self.bands}"


class FusedGemm(NamedTuple):
    """The persistent kernel, which works through a table of shards. None of them is empty.

    The sources are rows of at most two matrices, and each weight's destinations rows of one.
    """

    stream: int
    shards: tuple[Shard, ...]
    weights: tuple[Operand, ...]
    biases: tuple[View | None, ...]
    tiling: Tiling
    fast_accum: bool
    patience_us: float = 0.0

    @property
    def flags(self) -> list[Flag]:
        return [shard.wait for shard in self.shards if shard.wait]


class Reduce(NamedTuple):
    """``out = sum(parts) + bias`` in FP32, in order, reading each part once its flag is up."""

    stream: int
    parts: tuple[Operand, ...]
    waits: tuple[Flag | None, ...]
    bias: View | None
    out: View
    patience_us: float = 0.0

    @property
    def flags(self) -> list[Flag]:
        return [flag for flag in self.waits if flag]


class Rescale(NamedTuple):
    """``out = source * factors + bias`` in FP32, with the source's scales applied first.

    ``factors`` and ``bias`` are rows. The source is FP32, or ``out`` is bf16. It may be in place.
    """

    stream: int
    source: Operand
    factors: View | None
    bias: View | None
    out: View
    accumulate: bool = False


class SetScalar(NamedTuple):
    """``target`` is one FP32 value."""

    stream: int
    target: View
    value: float


class SmallCast(NamedTuple):
    """What ``Amax`` and ``Cast`` do for one rowwise target, in one launch of low latency.

    The source is neither empty nor FP8. Scales that are not ``given`` are not 128x128.
    """

    stream: int
    source: View
    target: Operand
    given: bool
    power_of_two: bool


class RowCast(NamedTuple):
    """Casts any number of rows in one pass: with row or 1x128 scales, or to a 16-bit type.

    The source is a 16- or 32-bit matrix or an activation's value. Targets may have more columns,
    which become zero. Rows that are aligned and a multiple of 8 long are the fastest.
    """

    stream: int
    source: Source
    #: It may be absent beside ``spread``, and otherwise has the type and the scaling of that.
    target: Operand | None
    power_of_two: bool
    #: INT32 [1, 1]: the rows from this one on are left alone.
    end: View | None = None
    spread: Spread | None = None


class AmaxJob(NamedTuple):
    """A matrix and where its magnitudes go: as a list of ``partials``, or by row and column.

    ``by_row`` and ``by_col`` are raised, not overwritten.
    """

    source: Source
    partials: View | None = None
    by_row: View | None = None
    by_col: View | None = None


class Amax(NamedTuple):
    """Measures matrices. ``reset``, a short row, is set to zero.

    If ``history`` holds anything but zeros, its maximum goes to the partials and nothing is read.
    """

    stream: int
    jobs: tuple[AmaxJob, ...]
    history: View | None = None
    reset: View | None = None


class Target(NamedTuple):
    """One result of a cast. It may be larger than the source; the rest becomes zero.

    It is FP8, or a rowwise 16- or 32-bit matrix without scales.

    With ``given`` the scales are read. Otherwise they are written: block scales from the data,
    a row's scale from its entry of ``bounds``, a tensor's from the maximum of ``bounds``.
    """

    operand: Operand
    bounds: View | None = None
    given: bool = False


class Guess(NamedTuple):
    """The bounds and the headroom of a cast whose tensor scale came from a sample."""

    bounds: View
    headroom: float


class CastJob(NamedTuple):
    """A matrix, and its results: as it lies, and transposed.

    Two FP8 results have one type and one scaling, and a tensor scale has one value for both.
    """

    source: Source
    rowwise: Target | None
    columnwise: Target | None = None
    #: Gets a row of FP32 column sums for each 128 rows of the source.
    sums: View | None = None
    #: Magnitudes are multiplied by this before they become scales.
    headroom: float = 1.0
    #: Is raised to the largest magnitude of the source.
    observed: View | None = None
    #: The job repeats an earlier one, and does nothing if that one's guess covers its ``bounds``.
    corrects: Guess | None = None


class Cast(NamedTuple):
    """Quantises matrices, each in one pass.

    Here and in ``Amax``, adjacent jobs on different results of one activation share their pass.
    """

    stream: int
    jobs: tuple[CastJob, ...]
    power_of_two: bool


class NormStatistics(NamedTuple):
    """Writes a norm's ``mean`` and ``rstd``.

    The maximum of ``partials``, a column, becomes the largest magnitude of the norm's output.
    """

    stream: int
    norm: Normalized
    eps: float
    partials: View


class NormGradient(NamedTuple):
    """``out`` gets the gradient of a norm's input, plus ``residual``. It overlaps no input.

    The rows of ``weight_sums`` and of ``bias_sums`` add up to the parameters' gradients. Both are
    FP32 and have one shape, with a row for each thread block.
    """

    stream: int
    norm: Normalized
    grad: View
    residual: View | None
    out: View | None
    weight_sums: View | None
    bias_sums: View | None


class Sum(NamedTuple):
    """An FP32 matrix, and the row, of any 16- or 32-bit type, that gets the sum of its rows."""

    source: View
    target: View


class SumRows(NamedTuple):
    """Adds partial sums in a fixed order."""

    stream: int
    sums: tuple[Sum, ...]
    accumulate: bool = False


class UpdateAmaxHistory(NamedTuple):
    """Shifts each row of ``history`` on by one and puts its ``observed`` first, if it is finite."""

    stream: int
    history: View
    observed: tuple[View, ...]


class NormCast(NamedTuple):
    """Writes a norm's statistics, and casts its output: by row, by 1x128 block, or to 16 bits.

    All of the norm's matrices are aligned, and have one 16-bit type and the target's columns.
    """

    stream: int
    norm: Normalized
    eps: float
    target: Operand


class SplitGemm(NamedTuple):
    """The split-K kernel, for several weights at once. Its operands are FP8 or have 16 bits.

    ``splits`` blocks share each tile of ``tile_n`` columns. ``addend`` has the type and the shape
    of the only product's ``out``, and is added to it.
    """

    stream: int
    x: Operand
    products: tuple[Product, ...]
    addend: View | None
    tile_n: int
    splits: int
    #: How many steps of 128 bytes of K each block brings into L2 while the previous kernel runs.
    prefetched_steps: int


class Attend(NamedTuple):
    """Attention for one token of each sequence. All matrices but the mask are aligned.

    ``query`` and ``out`` are [batch, heads * head_dim]. ``keys`` and ``values`` are the cache, as
    [batch * kv_heads * length, head_dim]. A zero byte in ``mask``, [batch, length], hides a key.
    """

    stream: int
    query: View
    keys: View
    values: View
    mask: View | None
    out: View
    kv_heads: int
    scale: float
    #: Whether the GPU can split a head's keys among the blocks of a cluster.
    in_clusters: bool
    #: [batch, kv_heads * head_dim]. They are first written to the cache, at the INT64 ``position``
    #: less ``first_position``. The cache's later rows are then ignored.
    key: View | None = None
    value: View | None = None
    position: View | None = None
    first_position: int = 0


#: The steps that order streams and ranks. The checker and the transports know each of them.
ProtocolStep = RecordEvent | WaitEvent | Begin | Finish | Signal | Exchange | SmallCollective
#: The steps that only wait for flags, read, write and signal.
DataStep = (
    Share
    | Copy
    | StreamWaitFlag
    | KernelWaitFlag
    | Zero
    | Repack
    | Gemm
    | FusedGemm
    | Reduce
    | Rescale
    | SetScalar
    | SmallCast
    | RowCast
    | Amax
    | Cast
    | NormStatistics
    | NormGradient
    | SumRows
    | UpdateAmaxHistory
    | NormCast
    | SplitGemm
    | Attend
    | ExpertStep
    | ModelStep
)
Step = ProtocolStep | DataStep


class Choice(NamedTuple):
    """A planner's decision in words: what all ranks must share, and what may be a rank's own."""

    agreed: str
    own: str = ""


class Schedule(NamedTuple):
    """One rank's steps for one call."""

    steps: tuple[Step, ...]
    scratch_bytes: int
    heap_bytes: int
    choices: tuple[Choice, ...]
    #: To be filled with NaN if the call fails.
    outputs: tuple[View, ...] = ()
    #: Choices that were left to the model, because their strategies have yet to be timed.
    trials: tuple[Trial, ...] = ()
