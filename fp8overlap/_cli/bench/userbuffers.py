"""TransformerEngine's overlap as a baseline. Its public form is a layer, which casts its input."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
from collections.abc import Iterator

import torch
import torch.distributed as dist

from . import world
from .world import Call

NOTE = (
    "te_layer is the forward pass of TransformerEngine's Linear with userbuffers, delayed scaling "
    "and a cached FP8 weight. It casts its input, so its like is `layer`: this library's layer "
    "with an FP8 weight, which also measures its input's scale."
)


def is_installed() -> bool:
    return importlib.util.find_spec("transformer_engine") is not None


@contextlib.contextmanager
def baseline(
    gathers: bool, x: torch.Tensor, weight: torch.Tensor, notes: list[str]
) -> Iterator[dict[str, Call]]:
    """The layer's call under its name, if it runs. Its scales stay 1, as there is no backward."""
    with contextlib.ExitStack() as stack:

        def make() -> dict[str, Call]:
            te = importlib.import_module("transformer_engine.pytorch")
            recipes = importlib.import_module("transformer_engine.common.recipe")
            size, (n, k) = dist.get_world_size(), weight.shape
            stack.callback(te.destroy_ub)
            te.initialize_ub(
                [len(x) * size, k] if gathers else [len(x), n], size, dtype=torch.bfloat16,
                quantization_modes=[te.UserBufferQuantizationMode.FP8], bootstrap_backend="gloo",
            )  # fmt: skip
            layer = te.Linear(
                *((k, n * size) if gathers else (k * size, n)), bias=False,
                params_dtype=torch.bfloat16, parallel_mode="column" if gathers else "row",
                sequence_parallel=True, tp_group=dist.group.WORLD, tp_size=size,
                ub_overlap_ag=True, ub_overlap_rs=True, ub_name="fc1" if gathers else "fc2",
            )  # fmt: skip
            layer.weight.data.copy_(weight)
            recipe = recipes.DelayedScaling()

            def call(first: bool = False) -> torch.Tensor:
                with torch.no_grad(), te.autocast(recipe=recipe):
                    out: torch.Tensor = layer(x, is_first_microbatch=first)
                return out

            call(first=True)
            return {"te_layer": call}

        yield world.if_they_run("TransformerEngine", make, notes)
        torch.cuda.synchronize()
        dist.all_reduce(torch.zeros(1))  # No rank frees its buffers while a peer still uses them.
