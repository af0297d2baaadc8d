"""The command that installs PyTorch's ROCm build for the cards in this machine."""

import re
from contextlib import suppress
from pathlib import Path

KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
TORCH_REQUIREMENTS = {"torch": "2.15.*", "torchvision": "0.29.*"}  # as in uv.lock
PYTORCH_INDEX = "https://download.pytorch.org/whl/rocm10.0"  # one build for all the common cards
AMD_INDEX = "https://stable.repo.amd.com/rocm/whl-next/"  # kernels by architecture, consumer cards included


def detect_architectures() -> list[str]:
    """Return names such as "gfx1100" from the kernel driver, which needs no ROCm installation."""
    architectures = set()
    for path in KFD_NODES.glob("*/properties"):
        with suppress(OSError):
            match = re.search(r"^gfx_target_version (\d+)", path.read_text(), re.MULTILINE)
            if match and (version := int(match[1])):  # CPU nodes have version 0
                architectures.add(f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}")
    return sorted(architectures)


def get_install_command() -> str:
    """`triton` goes first, because `triton-rocm` installs into the same directory."""
    extras = ",".join(f"device-{architecture}" for architecture in detect_architectures())
    suffix = f"[{extras}]" if extras else ""
    requirements = " ".join(f'"{name}{suffix}=={version}"' for name, version in TORCH_REQUIREMENTS.items())
    index = AMD_INDEX if extras else PYTORCH_INDEX
    return f"uv pip uninstall torch torchvision triton && uv pip install --index {index} {requirements}"
