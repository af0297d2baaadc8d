"""What the devices of this machine can do."""

import ctypes
import platform
from functools import cache

import psutil
import torch
from packaging.specifiers import SpecifierSet
from packaging.version import Version

SUPPORTED_TORCH = SpecifierSet(">=2.15,<2.16")  # as in pyproject.toml; the CPU kernels call private operators

M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4
MADV_HUGEPAGE = 14
HUGE_PAGE_HEAP_BYTES = 6 << 30


def describe_unsupported_torch() -> str | None:
    """Return a message if the installed PyTorch is outside the supported range."""
    if Version(torch.__version__).base_version in SUPPORTED_TORCH:
        return None
    return f"PyTorch {torch.__version__} is outside the supported range, torch{SUPPORTED_TORCH}."


def describe_torch_build() -> str:
    if torch.version.hip:
        return f"ROCm {torch.version.hip}"
    return f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU"


def get_device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return str(torch.cpu.get_capabilities().get("cpu_name") or device.type)


def is_rdna1_or_rdna2(device: torch.device) -> bool:
    """These cards (gfx10xx) have no bf16, although `torch.cuda.is_bf16_supported` is true on every ROCm build."""
    if device.type != "cuda" or not torch.version.hip:
        return False
    return torch.cuda.get_device_properties(device).gcnArchName.startswith("gfx10")


def has_native_bf16(device: torch.device | str) -> bool:
    """Return whether bf16 matrix products run in hardware. Emulated, they can be 100 times slower than fp32."""
    device = torch.device(device)
    if device.type == "cuda" and torch.version.hip:
        # Vega (gfx900, gfx906) predates bf16 too.
        architecture = torch.cuda.get_device_properties(device).gcnArchName
        return not is_rdna1_or_rdna2(device) and not architecture.startswith(("gfx900", "gfx906", "gfx90c"))
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).major >= 8
    if device.type != "cpu":
        return False
    capabilities = torch.cpu.get_capabilities()
    has_instructions = capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
    # oneDNN also honors ONEDNN_MAX_CPU_ISA, but reports emulation on older AVX-512 as support.
    return bool(
        has_instructions and torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


@cache
def configure_glibc_allocator() -> None:
    """Keep freed memory. glibc returns large blocks to the kernel, and the page faults can be a third of a step."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, -1)

    # Grow the heap without touching it, and mark it for huge pages, which need far fewer faults.
    size = ctypes.c_size_t(min(HUGE_PAGE_HEAP_BYTES, psutil.virtual_memory().total // 2))
    libc.valloc.restype = ctypes.c_void_p
    if block := ctypes.c_void_p(libc.valloc(size)):
        libc.madvise(block, size, MADV_HUGEPAGE)
        libc.free(block)
