"""Reads a tensor-parallel plan against a model, and keeps the part of it that passes the trial."""

from __future__ import annotations

import collections
import contextlib
import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn
from torch.distributed.tensor import Placement, Replicate, Shard

from ..._nn.recipe import Recipe
from .._linear import check_layer, features_of
from .._sharding import Sharding
from . import regions
from .experts import EXPERTS, is_experts, why_not_converted
from .regions import LATENT, PACKED, Region, child_name, head_size, parent_of
from .trial import Examples, Findings, Trial

WHOLE = "replicate"
SUMMED = "replicated_with_grad_allreduce"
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
_SERVED = (*_LINEAR_STYLES, EXPERTS, SUMMED, WHOLE)
#: For the attention of a mixture whose plan leaves it out: the column layers that it may have.
_ATTENTIONS = (("q_proj", "k_proj", "v_proj"), ("q_b_proj", "kv_b_proj"), ("q_proj", "kv_b_proj"))
_GATHERING, _SPLITTING = (
    ("colwise_gather_output", "colwise_rep"),
    ("rowwise_split_input", "rowwise_rep"),
)


class Resolved(NamedTuple):
    """What is to be done, by the names of modules."""

    #: The parents of the layers to convert.
    regions: dict[str, Region]
    #: The style of each of those layers, in the model's order.
    layers: dict[str, str]
    #: The modules whose experts are divided among the ranks.
    experts: list[str]
    #: The modules whose own parameters' gradients the ranks add up.
    summed: list[str]
    #: Why a module stays as it is.
    left_alone: dict[str, str]
    findings: Findings
    trial: Trial


def sharding_of(name: str, style: str, recipe: Recipe, method: str) -> Sharding:
    layouts = ("whole", Replicate(), Replicate()) if style == WHOLE else _LINEAR_STYLES[style]
    return Sharding(f"parallelize: {name}", *layouts, True, recipe, method)


def pattern_of(name: str) -> str:
    """The name with ``*`` for its numbers, which it shares with its like in other blocks."""
    return re.sub(r"\b\d+\b", "*", name)


def resolve(
    model: nn.Module, plan: Mapping[str, str] | None, examples: Examples | None, world: int
) -> Resolved:
    """Changes nothing, so a refusal leaves the model as it was."""
    modules = dict(model.named_modules())
    head = getattr(model, "get_output_embeddings", lambda: None)()
    left_alone = {
        name: "output head" if module is head else "embedding"
        for name, module in modules.items()
        if module is head or isinstance(module, nn.Embedding)
    }
    styles, given = _styles(model, plan, left_alone)
    by_parent: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for name, style in styles.items():
        if style in _LINEAR_STYLES:
            by_parent[parent_of(name)][name.rpartition(".")[2]] = style
    # For each region, the ways to shard it, from the best to the last resort.
    choices = {name: _choices(modules[name], name, each, world) for name, each in by_parent.items()}
    tied = _tied_parameters(model)
    for name, each in choices.items():
        _check_layers(modules[name], name, each[-1], tied, world)
    if not plan and not styles and hasattr(model, "config"):
        choices = _pairs_of_layers(modules, left_alone, tied, world)
    # transformers' plans name no experts, and leave out the attention of some mixtures.
    mixtures = [name for name, module in modules.items() if is_experts(module)]
    if mixtures and _has_own_plan(model, plan):
        styles = dict.fromkeys(mixtures, EXPERTS) | styles
        planned = {parent_of(name) for name in given}
        unplanned = {name: module for name, module in modules.items() if name not in planned}
        choices = _attentions(unplanned, tied, world) | choices
    experts = _experts(modules, styles, given, left_alone, world)
    if plan == {} or not (plan or choices or experts):
        raise _no_plan(model, plan, "")

    untapped = [name for name, style in styles.items() if style == SUMMED]
    trial = Trial(model, list(choices), examples, untapped)
    insisted = {parent_of(name) for name in given if styles[name] in _LINEAR_STYLES}
    findings, reasons = _try(trial, choices, insisted, world)
    if not choices and not experts and reasons:
        name, reason = next(iter(reasons.items()))
        raise _no_plan(model, plan, f", and {name} cannot be sharded: {reason}")
    chosen = {name: each[0] for name, each in choices.items()}
    inside_experts = tuple(f"{name}." for name in experts)
    summed = _summed(modules, styles, given, chosen, findings)
    # A norm or an activation inside the experts sees only the rows of this rank's experts.
    summed += [n for n, m in modules.items() if n.startswith(inside_experts) and m._parameters]
    kept = {child_name(n, last): s for n, each in chosen.items() for last, s in each.styles.items()}
    layers = {name: kept[name] for name in modules if name in kept}
    for name, module in modules.items():
        is_sharded = name in layers or name in experts
        if not is_sharded and any(p.dim() > 1 for p in module.parameters(recurse=False)):
            left_alone.setdefault(name, reasons.get(parent_of(name), "not sharded by the plan"))
    return Resolved(chosen, layers, experts, summed, left_alone, findings, trial)


def _has_own_plan(model: nn.Module, plan: Mapping[str, str] | None) -> bool:
    """Whether the plan is the model's own, or has all of that one's patterns for the base model."""
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    own = getattr(getattr(model, "config", None), "base_model_tp_plan", None) or ()
    return plan is None or (bool(own) and all({each, prefix + each} & {*plan} for each in own))


def _no_plan(model: nn.Module, plan: Mapping[str, str] | None, reason: str) -> ValueError:
    has_none = plan is None and not getattr(model, "tp_plan", None)
    return ValueError(
        f"parallelize: plan is {plan!r}{f' and {type(model).__name__} has no tp_plan' * has_none}"
        f"{reason}. Give one, as in "
        '{"model.layers.*.mlp.up_proj": "colwise", "model.layers.*.mlp.down_proj": "rowwise"}.'
    )


def _styles(
    model: nn.Module, plan: Mapping[str, str] | None, ignored: Iterable[str]
) -> tuple[dict[str, str], set[str]]:
    """The style of each module, and the names of those whose style is not the model's own.

    The model's own entries may match nothing, name experts, or have styles that are not served.
    """
    own: Mapping[str, str] = getattr(model, "tp_plan", None) or {}
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    modules, styles, given = dict(model.named_modules()), {}, set()
    names = [*modules, *(name for name, _ in model.named_parameters())]
    experts = tuple(
        f"{name}."
        for name, module in modules.items()
        if any(parameter.dim() == 3 for parameter in module.parameters(recurse=False))
    )
    for pattern, style in (own if plan is None else plan).items():
        if pattern not in own and own.get(prefix + pattern) == style:
            pattern = prefix + pattern  # It is from the config's plan for the base model.
        matched = _match(pattern, names, modules)
        if own.get(pattern) == style:
            matched = [n for n in matched if n in modules and not f"{n}.".startswith(experts)]
            matched = matched if style in _SERVED else []
        elif matched:
            given.update(matched)
        else:
            example = next((n for n, m in modules.items() if isinstance(m, nn.Linear)), "")
            raise ValueError(
                f"parallelize: the plan's pattern {pattern!r} matches nothing in "
                f"{type(model).__name__}. Match whole names from named_modules(), such as "
                f"{example!r}."
            )
        styles.update(dict.fromkeys(matched, style))
    styles = {name: styles[name] for name in names if name in styles and name not in ignored}
    for name, style in styles.items():
        if style not in _SERVED:
            raise ValueError(
                f"parallelize: the plan gives {name} the style {style!r}; only "
                f"{', '.join(_SERVED)} are served. Pass a plan without it, and it stays whole on "
                "every rank."
            )
        if name not in modules and style != WHOLE:
            raise ValueError(
                f"parallelize: the plan gives the style {style!r} to {name}, a bare parameter; "
                "only modules are served. Leave it out: its gradient is summed if it needs that."
            )
    return styles, given & styles.keys()


def _match(pattern: str, names: Iterable[str], modules: Iterable[str]) -> list[str]:
    """As in transformers, ``*`` stays within one part of a name, unless nothing matches then."""
    parts = pattern.split(".")
    matched = [
        name
        for name in names
        if name.count(".") == len(parts) - 1 and all(map(fnmatchcase, name.split("."), parts))
    ]
    return matched or [name for name in modules if fnmatchcase(name, pattern)]


def _choices(module: nn.Module, name: str, styles: dict[str, str], world: int) -> list[Region]:
    """A plan that gathers a packed projection's output is first tried without the gather."""
    firsts = [layer for layer, style in styles.items() if style in (*_GATHERING, PACKED)]
    is_packed = PACKED in styles.values()
    seconds = [
        n for n, style in styles.items() if style in (("rowwise",) if is_packed else _SPLITTING)
    ]
    is_pair = len(firsts) == len(seconds) == 1 and len(styles) == 2
    packed = regions.packed(module, firsts[0], seconds[0], world) if is_pair else None
    if is_packed and packed is None:
        raise ValueError(
            f"parallelize: the plan gives {child_name(name, firsts[0])} the style {PACKED!r}, but "
            "its parent does not simply cut its output into parts and pass them to one rowwise "
            "layer. Use 'colwise_gather_output' for it, and 'rowwise_split_input' for the next."
        )
    planned = [] if is_packed else [regions.separate(module, styles, world)]
    return planned if packed is None else [packed, *planned]


def _pairs_of_layers(
    modules: Mapping[str, nn.Module],
    ignored: Mapping[str, str],
    tied: set[nn.Parameter],
    world: int,
) -> dict[str, list[Region]]:
    """For a model without a plan: each module that has two linear layers and no other weights."""
    found = {}
    for name, module in modules.items():
        layers = {last: child for last, child in module.named_children() if features_of(child)}
        owned = {parameter for layer in layers.values() for parameter in layer.parameters()}
        if len(layers) != 2 or owned != set(module.parameters()) or owned & tied:
            continue
        first, second = layers
        both = (regions.packed(module, *pair, world) for pair in ((first, second), (second, first)))
        if not any(child_name(name, last) in ignored for last in layers):
            found[name] = [region for region in both if region]
    return {name: each for name, each in found.items() if each}


def _experts(
    modules: Mapping[str, nn.Module],
    styles: Mapping[str, str],
    given: set[str],
    left_alone: dict[str, str],
    world: int,
) -> list[str]:
    """The planned experts that can be sharded. It adds the others to ``left_alone``."""
    found = []
    for name in (name for name, style in styles.items() if style == EXPERTS):
        if not (flaw := why_not_converted(modules[name], world)):
            found.append(name)
        elif name not in given:
            left_alone[name] = flaw
        else:
            raise ValueError(
                f"parallelize: the plan gives {name} the style {EXPERTS!r}, but {flaw}. Leave it "
                "out of the plan, and it stays whole on every rank."
            )
    return found


def _attentions(
    modules: Mapping[str, nn.Module], tied: set[nn.Parameter], world: int
) -> dict[str, list[Region]]:
    """Each attention with the usual layers, if its heads divide among the ranks."""
    found = {}
    for name, module in modules.items():
        layers = {last for last, child in module.named_children() if features_of(child)}
        columns = next((each for each in _ATTENTIONS if layers >= {*each, "o_proj"}), None)
        if columns is not None:
            styles = dict.fromkeys(columns, "colwise") | {"o_proj": "rowwise"}
            region = regions.separate(module, styles, world)
            with contextlib.suppress(ValueError, TypeError):
                _check_layers(module, name, region, tied, world)
                found[name] = [region]
    return found


def _tied_parameters(model: nn.Module) -> set[nn.Parameter]:
    uses = collections.Counter(each for _, each in model.named_parameters(remove_duplicate=False))
    return {parameter for parameter, count in uses.items() if count > 1}


def _check_layers(
    module: nn.Module, parent: str, region: Region, tied: set[nn.Parameter], world: int
) -> None:
    """Refuses what another number of ranks or another plan would mend."""
    size = None if LATENT in region.shared else head_size(module)  # Its heads have several sizes.
    for last, style in region.styles.items():
        name = child_name(parent, last)
        layer = module.get_submodule(last)
        features = features_of(layer)
        if size and features and style in ("colwise", "rowwise") and last not in region.needs:
            heads, rest = divmod(features[style == "colwise"], size)
            if not rest and heads % world:
                raise ValueError(
                    f"parallelize: {name} has {heads} heads of {size} features, which do not "
                    f"divide among {world} ranks. Use a number of ranks that divides the number of "
                    "attention heads, or a plan without the attention."
                )
        check_layer(layer, sharding_of(name, style, Recipe(), "auto"), world)
        if tied.intersection(layer.parameters()):
            raise ValueError(
                f"parallelize: {name} shares a parameter with another module, and sharding would "
                "untie them. Pass a plan without it."
            )


def _try(
    trial: Trial, choices: dict[str, list[Region]], insisted: set[str], world: int
) -> tuple[Findings, dict[str, str]]:
    """Drops choices until the first ones pass. Returns also why regions are left with none.

    ``insisted`` names the regions that the user has planned, which must not be left whole.
    """
    reasons: dict[str, str] = {}
    while True:
        findings = trial.compare({name: each[0] for name, each in choices.items()}, world)
        # A flaw outside all regions counts only if no flaw inside one can explain it.
        failed = {
            name: f"on one rank's share, {flaw}"
            for place, flaw in findings.flaws.items()
            if place is not None or len(findings.flaws) == 1
            for name in _suspects(place, findings, choices, insisted)
        }
        failed |= {name: f"it could not be tried: {why}" for name, why in findings.untried.items()}
        if not failed:
            return findings, reasons
        for name, reason in failed.items():
            region = choices[name].pop(0)
            if choices[name]:
                continue
            if name in insisted and name in findings.untried:
                raise ValueError(
                    f"parallelize: the plan for {name or 'the model'} cannot be checked, because "
                    f"on the trial's inputs {findings.untried[name]}. Pass example_inputs: the "
                    "arguments of a small call that reaches it. If its code cannot run on the CPU, "
                    "leave it out of the plan, or use fp8overlap.integrations.dtensor."
                )
            if name in insisted:
                raise _wrong_plan(name, trial.model.get_submodule(name), region, reason)
            del choices[name]
            reasons[name] = reason


def _wrong_plan(name: str, module: nn.Module, region: Region, reason: str) -> ValueError:
    layers = [last for last, child in module.named_children() if features_of(child)]
    styles = ", ".join(f"{last} {region.styles.get(last, 'whole')}" for last in layers)
    return ValueError(
        f"parallelize: under this plan ({styles}), {name or 'the model'} would compute something "
        f"else: {reason}. Make all layers that feed its heads or features 'colwise', or "
        "'packed_colwise' if one makes several things. If it needs all features at once, use "
        "'colwise_gather_output' and 'rowwise_split_input', or leave it out of the plan."
    )


def _suspects(
    place: str | None, findings: Findings, choices: Mapping[str, list[Region]], insisted: set[str]
) -> list[str]:
    """The regions that give up their first choice for a flaw."""
    if place is not None and place != findings.raised:
        return [place]
    if place is not None:  # Its like in the other blocks would each need a run of their own.
        like = pattern_of(place), choices[place][0].styles
        return [
            name for name, each in choices.items() if (pattern_of(name), each[0].styles) == like
        ]
    # One rank's features have left some region. The likeliest culprits go first: regions without a
    # row layer, then attentions, then the rest. Those that the user has planned go last.
    order = {
        name: (name in insisted, each[0].is_closed, not each[0].attributes)
        for name, each in choices.items()
        if each[0].columns or each[0].rows
    }
    return [name for name, turn in order.items() if turn == min(order.values())] or list(choices)


def _summed(
    modules: Mapping[str, nn.Module],
    styles: Mapping[str, str],
    given: set[str],
    chosen: Mapping[str, Region],
    findings: Findings,
) -> list[str]:
    """The trial decides whose gradients are summed. Where it saw no gradient, the plan does."""
    summed = []
    for name, module in modules.items():
        own = [child_name(name, key) for key, _ in module.named_parameters(recurse=False)]
        planned = [each for each in styles if each in own or f"{name}.".startswith(f"{each}.")]
        style = styles[planned[-1]] if planned else None
        parent = name if name in chosen else parent_of(name)
        if not own or (style in _LINEAR_STYLES and parent in chosen):
            continue
        needs_sum = findings.needs_sum.get(name)
        if needs_sum is None:
            needs_sum = style == SUMMED and parent in chosen
        elif style == (WHOLE if needs_sum else SUMMED) and planned[-1] in given:
            raise ValueError(
                f"parallelize: the plan gives {planned[-1]} the style {style!r}, but its gradient "
                f"needs {'a' if needs_sum else 'no'} sum over the ranks. Leave it out of the plan."
            )
        if needs_sum:
            summed.append(name)
    return summed
