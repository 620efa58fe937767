"""Element types, as torch and as schedules name them."""

import torch

from .._schedule.memory import Type

TYPES = {
    torch.float8_e4m3fn: Type.E4M3,
    torch.float8_e5m2: Type.E5M2,
    torch.bfloat16: Type.BF16,
    torch.float16: Type.FP16,
    torch.float32: Type.FP32,
}
INDEX_TYPES = {torch.int32: Type.INT32, torch.int64: Type.INT64}
DTYPES = {type: dtype for dtype, type in (TYPES | INDEX_TYPES).items()}
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
HALF_DTYPES = (torch.bfloat16, torch.float16)
WIDE_DTYPES = (*HALF_DTYPES, torch.float32)
