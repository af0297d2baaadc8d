"""Adopting a faster training step only after it has matched the eager step on the user's own device and data."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, override

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from rehearse.core.console import print_info, print_warning
from rehearse.core.devices import is_rdna1_or_rdna2, synchronize
from rehearse.core.rng import preserve_rng_state
from rehearse.core.steps import compute_final_step
from rehearse.models.accelerated_step import DirectPath, Gradients, GraphPath, Losses, LossFunction, call_compute_losses
from rehearse.models.hooks import SupportsAcceleratedStep
from rehearse.storage.run_directory import RunDirectory

EAGER_BATCH_COUNT = 10  # by then zero-initialized layers have gradients, and cuDNN has chosen its kernels
MIN_REMAINING_STEPS = 20
TIMING_REPEAT_COUNT = 3
MIN_SPEEDUP = 1.03
# Relative errors. Fusing kernels changes the rounding, and in 16 bits that flips some ReLUs and L1 signs.
LOSS_TOLERANCE = 0.02
GRADIENT_TOLERANCE = {"32-true": 0.03, "bf16-mixed": 0.15, "16-mixed": 0.15}
PATH_DESCRIPTIONS = {"graph": "a CUDA graph", "compiled": "compiled", "compiled_graph": "compiled, in a CUDA graph"}

type Inputs = tuple[Any, ...]


class PathRejected(Exception):
    """A path ran, but its results or its speed rule it out."""


class StepAccelerator(Callback):
    """Tries a CUDA graph and then `torch.compile`, once for each command, leaving weights and RNG state untouched.

    A marker file exists while a path is being tried. If a compiler aborts the process, the marker remains and the
    resumed run skips that path.

    Attributes:
        path_name: "eager" or a key of `PATH_DESCRIPTIONS`.
        rejection_reason: Why the last path that was tried was not adopted.
    """

    def __init__(self, directory: RunDirectory) -> None:
        self.directory = directory
        self.path_name = "eager"
        self.rejection_reason: str | None = None
        self.batch_count = 0
        self.previous_inputs: Inputs | None = None

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.trainer = trainer
        self.module: Any = pl_module
        self.trial_batch_index = -1
        if isinstance(pl_module, SupportsAcceleratedStep):
            if pl_module.accelerated_step.compile:
                self.trial_batch_index = 0  # every step takes one path, so a resume on the CPU stays exact
            elif pl_module.accelerated_step.compile is None and pl_module.device.type == "cuda":
                self.trial_batch_index = EAGER_BATCH_COUNT

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self.batch_count == self.trial_batch_index - 1:
            self.previous_inputs = self.module.get_step_inputs(batch)
        elif self.batch_count == self.trial_batch_index:
            inputs = self.module.get_step_inputs(batch)
            with _preserve_module_state(pl_module):
                self._select_path(inputs, self.previous_inputs or inputs)
            self.previous_inputs = None
        self.batch_count += 1

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(pl_module, SupportsAcceleratedStep):
            pl_module.accelerated_step.path = None  # frees the graph's memory for the closing test

    def _select_path(self, inputs: Inputs, capture_inputs: Inputs) -> None:
        step = self.module.accelerated_step
        remaining_steps = (compute_final_step(self.trainer) or math.inf) - self.trainer.global_step
        if not step.compile and remaining_steps < MIN_REMAINING_STEPS:
            return
        self.step_seconds = self._time_path(self._make_direct_path(call_compute_losses), inputs)

        # fp16's loss scale must precede the backward pass, and synchronized batch norm reads values on the host.
        can_capture = (
            self.module.device.type == "cuda"
            and step.has_static_shapes
            and self.trainer.precision != "16-mixed"
            and not any(isinstance(layer, nn.SyncBatchNorm) for layer in self.module.modules())
        )
        if can_capture:
            self._try_path("graph", call_compute_losses, inputs, capture_inputs)

        remaining_seconds = remaining_steps * self.trainer.accumulate_grad_batches * self.step_seconds
        is_long_run = remaining_seconds > step.min_seconds_to_compile
        if step.compile or (is_long_run and not is_rdna1_or_rdna2(self.module.device)):  # Triton aborts on those
            print_info("Compiling the training step, which can take a few minutes. --model.compile false skips it.")
            compiled = torch.compile(call_compute_losses, dynamic=not step.has_static_shapes)
            self._try_path("compiled_graph" if can_capture else "compiled", compiled, inputs, capture_inputs)

    def _try_path(self, name: str, loss_function: LossFunction, inputs: Inputs, capture_inputs: Inputs) -> None:
        def build_path() -> DirectPath | GraphPath:
            path = self._make_direct_path(loss_function)
            return GraphPath(path, capture_inputs) if name.endswith("graph") else path

        try:
            with self._mark_attempt(name):
                with _disable_noise(self.module):
                    expected = self._make_direct_path(call_compute_losses).compute_gradients(inputs)
                    compare_steps(build_path().compute_gradients(inputs), expected, self.trainer.precision)
                    del expected
                path = build_path()
                seconds = self._time_path(path, inputs)
            # A choice by timing would make a resume on the CPU inexact.
            if self.module.device.type != "cpu" and self.step_seconds < MIN_SPEEDUP * seconds:
                raise PathRejected(f"it takes {1000 * seconds:.1f} ms against {1000 * self.step_seconds:.1f} ms")
        except Exception as error:  # noqa: BLE001  # compilers and drivers raise many types, and none should end the run
            detail = str(error).strip().partition("\n")[0][:200]
            if not isinstance(error, PathRejected):
                detail = f"{type(error).__name__}: {detail}"
            self.rejection_reason = f"{name}: {detail}"
            print_warning(f"The training step stays on the {self.path_name} path. Rejected {self.rejection_reason}")
        else:
            print_info(
                f"Training step: {PATH_DESCRIPTIONS[name]}, verified against the eager step. Forward and backward "
                f"take {1000 * seconds:.1f} ms, down from {1000 * self.step_seconds:.1f} ms."
            )
            self.module.accelerated_step.path = path
            self.path_name = name
            self.step_seconds = seconds

    def _make_direct_path(self, loss_function: LossFunction) -> DirectPath:
        return DirectPath(self.module, loss_function, self.trainer.precision_plugin.forward_context)

    def _time_path(self, path: DirectPath | GraphPath, inputs: Inputs) -> float:
        path.compute_gradients(inputs)
        synchronize(self.module.device)
        start_time = time.perf_counter()
        for _ in range(TIMING_REPEAT_COUNT):
            path.compute_gradients(inputs)
        synchronize(self.module.device)
        return (time.perf_counter() - start_time) / TIMING_REPEAT_COUNT

    @contextmanager
    def _mark_attempt(self, name: str) -> Iterator[None]:
        marker = self.directory.path / f".trying-{name}-rank{self.trainer.global_rank}"
        if marker.exists():
            raise PathRejected(f"an earlier command died while trying it. Delete {marker} to try again")
        with suppress(FileNotFoundError):  # another node may not see the run's directory
            marker.touch()
        try:
            yield
        finally:
            marker.unlink(missing_ok=True)


def compare_steps(actual: tuple[Losses, Gradients], expected: tuple[Losses, Gradients], precision: str) -> None:
    """Raise `PathRejected` unless the loss, the whole gradient and each parameter's gradient agree."""
    actual_loss = float(actual[0]["loss"])
    expected_loss = float(expected[0]["loss"])
    if not math.isclose(actual_loss, expected_loss, rel_tol=LOSS_TOLERANCE, abs_tol=1e-6):
        raise PathRejected(f"its loss is {actual_loss:.5g}, and the eager loss is {expected_loss:.5g}")

    errors = []
    norms = []
    for actual_gradient, expected_gradient in zip(actual[1], expected[1], strict=True):
        if expected_gradient is not None:
            difference = expected_gradient if actual_gradient is None else actual_gradient - expected_gradient
            errors.append(difference.norm())
            norms.append(expected_gradient.norm())
    error = torch.stack(errors)
    norm = torch.stack(norms)
    total_error = float(error.norm() / norm.norm().clamp(min=1e-12))
    # A wrong gradient of a small layer would vanish in the total. The floor exempts gradients that are only rounding.
    worst_error = float((error / norm.clamp(min=1e-3 * float(norm.norm()) + 1e-12)).max())
    tolerance = GRADIENT_TOLERANCE[precision]
    if not (total_error <= tolerance and worst_error <= 5 * tolerance):
        raise PathRejected(
            f"its gradients differ from the eager ones by {total_error:.1%} overall and {worst_error:.1%} in one layer"
        )


@contextmanager
def _disable_noise(module: nn.Module) -> Iterator[None]:
    """Turn off dropout, sampling and augmentation. Batch norm keeps using the batch's statistics."""
    layers = [layer for layer in module.modules() if layer.training and not isinstance(layer, _BatchNorm)]
    for layer in layers:
        layer.training = False
    try:
        yield
    finally:
        for layer in layers:
            layer.training = True


@contextmanager
def _preserve_module_state(module: LightningModule) -> Iterator[None]:
    """Undo what trial steps do to batch norm statistics and random number generators."""
    saved_buffers = [buffer.clone() for buffer in module.buffers()]
    with preserve_rng_state(module.device):
        yield
    for buffer, saved in zip(module.buffers(), saved_buffers, strict=True):
        buffer.copy_(saved)
    if module.device.type == "cuda":
        torch.cuda.empty_cache()
