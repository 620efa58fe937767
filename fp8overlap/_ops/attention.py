"""``attend``: attention for one new token of each sequence, which the adapters use to decode."""

from __future__ import annotations

from typing import NamedTuple

import torch

from .._executor.plan import Tensors
from .._schedule import staging
from .._schedule.memory import View
from .._schedule.steps import MAIN, Attend, Schedule
from .arguments import Arguments, Result, check_devices
from .operators import Operator

_MAX_HEAD_DIM = 256


class NewToken(NamedTuple):
    """A token that the cache does not hold yet."""

    #: [batch, key-value heads, 1, head_dim]
    key: torch.Tensor
    value: torch.Tensor
    #: An int64 on the device, and the position of the cache's first token. The token goes to
    #: their difference, and whatever the cache holds after it is ignored.
    position: torch.Tensor
    first_position: int


class _Attention(NamedTuple):
    scale: float
    appends: bool
    first_position: int

    @property
    def name(self) -> str:
        return "attend"

    def results(self, tensors: Tensors) -> dict[str, Result]:
        check_devices(self.name, tensors)
        return {"out": Result(tuple(tensors["query"].shape), tensors["query"].dtype)}

    def plan(self, arguments: Arguments) -> Schedule:
        builder = arguments.builder(num_gemm_streams=0)

        def aligned(name: str) -> View:
            view = arguments.matrix(name)
            return staging.for_gemm(builder, view, view.rows, view.cols, view.type)

        keys, values = (arguments.matrix(name, dense=True) for name in ("keys", "values"))
        mask = arguments.matrix("mask", torch.uint8, dense=True) if "mask" in arguments else None
        query, kv_heads = aligned("query"), arguments.tensors["keys"].shape[1]
        step = Attend(
            MAIN,
            query,
            keys,
            values,
            mask and mask.repeated(query.rows),
            arguments.output("out"),
            kv_heads,
            self.scale,
            in_clusters=builder.topology.hopper,
        )
        if self.appends:
            assert not {"keys", "values"} & {*arguments.copies}, "the cache is written in place"
            step = step._replace(
                key=aligned("key"),
                value=aligned("value"),
                position=arguments.matrix("position", torch.int64),
                first_position=self.first_position,
            )
        builder.add(step)
        return builder.finish()

    def describe(self, tensors: Tensors) -> str:
        return ""


_operator = Operator("attend", _Attention, writes=lambda call: ("keys", "values") * call.appends)


def can_attend(query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: object) -> bool:
    """Whether ``attend`` takes these arguments."""
    batch, heads, tokens, head_dim = query.shape
    if tokens != 1 or head_dim % 8 or head_dim > _MAX_HEAD_DIM or not keys.numel():
        return False
    if query.element_size() != 2 or not query.dtype == keys.dtype == values.dtype:
        return False
    if keys.shape != values.shape or keys.shape[::3] != (batch, head_dim) or heads % keys.shape[1]:
        return False
    return mask is None or (
        isinstance(mask, torch.Tensor)
        and mask.dtype == torch.bool
        and mask.shape in ((batch, 1, 1, keys.shape[2]), (1, 1, 1, keys.shape[2]))
    )


def attend(
    query: torch.Tensor,
    cache: tuple[torch.Tensor, torch.Tensor],
    mask: torch.Tensor | None,
    scale: float,
    new: NewToken | None = None,
) -> torch.Tensor:
    """``scaled_dot_product_attention``, as [batch, heads * head_dim]. Not differentiable.

    Args:
        query: [batch, heads, 1, head_dim], in 16 bits. Adjacent heads share a key-value head.
        cache: the keys and the values, each [batch, key-value heads, length, head_dim].
        mask: [batch or 1, 1, 1, length], True for the keys that a sequence may see.
        new: is written into the cache first, which must then be contiguous.
    """
    tensors = {"query": query.flatten(1), "keys": cache[0], "values": cache[1]}
    if mask is not None:
        tensors["mask"] = mask.view(torch.uint8)
    if new is not None:
        tensors.update(key=new.key.flatten(1), value=new.value.flatten(1), position=new.position)
    call = _Attention(float(scale), new is not None, new.first_position if new else 0)
    _operator.run(call, tensors)
    return tensors["out"]
