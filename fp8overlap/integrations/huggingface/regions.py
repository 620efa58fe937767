"""What each rank computes of a module whose linear layers are sharded: a proposal for the trial.

Usually that is an equal slice of the features. Packed projections, and key-value heads that several
ranks need, are the exceptions. Their weights stay sharded in the checkpoint's order, so that a
DTensor means what it says to optimisers and checkpoints, and an ``Exchange`` brings each rank its
features.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from .._collectives import sum_gradients
from .._linear import features_of
from .._wrapping import wrap_forward

PACKED = "packed_colwise"
#: For each rank, the output features of a layer that it needs.
Needs = list[list[range]]

#: The layer of a latent attention that makes the compressed keys and values, and the rotary key.
LATENT = "kv_a_proj_with_mqa"

_HEAD_SIZES = ("head_dim", "head_size", "attention_head_size", "qk_head_dim")
#: Attributes by which attention modules, or their configs, reshape their projections.
_QUERY_COUNTS = ("num_heads", "num_attention_heads", "all_head_size")
_KEY_COUNT, _GROUP_SIZE = "num_key_value_heads", "num_key_value_groups"


@dataclasses.dataclass(frozen=True)
class Region:
    """A module that has sharded layers among its children, such as an attention or an MLP."""

    #: The layers' styles and needs, by their names in the module.
    styles: dict[str, str]
    needs: dict[str, Needs] = dataclasses.field(default_factory=dict)
    #: The values of its attributes, and of its config's, for one rank's share of the heads.
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)
    config: dict[str, Any] = dataclasses.field(default_factory=dict)
    #: Its own parameters that have a value for each head, such as attention sinks.
    per_head: tuple[str, ...] = ()
    #: Whole layers whose last output features go straight to each rank's heads, with the first of
    #: those features. Their gradient is summed over the ranks.
    shared: dict[str, int] = dataclasses.field(default_factory=dict)

    @property
    def columns(self) -> list[str]:
        """The layers that return only this rank's features."""
        return [name for name, style in self.styles.items() if style in ("colwise", PACKED)]

    @property
    def rows(self) -> list[str]:
        """The layers that take only this rank's features."""
        return [name for name, style in self.styles.items() if style == "rowwise"]

    @property
    def is_closed(self) -> bool:
        """Whether it both cuts the features and joins them again."""
        return bool(self.columns and self.rows)

    def set_attributes(self, module: nn.Module) -> dict[str, Any]:
        """Returns the old values."""
        new = dict(self.attributes)
        if self.config:
            new["config"] = _LocalConfig(module.config, self.config)
        old = {name: vars(module)[name] for name in new}
        vars(module).update(new)
        return old


def share_features(layer: nn.Module, start: int, mesh: DeviceMesh) -> None:
    """Sums the gradient of a whole layer's output features from ``start`` on: see ``Region``."""
    vars(layer)["_shared_from"] = start
    wrap_forward(layer, functools.partial(_sum_last_gradients, mesh))


def _sum_last_gradients(
    mesh: DeviceMesh, layer: Any, forward: Callable[..., torch.Tensor], /, *args: Any, **kwargs: Any
) -> torch.Tensor:
    y, start = forward(*args, **kwargs), layer._shared_from
    if not y.requires_grad:
        return y
    return torch.cat([y[..., :start], sum_gradients(y[..., start:], mesh)], -1)


def child_name(parent: str, name: str) -> str:
    return f"{parent}.{name}".removeprefix(".")


def parent_of(name: str) -> str:
    return name.rpartition(".")[0]


def head_size(module: nn.Module) -> int | None:
    """The width of a head, if the module is an attention that says so."""
    sizes = (getattr(module, attribute, None) for attribute in _HEAD_SIZES)
    return next((size for size in sizes if isinstance(size, int)), None)


class Heads(NamedTuple):
    """An attention's heads, and how the ranks share them."""

    size: int
    queries: int
    keys: int
    world: int

    @property
    def group(self) -> int:
        """How many of a rank's query heads read each of its key-value heads."""
        return math.gcd(self.queries // self.world, self.queries // self.keys)

    @property
    def local_keys(self) -> int:
        return self.queries // self.world // self.group

    def query_features(self, rank: int) -> list[range]:
        width = self.queries // self.world * self.size
        return [range(rank * width, (rank + 1) * width)]

    def key_features(self, rank: int, offset: int = 0) -> list[range]:
        """Those of the heads that the rank's query heads read. One may come more than once."""
        first = rank * self.queries // self.world
        queries = range(first, first + self.queries // self.world, self.group)
        features: list[range] = []
        for query in queries:
            start = offset + query * self.keys // self.queries * self.size
            joins = features and features[-1].stop == start
            features.append(range(features.pop().start if joins else start, start + self.size))
        return features

    def local_counts(self, owner: object) -> dict[str, Any]:
        counts = _local_counts(owner, self.world)
        own = {_KEY_COUNT: self.local_keys, _GROUP_SIZE: self.group}
        return counts | {name: count for name, count in own.items() if name in vars(owner)}


class _LocalConfig:
    """A model's config with one rank's head counts. Later changes to the config show through."""

    def __init__(self, config: object, counts: Mapping[str, int]) -> None:
        vars(self).update(counts, _config=config)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # pickle asks before there is a config.
            raise AttributeError(name)
        return getattr(self._config, name)


def _local_counts(owner: object, world: int) -> dict[str, Any]:
    counts = {name: vars(owner).get(name) for name in (*_QUERY_COUNTS, _KEY_COUNT)}
    return {name: count // world for name, count in counts.items() if isinstance(count, int)}


def separate(module: nn.Module, styles: dict[str, str], world: int) -> Region:
    """For layers that each make one thing. It has needs only if key-value heads are shared."""
    region, size, group = Region(styles), head_size(module), vars(module).get(_GROUP_SIZE)
    if size is None or not region.columns:
        return region
    if features_of(getattr(module, LATENT, module)) and "kv_lora_rank" in vars(module):
        shared = {LATENT: vars(module)["kv_lora_rank"]}
        return Region(styles, {}, _local_counts(module, world), shared=shared)
    features = {name: features_of(module.get_submodule(name)) for name in region.columns}
    widths = {name: each[1] for name, each in features.items() if each}
    query_width = max(widths.values(), default=0)
    per_head = tuple(name for name, _ in module.named_parameters(recurse=False) if "sink" in name)
    if isinstance(group, int) and query_width and query_width % (size * world) == 0:
        heads = Heads(size, query_width // size, query_width // size // group, world)
        keys = [name for name, width in widths.items() if width * group == query_width]
        if heads.keys % world and keys:
            needs = [heads.key_features(rank) for rank in range(world)]
            counts = heads.local_counts(module)
            return Region(styles, dict.fromkeys(keys, needs), counts, per_head=per_head)
    return Region(styles, {}, _local_counts(module, world), per_head=per_head)


def packed(module: nn.Module, first: str, second: str, world: int) -> Region | None:
    """For two layers, of which the first may make several things. None if the widths forbid it."""
    outer, inner = (features_of(module.get_submodule(name)) for name in (first, second))
    if not (outer and inner) or inner[0] % world or outer[1] % world:
        return None
    (_, width), (part, _), styles = outer, inner, {first: PACKED, second: "rowwise"}
    if (size := head_size(module)) is None:
        if width == part:
            return Region({first: "colwise", second: "rowwise"})
        share = part // world
        starts = [range(rank * share, width, part) for rank in range(world)]
        needs = [[range(start, start + share) for start in each] for each in starts]
        return None if width % part else Region(styles, {first: needs})
    key_width = (width - part) // 2
    if part % (size * world) or key_width <= 0 or key_width % size or part % key_width:
        return None
    heads = Heads(size, part // size, key_width // size, world)
    needs = [
        heads.query_features(rank)
        + heads.key_features(rank, part)
        + heads.key_features(rank, part + key_width)
        for rank in range(world)
    ]
    # Such attentions cut their projection's output by a width that they keep, under many names.
    widths = {
        name: part // world
        for name, value in vars(module).items()
        if type(value) is int and value == part and name not in _HEAD_SIZES
    }
    config = heads.local_counts(module.config) if "config" in vars(module) else {}
    return Region(styles, {first: needs}, heads.local_counts(module) | widths, config)
