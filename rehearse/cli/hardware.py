"""Choosing the accelerator and the precision, and tuning the process for them."""

from typing import Any, NamedTuple

import torch

from rehearse.callbacks.rocm_check import require_existing_devices, require_rocm_gpu, require_working_devices
from rehearse.callbacks.rocm_install import get_install_command
from rehearse.core.console import print_info, print_warning
from rehearse.core.devices import (
    configure_glibc_allocator,
    describe_unsupported_torch,
    get_device_name,
    has_native_bf16,
)
from rehearse.errors import UserError

PRECISION_DTYPES = {"32-true": torch.float32, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
PRECISION_ALIASES = {"32": "32-true", "bf16": "bf16-mixed", "16": "16-mixed"}


class Hardware(NamedTuple):
    """The Trainer arguments for this machine. They stay out of the saved config, since a run may move."""

    trainer_kwargs: dict[str, Any]
    has_native_bf16: bool


def select_hardware(trainer_config: dict[str, Any], require_rocm: bool, allow_fp32_fallback: bool) -> Hardware:
    """Check the requested devices, and fill in the accelerator and the precision.

    Args:
        trainer_config: The `--trainer` settings.
        require_rocm: Whether anything but a working ROCm GPU is an error.
        allow_fp32_fallback: Whether a saved bf16-mixed may become fp32 on hardware without bf16.
    """
    if require_rocm:
        require_rocm_gpu()
    if message := describe_unsupported_torch():
        remedy = f"`{get_install_command()}`" if torch.version.hip else "`uv sync`"
        print_warning(f"{message} Install a supported one with {remedy}.")
    accelerator = _select_accelerator(trainer_config["accelerator"])
    if require_rocm and accelerator != "cuda":
        raise UserError(
            f"This config trains only on a ROCm GPU, but --trainer.accelerator is {accelerator}. Use configs/act.yaml."
        )
    if not isinstance(accelerator, str):  # the user's own Accelerator instance
        precision = _select_precision(trainer_config["precision"], False, allow_fp32_fallback)
        return Hardware({"accelerator": accelerator, "precision": precision}, False)

    gpu_indices = _parse_gpu_indices(trainer_config["devices"]) if accelerator == "cuda" else []
    require_existing_devices(gpu_indices)
    devices = [torch.device(accelerator, index) for index in gpu_indices] or [torch.device(accelerator)]
    is_bf16_native = all(map(has_native_bf16, devices))
    precision = _select_precision(trainer_config["precision"], is_bf16_native, allow_fp32_fallback)
    is_rocm = accelerator == "cuda" and torch.version.hip is not None
    if is_rocm:
        require_working_devices(gpu_indices, PRECISION_DTYPES[precision])
    backend_name = "ROCm" if is_rocm else accelerator.upper()
    print_info(f"Device: {backend_name} ({get_device_name(devices[0])}), precision {precision}")

    trainer_kwargs: dict[str, Any] = {"accelerator": accelerator, "precision": precision}
    if accelerator == "cuda":
        torch.set_float32_matmul_precision("high")  # TF32
        # On ROCm the autotuner would start MIOpen's exhaustive search.
        if trainer_config["benchmark"] is None and not trainer_config["deterministic"] and not is_rocm:
            trainer_kwargs["benchmark"] = True
    elif accelerator == "cpu":
        configure_glibc_allocator()
    return Hardware(trainer_kwargs, is_bf16_native)


def _select_accelerator(requested: Any) -> Any:
    if not isinstance(requested, str):
        return requested
    availability = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    available = [name for name, is_available in availability.items() if is_available]
    candidates = {"auto": available, "gpu": ["cuda", "mps"]}.get(requested, [requested])
    for candidate in candidates:
        if candidate in available:
            return candidate
    raise UserError(
        f"--trainer.accelerator is {requested}, which is not available here. Choose from auto, {', '.join(available)}."
    )


def _parse_gpu_indices(devices: int | str | list[int]) -> list[int]:
    if isinstance(devices, list):
        return devices
    text = str(devices)
    if text in ("auto", "-1"):
        return list(range(torch.cuda.device_count()))
    try:
        if "," in text:
            return [int(index) for index in text.split(",") if index.strip()]
        return list(range(min(int(text), torch.cuda.device_count() + 1)))
    except ValueError as error:
        raise UserError(f"--trainer.devices is {devices}. Give a count, a list such as [0,2], or auto.") from error


def _select_precision(requested: int | str | None, is_bf16_native: bool, allow_fp32_fallback: bool) -> str:
    if requested is None:
        return "bf16-mixed" if is_bf16_native else "32-true"
    precision = PRECISION_ALIASES.get(str(requested), str(requested))
    if precision not in PRECISION_DTYPES:
        raise UserError(f"--trainer.precision is {requested}. Choose 32-true, bf16-mixed or 16-mixed.")
    if precision == "bf16-mixed" and not is_bf16_native:
        if allow_fp32_fallback:
            print_warning("The run used bf16, which this hardware lacks, so it continues in fp32.")
            return "32-true"
        print_warning("This hardware has no native bf16, so bf16-mixed can be a hundred times slower than 32-true.")
    return precision
