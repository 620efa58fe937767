"""Finds how many rows a rank's experts get, so that a forward pass allocates only those.

One rank may get the rows of all ranks. So the forward pass is cut into two calls. The first sorts
the choices and writes their count to host memory, and then goes on gathering tokens and casting
weights. Meanwhile the host reads the count, and queues the second call with room for that many.
"""

from __future__ import annotations

import ctypes
import math
from typing import NamedTuple

import torch

from .. import _torch
from .._buffer.transport import is_capturing
from .._executor.plan import Tensors
from .._ops import prepared
from .._ops.arguments import Arguments, Result
from .._schedule import parallel_experts
from .._schedule.experts import Mixture
from .._schedule.grouped import HANDED_ON, Arena
from .._schedule.memory import round_up
from .._schedule.steps import MAIN, Schedule
from .grouped_block import GATE_UP, ROUTING_WEIGHTS, SAVED
from .grouped_passes import GroupedForward, new_builder

_COUNT = "num_rows"
#: Inference takes room for every choice if that needs about this many bytes at most.
_UNCOUNTED_BYTES = 256 << 20
#: Each size of room has a plan of its own, so counts are rounded up to this many leading bits. That
#: wastes an eighth at most.
_ROOM_BITS, _LEAST_ROOM = 4, 8
#: Words that a call may still write, since its wait was interrupted.
_abandoned: list[torch.Tensor] = []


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
        own = forward.own_arguments(arguments)._replace(num_rows=arguments.output(_COUNT))
        parallel_experts.dispatch(builder, forward.block.journey(x_shape), mixture, own)
        # The second call adds nothing to these bytes: a selective checkpoint may skip it.
        builder.repack(MAIN, moves)
        return builder.finish()

    def describe(self, tensors: Tensors) -> str:
        return f"{self.forward.describe(tensors)}, counting the rows"


def count_rows(call: GroupedForward, tensors: Tensors, peers: str, identity: int) -> GroupedForward:
    """Makes the first call, if it is worth it, and adds its results. Returns the call to follow."""
    if call.block.num_rows or not _is_worth_counting(call, tensors):
        return call
    x = tensors["x"]
    word = torch.full((1,), -1, dtype=torch.int32, device="cpu", pin_memory=x.is_cuda)
    # A call replaces tensors by their dense copies, which autograd must not see.
    own = {**tensors, _COUNT: word}
    try:
        prepared.run(FirstCall(_with_room(call, 1)), own, peers, identity)
        count = _await_count(word, x.device)
    except KeyboardInterrupt:
        _abandoned.append(word)
        raise
    tensors.update({key: own[key] for key in (SAVED, HANDED_ON) if key in own})
    return _with_room(call, min(room_for(count), call.num_choices(tensors, x.shape)))


def room_for(num_rows: int) -> int:
    step = 1 << max(0, num_rows.bit_length() - _ROOM_BITS)
    return round_up(max(num_rows, 1), max(step, _LEAST_ROOM))


def _with_room(call: GroupedForward, num_rows: int) -> GroupedForward:
    return call._replace(block=call.block._replace(num_rows=num_rows))


def _is_worth_counting(call: GroupedForward, tensors: Tensors) -> bool:
    """It gives all ranks the same answer, and takes tensors that have not been checked."""
    block, x, weights = call.block, tensors["x"], tensors[ROUTING_WEIGHTS]
    if not (call.saves or block.gathers) or not (x.dim() > 1 and weights.dim()):
        return False
    if any(type(each) not in _torch.PLAIN_TYPES or each.is_meta for each in tensors.values()):
        return False
    if _torch.is_traced() or is_capturing(x.device):
        return False
    try:
        choices = call.num_choices(tensors, x.shape)
    except ValueError:
        return False  # The call finds the same fault, and tells its peers.
    # A row takes 16 bits for each feature of a token, and of the output of gate and up.
    row_bytes = 2 * (x.shape[-1] + math.prod(tensors[GATE_UP].shape[1:2]))
    return choices * row_bytes > (0 if call.saves else _UNCOUNTED_BYTES)


def _await_count(word: torch.Tensor, device: torch.device) -> int:
    """The watchdog releases a call whose peers fail, so the count always comes."""
    value = ctypes.c_int32.from_address(word.data_ptr())
    while value.value < 0:
        # This raises if the GPU has failed, and lets other threads run.
        if torch.cuda.current_stream(device).query():
            break
    return value.value
