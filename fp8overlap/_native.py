"""Loads the extension on first use, so that ``fp8overlap doctor`` runs even if it is broken."""

from __future__ import annotations

import functools
import importlib
import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from . import _settings

_REBUILD = "Reinstall fp8overlap with `pip install --force-reinstall --no-deps .` from its source."
#: Earlier releases accept the attributes for row and block scales, but do not know them.
_FIRST_CUBLAS_WITH_SCALES = 120900


class _Extension:
    def __getattr__(self, name: str) -> object:
        try:
            module = importlib.import_module("fp8overlap._C")
        except ImportError as error:
            raise RuntimeError(
                f"fp8overlap's extension cannot be loaded: {error}. {_REBUILD} "
                "`fp8overlap doctor` shows more."
            ) from error
        value = getattr(module, name)
        setattr(self, name, value)
        return value


if TYPE_CHECKING:
    from . import _C as core
else:
    core = _Extension()

__all__ = ["core", "has_cublas_scales", "is_hopper", "loaded_libraries", "require_cuda"]


def loaded_libraries(stem: str) -> list[str]:
    """Paths of the shared objects in this process that are called ``stem``.so, in any version."""
    pattern = re.compile(rf"/.*/{re.escape(stem)}\.so[.\d]*$", re.MULTILINE)
    return list(dict.fromkeys(pattern.findall(Path("/proc/self/maps").read_text())))


@functools.cache
def require_cuda(index: int) -> None:
    """Binds the driver and the cuBLASLt that torch uses, and checks that the GPU can serve."""
    if not core.cuda_version:
        raise RuntimeError(
            "fp8overlap was built without CUDA, as no nvcc was found, and serves CPU tensors only. "
            f"Put nvcc on PATH or set CUDA_HOME. {_REBUILD}"
        )
    torch.cuda.init()
    major = (torch.version.cuda or "").partition(".")[0]
    name = f"libcublasLt.so.{major}"
    loaded = [path for path in loaded_libraries("libcublasLt") if name in path]
    core.load_cuda(loaded[0] if loaded else name, index)
    if core.has_broken_clusters(index):
        warnings.warn(
            f"cuBLASLt leaves parts of its results unwritten on this share of cuda:{index} "
            "under MPS. fp8overlap avoids those kernels, and may be slow for it; torch's own "
            "products may be wrong. Set CUDA_MPS_ACTIVE_THREAD_PERCENTAGE to 100, 50, 25 or 12.",
            RuntimeWarning,
            stacklevel=2,
        )


def is_hopper(device: torch.device) -> bool:
    """Whether this library's Hopper kernels run on a device. The CPU executor emulates them."""
    if _settings.current.withholds_hopper_kernels:
        return False
    if device.type == "cpu":
        return True
    return torch.cuda.get_device_capability(device) == (9, 0) and "90a" in core.architectures


def has_cublas_scales(device: torch.device) -> bool:
    """Whether cuBLASLt has row and block scales on a device. The CPU executor emulates them."""
    if _settings.current.withholds_cublas_scales:
        return False
    if device.type == "cpu":
        return True
    require_cuda(device.index)
    is_new = core.cublas_version() >= _FIRST_CUBLAS_WITH_SCALES
    return is_new and torch.cuda.get_device_capability(device) == (9, 0)
