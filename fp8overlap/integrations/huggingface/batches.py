"""Notices ranks that were given different batches, which would give plausible, wrong numbers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from ..._nn import peers
from ..._nn.run import Site, Weight, run_block
from ..._torch import PLAIN_TYPES
from .._classes import is_from
from .._sharding import WIDE
from .._stand_in import wrap_forward

_DIFFERENT = (
    "parallelize: the ranks were given different inputs. Each holds a part of one model, so all "
    "ranks of the group must get the same batch: give their samplers one seed and one rank."
)
#: How many values of a floating-point input are compared.
_SAMPLES = 4096
#: Such inputs may come from kernels whose rounding differs between runs.
_TOLERANCE = 0.02


def install(model: nn.Module, ranks: peers.Peers) -> None:
    is_known = is_from(model, "transformers")
    wrap_forward(model, functools.partial(_compare_inputs, ranks, is_known))
    if is_known and (base := getattr(model, "base_model", model)) is not model:
        wrap_forward(base, functools.partial(_compare_eagerly, ranks))


def _compare_eagerly(
    ranks: peers.Peers, base: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """A loss of the user's own may call just the base model. A compiled model compares once."""
    if torch.compiler.is_compiling():
        return forward(*args, **kwargs)
    return _compare_inputs(ranks, True, base, forward, *args, **kwargs)


def _compare_inputs(
    ranks: peers.Peers,
    compares_all: bool,
    _: nn.Module,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """It makes the host wait for the device.

    Of a module of the user's own it compares only the first input. The others may be each rank's
    own, such as the cache of its heads.
    """
    values = [*args, *(kwargs[name] for name in sorted(kwargs))]
    compared = values if compares_all else [*args, *kwargs.values()][:1]
    tensors = [v for v in compared if type(v) in PLAIN_TYPES and v.layout == torch.strided]
    if tensors and not _continues_a_sequence(values, tensors):
        if torch.compiler.is_compiling():
            # The compiler moves this to the device, if the message is a literal.
            assert _agree(tensors, ranks), "parallelize: the ranks were given different inputs."
        elif _can_wait_for(tensors[0]) and not _agree(tensors, ranks):
            raise ValueError(_DIFFERENT)
    return forward(*args, **kwargs)


def _can_wait_for(tensor: torch.Tensor) -> bool:
    return not (tensor.is_meta or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()))


def _continues_a_sequence(values: Sequence[Any], tensors: Sequence[torch.Tensor]) -> bool:
    """A decoding step is too short to wait in. Its prompt has been compared."""
    has_cache = any(hasattr(each, "get_seq_length") for each in values)
    return has_cache and any(each.dim() == 2 and each.shape[1] == 1 for each in tensors)


@torch.no_grad()
def _agree(tensors: Sequence[torch.Tensor], ranks: peers.Peers) -> torch.Tensor:
    device = next((each.device for each in tensors if each.is_cuda), tensors[0].device)
    # An exact checksum of shapes and integers; then of the rest, two projections and its norm.
    checksum = torch.zeros((), dtype=torch.int64, device=device)
    samples = [torch.zeros(1, dtype=torch.float32, device=device)]
    for tensor in tensors:
        flat = tensor.flatten().to(device)
        checksum = checksum * 31 + flat.numel()
        if flat.is_floating_point():
            samples.append(flat[:: flat.numel() // _SAMPLES + 1].float().nan_to_num(0, 0, 0))
        else:
            positions = torch.arange(1, flat.numel() + 1, device=device)
            checksum = checksum + (flat.long() * (positions**3 % 1_000_003 + 1)).sum()
    sample = torch.cat(samples).double()
    angles = torch.arange(len(sample), dtype=torch.float64, device=device).square()
    sums = torch.stack(
        [(sample * angles.sin()).sum(), (sample * angles.cos()).sum(), sample.norm()]
    )
    everyone = _gather(
        torch.cat([checksum.view(1).view(torch.uint8), sums.view(torch.uint8)]), ranks
    )
    exact, rounded = everyone[:, :8], everyone[:, 8:].contiguous().view(torch.float64)
    is_close = (rounded - rounded[0]).abs() <= _TOLERANCE * rounded[0, -1]
    return (exact == exact[0]).all() & is_close.all()


def _gather(data: torch.Tensor, ranks: peers.Peers) -> torch.Tensor:
    """A row of bytes from each rank. A layer carries them, so a missing rank is a ``PeerError``."""
    identity = torch.eye(len(data), dtype=torch.bfloat16, device=data.device)
    with torch.autocast(data.device.type, enabled=False):
        site = Site("parallelize: comparing the ranks' inputs", ranks, sequence_parallel=True)
        x = data.bfloat16().unsqueeze(0)
        (rows,) = run_block(site, "column", x, [Weight(identity, None, WIDE)])
    return rows.to(torch.uint8)
