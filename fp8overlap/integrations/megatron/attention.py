"""Megatron's attention with fused kernels, which Megatron itself takes from TransformerEngine."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer import attention, dot_product_attention
from megatron.core.transformer.enums import AttnMaskType

from ..._nn.rotary import Rotation, rotate_heads
from ..._schedule.model_steps import MAX_HEAD_DIM


class DotProductAttention(dot_product_attention.DotProductAttention):  # type: ignore[misc]
    """It stores no matrix of scores. What PyTorch's kernels cannot do runs Megatron's code."""

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: torch.Tensor | None,
        attn_mask_type: Any = None,
        attention_bias: torch.Tensor | None = None,
        packed_seq_params: Any = None,
    ) -> Any:
        """The first three are [sequence, batch, heads, features]. The mask marks what is hidden."""
        softmax = self.scale_mask_softmax
        extras = softmax.window_size, self.softmax_offset, attention_bias, packed_seq_params
        is_causal = self.attn_mask_type == AttnMaskType.causal and attention_mask is None
        is_causal = is_causal and len(query) > 1
        is_special = any(each is not None for each in extras) or self.config.deterministic_mode
        if attention_mask is not None:
            has_all_keys = attention_mask.dim() > 1 and attention_mask.shape[-1] == len(key)
            is_special = is_special or not has_all_keys or attention_mask.dtype != torch.bool
        if is_special or (is_causal and len(query) != len(key)):
            rest = attn_mask_type, attention_bias, packed_seq_params
            return super().forward(query, key, value, attention_mask, *rest)

        query, key, value = (each.permute(1, 2, 0, 3) for each in (query, key, value))
        visible = None
        if attention_mask is not None:
            # In Megatron, a query from which all keys are hidden attends to all of them evenly.
            sees_nothing = attention_mask.all(-1, keepdim=True)
            query, visible = torch.where(sees_nothing, 0, query), attention_mask == sees_nothing
        rate = self.attention_dropout.p if self.attention_dropout.training else 0.0
        # Without sequence parallelism the ranks share the default random stream.
        forks = rate and not self.config.sequence_parallel
        with tensor_parallel.get_cuda_rng_tracker().fork() if forks else contextlib.nullcontext():
            scale = self.softmax_scale * (softmax.scale or 1)
            heads = F.scaled_dot_product_attention(
                query, key, value, visible, rate, is_causal, scale=scale, enable_gqa=True
            )
        return heads.permute(2, 0, 1, 3).flatten(2).contiguous()


class SelfAttention(attention.SelfAttention):  # type: ignore[misc]
    """Megatron's, but outside inference its rotary embeddings take one pass each way."""

    def _adjust_key_value_for_inference(self, context: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Megatron calls it just before it rotates, and skips that if it returns no angles."""
        results = super()._adjust_key_value_for_inference(context, *args, **kwargs)
        query, key, value, angles, *rest = results
        if context is not None or angles is None or angles[0] is None or angles[0] is not angles[1]:
            return results
        # The kernel gives the angles no gradient. Another core attention may take packed sequences.
        fits_kernel = query.shape[-1] <= MAX_HEAD_DIM and not angles[0].requires_grad
        if not (fits_kernel and isinstance(self.core_attention, DotProductAttention)):
            return results
        # The kernel takes the sequence for its batch, and each pair's angle once in each half.
        angles, neighbours = angles[0].flatten(2), self.config.rotary_interleaved
        if neighbours:
            angles = angles[..., ::2].repeat(1, 1, 2)
        cos, sin = (
            (each * self._yarn_concentration_factor).to(query.dtype).expand(*query.shape[:2], -1)
            for each in (angles.cos(), angles.sin())
        )
        rotation = Rotation(query.shape[-1], neighbours)
        rotated = rotate_heads(query.flatten(2), key.flatten(2), rotation, (cos, sin))
        return rotated[0].view(query.shape), rotated[1].view(key.shape), value, None, *rest
