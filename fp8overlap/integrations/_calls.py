"""Runs converted layers: alone, as siblings, or as a whole MLP."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from .. import _torch
from .._nn import dtensors
from .._nn.norms import FusedNorm
from .._nn.peers import Peers
from .._nn.run import Down, Site, Weight, run_block
from .._nn.serial import Serial
from ._collectives import as_shard, chunk_sizes
from ._sharding import SEQUENCE, Sharding, is_worth_sharding


class Converted(Protocol):
    """What a call reads of a layer that ``convert`` has made."""

    sharding: Sharding
    mesh: DeviceMesh
    ranks: Peers
    _parameters: dict[str, Any]
    siblings: Any
    transposed: bool
    in_features: int
    training: bool
    amax_history: torch.Tensor | None
    fp8_weights: Mapping[str, Any]
    _serial: Serial | None

    def projection(self, exchanged: bool, is_decoding: bool) -> Weight: ...


class SharedOutputs:
    """Sibling layers' outputs during one call of their parent.

    The first layer that is called computes all, and the others' outputs wait here.
    """

    def __init__(self, layers: Sequence[Converted]) -> None:
        self._layers = list(layers)
        self._input: torch.Tensor | None = None
        self._state = (0, False)
        self._waiting: list[torch.Tensor | None] = []

    def output_of(self, layer: Converted, x: torch.Tensor) -> torch.Tensor:
        if not any(output is not None for output in self._waiting):
            self._waiting = list(run_linear(self._layers, x))
            self._input, self._state = x, _state_of(x)
        index = self._layers.index(layer)
        output, self._waiting[index] = self._waiting[index], None
        if output is None or x is not self._input or _state_of(x) != self._state:
            return run_linear([layer], x)[0]
        return output


def _state_of(x: torch.Tensor) -> tuple[int, bool]:
    """Changes when an output computed from ``x`` earlier would no longer do."""
    counts_writes = not torch.compiler.is_compiling() and not x.is_inference()
    return _torch.version_of(x) if counts_writes else 0, torch.is_grad_enabled()


def run_linear(
    layers: Sequence[Converted],
    x: torch.Tensor,
    norm: FusedNorm | None = None,
) -> list[torch.Tensor]:
    """The outputs of layers that have one sharding and one input."""
    first, sharding, decodes = layers[0], layers[0].sharding, is_decoding(layers[0], x)
    is_single = decodes and len(layers) == 1 and norm is None
    if is_single and (product := _plain_product(first, x)) is not None:
        return [product]
    kind = "row" if sharding.kind == "row" else "column"
    local, input_dim = _local_input(first, x)
    output_dim = sharding.output_dim(x.dim())
    scatters = (
        sharding.sequence_parallel and kind == "row" and is_worth_sharding(x, first.ranks.world)
    )
    dim = input_dim if kind == "column" else SEQUENCE if scatters else output_dim
    exchanged = exchanges_weights(first, x)
    parts = [layer.projection(exchanged, decodes) for layer in layers]
    # An amax history describes one weight, so siblings that need one become one.
    joins = parts[0].recipe.scaling == "delayed" and len(layers) > 1
    if joins:
        weights = [dtensors.local(part.data, to_main_grad=True) for part in parts]
        bias = _joined_bias(weights, [dtensors.local(part.bias) for part in parts])
        training = any(part.training for part in parts)
        parts = [
            Weight(torch.cat(weights), bias, parts[0].recipe, first.siblings.amax_history, training)
        ]
    site = _site(f"{kind}_parallel_linear", first, x, dim, norm)
    outputs = run_block(site, kind, local, parts, norm)
    if scatters:
        return [as_shard(outputs[0], first.mesh, SEQUENCE, x.shape[SEQUENCE])]
    if joins:
        pieces = outputs[0].split([weight.shape[0] for weight in weights], dim=-1)
        outputs = [piece.clone(memory_format=torch.contiguous_format) for piece in pieces]
    for index, layer in enumerate(layers):
        if layer.sharding.exchange is not None and not exchanged:
            outputs[index] = layer.sharding.exchange(outputs[index], -1, layer.mesh)
    return [_final_output(first, output, output_dim) for output in outputs]


def run_onto(layer: Converted, x: torch.Tensor, addend: torch.Tensor) -> torch.Tensor:
    """``addend + layer(x)`` in one GEMM, for a decoding step on one rank."""
    site, weight = _site("row_parallel_linear", layer, x, None, None), layer.projection(False, True)
    return run_block(site, "row", x, [weight], addend=addend)[0]


def is_one_operation(firsts: Sequence[Converted], down: Converted, x: torch.Tensor) -> bool:
    """Whether ``run_mlp`` gives what these layers would give one by one."""
    first, inner, outer = firsts[0], firsts[0].sharding, down.sharding
    if (inner.kind, outer.kind, inner.method) != ("column", "row", outer.method):
        return False
    if first.ranks != down.ranks or (inner.exchange and not exchanges_weights(first, x)):
        return False
    if inner.output_dim(x.dim()) is None or outer.input_dim(outer.input_layout, x.dim()) is None:
        return False
    layout = x.placements[0] if isinstance(x, DTensor) else inner.input_layout
    dim = inner.input_dim(layout, x.dim())
    return dim == outer.output_dim(x.dim()) or (outer.sequence_parallel and dim == SEQUENCE)


def run_mlp(
    firsts: Sequence[Converted],
    down: Converted,
    packed: bool,
    activation: str,
    x: torch.Tensor,
    norm: FusedNorm | None,
    residual: bool = False,
) -> torch.Tensor:
    """``firsts`` is the gate, if it is a layer of its own, and the up projection."""
    first = firsts[0]
    local, dim = _local_input(first, x)
    decodes = is_decoding(first, x)
    weights = [layer.projection(True, decodes) for layer in firsts]
    rest = Down(down.projection(True, decodes), activation, packed, residual)
    (result,) = run_block(_site("mlp", first, x, dim, norm), "column", local, weights, norm, rest)
    if down.sharding.sequence_parallel and dim == SEQUENCE:
        return as_shard(result, first.mesh, SEQUENCE, x.shape[SEQUENCE])
    return _final_output(down, result, dim)


def exchanges_weights(layer: Converted, x: torch.Tensor) -> bool:
    """The smaller of weight and output travels. An amax history needs the same rows always."""
    has_many_tokens = x.numel() >= layer.in_features**2
    return not layer.fp8_weights and (layer.amax_history is not None or has_many_tokens)


def is_decoding(layer: Converted, x: torch.Tensor) -> bool:
    """A reentrant checkpoint's first pass has no gradients either, but it is in training mode."""
    if not layer.sharding.decodes_wide or layer.training or torch.is_grad_enabled():
        return False
    return x.ndim == 3 and x.shape[SEQUENCE] == 1


def _plain_product(layer: Converted, x: torch.Tensor) -> torch.Tensor | None:
    """A decoding step's output by ``F.linear``, or None if the layer has more to do than that.

    ``F.linear`` takes a fraction of ``run_block``'s host time, and keeps FP32 adapters in FP32.
    """
    sharding, own = layer.sharding, layer._parameters
    keeps_features = sharding.kind == "column" and sharding.output_layout.is_shard()
    if not (layer.ranks.world == 1 or keeps_features) or isinstance(x, DTensor):
        return None
    if layer.transposed or sharding.exchange or not ("weight" in own and "bias" in own):
        return None
    local = dtensors.local if torch.compiler.is_compiling() else _torch.local_of
    weight, bias = local(own["weight"]), own["bias"]
    if weight.dtype != x.dtype:
        return None
    return F.linear(x, weight, None if bias is None else local(bias))


def normalise(x: torch.Tensor, norm: FusedNorm) -> torch.Tensor:
    """Applies a norm with torch's own kernels."""
    weight, values = dtensors.local(norm.weight), x
    bias = None if norm.bias is None else dtensors.local(norm.bias)
    if norm.zero_centered or weight.dtype != x.dtype:  # Adding the 1 in 16 bits would round.
        weight, values = weight.float() + norm.zero_centered, x.float()
        bias = None if bias is None else bias.float()
    if norm.centers:
        return F.layer_norm(values, [norm.width], weight, bias, norm.eps).to(x.dtype)
    return F.rms_norm(values, [norm.width], weight, norm.eps).to(x.dtype)


def _site(
    name: str, layer: Converted, x: torch.Tensor, dim: int | None, norm: FusedNorm | None
) -> Site:
    """``dim`` is the dimension along which the tokens are sharded, if they are."""
    world, sharding = layer.ranks.world, layer.sharding
    is_uneven = sharding.sequence_parallel and dim == SEQUENCE and x.shape[dim] % world
    counts = chunk_sizes(x.shape[SEQUENCE], world) if is_uneven else None
    layout = dim is not None, dim or 0, sharding.method, counts
    x_is_kept = sharding.input_is_kept or norm is not None  # A norm's gradient needs x.
    return Site(name, layer.ranks, *layout, layer._serial, x_is_kept)


def _joined_bias(
    weights: Sequence[torch.Tensor], biases: Sequence[torch.Tensor | None]
) -> torch.Tensor | None:
    if all(bias is None for bias in biases):
        return None
    pairs = zip(weights, biases, strict=True)
    return torch.cat([w.new_zeros(w.shape[0]) if bias is None else bias for w, bias in pairs])


def _local_input(layer: Converted, x: torch.Tensor) -> tuple[torch.Tensor, int | None]:
    """This rank's part of the input, and the dimension that came sharded.

    A DTensor's own placement counts; ``input_layouts`` describes plain tensors.
    """
    sharding, mesh, world = layer.sharding, layer.mesh, layer.ranks.world
    if isinstance(x, DTensor):
        if x.device_mesh != mesh:
            raise ValueError(
                f"{sharding.name}: the input is a DTensor on {x.device_mesh}; it must be on the "
                f"layer's {mesh}. Pass its to_local(), and describe that with input_layouts."
            )
        dim = sharding.input_dim(x.placements[0], x.dim())
        may_be_uneven = sharding.sequence_parallel and dim == SEQUENCE
        if dim is not None and x.shape[dim] % world and not may_be_uneven:
            raise ValueError(
                f"{sharding.name}: the input of shape {list(x.shape)} is sharded unevenly; its "
                f"dimension {dim} must be a multiple of the {world} ranks. Pad it."
            )
    else:
        dim = sharding.input_dim(sharding.input_layout, x.dim())
    if sharding.kind == "row" and dim is None:
        if not isinstance(x, DTensor):
            x = DTensor.from_local(x, mesh, [Replicate()], run_check=False)
        x = x.redistribute(placements=[Shard(x.dim() - 1)])
    return x.to_local() if isinstance(x, DTensor) else x, dim


def _final_output(layer: Converted, local: torch.Tensor, dim: int | None) -> torch.Tensor:
    sharding = layer.sharding
    gathers = sharding.kind == "column" and dim is None
    if sharding.use_local_output and not gathers:
        return local
    produced = local.dim() - 1 if gathers else dim
    placement = Replicate() if produced is None else Shard(produced)
    output = DTensor.from_local(local, layer.mesh, [placement], run_check=False)
    if gathers:
        output = output.redistribute(placements=[Replicate()])
    return output.to_local() if sharding.use_local_output else output
