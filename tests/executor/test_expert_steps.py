"""The experts' steps one by one. Each keeps to what the checker says that it reads and writes, and
on a GPU each kernel computes what the CPU executor does from the same memory.
"""

import contextlib
import typing

import pytest
import torch
from support.checker.effects import effects
from support.experts import Mixture, Shape, quantized_stack
from support.operations import randn, replanned

import fp8overlap as fo
from fp8overlap import _settings, _torch
from fp8overlap._executor.cpu import Machine
from fp8overlap._executor.plan import Plan
from fp8overlap._nn import grouped_passes
from fp8overlap._ops import prepared
from fp8overlap._schedule import grouped
from fp8overlap._schedule.expert_steps import ExpertStep, Ids, Spread, SpreadRows
from fp8overlap._schedule.experts import Incoming, Outgoing
from fp8overlap._schedule.memory import SCRATCH
from fp8overlap._schedule.steps import MAIN, RowCast

#: Against the CPU executor, a kernel rounds a few values the other way and adds in another order.
TOLERANCE = 8e-3


class Snapshot(Machine):
    """A copy of a call's memory on the CPU. It notes which regions a step asks for."""

    def __init__(self, tensors, addresses):
        self.memory, self.regions, moved = {}, set(), {}
        for name, address in addresses.items():
            if name in tensors:
                storage = tensors[name].untyped_storage()
                whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
                self.memory[name] = whole.to("cpu", copy=True)
                moved[name] = self.memory[name].data_ptr() + address - storage.data_ptr()
        super().__init__(moved)

    def tensor(self, view):
        self.regions |= {view.region} if view.num_bytes else set()
        return super().tensor(view)


def bits(tensor):
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[tensor.element_size()])


def check_step(step, before, after, expected):
    pieces = effects(step)
    reads, writes, spoils = (
        [view for piece in pieces for view in getattr(piece, kind) if view and view.num_bytes]
        for kind in ("reads", "writes", "spoils")
    )
    expected.run(step)
    assert expected.regions <= {view.region for view in reads + writes}, step
    for view in writes:
        old, new, wanted = (each.tensor(view) for each in (before, after, expected))
        differs, is_written = bits(new) != bits(wanted), bits(wanted) != bits(old)
        if not wanted.is_floating_point():
            assert not differs.any(), (view, step)
            continue
        new, wanted = new.double(), wanted.double()
        matters = ~wanted.isnan()
        error = (new - wanted)[differs & matters].norm()
        assert error <= TOLERANCE * wanted[is_written & matters].norm(), (error, view, step)
    for view in writes + spoils:
        bits(after.tensor(view)).copy_(bits(before.tensor(view)))
    for name, memory in before.memory.items():
        assert torch.equal(memory, after.memory[name]), (f"a stray write to {name}", step)


@contextlib.contextmanager
def stepwise(monkeypatch):
    """Runs and checks every plan step by step, in poisoned memory. Yields the steps."""
    seen = []

    def run(plan, tensors):
        given, addresses = set(tensors), plan.bind(tensors)
        for name in set(tensors) - given:
            tensors[name].untyped_storage().fill_(0xFF)
        named, stream = (
            plan.named(addresses),
            plan.gpu is not None and _torch.current_stream(plan.gpu),
        )
        if plan.gpu is not None:
            plan.prepare(addresses, stream)
        plan.program.check(addresses)
        for index, step in enumerate(plan.schedule.steps):
            before, expected = Snapshot(tensors, named), Snapshot(tensors, named)
            if plan.gpu is None:
                Machine(named).run(step)
            else:
                plan.program.run_step(index, addresses, stream, None)
            check_step(step, before, Snapshot(tensors, named), expected)
            seen.append(step)
        del tensors[SCRATCH]

    with monkeypatch.context() as patch:
        patch.setattr(Plan, "run", torch.no_grad()(run))
        yield seen


@pytest.fixture(params=[True, pytest.param(False, marks=pytest.mark.gpu)], ids=["own", "portable"])
def kernels(request):
    prepared.cache.clear()
    with _settings.withholding(hopper_kernels=not request.param, cublas_scales=False):
        yield
    prepared.cache.clear()


RECIPES = {
    "tensor": fo.Recipe("tensor"),
    "e5m2_fast": fo.Recipe("tensor", grad_dtype=torch.float8_e5m2, fast_accum=True),
    "row": fo.Recipe("row"),
    "block": fo.Recipe("block"),
    "wide": fo.Recipe(None),
}
#: Groups with whole, half and partial tiles; odd widths; rows in several chunks; many experts.
SHAPES = {
    "tiles": Shape(700, 2, 4, 640, 256),
    "odd": Shape(150, 3, 5, 45, 23),
    "long": Shape(3, 1, 2, 16, 33000, gated=False),
    "many": Shape(40, 35, 150, 16, 16),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("recipe", RECIPES)
def test_both_passes(device, monkeypatch, kernels, recipe, shape):
    if device.type == "cpu" and shape != "odd":
        shape = SHAPES[shape]._replace(
            tokens=20, ffn=min(SHAPES[shape].ffn, 128), experts=SHAPES[shape].top_k + 1
        )
    mixture = Mixture.make(
        SHAPES.get(shape, shape), device, torch.float16 if shape == "odd" else torch.bfloat16
    )
    mixture.ids[::7, 0] = -1
    mixture.ids[mixture.ids == 1] = len(mixture.down)
    with stepwise(monkeypatch):
        results = mixture.results(recipe=RECIPES[recipe])
    assert all(each.isfinite().all() for each in results.values())


@pytest.mark.parametrize("scaling", ["tensor", "row", "128x128"])
@pytest.mark.parametrize("shape", [Shape(300, 2, 3, 272, 136), Shape(9, 2, 5, 45, 23)], ids=str)
def test_fp8_weights(device, monkeypatch, kernels, scaling, shape):
    x, ids, weights, *stacks, grad = Mixture.make(shape, device, torch.float32)
    dtype = torch.float8_e5m2 if scaling == "row" else torch.float8_e4m3fn
    stacks = [quantized_stack(each, scaling, dtype) for each in stacks]
    with stepwise(monkeypatch):
        fo.experts(x.requires_grad_(), ids.int(), weights, *stacks).backward(grad)
    assert x.grad.isfinite().all()


@pytest.mark.hopper
@pytest.mark.parametrize("scaling", ["row", "128x128"])
@pytest.mark.parametrize("tile_rows", [16, 32, 64])
def test_every_tile_for_few_rows(device, monkeypatch, scaling, tile_rows):
    x, ids, weights, *stacks, _ = Mixture.make(Shape(50, 4, 40, 1152, 208), device)
    ids[:, 0] = 37
    stacks = [quantized_stack(each, scaling) for each in stacks]
    with replanned(grouped, "_few_rows", lambda *_: tile_rows), stepwise(monkeypatch):
        assert fo.experts(x, ids, weights, *stacks).isfinite().all()


class CastFirst(Incoming):
    """As tokens arrive from other ranks: they are cast, and then spread."""

    def spread(self, rows, target, kept):
        source = self._source.data
        form = target.data.type, target.scaling
        cast = kept or grouped.Scratch(self._builder).rows(source.rows, source.cols, *form)
        self._builder.add(RowCast(MAIN, self._source, cast, True))
        self._builder.add(SpreadRows(MAIN, cast, Spread(rows, target)))
        self._source = cast


class InSlabs(Outgoing):
    def __init__(self, out):
        firsts = range(0, out.cols, 256)
        self.slabs = {first: out.take_cols(first, min(256, out.cols - first)) for first in firsts}


@pytest.mark.parametrize("recipe", ["tensor", "block", "wide", "fp8 weights"])
@pytest.mark.parametrize("shape", [Shape(200, 2, 8, 2349, 32), Shape(9, 35, 40, 528, 16)], ids=str)
def test_what_only_several_ranks_use(device, monkeypatch, kernels, recipe, shape):
    mixture = Mixture.make(shape, device)
    stacks = [quantized_stack(each, "128x128") for each in mixture[3:5]]
    stacks = stacks if recipe == "fp8 weights" else mixture[3:5]
    options = {"recipe": RECIPES.get(recipe, fo.Recipe("block"))}
    expected = fo.experts(*mixture[:3], *stacks, **options)
    monkeypatch.setattr(grouped_passes, "Incoming", CastFirst)
    monkeypatch.setattr(grouped_passes, "Outgoing", InSlabs)
    # These experts are those of the second of three ranks.
    monkeypatch.setattr(grouped_passes, "Ids", lambda ids, count, _: Ids(ids, 3 * count, count))
    prepared.cache.clear()
    with stepwise(monkeypatch):
        y = fo.experts(mixture.x, mixture.ids + shape.experts, mixture.weights, *stacks, **options)
    assert torch.equal(y, expected)


def test_every_kind_of_step_is_checked(device, monkeypatch, kernels):
    x, grad = (randn(seed, 300, cols, device=device) for seed, cols in enumerate((72, 200)))
    weight = randn(2, 4, 200, 72, device=device).requires_grad_()
    weight.main_grad = randn(3, 4, 200, 72, device=device, dtype=torch.float32)
    offsets = torch.tensor([130, 130, 131, 280], dtype=torch.int32, device=device)
    monkeypatch.setattr(grouped_passes, "Incoming", CastFirst)
    with stepwise(monkeypatch) as seen, fo.cache_weights():
        fo.grouped_linear(x.requires_grad_(), weight, offsets).backward(grad)
        Mixture.make(Shape(), device).results()
    assert set(typing.get_args(ExpertStep)) <= {type(step) for step in seen}
