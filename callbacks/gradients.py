"""Measuring and clipping the gradient, and keeping non-finite values out of the weights."""

import math
from typing import cast, override

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.utilities import GradClipAlgorithmType
from torch import Tensor
from torch.nn.utils import clip_grad_value_, clip_grads_with_norm_, get_total_norm
from torch.optim import Optimizer

from rehearse.core.distributed import all_reduce_mean
from rehearse.errors import UserError

MIN_LOSS_SCALE = 2.0**-16


class GradientGuard(Callback):
    """Computes the gradient's norm once a step, for logging, for clipping and for the non-finite stop.

    It takes over clipping from the Trainer, which rejects clipping for a fused optimizer under mixed precision.

    On a GPU, reading the norm would be a host sync. There a fused optimizer is told, on the device, to skip every step
    from the first non-finite one on, and the host checks only before it logs, validates or saves.
    """

    def __init__(self) -> None:
        self.clip_value = 0.0
        self.norm = torch.zeros(())
        self.loss: Tensor | None = None  # summed over the batches of this step
        self.first_non_finite_step = torch.zeros(())  # 0 if there is none

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.clip_value = trainer.gradient_clip_val or 0.0
        trainer.gradient_clip_val = None
        self.first_non_finite_step = torch.zeros((), dtype=torch.int64, device=pl_module.device)

    @override
    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        self.loss = loss.detach() if self.loss is None else self.loss + loss.detach()

    @override
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self.loss is None:  # the training step returned None
            return
        loss = all_reduce_mean(self.loss)
        self.loss = None
        parameters = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        is_fused = bool(optimizer.defaults.get("fused"))
        loss_scale = scaler.get_scale() if scaler and is_fused else 1.0  # a fused optimizer unscales inside its step
        self.norm = compute_total_norm([cast("Tensor", parameter.grad) for parameter in parameters])
        if scaler:
            self.norm /= loss_scale

        # fp16's scaler overflows the gradient on purpose now and then, and skips that step itself.
        scaler_handles_overflow = scaler is not None and scaler.get_scale() > MIN_LOSS_SCALE
        finite_check_value = loss if scaler_handles_overflow else loss + self.norm
        # MPS kernels have been known to ignore `found_inf` and `grad_scale`.
        supports_device_skip = is_fused and not scaler and not self.norm.is_mps
        if supports_device_skip and not self.norm.is_cpu:
            self.skip_on_device(optimizer, finite_check_value, trainer.global_step + 1)
        elif not math.isfinite(finite_check_value):
            raise _make_divergence_error("gradient" if torch.isfinite(loss) else "loss", trainer.global_step + 1)

        if not self.clip_value:
            return
        if trainer.gradient_clip_algorithm == GradClipAlgorithmType.VALUE:
            clip_grad_value_(parameters, self.clip_value * loss_scale)
        elif supports_device_skip:
            # The optimizer divides by this as it reads the gradient, which saves a pass over it.
            optimizer.grad_scale = ((self.norm + 1e-6) / self.clip_value).clamp_(min=1).float()  # type: ignore[attr-defined]
        elif not scaler or torch.isfinite(self.norm):  # clipping would hide an overflow from the scaler
            clip_grads_with_norm_(parameters, self.clip_value, self.norm)

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.require_finite(trainer)

    def skip_on_device(self, optimizer: Optimizer, finite_check_value: Tensor, step: int) -> None:
        """Make a fused optimizer skip this and all later steps if `finite_check_value` is not finite."""
        is_first = (self.first_non_finite_step == 0) & ~torch.isfinite(finite_check_value)
        self.first_non_finite_step.masked_fill_(is_first, step)
        optimizer.found_inf = (self.first_non_finite_step > 0).float()  # type: ignore[attr-defined]

    def require_finite(self, trainer: Trainer, check_weights: bool = False) -> None:
        """Stop the run after a non-finite step. `check_weights` also catches a finite step that overflowed them."""
        if step := int(self.first_non_finite_step):
            raise _make_divergence_error("loss or gradient", step)
        if check_weights:
            weights = [parameter.detach() for parameter in trainer.lightning_module.parameters()]
            if not torch.isfinite(compute_total_norm(weights)):
                raise _make_divergence_error("update", trainer.global_step)


def compute_total_norm(tensors: list[Tensor]) -> Tensor:
    """Return the L2 norm of all `tensors`. On a GPU, `get_total_norm` spends a millisecond grouping them in Python."""
    if tensors and tensors[0].is_cuda:
        return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(tensors)))
    return get_total_norm(tensors)


def _make_divergence_error(quantity: str, step: int) -> UserError:
    return UserError(
        f"The {quantity} is non-finite (NaN or infinite) at step {step}. No checkpoint contains it. "
        "Lower --model.lr, try --trainer.precision 32-true, or look for extreme values in the data."
    )
