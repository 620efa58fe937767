"""Shards the input embedding and the output head by token id."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Shard

from ... import _migrations, _torch
from .._classes import extend, qualified_name
from .._collectives import as_shard, chunk_sizes, first_index, sum_gradients, sum_values, whole
from .._comparison import TOKENS, Trace
from .._linear import distribute
from .._twin import Split
from .._wrapping import wrap_forward
from . import loss
from .plan import Resolved
from .trial import Trial


class Vocabulary(NamedTuple):
    """Module names. A model may have no head."""

    embedding: str
    head: str | None
    #: Whether the logits reach transformers' causal loss in a way that lets them stay sharded.
    shards_loss: bool


class _ShardedEmbedding(nn.Embedding):
    """It comes after a subclass in the order of bases, so Gemma's still scales the result."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight = cast(DTensor, self.weight)
        rows, mesh = weight.to_local(), weight.device_mesh
        if mesh.size() == 1:
            return F.embedding(input, rows, self.padding_idx)
        index, is_foreign = _local_ids(input, self.num_embeddings, mesh)
        padding = None
        if self.padding_idx is not None:
            padding = self.padding_idx - first_index(self.num_embeddings, mesh)
            padding = padding if 0 <= padding < rows.shape[0] else None
        found = F.embedding(index, rows, padding).masked_fill(is_foreign.unsqueeze(-1), 0)
        return sum_values(found, mesh)


class _ShardedHead(nn.Linear):
    """Its GEMM is not in FP8: the logits are what a model's accuracy is most sensitive to."""

    #: False during a call of the model whose loss takes sharded logits.
    gathers = True

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight, bias = cast(DTensor, self.weight), cast(DTensor | None, self.bias)
        mesh = weight.device_mesh
        local = F.linear(
            sum_gradients(input, mesh), weight.to_local(), None if bias is None else bias.to_local()
        )
        logits = as_shard(local, mesh, local.dim() - 1, self.out_features)
        return cast(torch.Tensor, whole(logits)) if self.gathers else logits


def _local_ids(ids: torch.Tensor, size: int, mesh: DeviceMesh) -> tuple[torch.Tensor, torch.Tensor]:
    """Indices into this rank's rows, with 0 for other ranks' ids; and which those are.

    An id outside the vocabulary stays out of range on every rank, so that all raise.
    """
    index = ids - first_index(size, mesh)
    count = chunk_sizes(size, mesh.size())[mesh.get_local_rank()]
    is_foreign = ((index < 0) | (index >= count)) & (ids >= 0) & (ids < size)
    return index.masked_fill(is_foreign, 0), is_foreign


def find(model: nn.Module, resolved: Resolved, world: int) -> Vocabulary:
    """Changes nothing."""
    names = {module: name for name, module in model.named_modules()}
    embedding: Any = getattr(model, "get_input_embeddings", lambda: None)()
    head = getattr(model, "get_output_embeddings", lambda: None)()
    if not (flaw := _why_not_shardable(model, embedding, head, world)):
        trial, name = Trial(model, resolved.regions, resolved.trial.examples), names[embedding]
        trial.modules[name]._parameters["weight"] = trial.twin.hollow(embedding.weight, name)
        read = {each for mode in (False, True) for each in trial.run(mode, Trace()).weights_read}
        if not (used := read & {name, names.get(head)}):
            return Vocabulary(name, names.get(head), _can_shard_loss(trial, names.get(head)))
        flaw = f"the model's code uses the weight of {used.pop()} without calling that module"
    raise ValueError(f"parallelize: shard_vocab is set, but {flaw}. Leave the option out.")


def _can_shard_loss(trial: Trial, head: str | None) -> bool:
    """A model that computes its loss in another way gets whole logits."""
    twin = trial.twin.module
    if head is None or "labels" not in inspect.signature(type(twin).forward).parameters:
        return False
    if not loss.is_causal(twin):
        return False
    wrap_forward(trial.modules[head], lambda _, forward, x: forward(x).as_subclass(Split))
    twin.loss_function = lambda logits, *_, **options: type(logits)
    trace = trial.run(False, Trace(), labels=torch.zeros(TOKENS, dtype=torch.int64, device="cpu"))
    return trace.error is None and trace.seen["", 0] is Split


def _why_not_shardable(model: nn.Module, embedding: Any, head: Any, world: int) -> str:
    if not isinstance(embedding, nn.Embedding):
        found = "nothing" if embedding is None else f"a {qualified_name(embedding)}"
        return f"get_input_embeddings() gives {found}, and not an nn.Embedding"
    if embedding.max_norm is not None or embedding.sparse or embedding.scale_grad_by_freq:
        return "the embedding has max_norm, sparse or scale_grad_by_freq"
    if head is not None and type(head).forward is not nn.Linear.forward:
        return f"get_output_embeddings() gives a {qualified_name(head)}, and not an nn.Linear"
    ours = [module for module in (embedding, head) if module is not None]
    for module in ours:
        if not chunk_sizes(len(module.weight), world)[-1]:
            return f"{len(module.weight)} tokens leave the last of {world} ranks without any"
    sharded = {parameter for module in ours for parameter in module.parameters(recurse=False)}
    for name, module in model.named_modules():
        if module not in ours and sharded.intersection(module.parameters(recurse=False)):
            return f"{name} shares a parameter with the embedding or the head"
    return ""


def shard(model: nn.Module, vocabulary: Vocabulary, mesh: DeviceMesh) -> None:
    shards = functools.cache(lambda parameter: distribute(parameter, mesh, Shard(0), source=0))
    for name, mixin in zip(vocabulary[:2], (_ShardedEmbedding, _ShardedHead), strict=True):
        if name is None:
            continue
        module = model.get_submodule(name)
        if type(module) in mixin.__bases__:
            module.__class__ = mixin
        else:
            extend(module, type(module), mixin)
        for key in ("weight", "bias"):
            if (parameter := module._parameters.get(key)) is not None:
                module._parameters[key] = shards(parameter)
    if vocabulary.shards_loss:
        labels = [*inspect.signature(model.forward).parameters].index("labels")
        wrap_forward(model, functools.partial(_with_sharded_logits, labels))


def _with_sharded_logits(
    position: int, model: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """``position`` is that of the argument ``labels``."""
    labels = args[position] if position < len(args) else kwargs.get("labels")
    head = model.get_output_embeddings()
    is_ours = model.__dict__.get("_loss_function") is loss.causal_loss
    if labels is None or not is_ours or not isinstance(head, _ShardedHead) or _is_hooked(head):
        return forward(*args, **kwargs)
    _torch.set_for_a_call(head, "gathers", False)
    try:
        result = forward(*args, **kwargs)
    finally:
        _torch.set_for_a_call(head, "gathers", True)
    return _without_dtensors(result) if torch.compiler.is_compiling() else result


def _is_hooked(head: nn.Module) -> bool:
    """Whether a hook other than ``fully_shard``'s gets the logits.

    It needs them whole, since what it wrote to some of a DTensor's columns would be lost.
    """
    return len(head._forward_hooks) > int(isinstance(head, FSDPModule))


def _without_dtensors(result: Any) -> Any:
    """A compiled graph cannot return a DTensor that then gets no gradient, as the logits do."""
    if isinstance(result, tuple):
        return tuple(None if isinstance(each, DTensor) else each for each in result)
    return type(result)(**{k: v for k, v in result.items() if not isinstance(v, DTensor)})


__getattr__ = _migrations.old_names(__name__)
