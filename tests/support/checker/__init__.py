"""The protocol checker, which the tests run on every kind of schedule."""

from .proof import Call, check
from .rules import ProtocolError, Rule

__all__ = ["Call", "ProtocolError", "Rule", "check"]
