"""Tensor parallelism in FP8 for Hugging Face models.

Importing this registers ``experts_implementation="fp8overlap"`` with transformers. It does not need
transformers: with a ``plan``, ``parallelize`` takes any ``nn.Module``.
"""

import contextlib

from ... import _migrations
from . import experts
from .pretrained import from_pretrained
from .report import Report
from .sharding import parallelize

__all__ = ["Report", "from_pretrained", "parallelize"]

with contextlib.suppress(ImportError):
    experts.register()

__getattr__ = _migrations.old_names(__name__)
