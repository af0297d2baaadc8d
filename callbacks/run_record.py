"""The only writer of run.json."""

import hashlib
import json
import resource
import sys
import time
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import Any, override

import torch
from pytorch_lightning import Callback, LightningModule, Trainer

from rehearse.callbacks.checkpoint_validation import get_data_fingerprint
from rehearse.callbacks.checkpointing import CheckpointManager
from rehearse.callbacks.git_tag import GitTag
from rehearse.callbacks.metrics import TrainingMetrics
from rehearse.callbacks.step_acceleration import StepAccelerator
from rehearse.core.console import print_info
from rehearse.core.devices import get_device_name
from rehearse.core.files import write_json
from rehearse.core.lightning_internals import get_datamodule
from rehearse.core.steps import compute_final_step
from rehearse.datamodules.base import DataModule
from rehearse.errors import Interrupted, UserError
from rehearse.storage.migrations import FORMAT_VERSION
from rehearse.storage.run_context import RunContext
from rehearse.storage.run_directory import RECORD_FILENAME, RunDirectory
from rehearse.storage.run_policy import find_run_policy
from rehearse.storage.run_record import RunRecord, read_run_record

WRITE_INTERVAL_SECONDS = 10


class RunRecordWriter(Callback):
    """Keeps run.json current, from the Trainer and from the callbacks that it is given."""

    def __init__(
        self,
        context: RunContext,
        directory: RunDirectory,
        metrics: TrainingMetrics,
        git_tag: GitTag,
        checkpoints: CheckpointManager,
        accelerator: StepAccelerator,
    ) -> None:
        self.context = context
        self.directory = directory
        self.metrics = metrics
        self.git_tag = git_tag
        self.checkpoints = checkpoints
        self.accelerator = accelerator
        self.record = read_run_record(context.resumed_directory) or RunRecord()
        self.last_write_time = 0.0
        self.has_restored_step = False

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        device = pl_module.device
        datamodule = get_datamodule(trainer)
        fingerprint = json.dumps(get_data_fingerprint(trainer), sort_keys=True, default=str)
        self.record = replace(
            self.record,
            format_version=FORMAT_VERSION,
            status="running",
            model=type(pl_module).__name__,
            exp_name=self.context.name,
            started_at=self.record.started_at or _get_timestamp(),
            ended_at=None,
            error=None,
            policy=None,
            commit=self.git_tag.commit,
            git_tag=self.git_tag.tag,
            git_tree=self.git_tag.tree,
            git_snapshot_ref=self.git_tag.snapshot_ref,
            parameters=sum(parameter.numel() for parameter in pl_module.parameters()),
            device=device.type,
            device_name=get_device_name(device),
            gpu_name=get_device_name(device) if device.type == "cuda" else None,
            processes=trainer.world_size,
            precision=trainer.precision,
            torch_version=str(torch.__version__),
            hip_version=torch.version.hip,
            cuda_version=torch.version.cuda,
            data={
                "training_samples": len(datamodule.samples("train")) if isinstance(datamodule, DataModule) else None,
                "fingerprint": hashlib.sha256(fingerprint.encode()).hexdigest()[:16],
            },
        )
        self._write(trainer)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.has_restored_step = True
        self.record.target_steps = compute_final_step(trainer)
        self._write(trainer)

    @override
    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        if time.monotonic() - self.last_write_time > WRITE_INTERVAL_SECONDS:
            self._write(trainer)

    @override
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.has_restored_step = True
        self._finish(trainer, "finished")
        ending = " (stopped early)" if trainer.should_stop else ""
        checkpoint_directory = self.directory.last_checkpoint.parent
        print_info(f"Finished at step {trainer.global_step}{ending}. Checkpoints: {checkpoint_directory}")

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if not self.directory.is_open or not trainer.is_global_zero:
            return
        with suppress(OSError, UserError):  # a full disk must not hide the first error
            if isinstance(exception, Interrupted | KeyboardInterrupt):
                self._finish(trainer, "interrupted")
            else:
                self.record.error = str(exception)
                self._finish(trainer, "failed")

    def _finish(self, trainer: Trainer, status: str) -> None:
        if not trainer.is_global_zero:
            return
        self.record.status = status
        self.record.ended_at = _get_timestamp()
        if self.directory.last_checkpoint.exists():
            policy = find_run_policy(self.directory.path)
            self.record.policy = {"checkpoint": policy.path.name, "step": policy.step, "reason": policy.reason}
        self._write(trainer)

    def _write(self, trainer: Trainer) -> None:
        self.last_write_time = time.monotonic()
        if not trainer.is_global_zero:
            return
        if self.has_restored_step:  # before that, a resumed Trainer still reports step 0
            self._update_progress(trainer)
        write_json(self.directory.path / RECORD_FILENAME, self.record.to_dict())

    def _update_progress(self, trainer: Trainer) -> None:
        record = self.record
        seconds = self.metrics.seconds
        rss_units_per_gb = 2**30 if sys.platform == "darwin" else 2**20
        peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / rss_units_per_gb
        record.step = trainer.global_step
        record.seconds = round(seconds, 3)
        record.steps_per_second = round(trainer.global_step / seconds, 4) if seconds else None
        record.final_loss = self.metrics.latest.get("loss")
        record.best_metric = self.checkpoints.get_best_metric()
        record.step_path = self.accelerator.path_name
        record.step_path_reason = self.accelerator.rejection_reason
        record.peak_memory_gb = round(max(peak_gb, record.peak_memory_gb), 3)
        record.peak_gpu_memory_gb = round(self.metrics.gpu_peak_gb, 3)


def _get_timestamp() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")
