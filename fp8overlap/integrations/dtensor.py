"""Styles for ``torch.distributed.tensor.parallel.parallelize_module`` that overlap FP8 GEMMs.

parallelize_module(block, mesh["tp"], {
    "norm": SequenceParallel(),
    "mlp": ColwiseParallel("gate", "up", input_layouts=Shard(1)),
    "mlp.down": RowwiseParallel(output_layouts=Shard(1)),
})
"""

from __future__ import annotations

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Replicate, Shard
from torch.distributed.tensor.parallel import ParallelStyle

from .._nn.recipe import DEFAULT_RECIPE, Recipe, check_recipe
from .._ops.overlap import check_method
from ._comparison import forget_noise
from ._linear import accept_mesh, check_layer, convert, features_of
from ._mlp import replace_mlp
from ._replacement import Pair
from ._sharding import Sharding
from ._siblings import join
from ._twin import Twin

__all__ = ["ColwiseParallel", "RowwiseParallel"]


class _Style(ParallelStyle):
    def __init__(self, sharding: Sharding, layers: tuple[str, ...] = ()) -> None:
        super().__init__()
        check_recipe(sharding.name, sharding.recipe)
        check_method(sharding.name, sharding.method)
        sharding.check_layouts()
        self._sharding, self._layers = sharding, layers

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        sharding = self._sharding
        accept_mesh(sharding.name, device_mesh)
        modules = [self._child(module, path) for path in self._layers] or [module]
        for each in modules:
            check_layer(each, sharding, device_mesh.size())
        widths = [features[0] for each in modules if (features := features_of(each))]
        if widths.count(widths[0]) != len(widths):
            raise ValueError(
                f"{sharding.name}: {', '.join(self._layers)} have in_features {widths}; layers "
                "that share an input must agree. Give each input a style of its own."
            )
        for each in modules:
            convert(each, sharding, device_mesh, self.src_data_rank)
        if self._layers:
            join(module, self._layers)
            twin = Twin(module)
            replace_mlp(Pair(module, twin.module, twin), self._layers)
            forget_noise()
        return module

    def _child(self, parent: nn.Module, path: str) -> nn.Module:
        try:
            return parent.get_submodule(path)
        except AttributeError:
            children = ", ".join(name for name, _ in parent.named_children()) or "none"
            raise ValueError(
                f"{self._sharding.name}: the {type(parent).__name__} has no layer {path!r}; its "
                f"children are: {children}. Give the style to the module that calls the layers."
            ) from None

    def __repr__(self) -> str:
        sharding = self._sharding
        return (
            f"{sharding.name}({''.join(f'{path!r}, ' for path in self._layers)}"
            f"input_layouts={sharding.input_layout!r}, output_layouts={sharding.output_layout!r}, "
            f"use_local_output={sharding.use_local_output}, recipe={sharding.recipe}, "
            f"method={sharding.method!r})"
        )


class ColwiseParallel(_Style):
    """Shards an ``nn.Linear``'s output features, and gathers its input behind the GEMM.

    Args:
        layers: to give the style to a module that calls several layers on one input, their names
            in it. They then share one quantisation, one gather and one reduce-scatter.
        input_layouts: how a plain input is laid out: ``Replicate()``, the default, or ``Shard(d)``
            of a token dimension for sequence parallelism. A DTensor input speaks for itself.
        output_layouts: ``Shard(-1)``, the default, or ``Replicate()``, which adds an all-gather.
        use_local_output: whether the output is a plain tensor rather than a DTensor.
        recipe: how to quantise.
        method: "fused", "split", "sequential", or "auto".
    """

    def __init__(
        self,
        *layers: str,
        input_layouts: Placement | None = None,
        output_layouts: Placement | None = None,
        use_local_output: bool = True,
        recipe: Recipe = DEFAULT_RECIPE,
        method: str = "auto",
    ) -> None:
        if not all(isinstance(path, str) for path in layers) or len(set(layers)) < len(layers):
            raise ValueError(
                f"ColwiseParallel: the layers are {layers}; they must be different names, as in "
                'ColwiseParallel("gate", "up"). Give layouts by keyword.'
            )
        sharding = Sharding(
            "ColwiseParallel", "column", input_layouts or Replicate(), output_layouts or Shard(-1),
            use_local_output, recipe, method,
        )  # fmt: skip
        super().__init__(sharding, layers)


class RowwiseParallel(_Style):
    """Shards an ``nn.Linear``'s input features, and sums the ranks' outputs behind the GEMM.

    Args:
        input_layouts: how a plain input is laid out: ``Shard(-1)``, the default, or
            ``Replicate()``, of which each rank takes its features.
        output_layouts: ``Replicate()``, the default, or ``Shard(d)`` of a token dimension for
            sequence parallelism.
        use_local_output, recipe, method: see ``ColwiseParallel``.
    """

    def __init__(
        self,
        *,
        input_layouts: Placement | None = None,
        output_layouts: Placement | None = None,
        use_local_output: bool = True,
        recipe: Recipe = DEFAULT_RECIPE,
        method: str = "auto",
    ) -> None:
        sharding = Sharding(
            "RowwiseParallel", "row", input_layouts or Shard(-1), output_layouts or Replicate(),
            use_local_output, recipe, method,
        )  # fmt: skip
        super().__init__(sharding)
