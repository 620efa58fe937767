"""``parallelize``: first decides everything, and only then changes the model."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from ..._nn import dtensors, peers, replicas
from ..._nn.recipe import DEFAULT_RECIPE
from ..._ops.overlap import check_method
from ..._torch import local_of
from .._collectives import Exchange
from .._comparison import forget_noise
from .._linear import Fp8Weight, Sharded, accept_mesh, convert, distribute, expect_fp8, features_of
from .._replicated import replicate_the_rest
from .._siblings import join
from . import (
    batches,
    formats,
    fusion,
    generation,
    lora,
    loss,
    methods,
    randomness,
    sequence,
    vocabulary,
)
from .experts import EXPERTS, convert_experts, is_experts, weight_names
from .plan import WHOLE, Resolved, resolve, sharding_of
from .recipes import Recipes, check_patterns, check_recipes, recipe_of
from .regions import child_name, head_size, parent_of, share_features
from .report import Report, whole_shares
from .trial import Examples

#: In a module that the trial's run of the model did not reach, these are taken to share their
#: input. A wrong guess only costs time.
_SIBLINGS = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}


def parallelize(
    model: nn.Module,
    group: dist.ProcessGroup | DeviceMesh | None = None,
    *,
    plan: Mapping[str, str] | None = None,
    recipe: Recipes = DEFAULT_RECIPE,
    method: str = "auto",
    sequence_parallel: bool = False,
    shard_vocab: bool = False,
    example_inputs: Examples | None = None,
) -> Report:
    """Shards a model's linear layers over the ranks, in place, and returns what it did.

    All ranks call it, and then feed the model the same inputs. Every parameter becomes a DTensor
    of rank 0's values, so build the optimiser afterwards. ``model.generate`` then samples the same
    tokens on all ranks, and ``model.save_pretrained``, called on all, writes a whole checkpoint.

    Args:
        model: a transformers model, also with PEFT's LoRA; or with a ``plan`` any module. A
            refusal leaves it unchanged.
        group: a ProcessGroup, a 1-D DeviceMesh, or None for the world. A mesh also names the
            device, to which each rank moves only its share.
        plan: {pattern: "colwise" | "rowwise"}, in place of the model's ``tp_plan``.
        recipe: how to quantise; or {pattern: recipe}, of which a layer's first match counts.
        method: "fused", "split", "sequential", or "auto".
        sequence_parallel: shards the tokens between the layers. Inputs and outputs stay whole.
        shard_vocab: shards the embedding and the output head. With ``labels`` the logits are then
            never gathered, and come back as a DTensor.
        example_inputs: the arguments of a small call, as a tuple or as a dict of keywords, on which
            the plan is tried. Needed only if the model takes more than token ids or features.
    """
    options = Options(plan, recipe, method, sequence_parallel, shard_vocab, example_inputs)
    options.check("parallelize")
    _check_parameters(model)
    mesh = mesh_of("parallelize", group, any(each.is_cuda for each in model.parameters()))
    with lora.adapters_set_aside(model) as base:
        return shard(base, mesh, options, {})


class Options(NamedTuple):
    """See ``parallelize``."""

    plan: Mapping[str, str] | None
    recipe: Recipes
    method: str
    sequence_parallel: bool
    shard_vocab: bool
    example_inputs: Examples | None

    def check(self, name: str) -> None:
        check_recipes(name, self.recipe)
        check_method(name, self.method)
        if not isinstance(self.plan, Mapping | None):
            raise TypeError(
                f"{name}: plan is {self.plan!r}; it must be a dict from patterns to styles, such "
                'as {"*.up": "colwise", "*.down": "rowwise"}, or None for the model\'s own.'
            )
        if type(self.example_inputs) not in (tuple, dict, type(None)):
            raise TypeError(
                f"{name}: example_inputs is a {type(self.example_inputs).__name__}; it must be a "
                "tuple of arguments, such as (x,), or a dict of keywords."
            )


def shard(
    model: nn.Module, mesh: DeviceMesh, options: Options, fp8: Mapping[str, Fp8Weight]
) -> Report:
    """``fp8`` names the weights of a model on "meta" that a checkpoint will fill in FP8."""
    world = mesh.size()
    check_patterns(model, options.recipe)
    resolved = resolve(model, options.plan, options.example_inputs, world)
    layout = sequence.lay_out(model, resolved) if options.sequence_parallel else sequence.NO_LAYOUT
    if options.sequence_parallel and world > 1:
        layout = sequence.check(model, resolved, layout)
    words = vocabulary.find(model, resolved, world) if options.shard_vocab else None
    if words and f"{words.head}.weight" in fp8:
        raise ValueError(
            f"from_pretrained: shard_vocab is set, but {words.head} is FP8. Leave the option out."
        )

    layers = _convert_layers(model, resolved, mesh, options, layout, fp8)
    _convert_experts(model, resolved, mesh, options, fp8)
    _join_siblings(model, layers, resolved)
    fused = fusion.install(resolved.trial, resolved.regions)
    forget_noise()
    loss.install(model)
    if words:
        vocabulary.shard(model, words, mesh)
    replicate_the_rest(model, mesh, map(model.get_submodule, resolved.summed))
    if world > 1:
        _fit_to_own_heads(model, resolved, mesh)
        sequence.install(model, layout, mesh)
        _keep_ranks_in_step(model, resolved, mesh)
    methods.install(model, mesh)

    sharded_words = [name for name in (words[:2] if words else ()) if name]
    converted = resolved.layers | dict.fromkeys(resolved.experts, EXPERTS)
    converted |= dict.fromkeys(sharded_words, "vocabulary")
    left_alone = {name: why for name, why in resolved.left_alone.items() if name not in converted}
    report = Report(converted, resolved.summed, left_alone)
    report.whole.update(whole_shares(model))
    report.fused.update(fused)
    return report


def _fit_to_own_heads(model: nn.Module, resolved: Resolved, mesh: DeviceMesh) -> None:
    """Shards the attentions' sinks, and sums the gradient of a key that all heads share."""
    for name, region in resolved.regions.items():
        module = model.get_submodule(name)
        for key in region.per_head:  # As a replica, it already reads as its local tensor.
            replica: Any = module._parameters[key]
            plain = nn.Parameter(local_of(replica), replica.requires_grad)
            module._parameters[key] = distribute(plain, mesh, Shard(0), None)
        for layer, start in region.shared.items():
            share_features(module.get_submodule(layer), start, mesh)


def _keep_ranks_in_step(model: nn.Module, resolved: Resolved, mesh: DeviceMesh) -> None:
    """Sees to the inputs, the random numbers and the results that the ranks must have alike."""
    ranks, findings = peers.identify(mesh), resolved.findings
    for name, dropout in findings.dropout.items():
        columns = resolved.regions[name].columns
        randomness.give_own_masks(model.get_submodule(name), columns, ranks, dropout)
    has_dropout = findings.has_dropout or randomness.has_dropout(model)
    if has_dropout:  # For a compiled training step, which cannot do this in each call.
        randomness.adopt_first_streams(ranks, dtensors.device_for(mesh, model.parameters()))
    batches.install(model, ranks, has_dropout)
    parents = [model.get_submodule(name) for name, each in resolved.regions.items() if each.columns]
    has_sharded_heads = hasattr(model, "config") and any(map(head_size, parents))
    generation.install(model, mesh, has_sharded_heads)
    if has_sharded_heads:
        sequence.gather_attention_weights(model, mesh)


def _check_parameters(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"parallelize: model is a {type(model).__name__}; it must be an nn.Module. To load a "
            "model by its name or folder, use from_pretrained."
        )
    for name, parameter in model.named_parameters():
        if isinstance(parameter, DTensor):
            raise ValueError(
                f"parallelize: {name} is a DTensor already. Load the model without tp_plan or "
                "distributed_config, and call parallelize once, before fully_shard."
            )
    replicas.check_references("parallelize", model)


def mesh_of(name: str, group: object, prefers_gpu: bool) -> DeviceMesh:
    if isinstance(group, DeviceMesh):
        accept_mesh(name, group)
        return group
    if group is None:
        if not dist.is_initialized():
            raise RuntimeError(
                f"{name}: torch.distributed is not initialised. Start the program with "
                "torchrun, and call init_process_group first."
            )
        group = dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"{name}: group is a {type(group).__name__}; DTensors need a ProcessGroup of "
            "which this rank is a member, a 1-D DeviceMesh, or None for the world."
        )
    serves_cpu = "cpu:" in dist.get_backend_config(group)
    return dtensors.mesh_of_group(group, "cuda" if prefers_gpu or not serves_cpu else "cpu")


def _convert_layers(
    model: nn.Module,
    resolved: Resolved,
    mesh: DeviceMesh,
    options: Options,
    layout: sequence.Layout,
    fp8: Mapping[str, Fp8Weight],
) -> dict[str, Sharded]:
    layers = {}
    stored = {parent_of(key): each for key, each in fp8.items() if key.endswith(".weight")}
    for name in dict.fromkeys((*resolved.layers, *stored)):
        style, recipe = resolved.layers.get(name, WHOLE), recipe_of(name, options.recipe)
        if name in stored:
            recipe = formats.recipe_for(stored[name], recipe)
        module, exchange = model.get_submodule(name), None
        features, region = features_of(module), resolved.regions.get(parent_of(name))
        needs = region and region.needs.get(name.rpartition(".")[2])
        if features and needs and mesh.size() > 1:
            exchange = Exchange.plan(needs, features[1], mesh.get_local_rank())
        sharding = dataclasses.replace(
            sharding_of(name, style, recipe, options.method),
            exchange=exchange,
            sequence_parallel=name in layout.layers,
            decodes_wide=hasattr(model, "generate"),
        )
        layers[name] = convert(module, sharding, mesh, 0)
        if name in stored:
            expect_fp8(layers[name], "weight", stored[name])
            formats.check_slices(name, layers[name])
    for name, region in resolved.regions.items():
        region.set_attributes(model.get_submodule(name))
    return layers


def _convert_experts(
    model: nn.Module,
    resolved: Resolved,
    mesh: DeviceMesh,
    options: Options,
    fp8: Mapping[str, Fp8Weight],
) -> None:
    """Experts that stay whole are converted too if their weights are FP8."""
    for name, module in model.named_modules():
        keys = weight_names(module) if is_experts(module) else ()
        stored = {key: each for key in keys if (each := fp8.get(child_name(name, key)))}
        if stored or name in resolved.experts:
            recipe = recipe_of(name, options.recipe)
            layer = convert_experts(module, mesh, recipe, options.method, name in resolved.experts)
            for key, each in stored.items():
                expect_fp8(layer, key, each)


def _join_siblings(model: nn.Module, layers: Mapping[str, Sharded], resolved: Resolved) -> None:
    """Column layers become siblings if they got one tensor in the trial, and quantise it alike."""
    families = collections.defaultdict(list)
    for name, layer in layers.items():
        last, call = name.rpartition(".")[2], resolved.trial.calls.get(name)
        is_static = layer.fp8 and layer.fp8.input_scale  # Each has its own, and its own cast.
        if layer.sharding.kind == "column" and not is_static:
            source = id(call.args[0]) if call and call.args else _SIBLINGS.get(last, last)
            weight = layer.in_features, layer.weight.dtype, layer.fp8 and layer.fp8.scaling
            traits = source, resolved.layers[name], layer.recipe, weight
            families[parent_of(name), traits].append(last)
    for (parent, _), members in families.items():
        join(model.get_submodule(parent), members)
