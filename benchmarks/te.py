"""TransformerEngine's layers and blocks, alone and with its overlap ("userbuffers")."""

from __future__ import annotations

import functools
import importlib
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import fp8overlap as fo
from fp8overlap._cli.bench.cases import normal, verify
from fp8overlap._cli.bench.mlp_variants import EPS, Plain
from fp8overlap._cli.bench.rivals import Call, Race

from .availability import if_it_runs

#: This library's scalings, and TransformerEngine's recipe that is like each.
RECIPES = {
    "tensor": "Float8CurrentScaling",
    "delayed": "DelayedScaling",
    "block": "Float8BlockScaling",
}
_LAYER_NOTE = (
    "te_layer is the forward pass of TransformerEngine's Linear with userbuffers, delayed scaling "
    "and a cached FP8 weight. It casts its input, so compare it with `layer`: this library's layer "
    "with an FP8 weight, which also measures its input's scale."
)
_MPS_NOTE = (
    "TransformerEngine's all-reduce of amaxes is not timed, since NCCL would go through TCP."
)


def _module(name: str = "pytorch") -> ModuleType:
    return importlib.import_module(f"transformer_engine.{name}")


class Block(nn.Module):
    """Its ``LayerNormMLP`` with the weights of ``plain``, under its own autocast."""

    def __init__(self, plain: Plain, scaling: str, **options: Any) -> None:
        super().__init__()
        history = {"amax_history_len": fo.Recipe().amax_history} if scaling == "delayed" else {}
        self._recipe = getattr(_module("common.recipe"), RECIPES[scaling])(**history)
        self._autocast = _module().autocast
        self.block = _module().LayerNormMLP(
            plain.hidden, plain.ffn * options.get("tp_size", 1), EPS, bias=False,
            normalization="RMSNorm", activation="swiglu", params_dtype=torch.bfloat16, **options,
        )  # fmt: skip
        self.block.fc1_weight.detach().copy_(plain.up.weight.detach())
        self.block.fc2_weight.detach().copy_(plain.down.weight.detach())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        with self._autocast(recipe=self._recipe):
            out: torch.Tensor = self.block(x)
        return out


def _open_userbuffers(shape: list[int], race: Race) -> dict[str, Any]:
    """Allocates them until the race is over, and returns the options of a layer that uses them."""
    te, size = _module(), dist.get_world_size()
    race.stack.callback(te.destroy_ub)
    te.initialize_ub(
        shape, size, dtype=torch.bfloat16,
        quantization_modes=[te.UserBufferQuantizationMode.FP8], bootstrap_backend="gloo",
    )  # fmt: skip
    group = {"tp_group": dist.group.WORLD, "tp_size": size}
    return group | {"sequence_parallel": True, "ub_overlap_ag": True, "ub_overlap_rs": True}


def _wait_for_all_ranks() -> None:
    """No rank may free its userbuffers while a peer still uses them."""
    torch.cuda.synchronize()
    dist.all_reduce(torch.zeros(1))


def block_on_ranks(plain: Plain, tokens: int, race: Race, notes: list[str]) -> dict[str, nn.Module]:
    """The block with delayed scaling and all of its overlap."""

    def make() -> dict[str, nn.Module]:
        options = _open_userbuffers([tokens, plain.hidden], race)
        options |= {"set_parallel_mode": True, "ub_bulk_dgrad": True, "ub_bulk_wgrad": True}
        block = Block(plain, "delayed", **options)
        x = normal(tokens // dist.get_world_size(), plain.hidden)[:, None].requires_grad_()
        torch.autograd.grad(block(x), x, x.detach())
        return {"te_delayed": block}

    found = if_it_runs("TransformerEngine", make, notes)
    if found:
        race.stack.callback(_wait_for_all_ranks)
    return found


def stop_reducing_amaxes(race: Race, notes: list[str]) -> None:
    """This is for timing only, since each rank then reads its peers' tokens with a wrong scale."""
    manager = _module("pytorch.quantization").FP8GlobalStateManager
    name = "reduce_tensor_across_group_op_max"
    race.stack.callback(setattr, manager, name, vars(manager)[name])
    setattr(manager, name, staticmethod(lambda *arguments: None))
    notes.append(_MPS_NOTE)


def _layer(gathers: bool, x: torch.Tensor, weight: torch.Tensor, race: Race) -> dict[str, Call]:
    """Its scales stay 1, since there is no backward pass to update them."""
    te, size, (n, k) = _module(), dist.get_world_size(), weight.shape
    options = _open_userbuffers([len(x) * size, k] if gathers else [len(x), n], race)
    options |= {"bias": False, "params_dtype": torch.bfloat16}
    if gathers:
        layer = te.Linear(k, n * size, parallel_mode="column", ub_name="fc1", **options)
    else:
        layer = te.Linear(k * size, n, parallel_mode="row", ub_name="fc2", **options)
    layer.weight.data.copy_(weight)
    recipe = _module("common.recipe").DelayedScaling()

    def call(first: bool = False) -> torch.Tensor:
        with torch.no_grad(), te.autocast(recipe=recipe):
            out: torch.Tensor = layer(x, is_first_microbatch=first)
        return out

    call(first=True)
    return {"te_layer": call}


def layers(
    gathers: bool, x: fo.QuantizedTensor, weight: fo.QuantizedTensor, race: Race, notes: list[str]
) -> dict[str, Call]:
    """Its layer and this library's, on the FP8 values of ``x`` and ``weight`` with scales of 1."""
    x, weight = (fo.QuantizedTensor(each.data, torch.ones_like(each.scale)) for each in (x, weight))
    wide_x, wide_weight = x.dequantize(torch.bfloat16), weight.dequantize(torch.bfloat16)
    make = functools.partial(_layer, gathers, wide_x, wide_weight, race)
    if not (found := if_it_runs("TransformerEngine", make, notes)):
        return {}
    race.stack.callback(_wait_for_all_ranks)
    notes.append(_LAYER_NOTE)
    function = fo.column_parallel_linear if gathers else fo.row_parallel_linear
    found["layer"] = functools.partial(function, wide_x, weight, group=race.buffer)
    operation = fo.all_gather_gemm if gathers else fo.gemm_reduce_scatter
    expected = operation(x, weight, race.buffer).float()
    for name, layer in found.items():
        verify(name, layer(), expected)
    return found
