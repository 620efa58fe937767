"""The library's exceptions."""


class AlignmentError(ValueError):
    """A matrix or workspace is not aligned as cuBLASLt needs. Nothing was queued."""

    __module__ = "fp8overlap"


class PeerError(RuntimeError):
    """Another rank died, stalled, raised or made a different call.

    A ``UserBuffer`` is unusable afterwards. A group's shared buffer replaces itself.
    """

    __module__ = "fp8overlap"
