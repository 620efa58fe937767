"""What happens as a sharded model is called: the ranks compare their inputs, and share one random
stream. Ranks that were given different batches would return plausible, wrong numbers.
"""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ... import _migrations
from ..._buffer.registry import buffer_of
from ..._buffer.rendezvous import hear_the_same
from ..._nn import peers
from ..._nn.dtensors import device_for
from ..._nn.run import Site, Weight, run_block
from ..._torch import PLAIN_TYPES
from .._classes import is_from
from .._sharding import WIDE
from .._wrapping import wrap_forward, wrap_method
from . import randomness

_DIFFERENT = (
    "parallelize: the ranks were given different inputs. Each holds a part of one model, so all "
    "ranks of the group must get the same batch: give their samplers one seed and one rank. In a "
    "sampling loop of your own, broadcast each token."
)
_CALL = "parallelize: comparing the ranks' inputs"
#: How many values of a floating-point input are compared.
_SAMPLES = 4096
#: Such inputs may come from kernels whose rounding differs between runs.
_TOLERANCE = 0.02


class _Entry:
    """What the wrappers of a model and of its base model share."""

    def __init__(self, ranks: peers.Peers, compares_all: bool, has_dropout: bool) -> None:
        self.ranks, self.compares_all, self.has_dropout = ranks, compares_all, has_dropout
        #: Whether an outer call has compared the inputs already, and whether ``generate`` runs.
        self.is_inside = self.is_generating = False


def install(model: nn.Module, ranks: peers.Peers, has_dropout: bool) -> None:
    """A loss of the user's own may call just the base model, so that compares its inputs too."""
    entry = vars(model)["_entry"] = _Entry(ranks, is_from(model, "transformers"), has_dropout)
    wrap_forward(model, functools.partial(_enter, entry, True))
    if entry.compares_all and (base := getattr(model, "base_model", model)) is not model:
        wrap_forward(base, functools.partial(_enter, entry, False))
    wrap_method(model, "compile", _compile_in_place, model)
    _watch_for_compilation()


@functools.cache
def _watch_for_compilation() -> None:
    """``torch.compile(model)`` makes the model the child of a wrapper, whose hooks run eagerly."""

    def on_registration(wrapper: nn.Module, name: str, child: nn.Module | None) -> None:
        if name == "_orig_mod" and isinstance(child, nn.Module):
            for model in (each for each in child.modules() if "_entry" in vars(each)):
                wrapper.register_forward_pre_hook(functools.partial(_share_seed, model))

    nn.modules.module.register_module_module_registration_hook(on_registration)


def _compile_in_place(
    method: Callable[..., None], model: Any, /, *args: Any, **kwargs: Any
) -> None:
    method(*args, **kwargs)
    compiled = model._compiled_call_impl

    def call(*args: Any, **kwargs: Any) -> Any:
        _share_seed(model)
        return compiled(*args, **kwargs)

    model._compiled_call_impl = call


def _share_seed(model: Any, *_: object) -> None:
    """Runs before compiled code, which cannot switch to the first rank's random stream itself."""
    if model.training and not torch.compiler.is_compiling():
        device = device_for(model._parallelized_on, model.parameters())
        has_dropout = model._entry.has_dropout or randomness.has_dropout(model)
        if has_dropout and not randomness.is_capturing(device):
            randomness.adopt_first_streams(model._entry.ranks, device)


@contextlib.contextmanager
def decoding_steps_trusted(model: nn.Module) -> Iterator[None]:
    """Inside ``generate`` the ranks draw the same tokens, so no step needs to compare them."""
    entry = vars(model).get("_entry") or types.SimpleNamespace(is_generating=False)
    before, entry.is_generating = entry.is_generating, True
    try:
        yield
    finally:
        entry.is_generating = before


def on_any_rank(answers: Sequence[bool], ranks: peers.Peers, device: torch.device) -> list[bool]:
    """For each of up to eight questions, whether any rank's answer is yes."""
    if ranks.world == 1:
        return list(answers)
    bits = sum(answer << index for index, answer in enumerate(answers))
    rows = _gather(torch.full((1,), bits, dtype=torch.uint8, device=device), ranks).tolist()
    return [any(row[0] >> index & 1 for row in rows) for index in range(len(answers))]


def check_generated(tokens: torch.Tensor, ranks: peers.Peers) -> None:
    if not _agree([tokens], ranks):
        raise ValueError(
            "generate: the ranks have generated different tokens, so all of them are wrong. A "
            "logits processor must give the same result on every rank."
        )


def _enter(
    entry: _Entry,
    is_outermost: bool,
    model: nn.Module,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Compares the ranks' inputs, and runs on the first rank's random stream.

    Of a module of the user's own, only the first input is compared. The others may be each rank's
    own, such as the cache of its heads.
    """
    values = [*args, *(kwargs[name] for name in sorted(kwargs))]
    compared = values if entry.compares_all else [*args, *kwargs.values()][:1]
    tensors = [v for v in compared if type(v) in PLAIN_TYPES and v.layout == torch.strided]
    if not tensors or (entry.is_generating and _continues_a_sequence(values, tensors)):
        return forward(*args, **kwargs)
    if torch.compiler.is_compiling():
        if is_outermost:
            _assert_on_device(entry, model, tensors)
        return forward(*args, **kwargs)
    if entry.is_inside or tensors[0].is_meta or randomness.is_capturing(tensors[0].device):
        return forward(*args, **kwargs)
    # With FSDP's offloading, the parameters are on the CPU between the calls.
    device = next((each for each in tensors if each.is_cuda), next(model.parameters())).device
    entry.is_inside = True
    try:
        with _compared(tensors, entry.ranks), randomness.on_first_streams(entry.ranks, device):
            return forward(*args, **kwargs)
    finally:
        entry.is_inside = False


@contextlib.contextmanager
def _compared(tensors: Sequence[torch.Tensor], ranks: peers.Peers) -> Iterator[None]:
    """Raises on all ranks if their tensors differ. On a GPU it may do so only after the block.

    Waiting for the GPU's answer would leave it idle, so the block's work is queued first. But
    collectives of different sizes may hang, so the hosts tell each other the shapes before that.
    """
    answers = _compare(tensors, ranks)
    if not answers.is_cuda:
        if not answers.all():
            raise ValueError(_DIFFERENT)
        yield
        return
    on_host, arrived = answers.to("cpu", non_blocking=True), torch.cuda.Event()
    arrived.record(torch.cuda.current_stream(answers.device))

    def check(count: int, cause: Exception | None = None) -> None:
        arrived.synchronize()
        if not on_host[:count].all():
            raise ValueError(_DIFFERENT) from cause

    buffer = buffer_of(ranks.name, answers.device)
    with buffer._lock:
        if not hear_the_same(buffer._transport.sockets, _CALL, _shapes(tensors), arrived.query):
            check(1)
    try:
        yield
    except Exception as error:
        check(2, error)
        raise
    check(2)


def _assert_on_device(entry: _Entry, model: nn.Module, tensors: Sequence[torch.Tensor]) -> None:
    """The compiler moves an assertion to the device, if its message is a literal."""
    assert _agree(tensors, entry.ranks), "parallelize: the ranks were given different inputs."
    if model.training and (entry.has_dropout or randomness.has_dropout(model)):
        # Compiled code cannot switch to the first rank's stream.
        draw = torch.randint(2**30, (1,), device=tensors[0].device)
        assert _agree([draw], entry.ranks), (
            "parallelize: a compiled function with dropout needs the same seed on all ranks."
        )


def _continues_a_sequence(values: Sequence[Any], tensors: Sequence[torch.Tensor]) -> bool:
    has_cache = any(hasattr(each, "get_seq_length") for each in values)
    return has_cache and any(each.dim() == 2 and each.shape[1] == 1 for each in tensors)


def _shapes(tensors: Sequence[torch.Tensor]) -> int:
    """A checksum of the tensors' shapes."""
    sizes = [size for each in tensors for size in (each.dim(), *each.shape)]
    return sum(
        size * (1_000_003 ** (index + 1) % 2_147_483_647) for index, size in enumerate(sizes)
    )


def _agree(tensors: Sequence[torch.Tensor], ranks: peers.Peers) -> torch.Tensor:
    return _compare(tensors, ranks).all()


@torch.no_grad()
def _compare(tensors: Sequence[torch.Tensor], ranks: peers.Peers) -> torch.Tensor:
    """Two truth values: whether all ranks have the same shapes, and the same values."""
    device = next((each.device for each in tensors if each.is_cuda), tensors[0].device)
    # Exact checksums of the shapes and of the integers; of the rest, two projections and a norm.
    checksum = torch.zeros((), dtype=torch.int64, device=device)
    shapes = checksum + _shapes(tensors)
    samples = [torch.zeros(1, dtype=torch.float32, device=device)]
    for tensor in tensors:
        flat = tensor.flatten().to(device)
        if flat.is_floating_point():
            samples.append(flat[:: flat.numel() // _SAMPLES + 1].float().nan_to_num(0, 0, 0))
        else:
            positions = torch.arange(1, flat.numel() + 1, device=device)
            checksum = checksum * 31 + (flat.long() * (positions**3 % 1_000_003 + 1)).sum()
    sample = torch.cat(samples).double()
    angles = torch.arange(len(sample), dtype=torch.float64, device=device).square()
    sums = torch.stack(
        [(sample * angles.sin()).sum(), (sample * angles.cos()).sum(), sample.norm()]
    )
    checksums = torch.stack([shapes, checksum])
    everyone = _gather(torch.cat([checksums.view(torch.uint8), sums.view(torch.uint8)]), ranks)
    exact, rounded = everyone[:, :16], everyone[:, 16:].contiguous().view(torch.float64)
    is_close = (rounded - rounded[0]).abs() <= _TOLERANCE * rounded[0, -1]
    is_equal = exact == exact[0]
    return torch.stack([is_equal[:, :8].all(), is_equal[:, 8:].all() & is_close.all()])


def _gather(data: torch.Tensor, ranks: peers.Peers) -> torch.Tensor:
    """A row of bytes from each rank. A layer carries them, so a missing rank is a ``PeerError``."""
    identity = torch.eye(len(data), dtype=torch.bfloat16, device=data.device)
    with torch.autocast(data.device.type, enabled=False):
        site = Site(_CALL, ranks, sequence_parallel=True)
        x = data.bfloat16().unsqueeze(0)
        (rows,) = run_block(site, "column", x, [Weight(identity, None, WIDE)])
    return rows.to(torch.uint8)


__getattr__ = _migrations.old_names(__name__)
