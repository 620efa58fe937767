"""The shapes that are timed, their data, and the rows that come of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypedDict

import torch

from ..._ops.quantized import QuantizedTensor, quantize
from .mixtures import MIXTURES, MixtureShape
from .rivals import Rivals

#: Tokens, N and K.
Shape = tuple[int, int, int]

#: One rank of eight: the MLP and attention of Llama 3 70B and 8B, and the MLP of GPT-3 175B.
SHAPES: dict[str, list[Shape]] = {
    "all_gather": [
        (8192, 7168, 8192),
        (8192, 1280, 8192),
        (8192, 3584, 4096),
        (8192, 768, 4096),
        (2048, 6144, 12288),
    ],
    "reduce_scatter": [
        (8192, 8192, 3584),
        (8192, 8192, 1024),
        (8192, 4096, 1792),
        (8192, 4096, 512),
        (2048, 12288, 6144),
    ],
    # Decoding: attention's output layer in Llama 3 70B.
    "all_reduce": [(tokens, 8192, 1024) for tokens in (1, 16, 64, 256)],
    "layer": [(8192, 1280, 8192), (8192, 7168, 8192), (8192, 8192, 3584), (8192, 3584, 4096)],
    # The column layer of a gated MLP; its row layer takes half of N.
    "layer_mlp": [(8192, 7168, 8192), (8192, 3584, 4096)],
    # Tokens, hidden size, and one rank's FFN size: Llama 3 70B and 8B on eight ranks, 8B on two.
    "mlp": [(8192, 8192, 3584), (8192, 4096, 1792), (8192, 4096, 7168)],
}
SHAPES["gemm"] = SHAPES["all_gather"] + SHAPES["reduce_scatter"]

#: The scalings of the input and of the weight.
SCALINGS = {"tensor": ("tensor", "tensor"), "row": ("row", "row"), "block": ("1x128", "128x128")}

#: Relative errors: against the product of the same FP8 values, and of the values before the cast.
_TOLERANCE, FP8_TOLERANCE = 8e-3, 0.1
#: A block's gradients have been through two more GEMMs, perhaps with E5M2 operands.
GRADIENT_TOLERANCE = 0.15


class _Required(TypedDict):
    suite: str
    shape: list[int]
    link: str
    variant: str
    us: float


class Row(_Required, total=False):
    #: Time to queue one call.
    host_us: float
    #: Bytes read and written, in the cast suite.
    bytes: int
    #: What forward leaves allocated for backward, in the mlp and experts suites.
    saved_bytes: int
    #: In the experts suite: the most that a step allocates at once, and its relative errors.
    peak_bytes: int
    output_error: float
    gradient_error: float


Job = Callable[[], list[Row]]
#: One suite on one link: by shape, then by variant.
Table = dict[tuple[int, ...], dict[str, Row]]


class Selection(NamedTuple):
    given_shapes: Sequence[Shape] | None
    tokens: Sequence[int] | None
    links: Sequence[str]
    rounds: int
    copy_signals: bool = False
    rivals: Rivals = Rivals()
    given_mixtures: Sequence[MixtureShape] | None = None
    routings: Sequence[str] = ("usual",)

    def shapes(self, suite: str, multiple: int = 1) -> list[Shape]:
        """The shapes of a suite whose token counts must be multiples of ``multiple``."""
        shapes = [
            (tokens, n, k)
            for usual, n, k in self.given_shapes or SHAPES[suite]
            for tokens in self.tokens or [usual]
        ]
        for tokens, _, _ in shapes:
            if tokens % multiple:
                raise ValueError(
                    f"the {suite} suite shards {tokens} tokens over {multiple} ranks. "
                    f"Give a multiple of {multiple}."
                )
        return list(dict.fromkeys(shapes))

    def mixtures(
        self, usual_tokens: Sequence[int] = (), usual: Sequence[MixtureShape] = MIXTURES
    ) -> list[MixtureShape]:
        """``usual_tokens`` replace the token counts of the usual shapes, but not of given ones."""
        token_counts = self.tokens or (() if self.given_mixtures else usual_tokens)
        shapes = [
            shape._replace(tokens=tokens)
            for shape in self.given_mixtures or usual
            for tokens in token_counts or [shape.tokens]
        ]
        return list(dict.fromkeys(shapes))

    def tokens_by_weight(
        self, weights: Sequence[tuple[int, int]], token_counts: Sequence[int]
    ) -> dict[tuple[int, int], list[int]]:
        """For each N and K its token counts, in a suite that usually has all of these."""
        usual = [(tokens, n, k) for n, k in weights for tokens in token_counts]
        result: dict[tuple[int, int], list[int]] = {}
        for tokens, n, k in self._replace(given_shapes=self.given_shapes or usual).shapes(""):
            result.setdefault((n, k), []).append(tokens)
        return result


def normal(rows: int, cols: int) -> torch.Tensor:
    return torch.randn(rows, cols, device="cuda", dtype=torch.bfloat16)


def operands(shape: Shape, block: bool = False) -> tuple[QuantizedTensor, QuantizedTensor]:
    tokens, n, k = shape
    x = quantize(normal(tokens, k), "1x128" if block else "tensor")
    return x, quantize(normal(n, k), "128x128" if block else "tensor")


def relative_error(result: torch.Tensor, expected: torch.Tensor) -> float:
    return float((result.float() - expected).norm() / expected.norm())


def verify(
    what: str, result: torch.Tensor, expected: torch.Tensor, tolerance: float = _TOLERANCE
) -> None:
    """A fast wrong result must not count."""
    error = relative_error(result, expected)
    if not error <= tolerance:
        raise RuntimeError(
            f"{what} is wrong: its relative error is {error:.2e}. "
            "Run `fp8overlap check` and `fp8overlap doctor`, and report this."
        )
