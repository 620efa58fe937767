"""Gives a model's attentions, MLPs and decoder layers the written-out code, where it agrees."""

from __future__ import annotations

from collections.abc import Mapping

from ... import _migrations
from .. import _norms
from .._mlp import replace_mlp
from .._siblings import are_one_operation
from .._wrapping import is_patched
from .attention import replace_attention
from .decoder import replace_decoder_layer
from .regions import Region, child_name, parent_of
from .trial import Trial


def install(trial: Trial, regions: Mapping[str, Region]) -> dict[str, list[str]]:
    """Returns the steps that each fused module runs as one. The layers must be converted."""
    steps = {}
    for name, region in regions.items():
        pair, call = trial.pair(name), trial.calls.get(name)
        columns = [pair.real.get_submodule(layer) for layer in region.columns]
        if not region.is_closed or not are_one_operation(columns) or is_patched(pair.real):
            continue
        if call and (projections := replace_attention(pair, call.args, call.kwargs)):
            steps[name] = projections
        elif form := replace_mlp(pair, region.columns):
            steps[name] = form.steps()
    for name in dict.fromkeys(parent_of(each) for each in steps if each):
        for norm, reader in _hand_on_norms(trial, name) if name in trial.calls else ():
            if child_name(name, reader) in steps:
                steps[child_name(name, reader)].insert(0, norm)
    return steps


def _hand_on_norms(trial: Trial, name: str) -> list[tuple[str, str]]:
    """Replaces a decoder layer. Returns each norm that can be fused, and its reader."""
    pair = trial.pair(name)
    children = {
        each.rpartition(".")[2]: call
        for each, call in trial.calls.items()
        if each and parent_of(each) == name
    }
    found = []
    for half in replace_decoder_layer(pair, trial.calls[name], children):
        norm = pair.child(half.norm)
        if match := _norms.match_norm(norm):
            _norms.mark_norm(norm.real, match)
            found.append((half.norm, half.main))
    return found


__getattr__ = _migrations.old_names(__name__)
