"""The `doctor` command: what this machine can do, and the remedy for what it cannot.

Checks import what they need when they run, so that `--help` starts without PyTorch.
"""

import argparse
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from platformdirs import user_cache_path

from rehearse.errors import UserError

PCI_DEVICES = Path("/sys/bus/pci/devices")
GPU_PCI_CLASSES = ("0x03", "0x12")  # display controllers and processing accelerators
GPU_VENDORS = {"0x1002": "AMD", "0x10de": "NVIDIA"}
REQUIRED_CODECS = {"h264", "hevc", "libdav1d", "libx264"}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="rehearse doctor", description="Check this machine. A fault exits with 1.")
    parser.add_argument("--print_config", action="store_true", help="It has no settings, so this prints {}.")
    if parser.parse_args(argv).print_config:
        print("{}")
        return
    # Started first, so that it runs while PyTorch is imported.
    render_command = [sys.executable, "-m", "rehearse.simulation.render_probe"]
    render_probe = subprocess.Popen(render_command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)

    import torch

    checks: dict[str, Callable[[], str]] = {
        "PyTorch": _check_torch_build,
        "CPU": _check_cpu,
        "Device permissions": _check_permissions,
        "GPUs": _check_gpus,
        **{f"GPU {index}": partial(_check_gpu, index) for index in range(torch.cuda.device_count())},
        "PyAV": _check_pyav,
        "torchcodec": _check_torchcodec,
        "Rendering": partial(_check_rendering, render_probe),
        "Cache": _check_cache,
    }
    failures = []
    for name, check in checks.items():
        try:
            print(f"ok     {name}: {check()}", flush=True)
        except UserError as error:
            print(f"FAULT  {name}: {error}", flush=True)
            failures.append(name)
    if failures:
        raise UserError(f"See the remedies above for: {', '.join(failures)}.")


def _check_torch_build() -> str:
    import torch

    from rehearse.callbacks.rocm_install import get_install_command
    from rehearse.core.devices import describe_torch_build, describe_unsupported_torch

    if message := describe_unsupported_torch():
        raise UserError(f"{message} Run `{get_install_command() if torch.version.hip else 'uv sync'}`.")
    return f"{torch.__version__}, built for {describe_torch_build()}"


def _check_cpu() -> str:
    import torch

    from rehearse.core.devices import get_device_name, has_native_bf16

    bf16_support = "native bf16" if has_native_bf16("cpu") else "no native bf16, so it trains in fp32"
    return f"{get_device_name(torch.device('cpu'))}, {torch.get_num_threads()} threads, {bf16_support}"


def _check_permissions() -> str:
    from rehearse.callbacks.rocm_check import KERNEL_DRIVER, describe_denied_devices

    if not KERNEL_DRIVER.exists():
        return f"there is no {KERNEL_DRIVER}, which only AMD GPUs outside WSL need"
    if message := describe_denied_devices():
        raise UserError(message)
    return f"you may use {KERNEL_DRIVER} and the render nodes"


def _find_gpu_vendors() -> set[str | None]:
    cards = [card for card in PCI_DEVICES.glob("*") if (card / "class").read_text().startswith(GPU_PCI_CLASSES)]
    return {GPU_VENDORS.get((card / "vendor").read_text().strip()) for card in cards}


def _check_gpus() -> str:
    import torch

    from rehearse.callbacks.rocm_check import require_rocm_gpu

    vendors = _find_gpu_vendors()
    if torch.version.hip or ("AMD" in vendors and not torch.cuda.is_available()):
        require_rocm_gpu()
    if torch.cuda.is_available():
        return f"{torch.cuda.device_count()} visible"
    if "NVIDIA" in vendors:
        raise UserError("There is an NVIDIA card that PyTorch cannot use. Check its driver with `nvidia-smi`.")
    return "Apple's, through MPS" if torch.backends.mps.is_available() else "none, so training uses the CPU"


def _check_gpu(index: int) -> str:
    import torch

    from rehearse.callbacks.rocm_check import require_working_devices, run_probe
    from rehearse.core.devices import has_native_bf16

    card = torch.cuda.get_device_properties(index)
    dtype = "bfloat16" if has_native_bf16(f"cuda:{index}") else "float32"
    if torch.version.hip:
        require_working_devices([index], getattr(torch, dtype))
    elif failure := run_probe(f"cuda:{index}", dtype):
        raise UserError(f"{card.name} failed at {': '.join(failure)}. Install a PyTorch that suits it and its driver.")
    return f"{card.name}, {card.total_memory / 2**30:.0f} GB; convolution and attention work in {dtype}"


def _check_pyav() -> str:
    import av

    if missing := REQUIRED_CODECS - av.codecs_available:
        raise UserError(f"It lacks {', '.join(sorted(missing))}. Install its wheel: `uv pip install --reinstall av`.")
    return f"{av.__version__} decodes AV1, H.264 and HEVC, and writes H.264"


def _check_torchcodec() -> str:
    from rehearse.datamodules.lerobot.video_reader import require_backend

    try:
        require_backend("torchcodec")
    except UserError as error:
        return f"optional, and not usable. {error}"
    return "loads FFmpeg"


def _check_rendering(render_probe: subprocess.Popen[str]) -> str:
    from rehearse.simulation.aloha import RENDERING_HINT
    from rehearse.simulation.extras import is_extra_installed

    message = render_probe.communicate()[0].strip()
    if not is_extra_installed("aloha"):
        return f"optional. {message}"
    if render_probe.returncode:
        status = render_probe.returncode
        raise UserError(message or f"The simulator cannot render here (exit status {status}). {RENDERING_HINT}")
    return "the simulator renders its scene"


def _check_cache() -> str:
    directory = user_cache_path("rehearse")
    existing_directory = next(filter(Path.exists, (directory, *directory.parents)))
    if not os.access(existing_directory, os.W_OK):
        raise UserError(f"{existing_directory} is read-only. Set XDG_CACHE_HOME to a writable directory.")
    used_gb = sum(path.lstat().st_blocks * 512 for path in directory.rglob("*")) / 2**30
    free_gb = shutil.disk_usage(existing_directory).free / 2**30
    return f"{used_gb:.2f} GB in {directory}, {free_gb:.0f} GB free; it is safe to delete between runs"
