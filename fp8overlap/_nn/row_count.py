"""Finds how many rows a rank's experts get, so that a forward pass allocates only those.

One rank may get the rows of all ranks. So the forward pass is cut into two calls. The first sorts
the choices and writes their count to host memory, and then goes on gathering tokens and casting
weights. Meanwhile the host reads the count, and queues the second call with room for that many.

A graph cannot wait for the host, and takes room for every choice. It still makes both calls if they
communicate, so that compiled, captured and eager ranks can work together.
"""

from __future__ import annotations

import collections
import ctypes
from typing import NamedTuple

import torch

from .. import _torch
from .._buffer.transport import is_capturing
from .._executor.plan import Tensors
from .._ops import prepared
from .._ops.arguments import Arguments, Result
from .._ops.operators import refuse
from .._schedule import parallel_experts
from .._schedule.experts import Mixture
from .._schedule.grouped import HANDED_ON, Arena
from .._schedule.memory import round_up
from .._schedule.steps import MAIN, Schedule
from .grouped_block import ROUTING_WEIGHTS, SAVED
from .grouped_passes import GroupedForward, new_builder

_COUNT = "num_rows"
#: Up to this many tokens a rank, inference is one call, with room for every choice.
_DECODED_TOKENS = 512
#: Each size of room has a plan of its own, so counts are rounded up to this many leading bits. That
#: wastes an eighth at most.
_ROOM_BITS, _LEAST_ROOM = 4, 8
#: Words that a call may still write, since an exception has ended the wait for them.
_abandoned: collections.deque[torch.Tensor | None] = collections.deque(maxlen=256)


class FirstCall(NamedTuple):
    forward: GroupedForward

    @property
    def name(self) -> str:
        return self.forward.name

    @property
    def communicates(self) -> bool:
        return self.forward.block.gathers

    def results(self, tensors: Tensors) -> dict[str, Result]:
        self.forward.check({key: each for key, each in tensors.items() if key != _COUNT})
        arenas = Arena(SAVED), Arena(HANDED_ON)
        self.forward.lay_out(*arenas, tensors, tensors["x"].shape)
        used = arenas if self.forward.saves else arenas[1:]
        return {each.region: Result((each.num_bytes,), torch.uint8) for each in used}

    def plan(self, arguments: Arguments) -> Schedule:
        forward, x_shape = self.forward, arguments.tensors["x"].shape
        builder = new_builder(self, forward.block, arguments)
        mixture, moves = forward.planned(arguments, Arena(HANDED_ON), x_shape, Arena(""))
        assert isinstance(mixture, Mixture)
        count = arguments.output(_COUNT) if _COUNT in arguments else None
        own = forward.own_arguments(arguments)._replace(num_rows=count)
        parallel_experts.dispatch(builder, forward.block.journey(x_shape), mixture, own)
        # The second call adds nothing to these bytes: a selective checkpoint may skip it.
        builder.repack(MAIN, moves)
        return builder.finish()

    def describe(self, tensors: Tensors) -> str:
        return f"{self.forward.describe(tensors)}, in two calls as with gradients enabled"


def count_rows(
    call: GroupedForward, tensors: Tensors, peers: str, identity: int, in_operator: bool = False
) -> GroupedForward:
    """Makes the first call, if there is one, and adds its results. Returns the call to follow."""
    if (
        HANDED_ON in tensors
        or not (in_operator or _runs_now(tensors))
        or not _is_cut(call, tensors)
    ):
        return call
    first, x = FirstCall(_with_room(call, 1)), tensors["x"]
    counts = not (in_operator or call.block.num_rows or is_capturing(x.device))
    if not (counts or first.communicates):
        return call
    # A call replaces tensors by their dense copies, which autograd must not see.
    own, tells_peers = dict(tensors), False
    try:
        if counts:
            own[_COUNT] = torch.full(
                (1,), -1, dtype=torch.int32, device="cpu", pin_memory=x.is_cuda
            )
        tells_peers = first.communicates
        prepared.run(first, own, peers, identity)
        tells_peers = False
        if counts:
            room = room_for(_await_count(own[_COUNT], x.device))
            call = _with_room(call, min(room, call.num_choices(tensors, x.shape)))
    except BaseException as error:
        _abandoned.append(own.get(_COUNT))
        if not tells_peers:
            refuse(call.name, peers, [x], error)
        raise
    tensors.update({key: own[key] for key in (SAVED, HANDED_ON) if key in own})
    return call


def room_for(num_rows: int) -> int:
    step = 1 << max(0, num_rows.bit_length() - _ROOM_BITS)
    return round_up(max(num_rows, 1), max(step, _LEAST_ROOM))


def _with_room(call: GroupedForward, num_rows: int) -> GroupedForward:
    return call._replace(block=call.block._replace(num_rows=num_rows))


def _is_cut(call: GroupedForward, tensors: Tensors) -> bool:
    """Ranks that agree on the tokens and on ``saves`` get one answer. Nothing is checked yet."""
    block, x = call.block, tensors["x"]
    if not (call.saves or block.gathers) or not (x.dim() > 1 and tensors[ROUTING_WEIGHTS].dim()):
        return False
    try:
        is_decoding = block.num_tokens(x.shape) <= _DECODED_TOKENS * block.tokens.world
    except ValueError:
        return False  # The call finds the same fault, and tells its peers.
    return (call.saves or not is_decoding) and call.num_choices(tensors, x.shape) > 0


def _runs_now(tensors: Tensors) -> bool:
    are_real = all(
        type(each) in _torch.PLAIN_TYPES and not each.is_meta for each in tensors.values()
    )
    return are_real and not _torch.is_traced()


def _await_count(word: torch.Tensor, device: torch.device) -> int:
    """The watchdog releases a call whose peers fail, so the count always comes."""
    value = ctypes.c_int32.from_address(word.data_ptr())
    while value.value < 0:
        # This raises if the GPU has failed, and lets other threads run.
        if torch.cuda.current_stream(device).query():
            break
    return value.value
