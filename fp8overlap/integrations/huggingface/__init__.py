"""Tensor parallelism in FP8 for Hugging Face models.

Importing this imports no transformers: with a ``plan``, ``parallelize`` takes any ``nn.Module``.
"""

# Pickles of 0.1.0 look for these two here.
from ... import _migrations
from .generation import generate as _generate  # noqa: F401
from .pretrained import from_pretrained
from .report import Report
from .saving import _save_pretrained  # noqa: F401
from .sharding import parallelize

__all__ = ["Report", "from_pretrained", "parallelize"]


__getattr__ = _migrations.old_names(__name__)
