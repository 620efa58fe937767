"""The extension (csrc/bindings). Without CUDA it lacks load_cuda, DeviceMemory, Link and
Program's methods from ``prepare`` on."""

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

from torch import Tensor

from ._schedule.graph_edges import Edge
from ._schedule.memory import View
from ._schedule.steps import Step

protocol_version: int
inbox_bytes: int
mailbox_bytes: int
#: How many ranks, channels, stores, outputs, fused weights and round bytes the native steps take.
limits: dict[str, int]
#: The persistent kernel's tiles (csrc/host/tiles.h): mode, N, and two times in microseconds.
tile_shapes: list[tuple[str, int, float, float]]
#: The toolkit of the build, as in 13000; 0 for a build without CUDA.
cuda_version: int
#: The GPU architectures of the build, as in ["89", "90a"].
architectures: list[str]

def layouts(tensors: dict[str, Tensor], /) -> bytes | None:
    """All that a prepared call may depend on of those tensors; None if one has no strided memory.

    That is each one's name, class, device, type, sizes and strides; and whether it is aligned,
    negated, without memory or larger than its storage.
    """

def bind_regions(
    regions: tuple[str, ...],
    tensors: dict[str, Tensor],
    wanted: tuple[tuple[str, object, object, object], ...],
    allocate: Callable[..., Tensor],
    /,
) -> list[int]:
    """Adds the ``wanted`` tensors, each from a name and ``allocate``'s three arguments.

    Returns where the regions start. The scratch is aligned, and the heap is left at 0.
    """

def anonymous_file() -> int:
    """A descriptor from memfd_create."""

def are_other_layers(identity: int, other: int, /) -> bool:
    """Whether two ranks are known to call different layers."""

def load_driver() -> int:
    """Opens libcuda.so.1, binds its symbols, checks its version and returns it, as in 13000."""

def load_cuda(cublas_lt: str, device: int) -> None:
    """Binds the driver and that cuBLASLt, and checks that the build has code for the device."""

def has_native_atomics(device: int, peer: int, /) -> bool:
    """Whether one GPU's accesses to another's memory can be atomic. The two must differ."""

def is_under_mps(device: int, /) -> bool:
    """Whether this process shares the GPU through NVIDIA's Multi-Process Service."""

def has_broken_clusters(device: int, /) -> bool:
    """Whether ``load_cuda`` found that cuBLASLt gives wrong results on this share of a GPU."""

def cublas_version() -> int:
    """That of the cuBLASLt that ``load_cuda`` opened, as in 130100."""

def tuning_count() -> int:
    """How many times cuBLASLt's candidates have been timed."""

def forget_replays() -> None: ...
def replay_counts() -> dict[str, int]:
    """Calls "replayed"; graphs "recorded" and "failed"; "kept_steps" and "max_kept_steps"."""

def cached_gemm_count() -> int: ...

class HostMapping:
    def __init__(self, fd: int, num_bytes: int, device: int, /) -> None: ...
    @property
    def address(self) -> int: ...

class DeviceMemory:
    def __init__(self, device: int, world: int, limit_bytes: int, /) -> None: ...
    @property
    def granule_bytes(self) -> int: ...
    def allocate(self, num_bytes: int, /) -> int: ...
    def map(self, rank: int, fd: int, offset: int, num_bytes: int, /) -> int: ...

class Cause(enum.Enum):
    NONE = 0
    MISMATCH = 1
    STALLED = 2
    OVERLAP = 3
    GONE = 4
    RAISED = 5
    REFUSED = 6

class Control:
    num_bytes: ClassVar[int]
    rank: int
    world: int
    timeout: float
    def __init__(self, fd: int, rank: int, world: int, timeout: float, device: int, /) -> None: ...
    @property
    def failed(self) -> bool: ...
    @property
    def failure(self) -> tuple[Cause, int]: ...
    @property
    def failure_note(self) -> str: ...
    @property
    def in_call(self) -> bool: ...
    @property
    def completed(self) -> int: ...
    @property
    def completed_all(self) -> bool: ...
    def inbox(self, reader: int, sender: int, /) -> int: ...
    def watch(self, sockets: Mapping[int, int], /) -> None: ...
    def close(self) -> None: ...
    def issue(self, hash: int, name: str, identity: int, /) -> int: ...
    def announce(self, signature: int, /) -> None: ...
    def refuse(self, note: str, /) -> None: ...
    def leave(self, note: str, /) -> None: ...
    def fail(self, cause: Cause, culprit: int, note: str, /) -> None: ...
    def begin(self) -> bool: ...
    def wait(self, sender: int, channel: int, /) -> bool: ...
    def signal(self, peer: int, channel: int, /) -> None: ...
    def finish(self) -> bool: ...
    def dissenter(self) -> int: ...
    def refuser(self) -> int: ...
    def straggler(self) -> int: ...
    def count_of(self, rank: int, /) -> int: ...
    def refusals_of(self, rank: int, /) -> int: ...
    def identity_of(self, rank: int, /) -> int: ...
    def call_of(self, rank: int, /) -> str: ...
    def note_of(self, rank: int, cause: Cause, /) -> str: ...

class Link:
    def __init__(
        self,
        device: int,
        control: Control,
        inboxes: int,
        polled: Sequence[int],
        streamed: Sequence[int],
        *,
        yielding: bool = False,
        one_stream: bool = False,
        one_queue: bool = False,
        simulated: bool = False,
        writes_signals: bool = False,
    ) -> None: ...
    @property
    def captured(self) -> bool: ...
    def gave_up(self) -> bool:
        """Whether an attempt of the latest call did. That call must have ended."""
    def open_mailbox(self, address: int, /) -> None: ...
    def set_heaps(self, heaps: Sequence[int], /) -> None: ...
    def stream(self, index: int, /) -> int: ...
    def enter(self, stream: int, /) -> None: ...
    def leave(self, stream: int, /) -> None: ...
    def abandon(self, stream: int, /) -> None: ...
    def idle(self) -> bool: ...
    def close(self) -> None: ...

class Recorder:
    def __init__(self, device: int, /) -> None: ...
    @property
    def stream(self) -> int: ...
    def begin(self) -> None: ...
    def end(self) -> bool:
        """Whether there is a graph now."""
    def replay(self, stream: int, /) -> None: ...
    def forget(self) -> None: ...

class Program:
    def __init__(
        self,
        name: str,
        steps: Sequence[Step],
        inputs: Sequence[View],
        outputs: Sequence[View],
        gpu: int | None,
        graph_edges: Sequence[Edge] = (),
    ) -> None: ...
    @property
    def regions(self) -> tuple[str, ...]:
        """The scratch, the heap, and all others that the steps name."""
    def check(self, addresses: Sequence[int], /) -> None: ...
    def algorithm(self, index: int, /) -> str: ...
    def prepare(
        self,
        stream: int,
        autotune: bool,
        excluded: Sequence[int],
        hopper_kernels: bool,
        cublas_scales: bool,
        /,
    ) -> int: ...
    def tune(self, addresses: Sequence[int], stream: int, trial: int, /) -> None: ...
    def run(
        self, addresses: Sequence[int], stream: int, link: Link | None, may_replay: bool, /
    ) -> bool:
        """Queues the steps, or replays them. The addresses must have passed ``check``.

        True if the call has come often enough to get a graph, which ``record`` makes.
        """
    def record(self, addresses: Sequence[int], stream: int, link: Link | None, /) -> None: ...
    def set_cut(self, steps: Sequence[Step], graph_edges: Sequence[Edge], /) -> None:
        """From now on graphs get these steps."""
    def run_captured(self, addresses: Sequence[int], stream: int, link: Link, /) -> None: ...
    def run_step(
        self, index: int, addresses: Sequence[int], stream: int, link: Link | None, /
    ) -> None: ...
