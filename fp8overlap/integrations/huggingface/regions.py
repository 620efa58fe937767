"""What each rank computes of an attention or an MLP whose features it cannot simply slice.

These have packed projections, or key-value heads that several ranks need. Their weights stay
sharded in the checkpoint's order, so that a DTensor means what it says to optimisers and to
checkpoints. An ``Exchange`` then brings each rank its features.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from .._linear import features_of
from .._probes import HEAD_SIZES, cuts_into, head_size, packed_parts
from .._stand_in import stand_in

#: For each rank, the output features of a layer that it needs.
Needs = list[list[range]]

#: Attributes by which attention modules, or their configs, reshape their projections.
_QUERY_COUNTS = ("num_heads", "num_attention_heads", "all_head_size")
_KEY_COUNT, _GROUP_SIZE = "num_key_value_heads", "num_key_value_groups"


class Region(NamedTuple):
    """How to change the parent of some layers."""

    #: By the name of a child.
    needs: dict[str, Needs]
    #: The values for one rank's share of the heads.
    attributes: dict[str, Any]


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


def separate(module: nn.Module, columns: Sequence[str], world: int) -> Region:
    """For the parent of ``colwise`` layers. It has needs only if key-value heads are shared."""
    size, group = head_size(module), vars(module).get(_GROUP_SIZE)
    if size is None:
        return Region({}, {})
    features = {name: features_of(module.get_submodule(name)) for name in columns}
    widths = {name: each[1] for name, each in features.items() if each}
    query_width = max(widths.values(), default=0)
    if isinstance(group, int) and query_width and query_width % (size * world) == 0:
        heads = Heads(size, query_width // size, query_width // size // group, world)
        keys = [name for name, width in widths.items() if width * group == query_width]
        if heads.keys % world and keys:
            needs = [heads.key_features(rank) for rank in range(world)]
            return Region(dict.fromkeys(keys, needs), heads.local_counts(module))
    return Region({}, _local_counts(module, world))


def packed(module: nn.Module, first: str, second: str, world: int) -> Region | None:
    """For a module of two layers, if it is certain that the ranks can slice what lies between."""
    layers = [module.get_submodule(name) for name in (first, second)]
    outer, inner = map(features_of, layers)
    planned = {parameter for layer in layers for parameter in layer.parameters()}
    if not (outer and inner) or inner[0] % world or outer[1] % world:
        return None
    if planned != set(module.parameters()):
        return None
    size = head_size(module)
    if size is not None:
        return _packed_attention(module, first, size, outer[1], inner[0], world)
    parts = packed_parts(module, first, second, world)
    if parts is None:
        return None
    share = inner[0] // world
    starts = [range(rank * share, outer[1], inner[0]) for rank in range(world)]
    needs = [[range(start, start + share) for start in each] for each in starts]
    return Region({first: needs} if parts > 1 else {}, {})


def _packed_attention(
    module: nn.Module, first: str, size: int, width: int, query_width: int, world: int
) -> Region | None:
    key_width = (width - query_width) // 2
    if (
        query_width % (size * world)
        or key_width <= 0
        or key_width % size
        or query_width % key_width
    ):
        return None
    heads = Heads(size, query_width // size, key_width // size, world)
    if not cuts_into(module, first, [query_width, key_width, key_width]):
        return None
    attributes = heads.local_counts(module)
    others = (name for name in vars(module) if name not in (*attributes, *HEAD_SIZES))
    if world > 1 and any("head" in name and _is(module, name, heads.queries) for name in others):
        return None  # It reshapes by a count of another name, and perhaps so does its model.
    attributes |= {
        name: query_width // world
        for name in vars(module)
        if _is(module, name, query_width) and name not in HEAD_SIZES
    }
    if (config := vars(module).get("config")) is not None:
        attributes["config"] = _LocalConfig(config, heads.local_counts(config))
    local = stand_in(module)
    vars(local).update(attributes)
    widths = [query_width // world, heads.local_keys * size, heads.local_keys * size]
    if not cuts_into(local, first, widths):
        return None
    needs = [
        heads.query_features(rank)
        + heads.key_features(rank, query_width)
        + heads.key_features(rank, query_width + key_width)
        for rank in range(world)
    ]
    return Region({first: needs}, attributes)


def _is(module: nn.Module, attribute: str, number: int) -> bool:
    value = vars(module)[attribute]
    return type(value) is int and value == number
