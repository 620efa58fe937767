"""Tensor parallelism in FP8 for Hugging Face models.

Importing this imports no transformers: with a ``plan``, ``parallelize`` takes any ``nn.Module``.
"""

from ... import _migrations
from .pretrained import from_pretrained
from .report import Report
from .sharding import parallelize

__all__ = ["Report", "from_pretrained", "parallelize"]


__getattr__ = _migrations.old_names(__name__)
