"""Proving that an AMD GPU works before anything is downloaded, read or written.

The command line calls this itself, since a callback's first hook runs after the data has been prepared. PyTorch's ROCm
build calls its devices "cuda".
"""

import os
import signal
import subprocess
import sys
from pathlib import Path

import torch

from rehearse.callbacks import rocm_probe
from rehearse.callbacks.rocm_install import get_install_command
from rehearse.core.config import get_launcher_rank
from rehearse.core.console import print_info
from rehearse.core.devices import describe_torch_build
from rehearse.errors import UserError

KERNEL_DRIVER = Path("/dev/kfd")
WSL_DRIVER = Path("/dev/dxg")
RENDER_NODES = Path("/dev/dri")
VISIBILITY_VARIABLES = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
PROBE_TIMEOUT_SECONDS = 300  # MIOpen may have to compile its kernels first


def require_rocm_gpu() -> None:
    """Steps 1 and 2 of docs/rocm.md: this is a ROCm build, and it sees a GPU."""
    if not torch.version.hip:
        raise UserError(
            f"This config needs ROCm, but PyTorch {torch.__version__} was built for {describe_torch_build()} "
            f"(torch.version.hip is not set). Install a ROCm build with `{get_install_command()}` and start with "
            "`uv run --no-sync`. To train without an AMD GPU, use configs/act.yaml."
        )
    try:
        is_visible = torch.cuda.is_available() and torch.cuda.device_count() > 0
    except RuntimeError as error:
        raise UserError(
            f"ROCm cannot list its GPUs: {error}. Correct or unset these: {_describe_visibility()}."
        ) from error
    if not is_visible:
        raise UserError(f"PyTorch is a ROCm build, but no GPU is visible. {_diagnose_invisible_gpu()}")


def require_existing_devices(indices: list[int]) -> None:
    """Step 3: each requested index exists."""
    device_count = torch.cuda.device_count()
    for index in indices:
        if not 0 <= index < device_count:
            names = ", ".join(f"{i}: {torch.cuda.get_device_name(i)}" for i in range(device_count))
            raise UserError(
                f"GPU {index} does not exist; PyTorch sees {names}. Choose among them with --trainer.devices, or "
                f"change what is visible ({_describe_visibility()})."
            )


def require_working_devices(indices: list[int], dtype: torch.dtype) -> None:
    """Steps 4 and 5: each device does arithmetic, and runs the layers of training in `dtype`."""
    local_rank = get_launcher_rank(local=True)
    if local_rank is not None and len(indices) > 1:
        indices = indices[local_rank : local_rank + 1]
    for index in indices:
        print_info(f"ROCm {torch.version.hip}: testing GPU {index}, {torch.cuda.get_device_name(index)}")
        _require_passing_probe(index, str(dtype).removeprefix("torch."))
    print_info("The first steps can take minutes while MIOpen searches for kernels; MIOPEN_FIND_MODE=2 shortens that.")


def run_probe(device: str, dtype: str) -> tuple[str, str] | None:
    """Return the first stage that failed and the reason, or None if all passed."""
    command = [sys.executable, "-P", rocm_probe.__file__, device, dtype]
    try:
        process = subprocess.run(command, capture_output=True, timeout=PROBE_TIMEOUT_SECONDS, check=False)
    except subprocess.TimeoutExpired as timeout:
        output = timeout.stdout or b""
        reason = f"no answer in {PROBE_TIMEOUT_SECONDS} s"
    else:
        output = process.stdout
        reason = _describe_exit(process)
    passed_stages = output.decode(errors="replace").split()
    return next(((stage, reason) for stage in rocm_probe.STAGES if stage not in passed_stages), None)


def describe_denied_devices() -> str | None:
    nodes = [KERNEL_DRIVER, *RENDER_NODES.glob("renderD*")]
    if denied := [str(node) for node in nodes if not os.access(node, os.R_OK | os.W_OK)]:
        return f"You may not use {', '.join(denied)}: run `sudo usermod -aG render,video $USER` and log in again."
    return None


def _describe_exit(process: subprocess.CompletedProcess[bytes]) -> str:
    if process.returncode < 0:
        return f"the process died of {signal.Signals(-process.returncode).name}"
    lines = process.stderr.decode(errors="replace").strip().splitlines() or [f"exit status {process.returncode}"]
    exception_lines = [line for line in lines if "Error" in line and not line.startswith(" ")]
    return (exception_lines or lines)[-1]


def _require_passing_probe(index: int, dtype: str) -> None:
    failure = run_probe(f"cuda:{index}", dtype)
    if failure is None:
        return
    stage, reason = failure
    card = f"GPU {index} ({torch.cuda.get_device_name(index)}, {torch.cuda.get_device_properties(index).gcnArchName})"
    kernel_hint = (
        f"This PyTorch has kernels for {', '.join(torch.cuda.get_arch_list())}. If the card is not among them, run "
        f"`{get_install_command()}`, or try HSA_OVERRIDE_GFX_VERSION=10.3.0 (RDNA2) or 11.0.0 (RDNA3). If it is an "
        "integrated GPU, choose another with --trainer.devices."
    )
    if stage == "arithmetic":
        raise UserError(f"{card} failed a simple computation: {reason}. {kernel_hint}")
    hints = []
    if dtype != "float32":
        hints.append("Try --trainer.precision 32-true.")
    if stage == "attention":
        hints.append("Some Radeon cards need TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL=1 for fused attention.")
    hints.append(kernel_hint)
    raise UserError(f"{card} does arithmetic, but failed at {stage} in {dtype}: {reason}. {' '.join(hints)}")


def _describe_visibility() -> str:
    return ", ".join(f"{name}={os.environ.get(name, '(unset)')}" for name in VISIBILITY_VARIABLES)


def _diagnose_invisible_gpu() -> str:
    is_wsl = WSL_DRIVER.exists()
    if not is_wsl and not KERNEL_DRIVER.exists():
        return (
            f"{KERNEL_DRIVER} does not exist: install the amdgpu driver or, in a container, pass "
            f"`--device {KERNEL_DRIVER} --device {RENDER_NODES}`."
        )
    if not is_wsl and (message := describe_denied_devices()):
        return message
    if any(name in os.environ for name in VISIBILITY_VARIABLES):
        return f"It may be hidden: correct or unset {_describe_visibility()}."
    if is_wsl:
        return (
            f"This is WSL, which reaches the GPU through {WSL_DRIVER}. Install AMD's Adrenalin driver in Windows and "
            "ROCm's WSL runtime in Linux, then check that `rocminfo` lists the card."
        )
    return "Check that `rocminfo` lists the card, and that the driver suits this build's ROCm version."
