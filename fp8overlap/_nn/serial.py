"""Tells a layer from the others of its shape, so that ranks notice when they call different ones.

Layers have no names, so they are numbered as they are built, copied or unpickled. The numbers can
be compared only between ranks that have built equally many: one rank may hold an extra copy.
"""

from __future__ import annotations

import collections
from typing import Any

#: Both halves of an identity have 16 bits, and neither is 0.
_LIMIT = 0xFFFF
_built: collections.Counter[str] = collections.Counter()


class Serial:
    """A layer's number among those that have the same ``traits``, such as group and shape."""

    def __init__(self, *traits: object) -> None:
        self._traits, self._key = traits, repr(traits)
        self._number = _built[self._key] % _LIMIT + 1
        _built[self._key] += 1

    def __reduce__(self) -> tuple[Any, ...]:
        return Serial, self._traits

    def identity(self) -> int:
        """How many such layers there are by now, then this one's number. See page.h."""
        return ((_built[self._key] - 1) % _LIMIT + 1) << 16 | self._number
