"""``Sharding``: how a converted layer is split, and the layouts that it takes and returns."""

from __future__ import annotations

import dataclasses

import torch
from torch.distributed.tensor import Placement, Replicate, Shard

from .. import _torch
from .._nn.recipe import Recipe
from ._collectives import Exchange

#: The dimension that sequence parallelism shards in a model's [batch, sequence, features].
SEQUENCE = 1
#: 16-bit GEMMs.
WIDE = Recipe(None)

_StridedShard = _torch.strided_shard()
#: For each kind of layer, what it accepts as input and what it can return.
_LAYOUTS = {
    "column": ("Replicate() or Shard(d) of a token dimension", "Shard(-1) or Replicate()"),
    "row": ("Shard(-1) or Replicate()", "Replicate() or Shard(d) of a token dimension"),
}


@dataclasses.dataclass(frozen=True)
class Sharding:
    """How a layer is split, and how it computes."""

    #: Whom errors name.
    name: str
    #: "column" or "row"; or "whole" for a layer that is converted only to use its FP8 weight.
    kind: str
    input_layout: Placement
    output_layout: Placement
    use_local_output: bool
    recipe: Recipe
    method: str
    #: Whether a row layer scatters sequences that are long enough, and returns them as DTensors.
    #: Ranks may then hold different numbers of tokens.
    sequence_parallel: bool = False
    #: Whether a decoding step multiplies 16-bit weights as they are: for so few tokens, casting
    #: them takes several times as long as the GEMM.
    decodes_wide: bool = False
    #: For a column layer whose ranks need other output features than they own.
    exchange: Exchange | None = None
    #: Whether the operation before the layer saves its output for backward, as an attention does.
    input_is_kept: bool = False

    def check_layouts(self) -> None:
        """Refuses what is wrong whatever the number of dimensions."""
        self.input_dim(self.input_layout, None)
        self.output_dim(None)

    def input_dim(self, layout: Placement, ndim: int | None) -> int | None:
        return self._sharded_dim(layout, ndim, is_output=False)

    def output_dim(self, ndim: int | None) -> int | None:
        return self._sharded_dim(self.output_layout, ndim, is_output=True)

    def _sharded_dim(self, layout: Placement, ndim: int | None, is_output: bool) -> int | None:
        """The dimension that ``layout`` shards, or None for a replicated tensor."""
        if isinstance(layout, Replicate):
            return None
        shards_features = is_output == (self.kind == "column")
        # Not type(layout) is Shard, which torch 2.11 traces as false.
        if isinstance(layout, Shard) and not isinstance(layout, _StridedShard):
            dim = layout.dim
            if ndim is None:
                if dim >= 0 or (dim == -1) == shards_features:
                    return dim
            elif -ndim <= dim < ndim and (dim % ndim == ndim - 1) == shards_features:
                return dim % ndim
        raise ValueError(
            f"{self.name}: {'output' if is_output else 'input'}_layouts is {layout!r}"
            f"{'' if ndim is None else f' on a tensor of {ndim} dimensions'}; it must be "
            f"{_LAYOUTS[self.kind][int(is_output)]}. Use one of those, and redistribute the tensor "
            "outside the layer."
        )


def is_worth_sharding(x: torch.Tensor, world: int) -> bool:
    """Whether sequence parallelism shards these hidden states. It leaves decoding steps whole."""
    return x.dim() == 3 and 1 < world <= x.shape[SEQUENCE]
