"""Reads a Hugging Face tensor-parallel plan against a model, and refuses what would be wrong."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn
from torch.distributed.tensor import Placement, Replicate, Shard

from ..._nn.recipe import Recipe
from .._linear import check_layer, features_of
from .._probes import head_size
from .._sharding import Sharding
from . import regions
from .regions import Needs, Region

WHOLE = "replicate"
SUMMED = "replicated_with_grad_allreduce"
PACKED = "packed_colwise"
#: The styles of linear layers: their kind, and the layouts of their input and output.
_LINEAR_STYLES: dict[str, tuple[str, Placement, Placement]] = {
    "colwise": ("column", Replicate(), Shard(-1)),
    PACKED: ("column", Replicate(), Shard(-1)),
    "colwise_gather_output": ("column", Replicate(), Replicate()),
    "colwise_rep": ("column", Replicate(), Replicate()),
    "rowwise": ("row", Shard(-1), Replicate()),
    "rowwise_split_input": ("row", Replicate(), Replicate()),
    "rowwise_rep": ("row", Replicate(), Replicate()),
}
#: These keep each rank's features to itself, so the code between them sees a slice.
_SLICING = ("colwise", "rowwise")
_GATHERING = ("colwise_gather_output", "colwise_rep", PACKED)
_PACKED_NAME = re.compile(r".*(qkv|gate_up|query_key_value|c_attn|in_proj).*", re.IGNORECASE)
_HEAD_NORM = re.compile(r"(q|k|v|query|key)_(layer_?)?norm")
_HEAD_PROJECTION = re.compile(r"(q|k|v|kv|query|key|value)(_proj)?|w[qkv]")


class Resolved(NamedTuple):
    #: By module name, the style of each layer to convert.
    layers: dict[str, str]
    #: The modules whose gradients the ranks add up.
    summed: list[str]
    #: By module name, why it stays as it is.
    left_alone: dict[str, str]
    #: By the name of each module whose column layers keep their features to themselves.
    regions: dict[str, Region]

    def needs_of(self, layer: str) -> Needs | None:
        parent, _, last = layer.rpartition(".")
        return self.regions[parent].needs.get(last) if parent in self.regions else None


def sharding_of(name: str, style: str, recipe: Recipe, method: str) -> Sharding:
    layouts = ("whole", Replicate(), Replicate()) if style == WHOLE else _LINEAR_STYLES[style]
    return Sharding(f"parallelize: {name}", *layouts, True, recipe, method)


def parent_of(name: str) -> str:
    return name.rpartition(".")[0]


def blocks_of(model: nn.Module, layers: Iterable[str]) -> list[str]:
    """All members of each outermost ``nn.ModuleList`` that holds one of the layers."""
    lists = [name for name, module in model.named_modules() if isinstance(module, nn.ModuleList)]
    holders = (
        next((each for each in lists if name.startswith(f"{each}.")), None) for name in layers
    )
    return [
        f"{stack}.{index}"
        for stack in dict.fromkeys(holders)
        if stack is not None
        for index, _ in model.get_submodule(stack).named_children()
    ]


def resolve(model: nn.Module, plan: Mapping[str, str] | None, world: int) -> Resolved:
    """Changes nothing, so a refusal leaves the model as it was."""
    modules = dict(model.named_modules())
    head = getattr(model, "get_output_embeddings", lambda: None)()
    left_alone = {
        name: "output head" if module is head else "embedding"
        for name, module in modules.items()
        if module is head or isinstance(module, nn.Embedding)
    }
    own_styles = _match(model, getattr(model, "tp_plan", None) or {}, strict=False)
    styles = _without_experts(own_styles, modules) if plan is None else _match(model, plan, True)
    styles = {name: style for name, style in styles.items() if name not in left_alone}
    infers = plan is None and not styles and hasattr(model, "config")
    packed = _find_packed(modules, None if infers else styles, world)
    if not (plan or styles or packed):
        raise ValueError(
            f"parallelize: plan is {plan!r}"
            f"{f' and {type(model).__name__} has no tp_plan' * (plan is None)}. Give one, as in "
            '{"model.layers.*.mlp.up_proj": "colwise", "model.layers.*.mlp.down_proj": "rowwise"}.'
        )
    probed: dict[str, str] = {}
    for (first, second), region in packed.items():
        probed |= {first: PACKED if region.needs else "colwise", second: "rowwise"}
    styles = {name: style for name, style in styles.items() if name not in probed}
    _check_styles(styles, modules)
    layers = {name: style for name, style in styles.items() if style in _LINEAR_STYLES}
    columns = collections.defaultdict(list)
    for name in (name for name, style in layers.items() if style == "colwise"):
        columns[parent_of(name)].append(name.rpartition(".")[2])
    found = {name: regions.separate(modules[name], each, world) for name, each in columns.items()}
    found |= {parent_of(first): region for (first, _), region in packed.items()}
    layers |= probed
    resolved = Resolved({n: layers[n] for n in modules if n in layers}, [], left_alone, found)
    _check_layers(model, resolved, probed, own_styles, world)
    if world > 1:
        _check_unsliced_neighbours(modules, styles, own_styles)
    resolved.summed.extend(name for name, style in styles.items() if style == SUMMED)
    resolved.summed.extend(_summed_neighbours(modules, styles, own_styles, left_alone))
    for name, module in modules.items():
        if name not in layers and any(p.dim() > 1 for p in module.parameters(recurse=False)):
            left_alone.setdefault(name, "not sharded by the plan")
    return resolved


def _without_experts(styles: Mapping[str, str], modules: Mapping[str, nn.Module]) -> dict[str, str]:
    """Experts are stacks of matrices. They stay whole, whatever the model's plan says."""
    experts = tuple(
        f"{name}."
        for name, module in modules.items()
        if any(parameter.dim() == 3 for parameter in module.parameters(recurse=False))
    )
    return {name: style for name, style in styles.items() if not f"{name}.".startswith(experts)}


def _find_packed(
    modules: Mapping[str, nn.Module], styles: Mapping[str, str] | None, world: int
) -> dict[tuple[str, str], Region]:
    """Pairs of layers between which the ranks can keep their features, though no plan says so.

    The plan gathers those features; or there is no plan, and any module of two layers is tried.
    """
    found = {}
    for parent, module in modules.items():
        layers = [name for name, child in module.named_children() if features_of(child)]
        for pair in itertools.permutations(layers) if len(layers) == 2 else ():
            first, second = (f"{parent}.{name}".removeprefix(".") for name in pair)
            if styles is not None and not (
                styles.get(first) in _GATHERING
                and styles.get(second, "").startswith("rowwise")
                and (styles[first] == PACKED) == (styles[second] == "rowwise")
            ):
                continue
            if region := regions.packed(module, pair[0], pair[1], world):
                found[first, second] = region
    return found


def _match(model: nn.Module, plan: Mapping[str, str], strict: bool) -> dict[str, str]:
    """The style of each module or parameter that a pattern names, in the model's order."""
    names = [name for name, _ in (*model.named_modules(), *model.named_parameters())]
    styles = {}
    for pattern, style in plan.items():
        # As in transformers, a part that is just "*" stands for one part of the name.
        matched = [name for name in names if _matches(name.split("."), pattern.split("."))]
        if not matched:
            matched = [name for name, _ in model.named_modules() if fnmatchcase(name, pattern)]
        if strict and not matched:
            example = next((n for n, m in model.named_modules() if isinstance(m, nn.Linear)), "")
            raise ValueError(
                f"parallelize: the plan's pattern {pattern!r} matches nothing in "
                f"{type(model).__name__}. Match whole names from named_modules(), such as "
                f"{example!r}."
            )
        styles.update(dict.fromkeys(matched, style))
    return {name: styles[name] for name in names if name in styles}


def _matches(parts: list[str], patterns: list[str]) -> bool:
    return len(parts) == len(patterns) and all(map(fnmatchcase, parts, patterns))


def _check_styles(styles: Mapping[str, str], modules: Mapping[str, nn.Module]) -> None:
    served = [*_LINEAR_STYLES, SUMMED, WHOLE]
    for name, style in styles.items():
        if style == PACKED:
            raise ValueError(
                f"parallelize: the plan gives {name} the style {style!r}, but its parent does not "
                "simply cut its output into parts and pass them to one rowwise layer. Use "
                "'colwise_gather_output' for it, and 'rowwise_split_input' for the next layer."
            )
        if style not in served:
            raise ValueError(
                f"parallelize: the plan gives {name} the style {style!r}; only {', '.join(served)} "
                "are served. Pass a plan without it, and it stays whole on every rank."
            )
        if name not in modules and style != WHOLE:
            raise ValueError(
                f"parallelize: the plan gives the style {style!r} to {name}, a bare parameter; "
                "only modules are served. Pass a plan that leaves out its module's layers."
            )


def _check_layers(
    model: nn.Module,
    resolved: Resolved,
    probed: Mapping[str, str],
    own_styles: Mapping[str, str],
    world: int,
) -> None:
    uses = collections.Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    for name, style in resolved.layers.items():
        layer = model.get_submodule(name)
        parent, _, last = name.rpartition(".")
        features, is_known = features_of(layer), name in probed or resolved.needs_of(name)
        if style in _SLICING and features and not is_known:
            _check_whole_features(name, last, style, own_styles.get(name))
            width = features[style == "colwise"]
            _check_heads(model, name, width, head_size(model.get_submodule(parent)), world)
        check_layer(layer, sharding_of(name, style, Recipe(), "auto"), world)
        if any(uses[id(parameter)] > 1 for parameter in layer.parameters()):
            raise ValueError(
                f"parallelize: {name} shares a parameter with another module, and sharding would "
                "untie them. Pass a plan without it."
            )


def _check_whole_features(name: str, last: str, style: str, own_style: str | None) -> None:
    """Refuses to slice features that the model goes on to split or normalise as a whole."""
    if own_style is None:
        needs_whole = style == "colwise" and bool(_PACKED_NAME.fullmatch(last))
    else:
        needs_whole = own_style in _GATHERING
    if needs_whole:
        raise ValueError(
            f"parallelize: the plan gives {name} the style {style!r}, but the model needs its "
            "whole output, as for a packed projection. Use 'colwise_gather_output' for it, and "
            "'rowwise_split_input' for the layer that follows."
        )


def _check_heads(model: nn.Module, name: str, width: int, size: int | None, world: int) -> None:
    if size is None or width % size or width // size % world == 0:
        return
    config, heads = getattr(model, "config", None), width // size
    counts = [
        f"{field}={getattr(config, field)}"
        for field in ("num_attention_heads", "num_key_value_heads")
        if hasattr(config, field)
    ]
    raise ValueError(
        f"parallelize: {name} has {heads} heads of {size} features, which do not divide among "
        f"{world} ranks. Use a number of ranks that divides the number of attention heads"
        f"{' (' + ', '.join(counts) + ')' if counts else ''}, or a plan without the attention."
    )


def _in_features(layer: nn.Module) -> int | None:
    features = features_of(layer)
    return features[0] if features else None


def _is_per_head_norm(last: str, module: nn.Module, size: int | None) -> bool:
    shapes = {parameter.shape for parameter in module.parameters()}
    return bool(_HEAD_NORM.fullmatch(last)) and shapes == {(size,)}


def _check_unsliced_neighbours(
    modules: Mapping[str, nn.Module], styles: Mapping[str, str], own_styles: Mapping[str, str]
) -> None:
    """Refuses styles that keep a module whole although each rank uses only a share of its output.

    The gradient that reaches such a module covers one rank's heads or features. ``SUMMED`` mends
    its parameters' gradients, but not its input's.
    """
    colwise_inputs = collections.defaultdict(set)
    for name, style in styles.items():
        if style == "colwise":
            colwise_inputs[name.rpartition(".")[0]].add(_in_features(modules[name]))
    for planned, style in styles.items():
        name = planned if planned in modules else planned.rpartition(".")[0]
        parent, _, last = name.rpartition(".")
        if style in _SLICING or parent not in colwise_inputs:
            continue
        module, size, widths = modules[name], head_size(modules[parent]), colwise_inputs[parent]
        if style == WHOLE and _is_per_head_norm(last, module, size):
            raise ValueError(
                f"parallelize: the plan gives {planned} the style {style!r}, but it runs on each "
                f"rank's heads, so its gradient needs a sum. Give it {SUMMED!r}."
            )
        reads_input = getattr(module, "in_features", None) in widths
        width = getattr(module, "out_features", None)
        makes_heads = size is not None and (
            _HEAD_PROJECTION.fullmatch(last)
            or own_styles.get(name) == "colwise"
            # Not the first half of a low-rank pair, whose output a colwise layer takes whole.
            or (reads_input and width and width % size == 0 and width not in widths)
        )
        if makes_heads or (style == SUMMED and reads_input):
            raise ValueError(
                f"parallelize: the plan gives {planned} the style {style!r} beside a colwise "
                "layer, so its input's gradient would cover one rank's heads or features. Give "
                f"it 'colwise' too, or leave all of {parent or 'the model'} out of the plan."
            )


def _summed_neighbours(
    modules: Mapping[str, nn.Module],
    styles: Mapping[str, str],
    own_styles: Mapping[str, str],
    left_alone: Mapping[str, str],
) -> Iterator[str]:
    """Unplanned modules beside a colwise layer that run on its slice, and so need their sum.

    One whose parameters have the width of the layer's input is taken to run outside the slice.
    Any other is refused: its gradient might be silently wrong.
    """
    sliced = {n.rpartition(".")[0]: modules[n] for n, style in styles.items() if style == "colwise"}
    for name, module in modules.items():
        parent, _, last = name.rpartition(".")
        shapes = [list(parameter.shape) for parameter in module.parameters()]
        if not name or parent not in sliced or not shapes or name in left_alone:
            continue
        if any(f"{planned}.".startswith(f"{name}.") for planned in styles):
            continue
        if (
            _is_per_head_norm(last, module, head_size(modules[parent]))
            or own_styles.get(name) == SUMMED
        ):
            yield name
        elif isinstance(module, nn.Linear) and head_size(modules[parent]) is not None:
            raise ValueError(
                f"parallelize: the plan shards the attention {parent} but not its {last}, whose "
                "gradient would cover one rank's heads. Plan all of its projections, or none."
            )
        elif _HEAD_NORM.fullmatch(last) or not any(
            _in_features(sliced[parent]) in s for s in shapes
        ):
            raise ValueError(
                f"parallelize: {name} has parameters of shapes {shapes} beside a colwise layer, "
                f"and the plan does not name it. Give it {SUMMED!r} if it runs on each rank's "
                f"heads or features, or {WHOLE!r} if on the block's input or output. If it needs "
                "all features at once, use 'colwise_gather_output' and 'rowwise_split_input'."
            )
