"""Tensor-parallel FP8 layers that hide their communication behind their GEMMs."""

from typing import TYPE_CHECKING

from ._buffer.user_buffer import UserBuffer
from ._errors import AlignmentError, PeerError
from ._nn.experts import Experts, ParallelExperts
from ._nn.functional import column_parallel_linear, mlp, row_parallel_linear
from ._nn.grouped_run import experts, grouped_linear
from ._nn.layers import ColumnParallelLinear, Linear, RowParallelLinear
from ._nn.mlp import MLP
from ._nn.peers import shared_buffer
from ._nn.recipe import Recipe
from ._nn.replicas import replicate
from ._nn.weight_cache import cache_weights
from ._ops.gather import all_gather_gemm
from ._ops.gemm import gemm
from ._ops.quantized import QuantizedTensor, quantize
from ._ops.reduce import gemm_all_reduce, gemm_reduce_scatter
from ._settings import configure_gemm, debug_alignment

if TYPE_CHECKING:
    from .integrations.checkpoint import sharded_state_dict
    from .integrations.huggingface import from_pretrained, parallelize

__version__ = "0.3.0"

__all__ = [
    "MLP",
    "AlignmentError",
    "ColumnParallelLinear",
    "Experts",
    "Linear",
    "ParallelExperts",
    "PeerError",
    "QuantizedTensor",
    "Recipe",
    "RowParallelLinear",
    "UserBuffer",
    "all_gather_gemm",
    "cache_weights",
    "column_parallel_linear",
    "configure_gemm",
    "debug_alignment",
    "experts",
    "from_pretrained",
    "gemm",
    "gemm_all_reduce",
    "gemm_reduce_scatter",
    "grouped_linear",
    "mlp",
    "parallelize",
    "quantize",
    "replicate",
    "row_parallel_linear",
    "sharded_state_dict",
    "shared_buffer",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Imports these on first use: DTensor and FSDP are slow to import."""
        if name in ("from_pretrained", "parallelize"):
            from .integrations import huggingface

            return getattr(huggingface, name)
        if name == "sharded_state_dict":
            from .integrations.checkpoint import sharded_state_dict

            return sharded_state_dict
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
