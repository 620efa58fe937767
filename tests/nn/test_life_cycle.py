"""Random lives of a layer, beside an unsharded twin in FP64: right results, or predicted refusals.

A life is a ``Setup`` and a list of actions. After each action the layer, and all copies left
behind, must hold their twins' state. At the end each is trained and evaluated once more.
"""

import contextlib
import copy
import dataclasses
import io
import itertools
import re
import traceback
from typing import NamedTuple

import torch
import torch.distributed as dist
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from support.layers import (
    GRADIENT_TOLERANCE,
    LAYERS,
    OUTPUT_TOLERANCE,
    both_modes,
    every_kind,
    local,
    part,
    sharded_dims,
    whole,
)
from support.operations import TOLERANCE, exact, randn, relative_error
from support.rank_pool import pool
from torch import nn
from torch.distributed.tensor import DTensor

import fp8overlap as fo

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
#: Of the full layer. Every slice has several scale blocks, the last of them partial.
TOKENS, K, N = 32, 48, 288
INPUT, WEIGHT, GRADIENT = range(3)

RECIPES = {
    "tensor": fo.Recipe("tensor"),
    "delayed": fo.Recipe("delayed"),
    "short delayed": fo.Recipe("delayed", amax_history=2, margin=1),
    "row": fo.Recipe("row"),
    "block": fo.Recipe("block"),
    "16-bit": fo.Recipe(None),
}
#: Delayed scaling has the most state, so it is drawn most often.
RECIPE_NAMES = [*RECIPES, "delayed", "short delayed"]
WEIGHT_SCALINGS = {"tensor": "tensor", "delayed": "tensor", "row": "row", "block": "128x128"}
CONVERSIONS = {
    "float()": (torch.float32, lambda layer: layer.float()),
    "half()": (torch.float16, lambda layer: layer.half()),
    "to(bfloat16)": (torch.bfloat16, lambda layer: layer.to(torch.bfloat16)),
    "type(float32)": (torch.float32, lambda layer: layer.type(torch.float32)),
    "type(bfloat16)": (torch.bfloat16, lambda layer: layer.type(torch.bfloat16)),
    "to(float64)": (torch.float64, lambda layer: layer.to(torch.float64)),
}
EVALUATIONS = {
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "eval": contextlib.nullcontext,
}


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIES = {"copy": copy.copy, "deepcopy": copy.deepcopy, "torch.save": through_a_file}


@dataclasses.dataclass
class Parameter:
    """A full parameter. Shallow copies of a twin share it, as those of a layer do."""

    values: torch.Tensor
    dtype: torch.dtype
    requires_grad: bool = True

    def convert(self, dtype):
        self.values, self.dtype = self.values.to(dtype).double(), dtype


@dataclasses.dataclass
class Twin:
    """What the docs say that a layer holds."""

    weight: Parameter
    bias: Parameter | None
    recipe: fo.Recipe | None = None
    #: [ranks, 3, steps]: all ranks' amax histories.
    history: torch.Tensor | None = None
    #: The scaling of an FP8 weight, whose ``values`` are dequantised.
    weight_scaling: str | None = None
    input_dtype: torch.dtype = torch.bfloat16

    def set_recipe(self, recipe, world):
        self.recipe = recipe
        if recipe.scaling != "delayed" or self.weight_scaling:
            self.history = None
        elif self.history is None or self.history.shape[-1] != recipe.amax_history:
            self.history = torch.zeros(world, 3, recipe.amax_history, dtype=torch.float64)

    def lagged(self, values, role, dim):
        """An operand under the scales of earlier steps, which may saturate or underflow."""
        if not self.history[:, role].any():
            return values
        dtype = E5M2 if role == GRADIENT else E4M3
        largest = torch.finfo(dtype).max
        amaxes = self.history[:, role].amax(-1) * 2**self.recipe.margin
        scales = (amaxes / largest).log2().ceil().exp2()
        parts = [
            (each / scale).clamp(-largest, largest).float().to(dtype).double() * scale
            for each, scale in zip(self._slices(values, dim), scales, strict=True)
        ]
        return parts[0] if dim is None else torch.cat(parts, dim)

    def record(self, values, role, dim):
        amaxes = torch.stack([each.abs().max() for each in self._slices(values, dim)])
        self.history[:, role] = torch.cat([amaxes[:, None], self.history[:, role, :-1]], 1)

    def _slices(self, values, dim):
        world = len(self.history)
        return [values] * world if dim is None else values.chunk(world, dim)


class Setup(NamedTuple):
    #: "whole" for ``fo.Linear``, "column" or "row".
    kind: str
    sequence_parallel: bool
    recipe: str
    bias: bool
    dtensor: bool = False


class Life:
    """One rank's layers and their twins. Actions work on the last pair.

    Checks note what is wrong and go on, so that a rank that fails leaves no peer waiting.
    """

    def __init__(self, setup, device):
        self.setup, self.device, self.seeds, self.wrong = setup, device, itertools.count(), []
        self.rank, self.world = 0, 1
        self.type, self.options, self.dims = fo.Linear, {}, dict.fromkeys("xwby")
        if setup.kind != "whole":
            self.rank, self.world = dist.get_rank(), dist.get_world_size()
            self.type = LAYERS[setup.kind]
            self.options = {"sequence_parallel": setup.sequence_parallel, "dtensor": setup.dtensor}
            dims = sharded_dims(setup.kind, 0 if setup.sequence_parallel else None)
            self.dims = dict(zip("xwby", dims, strict=True))
        self.pairs = [self.build(RECIPES[setup.recipe], 1)]

    def draw(self, size, *shape, dtype=torch.bfloat16):
        """Normal values that both bf16 and ``dtype`` hold exactly."""
        return (randn(next(self.seeds), *shape, device="cpu") * size).to(dtype).double()

    def draw_weight(self, size, dtype=torch.bfloat16):
        return Parameter(self.draw(size / 8, N, K, dtype=dtype), dtype)

    def local(self, full, role, dtype):
        return part(full, self.dims[role]).to(self.device, dtype, copy=True).contiguous()

    def build(self, recipe, size):
        has_bias, dtype = self.setup.bias, torch.bfloat16
        bias = Parameter(self.draw(size / 4, N), dtype) if has_bias else None
        twin = Twin(self.draw_weight(size), bias)
        twin.set_recipe(recipe, self.world)
        options = self.options | {"recipe": twin.recipe, "device": self.device, "dtype": dtype}
        layer = self.type(K, N, has_bias, **options)
        with torch.no_grad():
            local(layer.weight).copy_(self.local(twin.weight.values, "w", dtype))
            if has_bias:
                local(layer.bias).copy_(self.local(bias.values, "b", dtype))
        return layer, twin

    def expect(self, holds, otherwise):
        if not holds:
            self.wrong.append(otherwise)

    def compare(self, name, result, full, role, dtype, limit):
        """``full`` is None where there must be no result."""
        if result is None or full is None:
            self.expect(result is full, f"{name} is {'missing' if result is None else 'unwanted'}")
            return
        result, expected = local(result), part(full, self.dims.get(role))
        if result.shape != expected.shape:
            self.wrong.append(f"{name} has shape {list(result.shape)}, not {list(expected.shape)}")
            return
        error = relative_error(result.cpu(), expected)
        self.expect(result.dtype == dtype, f"{name} is {result.dtype}, not {dtype}")
        self.expect(error <= limit, f"{name} errs by {error:.3g}, over {limit}")

    @contextlib.contextmanager
    def refusal(self, kind, message):
        try:
            yield
        except kind as error:
            self.expect(re.search(message, str(error)), f"{error!r} does not match {message!r}")
        else:
            self.wrong.append(f"no {kind.__name__} that matches {message!r}")

    def refuses_to_run(self, layer, twin):
        """Whether the twin predicts that; if so, it checks the refusal."""
        if torch.float64 not in (twin.input_dtype, twin.weight.dtype):
            return False
        with self.refusal(TypeError, rf"^{self.type.__name__}: (x|weight) is torch.float64"):
            layer(self.local(self.draw(1, TOKENS, K), "x", twin.input_dtype))
        return True

    def check_state(self, layer, twin):
        weight, bias = stored_weight(layer, twin.weight_scaling), twin.bias
        self.compare("weight", weight, twin.weight.values, "w", torch.float64, 0)
        self.expect(layer.weight.dtype == twin.weight.dtype, f"weight is {layer.weight.dtype}")
        self.compare("bias", layer.bias, bias and bias.values, "b", bias and bias.dtype, 0)
        history = None if twin.history is None else twin.history[self.rank]
        self.compare("amax_history", layer.amax_history, history, None, torch.float32, 0)
        self.expect(layer.recipe == twin.recipe, f"the recipe is {layer.recipe}")


def stored_weight(layer, scaling):
    if scaling is None:
        return exact(local(layer.weight))
    scale = local(layer.weight_scale)
    scale = scale.view(scale.shape[-2:])
    return exact(fo.QuantizedTensor(local(layer.weight).detach(), scale, scaling))


def tolerances(twin):
    """For outputs, and for the gradients of input and weight."""
    is_fp8 = twin.recipe.scaling or twin.weight_scaling
    return (OUTPUT_TOLERANCE, GRADIENT_TOLERANCE) if is_fp8 else (TOLERANCE, TOLERANCE)


def output_of(x, weight, twin):
    return x @ weight.T + (twin.bias.values if twin.bias else 0)


class Train(NamedTuple):
    size: float = 1
    grad_size: float = 1
    #: "whole", or which half of a split backward pass comes first: "input" or "weights".
    backward: str = "whole"
    main_grad: bool = False
    frozen_input: bool = False
    eval_mode: bool = False

    def __call__(self, life, layer, twin):
        if life.refuses_to_run(layer, twin):
            return
        dtype, weight, bias = twin.input_dtype, twin.weight, twin.bias
        full_x = life.draw(self.size, TOKENS, K, dtype=dtype)
        full_grad = life.draw(self.grad_size, TOKENS, N, dtype=dtype)
        wants_x, wants_bias = not self.frozen_input, bool(bias and bias.requires_grad)
        wants_weight = weight.requires_grad

        operands = [full_x, weight.values, full_grad]
        if twin.history is not None and (wants_x or wants_weight):
            for role, dim in zip(range(3), map(life.dims.get, "xwy"), strict=True):
                values = operands[role]
                if wants_weight and not self.eval_mode:
                    operands[role] = twin.lagged(values, role, dim)
                twin.record(values, role, dim)
        seen_x, seen_weight, seen_grad = operands
        wgrad = seen_grad.T @ seen_x

        layer.zero_grad()
        # It starts as large as the gradient, so that overwriting and adding twice both show.
        start = life.local(wgrad, "w", torch.float32)
        if self.main_grad:
            layer.weight.main_grad = start.clone()
        x = life.local(full_x, "x", dtype).requires_grad_(wants_x)
        y = layer.train(not self.eval_mode)(x)
        halves = [[x] * wants_x, [layer.weight] * wants_weight + [layer.bias] * wants_bias]
        passes = {"whole": [None], "input": halves, "weights": halves[::-1]}[self.backward]
        for inputs in passes if any(halves) else []:
            if inputs != []:
                y.backward(life.local(full_grad, "y", dtype), inputs=inputs, retain_graph=True)
        layer.train()

        output_limit, limit = tolerances(twin)
        life.compare("y", y, output_of(seen_x, seen_weight, twin), "y", dtype, output_limit)
        dgrad = seen_grad @ seen_weight if wants_x else None
        life.compare("x.grad", x.grad, dgrad, "x", dtype, limit)
        returned = wgrad if wants_weight and not self.main_grad else None
        life.compare("weight.grad", layer.weight.grad, returned, "w", weight.dtype, limit)
        if self.main_grad:
            added = vars(layer.weight).pop("main_grad") - start
            life.compare("main_grad", added, wgrad * wants_weight, "w", torch.float32, limit)
        if bias:
            total = full_grad.sum(0) if wants_bias else None
            life.compare("bias.grad", layer.bias.grad, total, "b", bias.dtype, TOLERANCE)


class Evaluate(NamedTuple):
    size: float = 1
    way: str = "no_grad"

    def __call__(self, life, layer, twin):
        if life.refuses_to_run(layer, twin):
            return
        dtype = twin.input_dtype
        x = life.draw(self.size, TOKENS, K, dtype=dtype)
        with EVALUATIONS[self.way]():
            y = layer.train(self.way != "eval")(life.local(x, "x", dtype))
        layer.train()
        expected = output_of(x, twin.weight.values, twin)
        life.compare("y", y, expected, "y", dtype, tolerances(twin)[0])


class Copy(NamedTuple):
    way: str
    go_on_with: str

    def __call__(self, life, layer, twin):
        pair = COPIES[self.way](layer), (copy.copy if self.way == "copy" else copy.deepcopy)(twin)
        life.pairs.insert(len(life.pairs) - (self.go_on_with == "original"), pair)


class Convert(NamedTuple):
    call: str

    def __call__(self, life, layer, twin):
        twin.input_dtype, convert = CONVERSIONS[self.call]
        convert(layer)
        if not twin.weight_scaling:
            twin.weight.convert(twin.input_dtype)
        if twin.bias:
            twin.bias.convert(twin.input_dtype)


class Quantize(NamedTuple):
    def __call__(self, life, layer, twin):
        if twin.weight_scaling:
            layer.quantize_weight_()
        elif twin.recipe.scaling is None:
            with life.refusal(ValueError, r"^quantize_weight_: .* scaling=None"):
                layer.quantize_weight_()
        else:
            twin.weight_scaling, twin.history = WEIGHT_SCALINGS[twin.recipe.scaling], None
            if twin.recipe.scaling in ("tensor", "delayed"):
                twin.recipe = dataclasses.replace(twin.recipe, scaling="row")
            stored = stored_weight(layer.quantize_weight_(), twin.weight_scaling)
            life.compare("weight", stored, twin.weight.values, "w", torch.float64, OUTPUT_TOLERANCE)
            twin.weight = Parameter(whole(stored, life.dims["w"]), E4M3, requires_grad=False)


class Reload(NamedTuple):
    """Loads the state into a new layer, which has other weights and another history."""

    #: None for the same recipe.
    recipe: str | None
    #: Whether only one of the two layers is quantised.
    other_format: bool
    assign: bool
    sharded: bool

    def __call__(self, life, layer, twin):
        new_layer, new = life.build(RECIPES.get(self.recipe, twin.recipe), 1 / 8)
        if new.history is not None:
            Train(size=1 / 64)(life, new_layer, new)
        if bool(twin.weight_scaling) != self.other_format:
            Quantize()(life, new_layer, new)
        if new.weight_scaling != twin.weight_scaling:
            cause = "weight_scale: size" if new.weight_scaling and twin.weight_scaling else "weight"
            message = rf"(?s)for {life.type.__name__}:.*\t{cause} .*quantize_weight_\(\)"
            with life.refusal(RuntimeError, message):
                new_layer.load_state_dict(layer.state_dict(), assign=self.assign)
            life.check_state(new_layer, new)
            return

        history = twin.history
        if self.sharded:
            # Of a copy: the entries share its memory, and assign=True hands that on.
            state = fo.sharded_state_dict(copy.deepcopy(layer))
            history = None if history is None else history.amax(0)
        else:
            state = through_a_file(layer.state_dict())
        new_layer.load_state_dict(state, assign=self.assign)
        for source, target in ((twin.weight, new.weight), (twin.bias, new.bias)):
            if source:
                target.values = source.values
                target.dtype = source.dtype if self.assign else target.dtype
                if target.dtype != E4M3:
                    target.convert(target.dtype)
        if self.assign:
            new.input_dtype = twin.input_dtype
        if new.history is not None:
            new.history.zero_()
            if history is not None:
                steps = min(new.history.shape[-1], history.shape[-1])
                new.history[..., :steps] = history[..., :steps]
        life.pairs[-1] = new_layer, new


class AssignWeight(NamedTuple):
    size: float

    def __call__(self, life, layer, twin):
        old, weight = layer.weight, life.draw_weight(self.size, twin.input_dtype)
        values = life.local(weight.values, "w", weight.dtype)
        if life.setup.dtensor:
            values = DTensor.from_local(values, old.device_mesh, old.placements)
        layer.weight = nn.Parameter(values)
        if twin.weight_scaling:
            with life.refusal(TypeError, rf"^{life.type.__name__}: the layer was quantised"):
                layer(life.local(life.draw(1, TOKENS, K), "x", torch.bfloat16))
            layer.weight = old
            return
        twin.weight = weight
        if twin.history is not None:
            twin.history = torch.zeros_like(twin.history)


class UpdateWeight(NamedTuple):
    """In place, as an optimiser does. The history stays, and lags."""

    size: float

    def __call__(self, life, layer, twin):
        if not twin.weight_scaling:
            twin.weight.values = life.draw_weight(self.size, twin.weight.dtype).values
            with torch.no_grad():
                local(layer.weight).copy_(life.local(twin.weight.values, "w", twin.weight.dtype))


class SetRequiresGrad(NamedTuple):
    weight: bool
    bias: bool

    def __call__(self, life, layer, twin):
        layer.weight.requires_grad = self.weight
        twin.weight.requires_grad = self.weight and not twin.weight_scaling
        if twin.bias:
            layer.bias.requires_grad = twin.bias.requires_grad = self.bias


class SetRecipe(NamedTuple):
    recipe: str

    def __call__(self, life, layer, twin):
        layer.recipe = RECIPES[self.recipe]
        twin.set_recipe(layer.recipe, life.world)


def live(device, setup, actions):
    """What went wrong first, on any rank; empty if nothing did."""
    life = Life(setup, device)

    def attempt(action, index):
        try:
            action(life, *life.pairs[index])
            for pair in life.pairs:
                life.check_state(*pair)
        except Exception:
            life.wrong.append(traceback.format_exc())
        reports = [life.wrong] * life.world
        if life.world > 1:
            dist.all_gather_object(reports, life.wrong)
        return "\n".join(f"rank {r}: {text}" for r, each in enumerate(reports) for text in each)

    for number, action in enumerate(actions):
        if wrong := attempt(action, -1):
            return f"In action {number}, {action}:\n{wrong}"
    ending = Train(), Evaluate(256, "no_grad"), Evaluate(256, "eval")
    for index, action in itertools.product(range(len(life.pairs)), ending):
        if wrong := attempt(action, index):
            return f"At the end, in {action} of layer {index}:\n{wrong}"
    return ""


def live_on_a_rank(me, setup, actions):
    # A rank that raised would be replaced, which would make shrinking slow.
    return live(me.device, setup, actions)


def one_of(*values):
    return st.sampled_from(values)


# Each choice shrinks towards its first value. No product of these sizes overflows fp16.
flags, rarely, sizes = st.booleans(), one_of(False, False, False, True), one_of(1, 8, 1 / 8)
recipes = one_of(*RECIPE_NAMES)
any_action = st.one_of(
    st.builds(
        Train, one_of(1, 64, 1 / 64), sizes, one_of("whole", "input", "weights"), flags, rarely,
        rarely,
    ),
    st.builds(Evaluate, one_of(1, 256, 1 / 256), one_of(*EVALUATIONS)),
    st.builds(Copy, one_of(*COPIES), one_of("copy", "original")),
    st.builds(Convert, one_of(*CONVERSIONS)),
    st.builds(Quantize),
    st.builds(Reload, one_of(None, None, *RECIPE_NAMES), rarely, flags, flags),
    st.builds(AssignWeight, sizes),
    st.builds(UpdateWeight, sizes),
    st.builds(SetRequiresGrad, flags, flags),
    st.builds(SetRecipe, recipes),
)  # fmt: skip
# Many faults show only after a step. The length is fixed because hypothesis prefers short lists;
# a life shrinks as its entries become None.
lives = st.lists(
    st.tuples(one_of(None, Train()), st.none() | any_action), min_size=8, max_size=8
).map(lambda pairs: [action for pair in pairs for action in pair if action is not None])


def seeded(max_examples):
    return settings(
        max_examples=max_examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate, Phase.shrink],
        report_multiple_bugs=False,
        suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
    )


@seeded(150)
@given(recipe=recipes, bias=flags, actions=lives)
def test_a_layer_on_one_rank(device, recipe, bias, actions):
    wrong = live(device, Setup("whole", False, recipe, bias), actions)
    assert not wrong, wrong


@every_kind
@both_modes
@seeded(12)
@given(recipe=recipes, bias=flags, dtensor=one_of(True, True, False), actions=lives)
def test_a_layer_on_two_ranks(kind, sequence_parallel, recipe, bias, dtensor, actions):
    setup = Setup(kind, sequence_parallel, recipe, bias, dtensor)
    wrong = pool.run(live_on_a_rank, setup, actions, world=2)[0]
    assert not wrong, wrong


def test_an_fp8_weight_stays_frozen(device):
    layer = fo.Linear(K, N, device=device).quantize_weight_().requires_grad_()
    layer(randn(0, TOKENS, K, device=device)).sum().backward()
    assert layer.weight.grad is None and layer.bias.grad is not None
