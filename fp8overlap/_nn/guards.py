"""Corrections to two of PyTorch's tools, which would silently mistreat this library's parameters.

Neither tool has a hook for this, so each function here wraps one of PyTorch's, once in a process.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch

from .. import _migrations, _torch
from .._executor.types import FP8_DTYPES
from . import dtensors

#: What the keys of an FP8 weight's scales have in place of the weight's last word.
_SCALES = ("{}_scale", "{}_scale_inv", "scale")


@functools.cache
def expect_dtensors() -> None:
    """Call it when a module gets DTensor parameters."""
    _share_overflows()
    torch.compiler.allow_in_graph([dtensors.traced_sum, dtensors.unsummed])
    _migrations.upgrade_optimizers()


def _share_overflows() -> None:
    """Makes ``GradScaler`` find an overflow on all ranks if any has one.

    DTensor shares the finding only among the ranks over which the *first* gradient is sharded. That
    is usually a replicated embedding's or norm's, so this puts the most sharded gradient first.
    """
    handlers = _torch.dtensor_handlers()
    if unscale := handlers.get(_torch.UNSCALE):

        def most_sharded_first(operator: object, args: Any, kwargs: Any) -> Any:
            grads = sorted(args[0], key=_num_replicated_dims)
            return unscale(operator, (grads, *args[1:]), kwargs)

        handlers[_torch.UNSCALE] = most_sharded_first


def _num_replicated_dims(tensor: Any) -> int:
    return sum(each.is_replicate() for each in getattr(tensor, "placements", ()))


def refuse_fp8_casts() -> None:
    """Makes ``torch.distributed.checkpoint`` refuse to cast an FP8 weight and drop its scales.

    A program that loads such a checkpoint has imported the package before it takes a state dict.
    """
    if module := sys.modules.get("torch.distributed.checkpoint.default_planner"):
        _wrap_planner(module.DefaultLoadPlanner)


@functools.cache
def _wrap_planner(kind: Any) -> None:
    create_plan = kind.create_local_plan

    @functools.wraps(create_plan)
    def checked(planner: Any) -> Any:
        stored, targets = planner.metadata.state_dict_metadata, planner.state_dict
        for key, target in targets.items():
            dtype = getattr(getattr(stored.get(key), "properties", None), "dtype", None)
            if dtype not in FP8_DTYPES or getattr(target, "dtype", dtype) == dtype:
                continue
            layer, dot, last = key.rpartition(".")
            scales = [
                name for form in _SCALES if (name := layer + dot + form.format(last)) in stored
            ]
            if scales and (scales[0] not in targets or target.dtype in FP8_DTYPES):
                # Not a ValueError, whose text a load would replace with its own.
                raise RuntimeError(
                    f"fp8overlap: {key} is {dtype} with scales in the checkpoint, and "
                    f"{target.dtype} in the model. A cast would change its values. Give the model "
                    "FP8 weights of that type first, as with quantize_weight_()."
                )
        return create_plan(planner)

    kind.create_local_plan = checked
