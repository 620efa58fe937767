"""Runs a model's twin whole and as each rank would, to find out what may be sharded.

Nothing travels between the ranks here. Each one tries every rank's share, and so all come to the
same result.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from .._comparison import TOKENS, Key, Share, Trace, is_close, noise
from .._replacement import Pair
from .._twin import Hollow, Split, SplitError, Tap, Twin, call_with, map_values
from .._wrapping import wrap_forward
from .randomness import OwnDropout
from .regions import Region, child_name, parent_of

#: Sums in another order differ by 1e-6. A statistic of one rank's features differs by 0.1.
_TOLERANCE = 1e-3
#: What is added to a region's name for the taps on its input and its output.
_INPUT, _OUTPUT = ":input", ":output"
#: What is added to a layer's name for the output features that ``Region.shared`` names.
_SHARED = ":shared"


#: The arguments of one call of a model: a tuple of positional ones, or a dict of keywords.
Examples = tuple[Any, ...] | dict[str, Any]


class Call(NamedTuple):
    """How a module of the twin was first called."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: The length of the tuple that it returned, or None for anything else.
    results: int | None


@dataclasses.dataclass
class Findings:
    """What the trial found, by the names of modules."""

    #: Why a region must not be sharded. The key None stands for a fault outside all of them.
    flaws: dict[str | None, str] = dataclasses.field(default_factory=dict)
    #: The region in which one rank's code raised. Those after it have not been tried.
    raised: str | None = None
    #: Why a region could not be tried.
    untried: dict[str, str] = dataclasses.field(default_factory=dict)
    #: For each module with parameters that got a gradient: whether the ranks must sum it.
    needs_sum: dict[str, bool] = dataclasses.field(default_factory=dict)
    #: The regions that have dropout on each rank's own features.
    dropout: dict[str, OwnDropout] = dataclasses.field(default_factory=dict)
    #: Whether there is any dropout with a rate above 0.
    has_dropout: bool = False


class Trial:
    """A model's twin, and how its modules were called in a first run.

    Args:
        regions: the names of all modules whose children may be sharded.
        examples: what the model is called with. For None, a few tokens are made up.
        untapped, dtype: see ``Twin``.
    """

    def __init__(
        self,
        model: nn.Module,
        regions: Collection[str],
        examples: Examples | None,
        untapped: Collection[str] = (),
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.model, self.twin, self.examples = model, Twin(model, untapped, dtype), examples
        self.modules: dict[str, Any] = dict(self.twin.module.named_modules())
        #: In the order of the calls. It is empty if the model needs inputs that are not known here.
        self.calls: dict[str, Call] = {}
        self._cut: Collection[str] = ()
        self._running: list[str] = []
        #: The widths at the regions' ends in the whole model, which is always run first.
        self._widths: dict[str, int] = {}
        above = {each for name in regions for each in _ancestors(name)}
        for name, module in self.modules.items():
            if name in regions:
                wrap_forward(module, functools.partial(self._tap_both_ends, name))
            elif name not in above and parent_of(name) not in regions and type(module) is not Tap:
                wrap_forward(module, _tolerate_failure)
        with contextlib.ExitStack() as hooks:
            for name, module in self.modules.items():
                note = functools.partial(self._note_call, name)
                hooks.enter_context(module.register_forward_hook(note, with_kwargs=True))
            self._error = self.run(False, Trace()).error
        if self._error:
            self.calls.clear()

    def pair(self, name: str) -> Pair:
        return Pair(self.model.get_submodule(name), self.modules[name], self.twin)

    def run(
        self, training: bool, trace: Trace, name: str = "", world: int = 1, **more: Any
    ) -> Trace:
        """Runs the model, or one region by itself. ``more`` are keywords for a language model."""
        module = self.modules[name]
        self._running.clear()

        def call() -> Any:
            if name or self.examples is None:
                return _call_with_made_up_tokens(module, self.twin.dtype, more)
            given = map_values(self.twin.copy, self.examples)
            return module(*given, **more) if isinstance(given, tuple) else module(**given | more)

        return self.twin.run(module, call, training, trace, world)

    def compare(self, regions: Mapping[str, Region], world: int) -> Findings:
        """Tries the regions together, and then by itself each one that the model did not call."""
        findings, called = Findings(), {n: each for n, each in regions.items() if n in self.calls}
        if called:
            self._compare("", called, world, findings)
        for name, region in regions.items():
            if name in self.calls or not (region.columns or region.rows):
                continue
            if region.is_closed:
                self._compare(name, {name: region}, world, findings)
            if not region.is_closed or (self._error and name in findings.untried):
                why = f"raised {describe(self._error)}" if self._error else "did not call it"
                findings.untried[name] = f"the model {why}"
        return findings

    def _compare(
        self, root: str, regions: Mapping[str, Region], world: int, found: Findings
    ) -> None:
        self._cut = [name for name, region in regions.items() if region.is_closed]
        try:
            wholes = {mode: self.run(mode, Trace(), root) for mode in (True, False)}
            if error := wholes[True].error or wholes[False].error:
                found.untried |= dict.fromkeys(regions, f"it raised {describe(error)}")
                return
            for name, region in regions.items():
                if flaw := self._uses_weights(name, region, wholes.values()):
                    found.flaws[name] = flaw
            for training, whole in wholes.items() if world > 1 else ():
                with self._local_attributes(regions):
                    ranks = self._ranks(root, regions, world, training)
                    self._compare_ranks(whole, found, ranks, regions)
        finally:
            self._cut = ()

    def _uses_weights(self, name: str, region: Region, traces: Collection[Trace]) -> str | None:
        for layer in region.styles:
            if any(child_name(name, layer) in trace.weights_read for trace in traces):
                return f"the model's code uses the weight of {layer} without calling that layer"
        for path, module in self.modules[name].named_modules() if region.is_closed else ():
            if type(module) is not Tap and Hollow in map(type, module._parameters.values()):
                return f"{path or 'it'} has a parameter that is too large to be tried"
        return None

    @contextlib.contextmanager
    def _local_attributes(self, regions: Mapping[str, Region]) -> Iterator[None]:
        old = {name: region.set_attributes(self.modules[name]) for name, region in regions.items()}
        yield
        for name, values in old.items():
            vars(self.modules[name]).update(values)
            for key in regions[name].per_head:
                vars(self.modules[name]).pop(key, None)

    def _ranks(
        self, root: str, regions: Mapping[str, Region], world: int, training: bool
    ) -> Iterator[Trace]:
        for rank in range(world):
            columns, rows = {}, {}
            for name, region in regions.items():
                for layer in region.columns:
                    share = self.modules[child_name(name, layer)].out_features // world
                    own = [range(rank * share, (rank + 1) * share)]
                    spans = region.needs[layer][rank] if layer in region.needs else own
                    columns[child_name(name, layer)] = spans
                for layer in region.rows:
                    share = self.modules[child_name(name, layer)].in_features // world
                    rows[child_name(name, layer)] = slice(rank * share, (rank + 1) * share)
                for key in region.per_head:  # The attribute hides the whole parameter.
                    with torch.inference_mode(False), torch.enable_grad():
                        own_heads = self.modules[name]._parameters[key].chunk(world)[rank]
                    vars(self.modules[name])[key] = own_heads
            yield self.run(training, Trace(Share(columns, rows)), root, world)

    def _compare_ranks(
        self, whole: Trace, found: Findings, ranks: Iterator[Trace], regions: Mapping[str, Region]
    ) -> None:
        """Each rank must see its part of what the whole model saw, and so for the gradients."""
        sums: dict[Key, torch.Tensor] = {}
        unequal: set[Key] = set()
        per_head = {child_name(n, key) for n, each in regions.items() for key in each.per_head}
        shared = {child_name(n, k): at for n, r in regions.items() for k, at in r.shared.items()}
        expected_gradients = _cut_at(whole.gradients, shared)
        for trace in ranks:
            if trace.error:
                found.raised = next(reversed(self._running), None)
                found.flaws[found.raised] = f"it raises {describe(trace.error)}"
                return
            for key in dict.fromkeys((*whole.seen, *trace.seen)):
                expected, part = whole.seen.get(key), trace.share.rows.get(key[0])
                expected = expected if part is None or expected is None else expected[..., part]
                if isinstance(expected, torch.Tensor | None) and not is_close(
                    trace.seen.get(key), expected, _TOLERANCE
                ):
                    self._blame(found, key[0], _INPUT, f"{_place(key[0], 'input')} differs")
            for key, gradient in _cut_at(trace.gradients, shared).items():
                sums[key] = sums[key].add_(gradient) if key in sums else gradient.clone()
                if not is_close(gradient, expected_gradients.get(key), _TOLERANCE):
                    unequal.add(key)
            trace.seen.clear()  # With the next rank's, these would double the memory.
            trace.gradients.clear()
        self._note_dropout(whole, trace, found)
        for key, gradient in expected_gradients.items():
            adds_up = is_close(sums.get(key), gradient, _TOLERANCE)
            name, is_equal = key[0], key not in unequal
            if name in per_head or name.endswith(_SHARED):
                if not adds_up:
                    self._blame(found, name, _SHARED, f"the gradient of {name} differs")
            elif key[1] >= 0:
                if not (adds_up if name in trace.share.columns else is_equal):
                    flaw = f"the gradient of {_place(name, 'output')} covers only a part"
                    self._blame(found, name, _OUTPUT, flaw)
            elif adds_up == is_equal:
                if not adds_up:
                    self._blame(found, name, "", f"the gradient of {name} differs")
            elif found.needs_sum.setdefault(parent_of(name), adds_up) != adds_up:
                flaw = f"only some parameters of {parent_of(name)} run on one rank's features"
                self._blame(found, name, "", flaw)

    def _blame(self, found: Findings, name: str, outer_end: str, flaw: str) -> None:
        """Finds the innermost region around a tap. ``outer_end`` is the end that faces outwards."""
        name, _, end = name.partition(":")
        candidates = _ancestors(name)[0 if end and f":{end}" != outer_end else 1 :]
        found.flaws.setdefault(next((each for each in candidates if each in self._cut), None), flaw)

    def _note_dropout(self, whole: Trace, share: Trace, found: Findings) -> None:
        """Dropout after a column layer may have masks of its own, if no such dropout is whole."""
        found.has_dropout |= any(each.rate for each in whole.draws)
        by_region = collections.defaultdict(list)
        for one, other in zip(whole.draws, share.draws, strict=False):
            name, is_end, _ = one.after.partition(_INPUT)
            by_region[name if is_end else parent_of(name)].append((one, other))
        for name, draws in by_region.items():
            inside = [(one, other) for one, other in draws if one.after in share.share.columns]
            if inside and all(one.shape != other.shape for one, other in inside):
                taps = [each for each in self.modules[name].children() if type(each) is Tap]
                widths = {w for each in taps for w in (each.in_features, each.out_features)}
                alike = [one.shape[-1] for one, other in draws if one.shape == other.shape]
                own = OwnDropout(max(one.rate for one, _ in inside), (*widths.intersection(alike),))
                tells = all(own.is_shared(b.shape) == (a.shape == b.shape) for a, b in draws)
                found.dropout[name] = own._replace(shapes_tell=tells)

    def _tap_both_ends(
        self, name: str, _: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Keeps a fault inside its region, so that one run finds all regions that have one."""
        if name not in self._cut:
            return forward(*args, **kwargs)

        def tapped(end: str, value: Any) -> Any:
            if not (isinstance(value, torch.Tensor) and value.is_floating_point() and value.dim()):
                return value
            width = self._widths.setdefault(name + end, value.shape[-1])
            return self.twin.trace.tap(name + end, value, width)

        if args:
            args = (tapped(_INPUT, args[0]), *args[1:])
        elif "hidden_states" in kwargs:
            kwargs["hidden_states"] = tapped(_INPUT, kwargs["hidden_states"])
        self._running.append(name)
        result = forward(*args, **kwargs)
        self._running.pop()
        if type(result) in (tuple, list):
            return type(result)([tapped(_OUTPUT, result[0]), *result[1:]])
        return tapped(_OUTPUT, result)

    def _note_call(self, name: str, _: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        self.calls.setdefault(
            name, Call(args, kwargs, len(result) if type(result) is tuple else None)
        )


def _cut_at(
    gradients: Mapping[Key, torch.Tensor], starts: Mapping[str, int]
) -> dict[Key, torch.Tensor]:
    """Gives the features of some layers, from ``starts`` on, a key of their own."""
    parts = dict(gradients)
    for (name, call), gradient in gradients.items():
        if name in starts:
            first, last = gradient.tensor_split([starts[name]], -1)
            parts |= {(name, call): first, (name + _SHARED, call): last}
    return parts


def _ancestors(name: str) -> list[str]:
    """The name itself, its parent's, and so on to the model's empty one."""
    parts = name.split(".") if name else []
    return [".".join(parts[:length]) for length in range(len(parts), -1, -1)]


def _place(tap: str, side: str) -> str:
    name, _, end = tap.partition(":")
    return f"the {end or side} of {name}" if name else f"the model's {end or 'output'}"


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200].rstrip('.')}"


def _call_with_made_up_tokens(module: Any, dtype: torch.dtype, more: Mapping[str, Any]) -> Any:
    """Gives token ids to a module that has an embedding, and features to any other."""
    ids = torch.arange(6).view(TOKENS) % 3 + 3
    if "input_ids" in inspect.signature(type(module).forward).parameters and hasattr(
        module, "config"
    ):
        if getattr(module.config, "is_encoder_decoder", False):
            more = {**more, "decoder_input_ids": ids}
        return module(input_ids=ids, use_cache=not module.training, **more)
    first = next((each for each in module.modules() if isinstance(each, Tap | nn.Embedding)), None)
    if isinstance(first, Tap):
        return call_with(
            module, noise((*TOKENS, first.in_features), "example").to(dtype, copy=True)
        )
    return call_with(module, ids)


def _tolerate_failure(
    _: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """A module without sharded layers may need a GPU. It is taken to keep its input's shape."""
    try:
        return forward(*args, **kwargs)
    except Exception as error:
        given: Sequence[Any] = (*args, *kwargs.values(), None)
        if isinstance(error, SplitError) or type(given[0]) is Split:
            raise
        if not isinstance(given[0], torch.Tensor) or not given[0].is_floating_point():
            raise
        return noise(given[0].shape, "failure").to(given[0].dtype, copy=True)
