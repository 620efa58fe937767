"""Gives a model's attentions, MLPs, norms and decoder layers written-out code, where it agrees."""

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
from .trial import Call, Trial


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
    layers = dict.fromkeys(parent_of(each) for each in steps if each)
    for name in layers:
        for norm, reader in _hand_on_norms(trial, name) if name in trial.calls else ():
            if child_name(name, reader) in steps:
                steps[child_name(name, reader)].insert(0, norm)
    # The final norm is a child of the module that holds the list of decoder layers.
    for owner in dict.fromkeys(parent_of(parent_of(name)) for name in layers if name):
        for name, call in _calls_of_children(trial, owner).items():
            if call.args and getattr(call.args[0], "ndim", 0) == 3:
                _norms.replace_norm(trial.pair(child_name(owner, name)))
    return steps


def _calls_of_children(trial: Trial, name: str) -> dict[str, Call]:
    """By the children's own names, in the order of their calls."""
    return {
        each.rpartition(".")[2]: call
        for each, call in trial.calls.items()
        if each and parent_of(each) == name
    }


def _hand_on_norms(trial: Trial, name: str) -> list[tuple[str, str]]:
    """Replaces a decoder layer and its norms. Returns those that can be fused, with the readers."""
    pair, found = trial.pair(name), []
    for half in replace_decoder_layer(pair, trial.calls[name], _calls_of_children(trial, name)):
        if _norms.replace_norm(pair.child(half.norm)):
            found.append((half.norm, half.main))
        for each in half.after:
            _norms.replace_norm(pair.child(each))
    return found


__getattr__ = _migrations.old_names(__name__)
