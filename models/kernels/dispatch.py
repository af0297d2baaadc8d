"""Choosing between the CPU kernels and PyTorch's standard operators."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch
from torch import Tensor

_use_reference = ContextVar("use_reference_kernels", default=False)


@contextmanager
def use_reference_kernels() -> Iterator[None]:
    """Take the path that a GPU takes, made of PyTorch's standard operators, on the CPU too."""
    token = _use_reference.set(True)
    try:
        yield
    finally:
        _use_reference.reset(token)


def should_use_cpu_kernels(x: Tensor) -> bool:
    """Whether the CPU-only kernels apply. Tracers and compilers are given standard operators."""
    return (
        x.is_cpu
        and not torch.compiler.is_compiling()
        and not torch.jit.is_tracing()
        and not _use_reference.get()
        and get_compute_dtype(x) in _get_onednn_dtypes()
    )


@cache
def _get_onednn_dtypes() -> list[torch.dtype]:
    if not torch.backends.mkldnn.is_available():
        return []
    return [torch.float32, torch.bfloat16] if torch.ops.mkldnn._is_mkldnn_bf16_supported() else [torch.float32]


def get_compute_dtype(x: Tensor) -> torch.dtype:
    """The type in which matrix products on `x` run: autocast's, or else its own."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
