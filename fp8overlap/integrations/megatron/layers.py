"""Megatron's column and row layers with other GEMMs and collectives.

Megatron's own classes allocate, initialise, tag and shard the parameters, so its optimisers and
checkpoints see no difference.
"""

from __future__ import annotations

import copy
from typing import Any, ClassVar, NoReturn

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer.utils import ensure_metadata_has_dp_cp_group

from ..._buffer.user_buffer import UserBuffer
from ..._nn import peers
from ..._nn.layers import SHARDED_DIMS
from ..._nn.norms import FusedNorm
from ..._nn.recipe import DEFAULT_RECIPE, Recipe, check_recipe
from ..._nn.run import Site, Weight, run_block
from ..._nn.state import LayerState, moved_history
from ..._ops.overlap import check_method
from .norm import Norm, TakesNorm


class _Overlapped(LayerState):
    """What both layers add to the Megatron class that follows this one in their bases."""

    _kind: ClassVar[str]

    tp_group: dist.ProcessGroup | None
    is_expert: bool
    sequence_parallel: bool
    gtp_remat_size: int
    #: Megatron's checkpoints have the history in the extra state.
    _saves_history = False

    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        config: Any,
        recipe: Recipe = DEFAULT_RECIPE,
        method: str = "auto",
        buffer: UserBuffer | None = None,
        **options: Any,
    ) -> None:
        name = type(self).__name__
        check_recipe(name, recipe)
        check_method(name, method)
        if config.defer_embedding_wgrad_compute:
            raise ValueError(
                f"{name}: config.defer_embedding_wgrad_compute is True, but this layer computes "
                "its weight gradient during backward. Set it to False."
            )
        # Megatron's layer demands apex for this flag. This one accumulates in its own GEMM.
        unfused = copy.copy(config)
        unfused.gradient_accumulation_fusion = False
        super().__init__(input_size, output_size, config=unfused, **options)
        self.config = config
        self.gradient_accumulation_fusion = config.gradient_accumulation_fusion
        if self.gtp_remat_size > 1:
            raise ValueError(
                f"{name}: gtp_remat_size is {self.gtp_remat_size}, but this layer does not gather "
                "its weight. Initialise model parallelism with gtp_remat_size=1."
            )
        group = _group_of(name, self.tp_group, buffer)
        self._join(group, SHARDED_DIMS[self._kind], self._kind, input_size, output_size)
        self.recipe, self.method = recipe, method

    def operand(self, weight: torch.Tensor, bias: torch.Tensor | None) -> Weight:
        """The layer's part in a call. Megatron may bring another weight than the layer's own."""
        history = moved_history(self.amax_history, weight)
        if history is not self.amax_history:
            self.amax_history = history
        training = self.training and weight.requires_grad
        if hasattr(weight, "__fsdp_param__"):
            # Megatron-FSDP leaves a stale main_grad on its parameters. A view has none.
            weight = weight.view_as(weight)
        return Weight(weight, bias, self.recipe, history, training)

    def _linear(
        self, x: torch.Tensor, weight: Weight, communicates: bool, norm: FusedNorm | None = None
    ) -> torch.Tensor:
        ranks = self.ranks if communicates else peers.ALONE
        layout = self.sequence_parallel, 0, self.method, None
        site = Site(type(self).__name__, ranks, *layout, self._serial)
        return run_block(site, self._kind, x, [weight], norm)[0]

    def quantize_weight_(self) -> NoReturn:
        raise TypeError(
            "quantize_weight_: Megatron's checkpoints have no place for an FP8 weight's scales. "
            "Use fp8overlap's own layer classes for inference with FP8 weights."
        )

    def get_extra_state(self) -> torch.Tensor | None:
        """This rank's amax history; without delayed scaling None, as from Megatron's layers."""
        return None if self.amax_history is None else self.amax_history.to("cpu", copy=True)

    def set_extra_state(self, state: object) -> None:
        """Takes a history of any length. After any other state, the next step measures scales."""
        fits = isinstance(state, torch.Tensor) and state.shape[:-1] == (3,)
        self._load_history(state if fits else None)  # type: ignore[arg-type]

    def sharded_state_dict(
        self,
        prefix: str = "",
        sharded_offsets: tuple[tuple[int, int, int], ...] = (),
        metadata: dict[str, Any] | None = None,
    ) -> Any:
        """Megatron's entries. With delayed scaling all ranks must call it together.

        Megatron saves one replica's extra state for all, so the ranks first raise their amax
        histories to the common maximum. They keep it, and so go on as a resumed run would.
        """
        groups = ensure_metadata_has_dp_cp_group(metadata)
        if self.amax_history is not None:
            replicas = groups["dp_cp_group"]
            if self.is_expert:
                replicas = parallel_state.get_expert_data_parallel_group()
            for group in (self.tp_group, replicas):
                peers.raise_to_maximum(self.amax_history, group)
        return super().sharded_state_dict(prefix, sharded_offsets, groups)  # type: ignore[misc]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, scaling={self.recipe.scaling!r}"


def _group_of(name: str, group: dist.ProcessGroup | None, buffer: object) -> object:
    # To Megatron's layers, no group means one rank, not the world.
    ranks = peers.ALONE if group is None else peers.identify(group)
    if buffer is None:
        return ranks
    fits = isinstance(buffer, UserBuffer) and buffer.world_size == ranks.world
    if not fits or peers.identify(buffer).rank != ranks.rank:
        raise ValueError(
            f"{name}: buffer is {buffer!r}, and this is rank {ranks.rank} of {ranks.world} in "
            "tp_group. Pass UserBuffer(tp_group), or None for the group's shared buffer."
        )
    return buffer


class ColumnParallelLinear(TakesNorm, _Overlapped, tensor_parallel.ColumnParallelLinear):  # type: ignore[misc]
    """Megatron's ``ColumnParallelLinear`` in FP8, with its gather hidden behind its GEMM.

    It takes all of that class's arguments, and these:

    Args:
        recipe: how to quantise.
        method: "fused", "split", "sequential", or "auto" for the fastest.
        buffer: a ``UserBuffer`` of ``tp_group``. Without one, the group's layers share one.
    """

    _kind = "column"

    def forward(self, input_: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        (norm,) = self.deferred_norm
        if norm is None or args or kwargs or self.gather_output or self.weight is None:
            normalised = input_ if norm is None else norm.normalise(input_)
            return super().forward(normalised, *args, **kwargs)
        weight = self.operand(self.weight, None if self.skip_bias_add else self.bias)
        is_sharded = bool(self.allreduce_dgrad or self.sequence_parallel)
        communicates = is_sharded and not self.explicit_expert_comm
        output = self._linear(input_, weight, communicates, self.fused_norm(norm))
        return output, self.bias if self.skip_bias_add else None

    def fused_norm(self, norm: Norm | None) -> FusedNorm | None:
        """A fused norm's gradient covers all tokens, and Megatron adds up those of the ranks."""
        return (
            None if norm is None else norm.fused(self.ranks.world if self.sequence_parallel else 1)
        )

    def _forward_impl(
        self,
        input: torch.Tensor,
        weight: torch.Tensor,
        *,
        bias: torch.Tensor | None,
        allreduce_dgrad: bool,
        sequence_parallel: bool,
        **_: Any,
    ) -> torch.Tensor:
        # Both flags are off for experts and with disable_grad_reduce: the caller communicates.
        communicates = allreduce_dgrad or sequence_parallel
        return self._linear(input, self.operand(weight, bias), communicates)


class RowParallelLinear(_Overlapped, tensor_parallel.RowParallelLinear):  # type: ignore[misc]
    """Megatron's ``RowParallelLinear`` in FP8, with its reduction hidden behind its GEMM.

    It takes all of that class's arguments, and the three that ``ColumnParallelLinear`` adds.
    """

    _kind = "row"

    def forward(self, input_: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Returns the output and, with ``skip_bias_add``, the bias that it lacks."""
        if self.explicit_expert_comm and not self.skip_bias_add:
            raise ValueError(
                "RowParallelLinear: skip_bias_add is False, but an expert returns partial sums, "
                "to which the bias must not be added. Set it to True."
            )
        if not self.input_is_parallel:
            input_ = tensor_parallel.scatter_to_tensor_model_parallel_region(input_, self.tp_group)
        # Megatron sums a sequence-parallel bias's gradient over the ranks later, and the operator
        # would have summed it already. So that bias is added here, to this rank's tokens.
        in_operator = not (self.skip_bias_add or self.sequence_parallel)
        weight = self.operand(self.weight, self.bias if in_operator else None)
        output = self._linear(input_, weight, not self.explicit_expert_comm)
        if self.skip_bias_add:
            return output, self.bias
        return output if in_operator or self.bias is None else output + self.bias, None
