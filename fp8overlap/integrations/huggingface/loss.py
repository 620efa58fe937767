"""transformers' causal loss, on whole or sharded logits, without its FP32 copies of them."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Shard

from ... import _torch
from ..._nn.logits import log_sum_exp
from .._collectives import first_index, sum_values


def is_causal(model: nn.Module) -> bool:
    """Whether the model's ``loss_function`` is transformers' own loss for the next token."""
    return getattr(getattr(model, "loss_function", None), "__name__", "") == "ForCausalLMLoss"


def install(model: Any) -> None:
    """A model with another loss, or without a head, is left alone."""
    if getattr(model, "get_output_embeddings", lambda: None)() is not None and is_causal(model):
        model.loss_function = causal_loss


def causal_loss(
    logits: torch.Tensor,
    labels: torch.Tensor,
    vocab_size: int,
    num_items_in_batch: torch.Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: torch.Tensor | None = None,
    **kwargs: Any,
) -> torch.Tensor:
    """``ForCausalLMLoss``. If the logits are sharded, only a few numbers a token travel."""
    if shift_labels is None:
        shift_labels = F.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    targets = shift_labels.to(logits.device).flatten()
    is_ignored = targets == ignore_index
    # This look-up changes nothing, but it raises for a label that is outside the vocabulary.
    ids = torch.arange(vocab_size, device=targets.device)
    targets = ids.gather(0, targets.masked_fill(is_ignored, 0)).unsqueeze(1)
    if isinstance(logits, DTensor):
        totals, chosen = _sharded_log_sum_exp(logits, targets)
    else:
        totals, chosen = log_sum_exp(logits.reshape(-1, vocab_size), targets)
    total = (totals - chosen).squeeze(1).masked_fill(is_ignored, 0).sum()
    if total.requires_grad and not torch.compiler.is_compiling():
        _refuse_changes(logits, total)
    if isinstance(num_items_in_batch, torch.Tensor):
        num_items_in_batch = num_items_in_batch.to(total.device)
    if num_items_in_batch is None:
        return total / (~is_ignored).sum()
    return total / num_items_in_batch


def _refuse_changes(logits: torch.Tensor, total: torch.Tensor) -> None:
    """The caller gets the logits that backward reads. Autograd misses changes to a DTensor."""
    watcher, version = _torch.version_watcher(logits), _torch.version_of(logits)

    def check(_: torch.Tensor) -> None:
        if _torch.version_of(watcher) != version:
            raise RuntimeError(
                "loss: the model's logits were changed in place, but the backward pass needs them "
                "as they were. Change logits.clone() instead, or change them after backward."
            )

    total.register_hook(check)


def _sharded_log_sum_exp(
    logits: DTensor, targets: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    mesh = logits.device_mesh
    local = logits.redistribute(placements=[Shard(logits.dim() - 1)]).to_local()
    own, chosen = log_sum_exp(local.flatten(0, -2), targets - first_index(logits.shape[-1], mesh))
    # A column for each rank's total, and one for the target's logit.
    rank, world = mesh.get_local_rank(), mesh.size()
    table = sum_values(torch.cat([F.pad(own, (rank, world - 1 - rank)), chosen], 1), mesh)
    return table[:, :-1].logsumexp(1, keepdim=True), table[:, -1:]
